"""RandAugment (Cubuk et al., 2020): a few random augmentations of one strength."""

from collections.abc import Sequence
from typing import Any

from pipeflow.custom import DataNode, calling
from pipeflow_operators.auto_aug import augmentations as a
from pipeflow_operators.auto_aug.core import Augmentation, check_options, draw_index, select, signed_bin, subseed


def rand_augment(
    data: DataNode,
    n: int,
    m: Any,
    num_magnitude_bins: int = 31,
    shape: Any = None,
    fill_value: Any = 128,
    interp_type: Any = None,
    max_translate_abs: Any = None,
    max_translate_rel: Any = None,
    seed: int | None = None,
    monotonic_mag: bool = True,
    excluded: Sequence[str] | None = None,
) -> DataNode:
    """Apply `n` augmentations to each image or clip, drawn from 14, all at the strength `m`.

    Args:
        m: The magnitude bin, from 0 to `num_magnitude_bins - 1`.
        shape: The images' (height, width), perhaps as a node. It makes translations relative.
        fill_value: What geometric augmentations uncover. None repeats the edge.
        interp_type: Their interpolation, by default INTERP_LINEAR, or INTERP_NN for class ids.
        max_translate_abs: The longest translation in pixels, by default 100.
        max_translate_rel: With `shape`, the longest as a share of it, by default 100/224.
        monotonic_mag: A higher bin always changes more. False gives the paper's original ranges.
        excluded: The names of augmentations to leave out.
    """
    with calling("rand_augment"):
        make = get_rand_augment_suite if monotonic_mag else get_rand_augment_non_monotonic_suite
        suite = a.without(make(shape is not None, max_translate_abs, max_translate_rel), excluded)
        options = a.options_of(shape, fill_value, interp_type, suite)
        return apply_rand_augment(suite, data, n, m, num_magnitude_bins, seed, **options)


def apply_rand_augment(
    augmentations: Sequence[Augmentation],
    data: DataNode,
    n: int,
    m: Any,
    num_magnitude_bins: int = 31,
    seed: int | None = None,
    **options: Any,
) -> DataNode:
    """`rand_augment` over your own list. Each option goes to the augmentations that take it."""
    with calling("apply_rand_augment"):
        check_options(augmentations, options)
        if not isinstance(n, int) or n < 0:
            raise ValueError(f"n must be an integer of at least 0, not {n!r}")
        for step in range(n):
            chosen, strength = (
                draw_index(len(augmentations), seed, step),
                signed_bin(m, seed=subseed(seed, step, "sign")),
            )
            data = select(
                augmentations, chosen, data, magnitude_bin=strength, num_magnitude_bins=num_magnitude_bins, **options
            )
        return data


def get_rand_augment_suite(
    use_shape: bool = False, max_translate_abs: Any = None, max_translate_rel: Any = None
) -> list[Augmentation]:
    tones = [a.brightness, a.contrast, a.color, a.sharpness, a.posterize.augmentation(mag_range=(8, 4)), a.solarize]
    return _suite(tones, use_shape, max_translate_abs, max_translate_rel)


def get_rand_augment_non_monotonic_suite(
    use_shape: bool = False, max_translate_abs: Any = None, max_translate_rel: Any = None
) -> list[Augmentation]:
    tones = [*a.unsigned(a.brightness, a.contrast, a.color, a.sharpness), a.posterize]
    return _suite(
        [*tones, a.solarize.augmentation(mag_range=(0, 256))], use_shape, max_translate_abs, max_translate_rel
    )


def _suite(tones: list[Augmentation], use_shape: bool, pixels: Any, share: Any) -> list[Augmentation]:
    moves = [*a.translations(use_shape, pixels, share, (100, 100 / 224)), a.shear_x, a.shear_y, a.rotate]
    return [*moves, *tones, a.equalize, a.auto_contrast, a.identity]
