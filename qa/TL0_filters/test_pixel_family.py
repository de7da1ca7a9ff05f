"""What all operators on frames share: layouts, bad input and the float32 functions."""

import numpy as np
import pytest

from pipeflow import GraphError, SampleError, fn, types  # noqa: F401
from pipeflow.native import maths
from pipeflow.native.jit import array_of, compiled
from qa.support.conformance import assert_same, picture, run_on

CLIPS = [np.stack([picture(*size, seed=f) for f in range(n)]) for n, size in ((3, (19, 26)), (2, (1, 1)), (1, (7, 4)))]
EXPRESSIONS = [
    "fn.blur(x, window_size=(3, 5))",
    "fn.median_blur(x, window_size=5)",
    "fn.sharpness(x)",
    "fn.equalize(x)",
    "fn.autocontrast(x, cutoff=5)",
    "fn.clahe(x, tiles_x=2, tiles_y=3, clip_limit=3)",
    "fn.clahe(x, tiles_x=2, tiles_y=3, clip_limit=3, luma_only=False)",
    "fn.erase(x, anchor=(2, 1), shape=(9, 5), axis_names='HW', fill_value=(1, 2, 3))",
    "fn.grid_mask(x, tile=5, angle=1)",
    "fn.paste(x, ratio=2, fill_value=(1, 2, 3))",
    "fn.multi_paste(x, shapes_rel=[[0.5, 0.5]], out_anchors=[[1, 2]], output_size=30)",
    "fn.jpeg_compression_distortion(x)",
    "fn.blend(x, fn.sharpness(x))",
    "fn.vignette(x, vignette=5)",
    "fn.jitter(x, nDegree=5)",
    "fn.fog(x)",
    "fn.rain(x, rain=20, rain_height=4)",
    "fn.snow(x)",
]


def run(expression, samples, layout, **settings):
    return run_on(lambda x: eval(expression, globals() | {"x": x}), samples, layout=layout, **settings)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_frames_and_planes_are_treated_as_images_are(expression):
    clips = run(expression, CLIPS, "FHWC")
    last = run(expression, [clip[-1] for clip in CLIPS], "HWC")
    assert_same([clip[-1] for clip in clips], last)
    planar = run(expression, [clip.transpose(0, 3, 1, 2) for clip in CLIPS], "FCHW")
    assert_same([clip.transpose(0, 2, 3, 1) for clip in planar], clips)


@pytest.mark.parametrize("expression", [text.replace("(1, 2, 3)", "4") for text in EXPRESSIONS])
def test_grey_images_with_or_without_a_channel_axis_and_empty_ones(expression):
    greys = [CLIPS[0][0, ..., 0], np.zeros((0, 5), np.uint8)]
    expected = run(expression, [grey[..., None] for grey in greys], "HWC")
    assert_same(run(expression, greys, "HW"), [image[..., 0] for image in expected])
    assert_same(run(expression, greys[1:], "HW"), [expected[1][..., 0]])


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("fn.fog(types.Constant(np.uint8([1, 2])))", GraphError, "Decode it first"),
        ("fn.equalize(fn.cast(x, dtype=types.FLOAT))", GraphError, "must be uint8"),
        ("fn.equalize(x, method='gimp')", GraphError, "method must be"),
        ("fn.median_blur(x, window_size=(3, 4))", GraphError, "window_size must be odd"),
        ("fn.clahe(x, tiles_x=0, tiles_y=2, clip_limit=2)", GraphError, "from 1 to 256"),
        ("fn.clahe(x, tiles_x=2, tiles_y=2, clip_limit=2, bins=64)", GraphError, "bins must be 256"),
        ("fn.erase(x, anchor=(1, 2, 3), shape=(1, 2, 3))", GraphError, "2 values for every region"),
        ("fn.erase(x, axis_names='D')", GraphError, "axis_names has 'D'"),
        ("fn.erase(x, axes=(0, 3))", GraphError, "axes cannot be"),
        ("fn.erase(x, anchor=(1, np.nan), shape=(1, 2))", SampleError, "must be finite"),
        ("fn.erase(x, fill_value=(1, 2, 3))", SampleError, "3 values for 4 channels"),
        ("fn.grid_mask(x, tile=0)", GraphError, "tile must be positive"),
        ("fn.paste(x, ratio=0.5, fill_value=0)", GraphError, "ratio must be from 1"),
        ("fn.paste(x, ratio=60000, fill_value=0)", SampleError, "sides must be from 0 to 65535"),
        ("fn.paste(x, ratio=2, fill_value=0, n_channels=3)", SampleError, "n_channels is 3"),
        ("fn.multi_paste(x, x, in_ids=[0])", GraphError, "one input with in_ids"),
        ("fn.multi_paste(x, in_ids=[-1])", SampleError, "must be indices"),
        ("fn.multi_paste(x, shapes=[[1, 1]], shapes_rel=[[1, 1]])", GraphError, "not both"),
        ("fn.multi_paste(x, x, shapes=[[1, 1]])", SampleError, "2 values for 2 regions"),
        ("fn.multi_paste(x, out_anchors=[[0, 1]])", SampleError, "outside its canvas"),
        ("fn.multi_paste(x, in_anchors=[[np.nan, 0]])", SampleError, "outside its source"),
        ("fn.multi_paste(x, types.Constant(np.zeros((5, 6, 3), np.uint8)))", SampleError, "cannot paste from"),
        ("fn.blend(x, types.Constant(np.zeros((5, 7, 4), np.uint8)))", SampleError, "shapes differ"),
        ("fn.blend(x, fn.cast(x, dtype=types.FLOAT))", GraphError, "one type and layout"),
        ("fn.jpeg_compression_distortion(x)", SampleError, "1 or 3 channels, not 4"),
        ("fn.noise.gaussian(x, stddev=-1)", GraphError, "stddev must be"),
        ("fn.snp_noise(x, p_noise=2)", GraphError, "p_noise must be from 0 to 1"),
        ("fn.jitter(x, nDegree=2, kernel_size=2)", GraphError, "not both"),
    ],
)
def test_mistakes(expression, error, message):
    with pytest.raises(error, match=message):
        run(expression, [picture(5, 6, channels=4)], "HWC")


@pytest.mark.parametrize(
    ("function", "exact", "values", "tolerance"),
    [
        (maths.exp, np.exp, np.linspace(-87, 88, 9999), {"rtol": 1e-5}),
        (maths.log, np.log, np.geomspace(1e-37, 1e38, 9999), {"rtol": 1e-6}),
        (maths.cos_of_turns, lambda x: np.cos(2 * np.pi * x), np.linspace(-3, 3, 9999), {"atol": 1e-6}),
        (maths.nearest, np.rint, np.arange(-99, 99, 0.25), {}),
    ],
)
def test_float32_functions(function, exact, values, tolerance):
    @compiled(array_of(np.float32, writable=True))
    def apply(array):
        for n in range(len(array)):
            array[n] = function(array[n])

    results = values.astype(np.float32)
    expected = exact(results.astype(float))
    apply(results)
    np.testing.assert_allclose(results, expected, **tolerance)
