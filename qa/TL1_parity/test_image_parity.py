"""Colour, warps and resizes beside DALI's, on photographs. Run with `-s` to see the measured differences."""

import numpy as np
import pytest
from PIL import Image

import pipeflow
from qa.support.conformance import run_on

dali = pytest.importorskip("nvidia.dali")
for module in ("auto_augment", "rand_augment", "trivial_augment"):
    pytest.importorskip(f"nvidia.dali.auto_aug.{module}")

AFFINE = "(0.91, 0.23, -7.1, -0.17, 1.13, 11.3)"
HOMOGRAPHY = "np.float32([[0.9, 0.2, -9], [-0.1, 1.1, -6], [4e-4, 9e-4, 1]])"
NN = "interp_type=types.INTERP_NN"
# An expression, and the difference that all values must be within.
CLOSE = {
    "fn.brightness(images, brightness=1.3, brightness_shift=-0.1)": 1,
    "fn.brightness(images, brightness_shift=0.25, dtype=types.INT16)": 1,
    "fn.contrast(images, contrast=1.6)": 1,
    "fn.contrast(floats, contrast=1.6)": 1e-4,
    "fn.brightness_contrast(clips, brightness=0.8, contrast=0.7, contrast_center=30, dtype=types.FLOAT)": 1e-4,
    "fn.hue(images, hue=130)": 1,
    "fn.saturation(volumes, saturation=1.7)": 1,
    "fn.hsv(images, hue=-30, saturation=0.6, value=1.2)": 1,
    "fn.color_twist(images, hue=15, saturation=1.2, contrast=0.8, brightness=1.1)": 1,
    "fn.color_twist(floats, hue=15, saturation=1.2, contrast=0.8, brightness=1.1)": 1e-3,
    **{
        f"fn.color_space_conversion({source}, image_type=types.{kind}, output_type=types.{target})": 1
        for source, kind in (("images", "RGB"), ("clips", "BGR"), ("greys", "GRAY"), ("broadcast", "YCbCr"))
        for target in ("RGB", "BGR", "GRAY", "YCbCr")
        if kind != target
    },
    "fn.lookup_table(images, keys=list(range(9, 200)), values=[k * 0.5 for k in range(191)], default_value=-1)": 0,
    **{f"fn.rotate(images, angle={angle})": 1 for angle in (10, 44, 46, 90, -110, 200)},
    "fn.rotate(images, angle=33, fill_value=40, keep_size=True)": 1,
    "fn.rotate(images, angle=33, fill_value=40, size=(50, 301), dtype=types.FLOAT)": 0.1,
    "fn.rotate(clips, angle=-20, fill_value=0)": 1,
    "fn.rotate(volumes, angle=20, axis=(1, 2, 3), fill_value=7)": 1,
    "fn.rotate(volumes, angle=70, axis=(0, 1, 0))": 1,
    f"fn.warp_affine(images, matrix={AFFINE}, size=(90.6, 140.4), fill_value=200)": 1,
    f"fn.warp_affine(clips, matrix={AFFINE}, inverse_map=False)": 1,
    "fn.warp_affine(images, fn.transforms.shear(shear=(0.2, 0.1), center=(50, 40)))": 1,
    "fn.warp_affine(volumes, matrix=(1, 0.2, 0.1, -2, 0, 0.9, 0.1, 3, 0.05, 0, 1, -0.5), fill_value=3)": 1,
    "fn.sphere(images, interp_type=types.INTERP_LINEAR)": 1,
    "fn.water(images, ampl_x=4, freq_y=0.1, phase_x=2, fill_value=9, interp_type=types.INTERP_LINEAR)": 1,
    "fn.flip(volumes, depthwise=1, vertical=1)": 0,
    "fn.flip(clips, vertical=1)": 0,
    "fn.crop(volumes, crop=(3, 20, 30), crop_pos_z=0.8)": 0,
    "fn.crop(volumes, crop_d=9, crop_h=20, crop_w=300, out_of_bounds_policy='pad', fill_values=5)": 0,
    "fn.crop_mirror_normalize(clips, crop=(20, 30), mirror=1, mean=[9, 8, 7], std=[3], output_layout='CFHW')": 1e-4,
    "fn.resize(clips, resize_shorter=25)": 1,
    "fn.resize(volumes, size=(9, 20, 70))": 1,
    "fn.resize(volumes, resize_x=20, resize_y=30, interp_type=types.INTERP_CUBIC)": 1,
    "fn.resize_crop_mirror(images, resize_shorter=60, crop=(40, 50), crop_pos_x=0.3, mirror=3)": 1,
    "fn.tensor_resize(volumes, scales=[0.55, 1.37], axes=[1, 2], size_rounding='truncate', alignment=[0.0])": 1,
    "fn.tensor_resize(images, scales=[0.55, 1.37], axis_names='HW', size_rounding='ceil')": 1,
    "fn.tensor_resize(images, sizes=[33, 41, 3], subpixel_scale=False)": 1,
}
CLOSE |= {
    f"fn.experimental.warp_perspective(images, matrix={HOMOGRAPHY}, {options})": 1
    for options in (
        "size=(80, 200), fill_value=[10, 20, 30]",
        "border_mode='reflect', pixel_origin='center'",
        "border_mode='wrap', inverse_map=False",
        "border_mode='reflect_101', interp_type=types.INTERP_CUBIC",
    )
}
NEAREST = [
    f"fn.rotate(images, angle=17, {NN})",
    f"fn.warp_affine(images, matrix={AFFINE}, fill_value=0, {NN})",
    f"fn.experimental.warp_perspective(images, matrix={HOMOGRAPHY}, {NN})",
    "fn.sphere(images)",
    "fn.water(images)",
]


