"""AutoAugment, RandAugment and TrivialAugment, with the operations and the magnitudes that their objects hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeflow.types import Array
from pipeflow_operators.auto_aug.layers import Choice, Layers, MoveLayer, apply_layers
from pipeflow_operators.auto_aug.timm_augment import AMOUNTS, Strength
from pipeflow_plugins.transforms.geometry import fill_of, taps
from pipeflow_plugins.transforms.known import converts, is_v2
from pipeflow_plugins.transforms.picture import Picture, Unknown

_NOTHING = Choice("identity", lambda signs, draws: 0)
_SIDE = 1 << 20  # of the image that torchvision is asked about, to tell its shares from its pixels
_SHIFTS = {"TranslateX": "x", "TranslateY": "y"}
_FACTORS = ("Brightness", "Color", "Contrast", "Sharpness")


def _augmented(picture: Picture, layers: Layers, move: MoveLayer) -> Picture:
    picture.require(np.uint8)
    picture = picture.settled()
    return replace(picture, node=apply_layers(picture.node, layers, move))


def _in_sequence(sub_policies: Sequence[Sequence[Choice]]) -> Layers:
    count = max(map(len, sub_policies))
    choices = [choice for steps in sub_policies for choice in [*steps, *[_NOTHING] * count][:count]]
    return Layers(choices, count, sequences=np.arange(len(choices)).reshape(-1, count).tolist())


def _timm_choice(op: Any) -> Choice:
    own = [type(op), getattr(op, "aug_fn", None), getattr(op, "level_fn", None) or type(op)]
    if any(getattr(part, "func", part).__module__ != "timm.data.auto_augment" for part in own):
        raise Unknown("with operations of its own")
    if op.name not in AMOUNTS:
        raise Unknown(f"with {op.name}")
    reach = op.hparams.get("translate_const", 250), op.hparams.get("translate_pct", 0.45)
    return Strength(op.magnitude, op.magnitude_std, op.magnitude_max or 10, *reach).choice(op.name, op.prob)


def _timm_move(ops: Sequence[Any], picture: Picture) -> MoveLayer:
    picture.require(tensor=False)
    if any(op.kwargs != ops[0].kwargs for op in ops):
        raise Unknown("with operations that differ in fill or interpolation")
    return MoveLayer(fill_of(ops[0].kwargs["fillcolor"], picture), taps(ops[0].kwargs["resample"], picture), False)


@converts("timm.RandAugment")
def timm_rand_augment(step: Any, picture: Picture) -> Picture:
    layers = Layers([_timm_choice(op) for op in step.ops], step.num_layers, step.choice_weights)
    return _augmented(picture, layers, _timm_move(step.ops, picture))


@converts("timm.AutoAugment")
def timm_auto_augment(step: Any, picture: Picture) -> Picture:
    layers = _in_sequence([[_timm_choice(op) for op in steps] for steps in step.policy])
    return _augmented(picture, layers, _timm_move([op for steps in step.policy for op in steps], picture))


def _space(step: Any, bins: int, *sizes: Any) -> dict[str, tuple[Array, bool]]:
    """By operation: its magnitude in each bin, and whether that takes a random sign."""
    if is_v2(step):
        space = {name: (of(bins, _SIDE, _SIDE), signed) for name, (of, signed) in step._AUGMENTATION_SPACE.items()}
    else:
        space = step._augmentation_space(bins, *sizes)
    white = {"Solarize": 255 if is_v2(step) else 1}
    return {
        name: (np.resize(0 if values is None else values.tolist(), bins) * white.get(name, 1), signed)
        for name, (values, signed) in space.items()
    }


def _choice(name: str, magnitudes: Array, signed: bool, probability: float = 1.0) -> Choice:
    """One that draws from these magnitudes."""
    if name == "Identity":
        return _NOTHING
    if name not in AMOUNTS:
        raise Unknown(f"with {name}")
    operation, offset = AMOUNTS[name][0], float(name in _FACTORS)
    if name in _SHIFTS and magnitudes.max() > _SIDE / 1000:
        operation, magnitudes = f"slide_{_SHIFTS[name]}", magnitudes / _SIDE

    def amount(signs: Array, draws: Array) -> Any:
        return offset + magnitudes[(draws[:, 0] * len(magnitudes)).astype(np.int64)] * (signs if signed else 1)

    return Choice(operation, amount, probability)


def _move(step: Any, picture: Picture) -> MoveLayer:
    return MoveLayer(fill_of(step.fill, picture), taps(step.interpolation, picture), picture.is_tensor, True)


@converts("RandAugment")
def rand_augment(step: Any, picture: Picture) -> Picture:
    space = _space(step, step.num_magnitude_bins, (_SIDE, _SIDE))
    choices = [_choice(name, values[[step.magnitude]], signed) for name, (values, signed) in space.items()]
    return _augmented(picture, Layers(choices, step.num_ops), _move(step, picture))


@converts("TrivialAugmentWide")
def trivial_augment(step: Any, picture: Picture) -> Picture:
    choices = [_choice(name, *entry) for name, entry in _space(step, step.num_magnitude_bins).items()]
    return _augmented(picture, Layers(choices, 1), _move(step, picture))


@converts("AutoAugment")
def auto_augment(step: Any, picture: Picture) -> Picture:
    space = _space(step, 10, (_SIDE, _SIDE))
    sub_policies = [
        [_choice(name, space[name][0][[index or 0]], space[name][1], chance) for name, chance, index in steps]
        for steps in (step._policies if is_v2(step) else step.policies)
    ]
    return _augmented(picture, _in_sequence(sub_policies), _move(step, picture))
