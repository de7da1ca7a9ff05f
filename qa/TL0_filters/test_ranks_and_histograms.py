"""The median, the tone curves and sharpness, against SciPy, OpenCV and Pillow."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

from pipeflow import fn
from qa.support.conformance import assert_same, picture, run_on

IMAGES = [picture(*size) for size in ((97, 131), (1, 1), (2, 61), (45, 3), (64, 48))]
DULL = [image // 3 + 40 for image in IMAGES] + [np.full((20, 30, 3), 77, np.uint8), picture(30, 40) // 200 * 9]


def by_channel(function, image):
    return np.dstack([function(np.ascontiguousarray(plane)) for plane in image.transpose(2, 0, 1)])


def with_pillow(function, images):
    return [np.array(function(Image.fromarray(image))) for image in images]


@pytest.mark.parametrize("window", [(3, 3), (1, 1), (5, 5), (7, 3), (1, 9), (21, 17)])
def test_median_blur(window):
    result = run_on(lambda x: fn.experimental.median_blur(x, window_size=window), IMAGES)
    assert_same(result, [ndimage.median_filter(image, (*window[::-1], 1), mode="nearest") for image in IMAGES])


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_the_median_of_signed_values(dtype):
    images = [np.random.default_rng(n).normal(0, 900, (9, 14, 2)).astype(dtype) for n in range(2)]
    result = run_on(lambda x, w: fn.median_blur(x, window_size=w), images, [np.int32(3), np.int32(5)])
    assert_same(result, [ndimage.median_filter(images[n], (w, w, 1), mode="nearest") for n, w in enumerate((3, 5))])


def test_equalize_by_either_rule():
    opencv, pillow = run_on(lambda x: (fn.equalize(x), fn.equalize(x, method="pillow")), IMAGES + DULL)
    assert_same(opencv, [by_channel(cv2.equalizeHist, image) for image in IMAGES + DULL])
    assert_same(pillow, with_pillow(ImageOps.equalize, IMAGES + DULL))


@pytest.mark.parametrize("cutoff", [0, 7, (20, 2), 60, 100])
def test_autocontrast(cutoff):
    """Where the result is a whole number, Pillow's floats may fall just short of it."""
    result = run_on(lambda x: fn.autocontrast(x, cutoff=cutoff), DULL)
    expected = with_pillow(lambda image: ImageOps.autocontrast(image, cutoff), DULL)
    assert_same(result, expected, 1)
    assert all((ours >= theirs).all() for ours, theirs in zip(result, expected, strict=True))
    assert (result[0] == expected[0]).mean() > 0.9


@pytest.mark.parametrize("factor", [0, 0.1, 1, 1.9, 30, -2])
def test_sharpness(factor):
    result = run_on(lambda x: fn.sharpness(x, factor=factor), IMAGES + DULL)
    assert_same(result, with_pillow(lambda image: ImageEnhance.Sharpness(image).enhance(factor), IMAGES + DULL))


@pytest.mark.parametrize(("tiles", "limit"), [((8, 8), 2.0), ((3, 5), 40.0), ((4, 7), 0.0), ((1, 1), 0.01)])
def test_clahe_by_channel(tiles, limit):
    options = {"tiles_x": tiles[0], "tiles_y": tiles[1], "clip_limit": limit, "luma_only": False}
    result = run_on(lambda x: fn.clahe(x, **options), IMAGES + DULL)
    expected = [by_channel(cv2.createCLAHE(limit, tiles).apply, image) for image in IMAGES + DULL]
    assert_same(result, expected, 1)
    assert (result[0] == expected[0]).mean() > 0.99


def test_clahe_of_the_lightness_in_a_batch_of_colour_and_grey():
    colour, grey = run_on(lambda x: fn.clahe(x, tiles_x=4, tiles_y=3, clip_limit=3), [IMAGES[0], DULL[0][..., :1]])
    equalize = cv2.createCLAHE(3, (4, 3)).apply
    assert_same([grey], [by_channel(equalize, DULL[0][..., :1])], 1)
    lab = cv2.cvtColor(IMAGES[0], cv2.COLOR_RGB2Lab)
    lab[..., :1] = by_channel(equalize, lab[..., :1])
    error = abs(colour.astype(int) - cv2.cvtColor(lab, cv2.COLOR_Lab2RGB))
    assert error.mean() < 0.3 and (error > 2).mean() < 0.002
