"""The linear filters against SciPy and OpenCV."""

import warnings

import cv2
import numpy as np
import pytest
from scipy import ndimage

from pipeflow import GraphError, Pipeline, SampleError, fn, types
from qa.support.conformance import assert_same, picture, run_on

IMAGES = [picture(*size) for size in ((37, 53), (1, 1), (2, 61), (45, 3))] + [picture(9, 20, channels=4)]
VOLUMES = [np.stack([picture(6, 11, 2, seed=z) for z in range(depth)]) for depth in (5, 3)]
MODES = {"reflect_101": "mirror", "reflect_1001": "reflect", "wrap": "wrap", "clamp": "nearest", "constant": "constant"}


def assert_rounded(actual, exact):
    assert all(sample.dtype == np.uint8 for sample in actual)
    assert_same([sample.astype(float) for sample in actual], [sample.clip(0, 255) for sample in exact], 0.501)


def assert_floats(actual, exact, tolerance=1e-3):
    assert_same(actual, [sample.astype(np.float32) for sample in exact], tolerance)


def gaussian(array, sigmas, axes):
    radii = [int(np.ceil(3 * sigma)) for sigma in sigmas]
    return ndimage.gaussian_filter(array.astype(float), sigmas, mode="mirror", radius=radii, axes=axes)


@pytest.mark.parametrize("sigma", [(0.3, 0.3), (1.5, 0.6), (4, 30)])
def test_gaussian_blur(sigma):
    blurred = run_on(lambda x: fn.gaussian_blur(x, sigma=sigma), IMAGES, layout="HWC")
    assert_rounded(blurred, [gaussian(image, sigma, (0, 1)) for image in IMAGES])


def test_a_window_alone_gives_opencvs_sigma():
    blurred = run_on(lambda x: fn.gaussian_blur(x, window_size=11, dtype=types.FLOAT), IMAGES[:1], layout="HWC")
    assert_floats(blurred, [cv2.GaussianBlur(IMAGES[0].astype(float), (11, 11), 0)])


@pytest.mark.parametrize("layout", ["CHW", "FHWC", "FCHW", "CFHW", "DHWC", "CDHW", "FDHWC", "ft", "t", ""])
def test_every_layout_blurs_its_spatial_axes(layout):
    rng = np.random.default_rng(0)
    samples = [rng.integers(0, 256, rng.integers(2, 8, len(layout) or 3), np.uint8) for _ in range(3)]
    axes = [n for n, axis in enumerate(layout or "DHW") if axis not in "FC"]
    sigma = [0.7, 1.2, 0.4][: len(axes)]
    blurred = run_on(lambda x: fn.gaussian_blur(x, sigma=sigma), samples, layout=layout)
    assert_rounded(blurred, [gaussian(sample, sigma, axes) for sample in samples])


def test_float_input_and_an_empty_sample():
    samples = [IMAGES[0].astype(np.float16) - 99, np.zeros((0, 4, 3), np.float16)]
    blurred = run_on(lambda x: fn.gaussian_blur(x, sigma=1), samples, layout="HWC")
    assert_same(blurred, [gaussian(samples[0], (1, 1), (0, 1)).astype(np.float16), samples[1]], 0.13)


def test_arguments_per_frame():
    sigmas = [np.float32([0.5, 1, 2, 0.7, 3]), np.float32([1.5])]
    blurred = run_on(lambda x, s: fn.gaussian_blur(x, sigma=s), VOLUMES, sigmas, layout=["FHWC", "F"])
    expected = [
        np.stack([gaussian(frame, (s, s), (0, 1)) for frame, s in zip(clip, np.resize(sigma, len(clip)), strict=True)])
        for clip, sigma in zip(VOLUMES, sigmas, strict=True)
    ]
    assert_rounded(blurred, expected)


@pytest.mark.parametrize(
    ("sigma", "message"),
    [([1, 2], "sigma has 2 values for 5 frames"), ([1, 1, -1, 1, 1], "from 0 to 500"), ([0], "cannot both be 0")],
)
def test_a_bad_value_for_a_frame_fails_its_sample(sigma, message):
    with pytest.raises(SampleError, match=message):
        run_on(lambda x, s: fn.gaussian_blur(x, sigma=s), VOLUMES[:1], [np.float32(sigma)], layout=["FHWC", "F"])


def test_blur_is_a_mean_unless_it_has_a_sigma():
    outputs = run_on(lambda x: (fn.blur(x), fn.blur(x, window_size=(7, 5)), fn.blur(x, sigma=1)), IMAGES)
    for output, size in zip(outputs, ((3, 3, 1), (7, 5, 1)), strict=False):
        assert_rounded(output, [ndimage.uniform_filter(image.astype(float), size, mode="mirror") for image in IMAGES])
    assert_rounded(outputs[2], [gaussian(image, (1, 1), (0, 1)) for image in IMAGES])


@pytest.mark.parametrize(("options", "size"), [({"smoothing_size": 1}, 1), ({}, 3), ({"window_size": 7}, 7)])
def test_laplacian(options, size):
    result = run_on(lambda x: fn.laplacian(x, dtype=types.FLOAT, **options), IMAGES, layout="HWC")
    assert_floats(result, [cv2.Laplacian(image.astype(float), -1, ksize=size) for image in IMAGES], 0)


