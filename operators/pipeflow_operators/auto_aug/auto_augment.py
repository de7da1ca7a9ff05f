"""AutoAugment (Cubuk et al., 2019): one of some learned pairs of augmentations."""

import functools
from typing import Any

from pipeflow.custom import DataNode, calling
from pipeflow.types import Constant
from pipeflow_operators.auto_aug import augmentations as a
from pipeflow_operators.auto_aug import learned
from pipeflow_operators.auto_aug.core import (
    Augmentation,
    Policy,
    check_options,
    draw_index,
    select,
    signed_bin,
    subseed,
)
from pipeflow_operators.random.distributions import coin_flip


def auto_augment(
    data: DataNode,
    policy_name: str = "image_net",
    shape: Any = None,
    fill_value: Any = 128,
    interp_type: Any = None,
    max_translate_abs: Any = None,
    max_translate_rel: Any = None,
    seed: int | None = None,
) -> DataNode:
    """Apply the policy "image_net", "reduced_image_net", "reduced_cifar10" or "svhn".

    Translations reach 250 pixels, or with `shape` the whole of it. See `rand_augment` for the other arguments.
    """
    with calling("auto_augment"):
        if policy_name not in learned.POLICIES:
            raise ValueError(f"policy_name must be one of {list(learned.POLICIES)}, not {policy_name!r}")
        policy = _learned(policy_name, shape is not None, max_translate_abs, max_translate_rel)
        options = a.options_of(shape, fill_value, interp_type, list(policy.augmentations.values()))
        return apply_auto_augment(policy, data, seed, **options)


def auto_augment_image_net(data: DataNode, *arguments: Any, **options: Any) -> DataNode:
    return auto_augment(data, "image_net", *arguments, **options)


def apply_auto_augment(policy: Policy, data: DataNode, seed: int | None = None, **options: Any) -> DataNode:
    """Apply your own policy. Each option goes to the augmentations that take it."""
    with calling("apply_auto_augment"):
        check_options(list(policy.augmentations.values()), options)
        chosen = draw_index(len(policy.sub_policies), seed)
        for stage in range(max(map(len, policy.sub_policies))):
            steps = [steps[stage] if stage < len(steps) else (a.identity, 0, 0) for steps in policy.sub_policies]
            members = list({id(member): member for member in (a.identity, *(step[0] for step in steps))}.values())
            numbers = [[id(member) for member in members].index(id(step[0])) for step in steps]
            chances, bins = [float(step[1]) for step in steps], [int(step[2] or 0) for step in steps]
            applied = coin_flip(probability=Constant(chances)[chosen], seed=subseed(seed, stage, "chance"))
            strength = signed_bin(Constant(bins)[chosen], seed=subseed(seed, stage, "sign"))
            settings = {"magnitude_bin": strength, "num_magnitude_bins": policy.num_magnitude_bins, **options}
            data = select(members, Constant(numbers)[chosen] * applied, data, **settings)
        return data


def _learned(
    name: str, use_shape: bool = False, max_translate_abs: Any = None, max_translate_rel: Any = None
) -> Policy:
    members = [
        *a.translations(use_shape, max_translate_abs, max_translate_rel, (250, 1.0)),
        *a.unsigned(a.brightness, a.contrast, a.color, a.sharpness),
        *(a.shear_x, a.shear_y, a.rotate, a.posterize, a.solarize.augmentation(mag_range=(0, 256)), a.solarize_add),
        *(a.invert, a.equalize, a.auto_contrast),
    ]
    by_name = {member.name: member for member in members}

    def step(member: str, chance: str, magnitude: str | None = None) -> tuple[Augmentation, float, int | None]:
        return by_name[member], float(chance), None if magnitude is None else int(magnitude)

    lines = learned.POLICIES[name].strip().splitlines()
    pairs = [pair for line in lines for pair in line.split(";")]
    return Policy(name, 11, [[step(*words.split()) for words in pair.split(",")] for pair in pairs])


get_image_net_policy = functools.partial(_learned, "image_net")
get_reduced_image_net_policy = functools.partial(_learned, "reduced_image_net")
get_reduced_cifar10_policy = functools.partial(_learned, "reduced_cifar10")
get_svhn_policy = functools.partial(_learned, "svhn")
