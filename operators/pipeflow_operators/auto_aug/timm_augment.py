"""RandAugment as timm's policy strings, such as "rand-m9-mstd0.5-inc1", describe it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import DataNode, DeviceName, Numbers, operator
from pipeflow.types import Array, DALIInterpType
from pipeflow_operators.arguments import one_of
from pipeflow_operators.auto_aug.layers import Choice, Layers, MoveLayer, apply_layers
from pipeflow_operators.image.checks import with_channels_last
from pipeflow_operators.image.geometry.class_ids import holds_ids

_TAPS = {types.INTERP_NN: (1,), types.INTERP_LINEAR: (2,), types.INTERP_CUBIC: (4,), None: (2, 4)}
_ENHANCEMENTS = ("Color", "Contrast", "Brightness", "Sharpness")
# By timm's name: the operation, and its amount at a level from 0 to 1 with a random sign.
AMOUNTS: dict[str, tuple[str, Callable[[Array, Array], Any]]] = {
    "AutoContrast": ("auto_contrast", lambda level, sign: 0),
    "Equalize": ("equalize", lambda level, sign: 0),
    "Invert": ("solarize", lambda level, sign: 0),
    "Rotate": ("rotate", lambda level, sign: 30 * level * sign),
    "Posterize": ("posterize", lambda level, sign: np.floor(4 * level)),
    "PosterizeIncreasing": ("posterize", lambda level, sign: 4 - np.floor(4 * level)),
    "PosterizeOriginal": ("posterize", lambda level, sign: 4 + np.floor(4 * level)),
    "Solarize": ("solarize", lambda level, sign: np.floor(256 * level)),
    "SolarizeIncreasing": ("solarize", lambda level, sign: 256 - np.floor(256 * level)),
    "SolarizeAdd": ("solarize_add", lambda level, sign: np.minimum(np.floor(110 * level), 128)),
    **{name: (name.lower(), lambda level, sign: 0.1 + 1.8 * level) for name in _ENHANCEMENTS},
    **{
        f"{name}Increasing": (name.lower(), lambda level, sign: np.maximum(1 + 0.9 * level * sign, 0.1))
        for name in _ENHANCEMENTS
    },
    **{f"Shear{axis}": (f"shear_{axis.lower()}", lambda level, sign: 0.3 * level * sign) for axis in "XY"},
    **{f"Translate{axis}": (f"shift_{axis.lower()}", lambda level, sign: level * sign) for axis in "XY"},
    **{f"Translate{axis}Rel": (f"slide_{axis.lower()}", lambda level, sign: level * sign) for axis in "XY"},
    "Desaturate": ("color", lambda level, sign: 0.5 - 0.5 * np.minimum(level, 1)),
    "GaussianBlur": ("blur", lambda level, sign: 0.1 + 1.9 * np.minimum(level, 1)),
}
_PLAIN = "AutoContrast Equalize Invert Rotate SolarizeAdd ShearX ShearY TranslateXRel TranslateYRel".split()  # noqa: SIM905
_GRADED = ("Posterize", "Solarize", *_ENHANCEMENTS)
# The sets that "t" names. All have the increasing variants, and those with unequal weights repeat no operation.
_SETS: dict[str, dict[str, float]] = {
    "3a": {"Solarize Desaturate GaussianBlur": 1},
    "3aw": {
        "Solarize Desaturate GaussianBlur": 6,
        "Rotate": 3,
        "ShearX ShearY": 2,
        "Posterize AutoContrast Color Sharpness Contrast Brightness Equalize Invert": 1,
    },
    "weights": {
        "Rotate": 3,
        "ShearX ShearY": 2,
        "TranslateXRel TranslateYRel": 1,
        "Color Sharpness AutoContrast": 0.25,
        "Solarize SolarizeAdd Contrast Brightness Equalize Posterize Invert": 0.05,
    },
}
_DEFAULTS = {"m": 10.0, "n": 2.0, "p": 0.5, "mstd": 0.0, "mmax": 10.0, "inc": 0.0}


@dataclass(frozen=True)
class Strength:
    """How strong an operation is, on timm's scale from 0 to 10."""

    magnitude: float
    spread: float = 0.0  # of a normal distribution around it. Infinity draws uniformly from 0 up to it
    limit: float = 10.0
    shift: float = 250.0  # the longest translation in pixels
    slide: float = 0.45  # and as a share of the image

    def choice(self, name: str, probability: float) -> Choice:
        operation, amount = AMOUNTS[name]
        unit = {"shift": self.shift, "slide": self.slide}.get(operation[:5], 1)
        return Choice(operation, lambda signs, draws: unit * amount(self._levels(draws), signs), probability)

    def _levels(self, draws: Array) -> Array:
        if math.isinf(self.spread):
            drawn = self.magnitude * draws[:, 0]
        else:  # Box and Muller
            drawn = self.magnitude + self.spread * np.sqrt(-2 * np.log1p(-draws[:, 0])) * np.cos(
                2 * np.pi * draws[:, 1]
            )
        return np.asarray(drawn.clip(0, self.limit) / 10)


