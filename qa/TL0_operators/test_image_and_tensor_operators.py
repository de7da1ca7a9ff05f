"""Cropping, flipping, normalising, casting and one-hot encoding against NumPy, and their errors."""

import itertools
import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from pipeflow import GraphError, SampleError, fn, types
from qa.support.conformance import assert_same, picture
from qa.support.imaging import encode, pipeline_over, run_array, run_files, survivors, write_files

IMAGE = picture(20, 31)
MEAN, STD = np.array([120, 110, 100]), np.array([58, 57, 40])
PAD = {"out_of_bounds_policy": "pad"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"crop": (10, 10)}, IMAGE[5:15, 11:21]),
        ({"crop": (10, 10), "rounding": "truncate"}, IMAGE[5:15, 10:20]),
        ({"crop_w": 4, "crop_pos_x": 1}, IMAGE[:, -4:]),
        ({"crop_h": 3, "crop_pos_y": 0}, IMAGE[:3]),
        ({"crop": (99, 5), "out_of_bounds_policy": "trim_to_shape"}, IMAGE[:, 13:18]),
        (
            {"crop": (24, 5), "fill_values": 7, **PAD},
            np.pad(IMAGE[:, 13:18], [(2, 2), (0, 0), (0, 0)], constant_values=7),
        ),
        (
            {"crop_h": 21, "crop_pos_y": 0, "fill_values": (1, 2, 300), **PAD},
            np.r_[IMAGE, np.uint8([[[1, 2, 255]] * 31])],
        ),
        ({"crop_h": 2, "dtype": types.INT32}, IMAGE[9:11].astype(np.int32)),
    ],
)
def test_crop(options, expected):
    assert_same([run_array(IMAGE, partial(fn.crop, **options))], [expected])


@pytest.mark.parametrize("dtype", ["u1", "f2", "i4", "f8"])
@pytest.mark.parametrize(("horizontal", "vertical"), [(0, 0), (0, 1), (1, 0), (2, 1)])
def test_flip(dtype, horizontal, vertical):
    image = IMAGE if dtype == "u1" else (IMAGE * (8388607.0 if dtype == "i4" else 0.1)).astype(dtype)
    expected = image[:: -1 if vertical else 1, :: -1 if horizontal else 1]
    flip = partial(fn.flip, horizontal=horizontal, vertical=vertical)
    assert_same([run_array(image, flip)], [expected])
    assert_same([run_array(image.transpose(2, 0, 1), flip, "CHW")], [expected.transpose(2, 0, 1)])


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 4e-3), ("i1", 0.5001)])
def test_crop_mirror_normalize(dtype, tolerance, optimize):
    for layout, pad_output, mirror in itertools.product(("CHW", "HWC"), (False, True), (0, 1)):
        options = {"mean": MEAN, "std": STD, "scale": 1.5, "shift": -1, "mirror": mirror, "dtype": dtype}
        options |= {"crop": (23, 9), "crop_pos_y": 1, "crop_pos_x": 0, "fill_values": -3, **PAD}
        graph = partial(fn.crop_mirror_normalize, output_layout=layout, pad_output=pad_output, **options)
        expected = np.pad(1.5 * (IMAGE[:, :9] - MEAN) / STD - 1, [(3, 0), (0, 0), (0, 0)], constant_values=-3)
        expected = np.pad(expected[:, :: 1 - 2 * mirror], [(0, 0), (0, 0), (0, int(pad_output))])
        ours = run_array(IMAGE, graph, optimize=optimize)
        assert ours.dtype == dtype
        np.testing.assert_allclose(ours if layout == "HWC" else ours.transpose(1, 2, 0), expected, 0, tolerance)


def test_each_sample_takes_its_own_arguments():
    def graph(encoded):
        mirror, mean = fn.random.coin_flip(), fn.random.uniform(range=(0, 200), shape=3)
        return fn.crop_mirror_normalize(fn.decoders.image(encoded), mirror=mirror, mean=mean), mirror, mean

    images, mirrors, means = run_files([encode(IMAGE, "PNG")] * 20, graph)
    assert set(map(int, mirrors)) == {0, 1}
    expected = [(IMAGE[:, :: 1 - 2 * m] - mean).transpose(2, 0, 1) for m, mean in zip(mirrors, means, strict=True)]
    assert_same(images, expected, 1e-4)


