"""Resizing against its formula and against Pillow."""

import itertools
from functools import partial

import numpy as np
import pytest
from PIL import Image

from pipeflow import fn, types
from qa.support import reference
from qa.support.conformance import assert_same, picture, run_on
from qa.support.imaging import encode, run_array, run_files

KINDS = {
    types.INTERP_NN: "nearest",
    types.INTERP_LINEAR: "linear",
    types.INTERP_TRIANGULAR: "linear",
    types.INTERP_CUBIC: "cubic",
    types.INTERP_LANCZOS3: "lanczos",
}
IMAGE = picture(40, 60)


def resized(image=IMAGE, layout="HWC", **options):
    return run_array(image, partial(fn.resize, **options), layout)


@pytest.mark.parametrize("interp_type", KINDS)
@pytest.mark.parametrize("antialias", [True, False])
def test_filters(interp_type, antialias):
    sources, sizes = [(1, 1), (2, 3), (40, 60), (37, 5), (131, 90)], [(1, 1), (20, 30), (40, 60), (13, 101), (80, 7)]
    for source, size in itertools.product(sources, sizes):
        image, options = picture(*source), {"size": size, "interp_type": interp_type, "antialias": antialias}
        exact = reference.resize(image, size, KINDS[interp_type], antialias)
        np.testing.assert_allclose(resized(image, dtype=types.FLOAT, **options), exact, rtol=0, atol=2e-3)
        np.testing.assert_allclose(resized(image, **options), exact.clip(0, 255), rtol=0, atol=0.502)


@pytest.mark.parametrize("interp_type", KINDS)
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ((3, 4), (30, 41)),
        ((2.25, 10.5), (7.75, 55.125)),
        ((38.25, 50.25), (1, 2)),
        ((-9, -3), (55, 70)),
        ((50, 0), (70, 1)),
    ],
    ids=["whole", "fractional", "flipped", "beyond", "outside"],
)
def test_regions(interp_type, start, end):
    exact = reference.resize(IMAGE, (17, 23), KINDS[interp_type], True, start, end)
    ours = resized(size=(17, 23), roi_start=start, roi_end=end, interp_type=interp_type, dtype=types.FLOAT)
    np.testing.assert_allclose(ours, exact, rtol=0, atol=2e-3)


def test_relative_regions_negative_sizes_and_two_filters():
    def check(exact, **options):
        np.testing.assert_allclose(resized(dtype=types.FLOAT, **options), exact, rtol=0, atol=2e-3)

    region = {"roi_start": (0.25, 0.5), "roi_end": (0.75, 1), "roi_relative": True}
    check(reference.resize(IMAGE, (9, 9), start=(10, 30), end=(30, 60)), size=9, **region)
    check(reference.resize(IMAGE, (9, 70))[:, ::-1], size=(9, -70))
    filters = {"min_filter": types.INTERP_LANCZOS3, "mag_filter": types.INTERP_CUBIC}
    check(reference.resize(IMAGE, (9, 70), ("lanczos", "cubic")), size=(9, 70), **filters)
    # 16.5 columns are rounded to 17, which at the same scale span 17 * 40 / 11 pixels.
    half = 17 * 40 / 11 / 2
    check(reference.resize(IMAGE, (11, 17), start=(0, 30 - half), end=(40, 30 + half)), resize_y=11)
    check(reference.resize(IMAGE, (11, 17)), resize_y=11, subpixel_scale=False)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"resize_shorter": 20}, (20, 30)),
        ({"resize_longer": 30}, (20, 30)),
        ({"resize_x": 90}, (60, 90)),
        ({"size": (10, 0)}, (10, 15)),
        ({"resize_x": 90, "mode": "stretch"}, (40, 90)),
        ({"size": (30, 30), "mode": "not_larger"}, (20, 30)),
        ({"size": (30, 30), "mode": "not_smaller"}, (30, 45)),
        ({"resize_shorter": 80, "max_size": 90}, (60, 90)),
        ({"size": (0.2, 7.5)}, (1, 8)),
    ],
    ids=str,
)
def test_size_modes(options, shape):
    assert resized(**options).shape == (*shape, 3)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 9])
def test_channels_and_layouts(channels):
    image = picture(21, 34, channels)
    exact = reference.resize(image, (30, 11))
    np.testing.assert_allclose(resized(image, size=(30, 11)), exact, atol=0.501)
    planar = resized(image.transpose(2, 0, 1), "CHW", size=(30, 11))
    np.testing.assert_allclose(planar, exact.transpose(2, 0, 1), atol=0.501)
    np.testing.assert_allclose(resized(image[..., 0], "HW", size=(30, 11)), exact[..., 0], atol=0.501)


@pytest.mark.parametrize(("dtype", "tolerance"), [("i2", 0.53), ("u2", 0.53), ("f2", 16), ("f4", 0.03)])
def test_other_types(dtype, tolerance):
    image = (IMAGE * 100.0 - (0 if dtype == "u2" else 9000)).astype(dtype)
    ours = resized(image, size=(23, 77))
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, reference.resize(image, (23, 77)), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, bool])
def test_masks_keep_their_ids(dtype):
    mask = (IMAGE[..., :1] // 60 * np.int64(4_000_001)).astype(dtype)
    ours = run_on(partial(fn.resize, size=(23, 77), interp_type=types.INTERP_NN), [mask])
    assert_same(ours, [reference.resize(mask, (23, 77), "nearest").astype(dtype)])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(types.INTERP_LINEAR, "BILINEAR"), (types.INTERP_CUBIC, "BICUBIC"), (types.INTERP_LANCZOS3, "LANCZOS")],
)
@pytest.mark.parametrize("size", [(31, 45), (150, 170)])
def test_against_pillow(ours, theirs, size):
    """Away from the edges, where Pillow drops taps, and from 0 and 255, to which it clamps between its passes."""
    image = picture(100, 120) // 2 + 64
    expected = np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling[theirs]))
    (result,) = run_files(
        [encode(image, "PNG")], lambda e: fn.resize(fn.decoders.image(e), size=size, interp_type=ours)
    )
    assert_same([result[5:-5, 5:-5]], [expected[5:-5, 5:-5]], 1)


def test_a_nan_stays_out_of_the_other_channels():
    image = IMAGE.astype(np.float32)
    image[..., 1] = np.nan
    ours = resized(image, size=(17, 90))
    np.testing.assert_allclose(ours[..., ::2], reference.resize(IMAGE, (17, 90))[..., ::2], atol=1e-3)