def parse(policy: str) -> Layers:
    kind, *parts = str(policy).split("-")
    if kind != "rand":
        raise ValueError(f'policy must begin with "rand", as "rand-m9-mstd0.5-inc1" does, not {policy!r}')
    given, chosen = dict(_DEFAULTS), None
    for part in parts:
        if part[:1] == "t" and part[1:] in _SETS:
            chosen = {name: weight for names, weight in _SETS[part[1:]].items() for name in names.split()}
        elif match := re.fullmatch(r"(n|mmax|inc)(\d+)|(m|mstd|p)(\d+\.?\d*)", part):
            given[match[1] or match[3]] = float(match[2] or match[4])
        else:
            sets = ", ".join(f"t{name}" for name in _SETS)
            raise ValueError(f"{part!r} in {policy!r} is none of {sets}, nor {', '.join(_DEFAULTS)} with a number")
    suffix = "Increasing" if chosen or given["inc"] else ""
    chosen = chosen or dict.fromkeys([*_PLAIN, *_GRADED], 1)
    weights = list(chosen.values()) if len(set(chosen.values())) > 1 else None
    if given["p"] > 1 or (weights and given["n"] > len(weights)):
        raise ValueError(f"in {policy!r}, p must be at most 1, and n at most the size of a weighted set")
    strength = Strength(given["m"], math.inf if given["mstd"] > 100 else given["mstd"], given["mmax"] or 10)
    choices = [strength.choice(name + suffix * (name in _GRADED), given["p"]) for name in chosen]
    return Layers(choices, int(given["n"]), weights)


@operator(gpu=True)
def timm_augment(
    images: DataNode,
    /,
    *,
    policy: str = "rand-m9-mstd0.5-inc1",
    fill_value: Numbers = 128,
    interp_type: DALIInterpType | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
) -> DataNode:
    """Apply the RandAugment that one of timm's policy strings describes, to uint8 images or clips.

    >>> fn.timm_augment(images, policy="rand-m9-n3-mstd0.5-inc1", fill_value=(124, 116, 104))

    Args:
        policy: "rand" and any of these, joined by dashes: "m9", the magnitude from 0 to 10; "mstd0.5", its standard
            deviation, or above 100 to draw it uniformly; "mmax12", a higher limit for it; "n2", the number of
            operations; "p0.5", the chance of each; "inc1", so that a higher magnitude always changes more; and
            "t3a", "t3aw" or "tweights" for another set of operations.
        fill_value: What moves uncover, for all channels or for each. timm's recipes give the data set's mean.
        interp_type: INTERP_NN, INTERP_LINEAR or INTERP_CUBIC. By default each move draws one of the last two,
            except for class ids.
    """
    fill = np.array(() if isinstance(fill_value, DataNode) else fill_value, np.float64).ravel()
    if len(fill) not in (1, 3) or not ((fill >= 0) & (fill <= 255)).all():
        raise ValueError(f"fill_value must be 1 or 3 numbers from 0 to 255, not {fill_value!r}")
    if interp_type is None and holds_ids(images):
        interp_type = types.INTERP_NN
    move = MoveLayer(tuple(fill.tolist()), _TAPS[one_of("interp_type", interp_type, _TAPS)], rounds=False)
    images = images if device is None else images.to(device)
    return with_channels_last(images, lambda images: apply_layers(images, parse(policy), move, seed))