@pytest.mark.parametrize("layout", ["", "HWC"], ids=["array", "image"])
@pytest.mark.parametrize("target", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
@pytest.mark.parametrize("source", ["f4", "f8", "i8", "u8"])
def test_cast_rounds_and_clamps(source, target, layout):
    floats = [0, 0.49999997, 0.5, 1.5, 2.5, -0.5, -2.5, 127.5, 255.4, -129, 7e4, 2**31, 2**63, 1e30, -1e30]
    integers = {"i8": [-(2**63), -200, -1, 0, 300, 2**53 + 1, 2**63 - 1], "u8": [0, 300, 2**63, 2**64 - 1]}
    values, limits = np.array(integers.get(source, floats), source), np.iinfo(target)
    nearest = [math.floor(abs(Fraction(v)) + Fraction(1, 2)) * (-1 if v < 0 else 1) for v in values.tolist()]
    ours = run_array(values.reshape(1, -1, 1), partial(fn.cast, dtype=target), layout)
    assert ours.dtype == target
    assert ours.ravel().tolist() == [min(max(value, limits.min), limits.max) for value in nearest]


@pytest.mark.parametrize("layout", ["", "HWC"], ids=["array", "image"])
def test_cast_to_float16(layout):
    values = np.array([[[0.1, 2049, 1e-7, 1e6, -np.inf, np.nan]]], np.float32)
    expected = np.array([[[0.1, 2048, 1e-7, np.inf, -np.inf, np.nan]]], np.float16)
    assert_same([run_array(values, partial(fn.cast, dtype=types.FLOAT16), layout)], [expected])


@pytest.mark.parametrize("axis", [-1, 0, 1, 2, 3])
def test_one_hot_of_ragged_masks(axis):
    masks = [picture(*size, 1) // 50 for size in ((3, 4), (1, 1), (5, 2))]  # 4 and 5 are out of range

    def graph(encoded):
        ids = fn.decoders.image(encoded, output_type=types.GRAY)
        return fn.one_hot(ids, num_classes=4, axis=axis, on_value=5, off_value=-1, dtype=types.INT16)

    table = (np.eye(6, 4) * 6 - 1).astype(np.int16)
    assert_same(run_files([encode(m, "PNG") for m in masks], graph), [np.moveaxis(table[m], -1, axis) for m in masks])


@pytest.mark.parametrize(
    ("ids", "axis", "expected"),
    [
        (2, -1, [0, 0, 1]),
        ([2], None, [0, 0, 1]),
        ([2], -1, [[0, 0, 1]]),
        ([2], 0, [[0], [0], [1]]),
        ([2, 0], 1, [[0, 0, 1], [1, 0, 0]]),
    ],
)
def test_one_hot_of_labels(ids, axis, expected):
    assert_same([run_array(np.int32(ids), partial(fn.one_hot, num_classes=3, axis=axis), "")], [np.float32(expected)])


def test_one_hot_of_a_list_names_the_axis_to_give():
    with pytest.raises(SampleError, match="give axis=-1"):
        run_array(np.int32([2, 0]), partial(fn.one_hot, num_classes=3), "")


MISTAKES = {
    "fn.resize(images)": "exactly one",
    "fn.resize(images, size=9, resize_x=9)": "exactly one",
    "fn.resize(images, size=(1, 2, 3))": "size",
    "fn.resize(images, size=float('nan'))": "size",
    "fn.resize(images, size=9, mode='fit')": "mode",
    "fn.resize(images, size=9, roi_start=(0, 0))": "roi_end",
    "fn.resize(images, size=9, interp_type=6)": "interp_type",
    "fn.resize(images, size=9, dtype=types.FLOAT64)": "float64",
    "fn.resize(encoded, size=9)": "Decode it first",
    "fn.crop(images, crop=(-1, 3))": "crop",
    "fn.crop(images, crop=3, crop_h=3)": "not both",
    "fn.crop(images, crop=3, crop_pos_x=1.5)": "crop_pos_x",
    "fn.crop(images, crop=3, rounding='up')": "rounding",
    "fn.crop(images, crop=3, out_of_bounds_policy='wrap')": "out_of_bounds_policy",
    "fn.flip(images, horizontal='yes')": "horizontal",
    "fn.flip('photo.jpg')": "output of an operator",
    "fn.crop_mirror_normalize(images, std=(1, 0, 1))": "std",
    "fn.crop_mirror_normalize(images, mean=(1, 2, 3), std=(1, 2))": "mean.*std",
    "fn.crop_mirror_normalize(images, mean=())": "mean",
    "fn.crop_mirror_normalize(images, output_layout='FHW')": "layout",
    "fn.crop_mirror_normalize(images, dtype=types.FLOAT64)": "dtype",
    "fn.random_resized_crop(images, size=0)": "size",
    "fn.random_resized_crop(images, size=9, random_area=(0.9, 0.1))": "random_area",
    "fn.decoders.image_random_crop(encoded, num_attempts=0)": "num_attempts",
    "fn.decoders.image(images)": "encoded file",
    "fn.decoders.image(encoded, max_pixels=0)": "max_pixels",
    "fn.decoders.image_slice(encoded, start=(1, 2, 3))": "3 values",
    "fn.decoders.image_slice(encoded, end=(1, 2), shape=(1, 2))": "at most one",
    "fn.cast(images, dtype=complex)": "data type",
    "fn.one_hot(images, num_classes=0)": "num_classes",
    "fn.one_hot(images, num_classes=2, axis=4)": "axis",
    "fn.random.coin_flip(probability=2)": "probability",
    "fn.random.uniform(range=(3, 1))": "range",
    "fn.random.uniform(values=())": "values",
    "fn.random.uniform(shape=-1)": "shape",
    "fn.random.normal(stddev=-1)": "stddev",
}


@pytest.mark.parametrize("expression", MISTAKES)
def test_mistakes_are_reported_while_tracing(tmp_path, expression):
    def graph(encoded):
        names = {"fn": fn, "types": types, "encoded": encoded, "images": fn.decoders.image(encoded)}
        with pytest.raises(GraphError) as caught:
            eval(expression, names)
        complaints.append(caught)
        return encoded

    complaints = []
    pipeline_over(write_files(tmp_path, [b""]), graph).build()
    complaints[0].match(rf"^{expression[3:].partition('(')[0]} .*:1\): .*{MISTAKES[expression]}")


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("graph", "operator", "reason"),
    [
        (lambda images: fn.crop(images, crop=(5, 5)), "crop", "does not fit"),
        (lambda images: fn.crop_mirror_normalize(images, mean=MEAN), "crop_mirror_normalize", "1 channels"),
        (lambda images: fn.crop(images, fill_values=MEAN, **PAD), "crop", "3 fill values"),
    ],
)
def test_a_sample_that_does_not_suit_the_arguments_follows_on_error(graph, operator, reason, optimize):
    files = [encode(image, "PNG") for image in (IMAGE, picture(4, 9, 1), IMAGE[::-1])]

    def whole(encoded):
        return fn.flip(graph(fn.decoders.image(encoded, output_type=types.ANY_DATA)))

    good, bad = survivors(files, whole, optimize=optimize)
    assert_same(list(good.values()), run_files(files[::2], whole))
    assert list(bad) == [1] and bad[1].operator == operator and reason in bad[1].reason
    with pytest.raises(SampleError, match=reason):
        run_files(files, whole, optimize=optimize)


@pytest.mark.parametrize(
    ("operator", "argument", "fine", "wrong", "others"),
    [
        (fn.crop, "crop_pos_x", 0.5, 1.5, {"crop": (3, 3)}),
        (fn.crop, "crop_h", 5, -5, {}),
        (fn.resize, "size", 5, 1e9, {}),
        (fn.resize, "size", 5, 1e6, {}),
        (fn.resize, "interp_type", 1, 9, {"size": 5}),
        (fn.crop_mirror_normalize, "std", 2, 0, {}),
    ],
)
def test_bad_per_sample_values_cost_only_their_samples(operator, argument, fine, wrong, others):
    def draw(encoded):
        return fn.random.uniform(values=(fine, wrong), seed=4)

    files = [encode(IMAGE)] * 24
    good, bad = survivors(files, lambda e: operator(fn.decoders.image(e), **{argument: draw(e)}, **others))
    assert good and bad and sorted(good) == [n for n, value in enumerate(run_files(files, draw)) if value == fine]
    expected = run_files(files[: len(good)], lambda e: operator(fn.decoders.image(e), **{argument: fine}, **others))
    assert_same(list(good.values()), expected)
