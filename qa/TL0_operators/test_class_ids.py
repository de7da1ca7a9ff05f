"""Class ids are not blended, and a resize says what it takes its input for."""

import warnings

import numpy as np
import pytest

from pipeflow import fn, types
from pipeflow.auto_aug import augmentations, rand_augment
from qa.support.conformance import assert_same
from qa.support.imaging import encode, run_array, run_files

IDS = np.random.default_rng(0).choice(np.array([0, 60, 200], np.uint8), (40, 50, 1))
BEFORE = {
    "nothing": lambda m: m,
    "flip and crop": lambda m: fn.crop(fn.flip(m), crop=(30, 30)),
    "casts": lambda m: fn.cast(fn.cast(m, dtype=types.INT64), dtype=types.FLOAT).cpu(),
    "views": lambda m: fn.reshape(fn.pad(m[2:, :, 0], align=16), layout="HW"),
    "arithmetic": lambda m: fn.cast(m * (m != 60), dtype=types.UINT8),
    "normalising": lambda m: fn.crop_mirror_normalize(m, crop=(30, 30)),
    "a resize": lambda m: fn.resize(m, size=(33, 71)),
}
MOVES = [
    lambda m: fn.resize(m, size=(17, 93)),
    lambda m: fn.random_resized_crop(m, size=23),
    lambda m: fn.resize_crop_mirror(m, resize_shorter=21, crop=(9, 9)),
    lambda m: fn.tensor_resize(m, scales=0.7, axis_names="HW"),
    lambda m: fn.rotate(m, angle=20),
    lambda m: fn.warp_affine(m, matrix=(0.9, 0.3, -2, -0.1, 1.1, 1.5)),
    lambda m: fn.warp_perspective(m, matrix=(1, 0.1, -3, 0, 1.2, -2, 0.002, 0.001, 1)),
    lambda m: fn.warp_together(m, angle=10.0)["images"],
    fn.pixelate,
]


def levels(graph, **options):
    def moved(encoded):
        return tuple(graph(fn.decoders.image(encoded, **options)))

    return [set(np.unique(samples[0]).tolist()) for samples in run_files([encode(IDS, "PNG")], moved)]


@pytest.mark.parametrize("before", BEFORE)
def test_ids_stay_ids(before):
    found = levels(lambda masks: [move(BEFORE[before](masks)) for move in MOVES], palette_indices=True)
    assert all({0, 200} <= its <= {0, 60, 200} for its in found), found


def test_the_policies_moves_keep_ids():
    moves = [augmentations.shear_x, augmentations.shear_y, augmentations.rotate]

    def moved(masks):
        alone = [move(masks, magnitude_bin=3, num_magnitude_bins=8, fill_value=0) for move in moves]
        return *alone, rand_augment.apply_rand_augment(moves, masks, n=3, m=7, fill_value=0)

    assert levels(moved, palette_indices=True) == [{0, 60, 200}] * 4
    assert min(map(len, levels(moved, output_type=types.GRAY))) > 10


def test_timms_policies_take_the_nearest_id():
    def both(encoded):
        masks = fn.decoders.image(encoded, palette_indices=True)
        filters = None, types.INTERP_NN, types.INTERP_LINEAR
        return tuple(fn.timm_augment(masks, policy="rand-n1-p1", interp_type=kind, seed=1) for kind in filters)

    default, nearest, linear = run_files([encode(IDS, "PNG")] * 32, both)
    assert_same(default, nearest)
    assert not np.array_equal(default, linear)


def test_all_else_is_blended():
    def others(masks):
        asked = fn.resize(masks, size=17, interp_type=types.INTERP_LINEAR)
        return asked, fn.resize(masks / 2.0, size=17), fn.resize(fn.gaussian_blur(masks, sigma=0.1), size=17)

    assert min(map(len, levels(others, palette_indices=True))) > 20
    assert min(map(len, levels(lambda grey: [move(grey) for move in MOVES], output_type=types.GRAY))) > 10


@pytest.mark.parametrize(
    ("layout", "extents"), [("HWC", [3, 4]), ("CHW", [4, 5]), ("FHWC", [4, 5]), ("DHWC", [3, 4, 5])]
)
def test_save_attrs_gives_the_inputs_extents(layout, extents):
    images = np.zeros((3, 4, 5, 1)[: len(layout)], np.uint8)
    attrs = run_array(images, lambda x: fn.resize(x, resize_x=2, save_attrs=True)[1], layout)
    assert_same([attrs], [np.array(extents, np.int32)])


@pytest.mark.parametrize("move", [lambda x: fn.resize(x, size=(8, 8)), lambda x: fn.crop(x, crop=(2, 8))])
def test_channels_first_without_a_layout_is_said_and_the_remedy_works(move):
    tensor = np.zeros((3, 20, 24), np.uint8)
    with pytest.warns(UserWarning, match=r'taken as HWC.*layout="CHW"'):
        run_array(tensor, move, "")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert run_array(tensor, lambda x: move(fn.reshape(x, layout="CHW")), "").shape[::2] == (3, 8)
        run_array(tensor.transpose(1, 2, 0), move, "")
        run_array(tensor, move, "HWC")
