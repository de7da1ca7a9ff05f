"""TrivialAugment (Müller and Hutter, 2021): one random augmentation of a random strength."""

from collections.abc import Sequence
from typing import Any

from pipeflow.custom import DataNode, calling
from pipeflow_operators.auto_aug import augmentations as a
from pipeflow_operators.auto_aug.core import Augmentation, draw_index
from pipeflow_operators.auto_aug.rand_augment import apply_rand_augment


def trivial_augment_wide(
    data: DataNode,
    num_magnitude_bins: int = 31,
    shape: Any = None,
    fill_value: Any = 128,
    interp_type: Any = None,
    max_translate_abs: Any = None,
    max_translate_rel: Any = None,
    seed: int | None = None,
    excluded: Sequence[str] | None = None,
) -> DataNode:
    """Use the paper's wide ranges, with translations of up to 32 pixels or the whole shape. See `rand_augment`."""
    with calling("trivial_augment_wide"):
        suite = a.without(
            get_trivial_augment_wide_suite(shape is not None, max_translate_abs, max_translate_rel), excluded
        )
        options = a.options_of(shape, fill_value, interp_type, suite)
        return apply_trivial_augment(suite, data, num_magnitude_bins, seed, **options)


def apply_trivial_augment(
    augmentations: Sequence[Augmentation],
    data: DataNode,
    num_magnitude_bins: int = 31,
    seed: int | None = None,
    **options: Any,
) -> DataNode:
    """`trivial_augment_wide` over your own list."""
    with calling("apply_trivial_augment"):
        strength = draw_index(num_magnitude_bins, seed, "strength")
        return apply_rand_augment(augmentations, data, 1, strength, num_magnitude_bins, seed, **options)


def get_trivial_augment_wide_suite(
    use_shape: bool = False, max_translate_abs: Any = None, max_translate_rel: Any = None
) -> list[Augmentation]:
    return [
        *a.translations(use_shape, max_translate_abs, max_translate_rel, (32, 1.0)),
        *(shear.augmentation(mag_range=(0, 0.99)) for shear in (a.shear_x, a.shear_y)),
        a.rotate.augmentation(mag_range=(0, 135)),
        *(tone.augmentation(mag_range=(0.01, 0.99)) for tone in (a.brightness, a.contrast, a.color, a.sharpness)),
        a.posterize.augmentation(mag_range=(8, 2)),
        *(a.solarize, a.equalize, a.auto_contrast, a.identity),
    ]