def test_the_normalised_laplacian_of_a_quadratic_is_exact():
    z, y, x = np.ogrid[:7, :7, :9]
    volume = (z**2 + 2 * y**2 - x**2 + 64).astype(np.uint8)
    options = {"window_size": (3, 5, 7), "smoothing_size": (5, 1, 3), "normalized_kernel": True}
    (result,) = run_on(lambda x: fn.laplacian(x, dtype=types.FLOAT, **options), [volume], layout="DHW")
    assert (result[2:-2, 2:-2, 3:-3] == 2 + 4 - 2).all()


@pytest.mark.parametrize("border", MODES)
def test_filter_with_each_border_and_ragged_weights(border):
    rng = np.random.default_rng(1)
    weights = [rng.normal(size=size).astype(np.float32) for size in ((3, 3), (5, 4), (7, 9), (2, 8), (2, 1))]
    result = run_on(lambda x, w: fn.filter(x, w, 7, anchor=(1, -1), border=border, dtype=types.FLOAT), IMAGES, weights)
    expected = []
    for image, w in zip(IMAGES, weights, strict=True):
        origin = (1 - len(w) // 2, 0, 0)
        expected.append(ndimage.correlate(image.astype(float), w[..., None], mode=MODES[border], cval=7, origin=origin))
    assert_floats(result, expected, 2e-3)


def test_filter_on_volumes_in_both_modes():
    weights = np.random.default_rng(2).normal(size=(3, 2, 5)).astype(np.float32)
    same, valid = run_on(
        lambda x: [fn.filter(x, weights, mode=mode, dtype=types.FLOAT) for mode in ("same", "valid")],
        VOLUMES,
        layout="DHWC",
    )
    expected = [ndimage.correlate(volume.astype(float), weights[..., None], mode="mirror") for volume in VOLUMES]
    assert_floats(same, expected, 2e-3)
    assert_floats(valid, [volume[1:-1, 1:, 2:-2] for volume in expected], 2e-3)


def test_a_filter_for_each_frame():
    weights = [np.arange(len(clip), dtype=np.float32).reshape(-1, 1, 1) for clip in VOLUMES]
    result = run_on(fn.experimental.filter, VOLUMES, weights, layout=["FHWC", ""])
    assert_rounded(result, [clip * w[..., None].astype(float) for clip, w in zip(VOLUMES, weights, strict=True)])


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("fn.gaussian_blur(x)", GraphError, "cannot both be 0"),
        ("fn.gaussian_blur(x, window_size=4)", GraphError, "window_size must be 0, or odd"),
        ("fn.gaussian_blur(x, sigma=(1, 2, 3))", GraphError, "sigma takes 1 or 2 values"),
        ("fn.gaussian_blur(x, sigma=1, dtype=types.INT16)", GraphError, "dtype must be"),
        ("fn.gaussian_blur(x, sigma=types.Constant([1.0], layout='F'))", GraphError, 'no axis "F"'),
        ("fn.blur(fn.cast(x, dtype=types.INT32))", GraphError, "Cast it first"),
        ("fn.laplacian(x, window_size=1)", GraphError, "from 3 to 23"),
        ("fn.laplacian(x, scale=2, normalized_kernel=True)", GraphError, "not both"),
        ("fn.filter(x, np.ones(3))", GraphError, "must have 2 axes"),
        ("fn.filter(x, np.ones((3, 3)), border='mirror')", GraphError, "border must be"),
        ("fn.filter(x, np.ones((3, 3)), anchor=3)", SampleError, "outside the filter"),
        ("fn.filter(x, np.ones((3, 3)), mode='valid')", SampleError, "larger than the input"),
    ],
)
def test_mistakes(expression, error, message):
    with pytest.raises(error, match=message):
        run_on(lambda x: eval(expression, globals() | {"x": x}), IMAGES, layout="HWC")


@pytest.mark.parametrize("operator", [fn.gaussian_blur, fn.laplacian])
@pytest.mark.parametrize(
    ("shape", "before", "warns"),
    [
        ((6, 6, 3), fn.flip, True),
        ((6, 6, 3), lambda data: fn.noise.gaussian(2 * fn.rotate(data, angle=5)), True),
        ((6, 6, 3), lambda data: fn.reshape(fn.flip(data), layout="HWC"), False),
        ((6, 6, 6), lambda data: fn.noise.gaussian(2 * fn.cast(data, dtype=types.FLOAT16)), False),
        ((6, 6, 6, 1), lambda data: fn.flip(data)[:, :, :, 0], False),
        ((6, 6), fn.flip, False),
    ],
)
def test_filtering_across_what_was_taken_for_channels_warns(operator, shape, before, warns):
    with Pipeline(batch_size=1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        operator(before(types.Constant(np.zeros(shape, np.float32))), window_size=3)
    assert len(caught) == warns
    assert all("took it as HWC" in str(each.message) and each.filename == __file__ for each in caught)