@pytest.fixture(scope="module")
def inputs(data):
    paths = sorted((data / "imagenet").glob("*/*"))[:3]
    images = [np.array(Image.open(path).convert("RGB").reduce(3)) for path in paths]
    stacks = [np.stack([image[n : n + 41, 2 * n : 2 * n + 56] for n in range(6)]) for image in images]
    return {
        "images": (images, "HWC"),
        "greys": ([image[..., :1].copy() for image in images], "HWC"),
        "broadcast": ([np.uint8(np.array(Image.fromarray(i).convert("YCbCr")) * 0.86 + 17) for i in images], "HWC"),
        "floats": ([image / np.float32(255) for image in images], "HWC"),
        "clips": (stacks, "FHWC"),
        "volumes": (stacks, "DHWC"),
    }


def differences(expression, inputs, part=...):
    ((name, (samples, layout)),) = [item for item in inputs.items() if f"({item[0]}" in expression]

    def graph(library, node):
        return eval(
            expression, {"fn": library.fn, "types": library.types, "np": np, "auto_aug": library.auto_aug, name: node}
        )

    @dali.pipeline_def(batch_size=len(samples), num_threads=1, device_id=None)
    def peer():
        return graph(dali, dali.fn.external_source(lambda: samples, layout=layout))

    ours = run_on(lambda node: graph(pipeflow, node), samples, layout=layout)
    theirs = [np.array(sample) for sample in peer().run()[0]]
    assert [(a.dtype, a.shape) for a in ours] == [(a.dtype, a.shape) for a in theirs]
    found = np.concatenate([abs(a.astype(float) - b)[part].ravel() for a, b in zip(ours, theirs, strict=True)])
    print(f"max {found.max():.3g}, mean {found.mean():.3g}: {expression}")
    return found


@pytest.mark.parametrize("expression", CLOSE)
def test_values(inputs, expression):
    assert differences(expression, inputs).max() <= CLOSE[expression]


@pytest.mark.parametrize("expression", NEAREST)
def test_nearest_differs_only_at_near_ties(inputs, expression):
    assert np.mean(differences(expression, inputs) > 0) < 0.01


MEMBERS = "shear_x shear_y translate_x translate_y_no_shape rotate brightness contrast color sharpness posterize"


@pytest.mark.parametrize("sign", [0, 1])
@pytest.mark.parametrize(
    "member", [*MEMBERS.split(), "solarize", "solarize_add", "invert", "equalize", "auto_contrast"]
)
def test_policy_members(inputs, member, sign):
    strength = f"auto_aug.core.signed_bin(2, types.Constant(np.int32({sign}), device='cpu'))"
    call = f"(images, magnitude_bin={strength}, num_magnitude_bins=11, shape=types.Constant(np.int32([90, 120, 3])))"
    part = np.s_[1:-1, 1:-1] if member == "sharpness" else ...  # like Pillow, ours leaves the edge alone
    assert differences(f"auto_aug.augmentations.{member}{call}", inputs, part).max() <= 1


@pytest.mark.parametrize("use_shape", [False, True])
def test_suites_and_policies_have_dalis_members(use_shape):
    def described(library):
        aug = library.auto_aug
        policies = [
            getattr(aug.auto_augment, f"get_{n}_policy")(use_shape) for n in ("image_net", "svhn", "reduced_cifar10")
        ]
        suites = aug.rand_augment.get_rand_augment_suite, aug.trivial_augment.get_trivial_augment_wide_suite
        steps = [[(x.name, *rest) for x, *rest in steps] for policy in policies for steps in policy.sub_policies]
        members = [x for suite in suites for x in suite(use_shape)] + [policies[0].augmentations["translate_y"]]
        return steps, [(x.name, x.mag_range, x.randomly_negate) for x in members]

    assert described(pipeflow) == described(dali)
