"""The colour operators against their formulas, Pillow and OpenCV."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeflow import GraphError, Pipeline, SampleError, fn, types
from qa.support.conformance import assert_same, picture, run_on

IMAGES = [picture(23, 37), picture(1, 1), picture(40, 5, seed=1)]
GREYS = [picture(9, 70, 1), picture(3, 2, 1)]


def levels(values):
    return np.floor(np.clip(values, 0, 255) + 0.5).astype(np.uint8)


def twisted(image, degrees, saturation):
    """Chroma as the complex number I + iQ."""
    to_yiq = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
    luma, i, q = np.moveaxis(image @ to_yiq.T, -1, 0)
    chroma = (i + 1j * q) * saturation * np.exp(-1j * np.radians(degrees))
    return np.stack([luma, chroma.real, chroma.imag], axis=-1) @ np.linalg.inv(to_yiq).T


FORMULAS = {
    "fn.brightness(x, brightness=1.3, brightness_shift=-0.2)": lambda x: 1.3 * x - 51,
    "fn.brightness_fixed(x, brightness=0.7, brightness_shift=21)": lambda x: 0.7 * x + 21,
    "fn.contrast(x, contrast=1.7)": lambda x: 128 + 1.7 * (x - 128),
    "fn.brightness_contrast(x, brightness=0.9, contrast=0.3, contrast_center=20)": lambda x: 0.9 * (14 + 0.3 * x),
    "fn.exposure(x, exposure=-1.5)": lambda x: x / 8**0.5,
    "fn.color_temp(x, adjustment_value=33)": lambda x: x + np.array([33, 0, -33]),
    "fn.hue(x, hue=77)": lambda x: twisted(x, 77, 1),
    "fn.hue(x, hue=77, image_type=types.BGR)": lambda x: twisted(x[..., ::-1], 77, 1)[..., ::-1],
    "fn.saturation(x, saturation=1.9)": lambda x: twisted(x, 0, 1.9),
    "fn.hsv(x, hue=-20, saturation=0.4, value=1.1)": lambda x: 1.1 * twisted(x, -20, 0.4),
    "fn.color_twist(x, hue=9, brightness=1.2, contrast=0.6)": lambda x: 1.2 * (128 + 0.6 * (twisted(x, 9, 1) - 128)),
}


@pytest.mark.parametrize("expression", FORMULAS)
def test_formula(expression):
    actual = run_on(lambda x: eval(expression, {"fn": fn, "types": types, "x": x}), IMAGES)
    expected = [levels(FORMULAS[expression](image.astype(float))) for image in IMAGES]
    assert_same(actual, expected, tolerance=1)
    assert np.mean(actual[0] != expected[0]) < 0.11  # only exact halves may round the other way


def test_floats_are_not_clamped_and_have_their_own_range():
    images = [(image / 255).astype(np.float32) for image in IMAGES]
    actual = run_on(lambda x: fn.brightness_contrast(x, contrast=3, brightness_shift=0.25), images)
    assert_same(actual, [0.75 + 3 * (image - 0.5) for image in images], tolerance=1e-5)


@pytest.mark.parametrize(
    ("graph", "pillow"),
    [
        (lambda x: fn.solarize(x, threshold=77), lambda image: ImageOps.solarize(image, 77)),
        (lambda x: fn.solarize(x, threshold=0), ImageOps.invert),
        (lambda x: fn.posterize(x, bits=3), lambda image: ImageOps.posterize(image, 3)),
        (lambda x: fn.gamma_correction(x, gamma=1), lambda image: image),
        (fn.gamma_correction, lambda image: image.point(lambda level: int((255 * level) ** 0.5))),
    ],
)
def test_tables_equal_pillows(graph, pillow):
    assert_same(run_on(graph, IMAGES), [np.array(pillow(Image.fromarray(image))) for image in IMAGES])


def test_each_sample_has_its_own_table():
    bits = [np.int32(1), np.int32(8), np.int32(5)]
    expected = [image >> (8 - n) << (8 - n) for image, n in zip(IMAGES, (1, 8, 5), strict=True)]
    assert_same(run_on(lambda x, n: fn.posterize(x, bits=n), IMAGES, bits), expected)


@pytest.mark.parametrize("layout", ["", "HW"])
def test_lookup_table_gives_the_default_for_every_other_key(layout):
    keys = [np.int32([[0, 1, 2, 3], [-1, 65535, 65536, 2**31 - 1]])]
    table = {"keys": (0, 2, 65535), "values": (1.5, -2, 9), "default_value": 7}
    actual = run_on(lambda x: fn.lookup_table(x, **table), keys, layout=layout)
    assert_same(actual, [np.float32([[1.5, 7, -2, 7], [7, 9, 7, 7]])])


def convert(source, target):
    return lambda x: fn.color_space_conversion(x, image_type=source, output_type=target)


def test_colour_spaces():
    greys = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] for image in IMAGES]
    assert_same(run_on(convert(types.BGR, types.GRAY), IMAGES), greys, tolerance=1)
    assert_same(run_on(convert(types.RGB, types.BGR), IMAGES), [image[..., ::-1] for image in IMAGES])
    assert_same(run_on(convert(types.GRAY, types.RGB), GREYS), [grey.repeat(3, axis=2) for grey in GREYS])
    bars = np.uint8([[[255, 255, 255], [0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]]])
    bt601 = np.uint8([[[235, 128, 128], [16, 128, 128], [81, 90, 240], [145, 54, 34], [41, 240, 110]]])
    assert_same(run_on(convert(types.RGB, types.YCbCr), [bars]), [bt601])
    assert_same(run_on(convert(types.YCbCr, types.RGB), [bt601]), [bars], tolerance=1)


def chain(x):
    x = fn.gamma_correction(fn.hue(fn.brightness(fn.flip(x), brightness=1.7), hue=50), gamma=0.8)
    x = convert(types.GRAY, types.RGB)(fn.contrast(convert(types.RGB, types.GRAY)(x), contrast=2))
    return fn.crop_mirror_normalize(fn.color_temp(x), mean=(1, 2, 3), std=2)


def test_a_chain_is_one_pass_that_keeps_every_rounding():
    assert_same(run_on(chain, IMAGES), run_on(chain, IMAGES, optimize=False))
    with Pipeline(1) as pipe:
        pipe.set_outputs(chain(types.Constant(IMAGES[0], layout="HWC")))
    assert len(pipe.program.graph.nodes) == 2


def test_a_grey_image_fails_alone():
    with pytest.raises(SampleError, match=r"sample 1: hue .* 3 channels, not 1"):
        run_on(fn.hue, [IMAGES[0], GREYS[0]])


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (lambda x: fn.brightness(x, brightness=np.nan), "brightness must be finite"),
        (lambda x: fn.hue(x, dtype=types.FLOAT64), "float32"),
        (lambda x: fn.hue(x, image_type=types.GRAY), "image_type"),
        (lambda x: fn.lookup_table(x, keys=(1, 2), values=1), "2 keys, but 1 values"),
        (lambda x: fn.lookup_table(x, keys=-1, values=1), "keys must be"),
        (lambda x: fn.gamma_correction(fn.cast(x, dtype=types.FLOAT)), "uint8"),
        (convert(types.RGB, types.ANY_DATA), "RGB, BGR"),
    ],
)
def test_mistakes(graph, complaint):
    with pytest.raises(GraphError, match=complaint):
        run_on(graph, IMAGES)
