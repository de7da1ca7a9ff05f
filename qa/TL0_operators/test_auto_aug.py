"""The policies' members against Pillow, and their choices by distribution."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from pipeflow.auto_aug.core import Policy, augmentation, signed_bin

from pipeflow import GraphError, fn, types
from pipeflow.auto_aug import augmentations as a
from pipeflow.auto_aug import auto_augment, rand_augment, trivial_augment
from qa.support.conformance import assert_same, picture, run_on

IMAGE = picture(40, 50, noise=10) // 2 + 40
ZEROS = [np.int32(0)] * 3000


def affine(*matrix):
    return lambda image: image.transform(image.size, Image.AFFINE, matrix, fillcolor=(128,) * 3)


# What bin 2 of 4 gives, with a minus where there is a sign, and how many levels Pillow's rounding may differ by.
PILLOW = {
    a.shear_x: (affine(1, 0.2, 0, 0, 1, 0), 0),
    a.translate_y: (affine(1, 0, 0, 0, 1, 40 * 2 / 3), 0),
    a.brightness: (lambda image: ImageEnhance.Brightness(image).enhance(0.4), 1),
    a.contrast: (lambda image: ImageEnhance.Contrast(image).enhance(0.4), 1),
    a.color: (lambda image: ImageEnhance.Color(image).enhance(0.4), 1),
    a.sharpness: (lambda image: ImageEnhance.Sharpness(image).enhance(0.4), 1),
    a.posterize: (lambda image: ImageOps.posterize(image, 3), 0),
    a.solarize: (lambda image: ImageOps.solarize(image, 256 / 3), 0),
    a.solarize_add: (lambda image: image.point(lambda level: level + 73 * (level < 128)), 0),
    a.invert: (ImageOps.invert, 0),
    a.auto_contrast: (ImageOps.autocontrast, 1),
}


@pytest.mark.parametrize("member", PILLOW, ids=lambda member: member.name)
def test_member(member):
    options = {"num_magnitude_bins": 4, "shape": IMAGE.shape, "interp_type": types.INTERP_NN}
    (actual,) = run_on(lambda x: member(x, magnitude_bin=signed_bin(2, 1), **options), [IMAGE])
    pillow, tolerance = PILLOW[member]
    rows = np.arange(40) % 5 != 2  # in those, the shear lands exactly between two pixels
    assert_same([actual[rows]], [np.array(pillow(Image.fromarray(IMAGE)))[rows]], tolerance)


def appending(digit, **settings):
    """Notes its digit and its parameter in a number."""
    member = augmentation(lambda data, bin: data * 100 + 10 * digit + bin, mag_range=(0, 4), mag_to_param=np.int32)
    return member.augmentation(name=str(digit), **settings)


def shares(graph):
    values, counts = np.unique(run_on(graph, ZEROS), return_counts=True)
    return dict(zip(values.tolist(), counts / len(ZEROS), strict=True))


def test_rand_augment_draws_each_step_and_sign_by_itself():
    suite = [appending(1), appending(5, randomly_negate=True)]
    steps = {13: 0.5, 53: 0.25, 47: 0.25}
    expected = {100 * first + second: p * q for first, p in steps.items() for second, q in steps.items()}
    assert shares(lambda x: rand_augment.apply_rand_augment(suite, x, 2, 3, 5, seed=1)) == pytest.approx(
        expected, abs=0.025
    )


def test_trivial_augment_draws_the_strength():
    expected = {10 * digit + bin: 0.1 for digit in (1, 2) for bin in range(5)}
    actual = shares(lambda x: trivial_augment.apply_trivial_augment([appending(1), appending(2)], x, 5, seed=1))
    assert actual == pytest.approx(expected, abs=0.02)


def test_auto_augment_follows_its_policy():
    one, two = appending(1), appending(2)
    policy = Policy("test", 5, [[(one, 0.8, 1), (two, 0.5, 2)], [(two, 1, 4)]])
    expected = {1122: 0.2, 11: 0.2, 22: 0.05, 0: 0.05, 24: 0.5}
    assert shares(lambda x: auto_augment.apply_auto_augment(policy, x, seed=1)) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(
    "policy",
    [
        lambda x: rand_augment.rand_augment(x, 2, 20, shape=(40, 50), monotonic_mag=False),
        lambda x: trivial_augment.trivial_augment_wide(x, excluded=["identity"]),
        lambda x: auto_augment.auto_augment(x, "reduced_cifar10", max_translate_abs=9),
    ],
)
def test_a_clips_frames_get_what_a_still_would(policy):
    stills = run_on(policy, [IMAGE] * 40, layout="HWC")
    assert len({still.tobytes() for still in stills}) > 10  # the policy does something
    assert_same(run_on(policy, [np.stack([IMAGE] * 2)] * 40, layout="FHWC"), [np.stack([x, x]) for x in stills])


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (lambda x: rand_augment.rand_augment(x, 2, 31), r"rand_augment \(.*test_auto_aug.py.*from 0 to 30"),
        (lambda x: rand_augment.rand_augment(x, 2, 9, excluded=["blur"]), "'blur' cannot be excluded"),
        (lambda x: rand_augment.rand_augment(x, 2, 9, max_translate_rel=0.1), "goes with shape"),
        (lambda x: rand_augment.apply_rand_augment([a.invert], x, 1, 0, colour=1), "'colour'"),
        (lambda x: auto_augment.auto_augment(fn.flip(x), "mnist"), "policy_name"),
    ],
)
def test_mistakes(graph, complaint):
    with pytest.raises(GraphError, match=complaint):
        run_on(graph, [IMAGE])
