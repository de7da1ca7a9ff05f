"""Random colour changes in a random order."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Frames, Numbers, operator
from pipeflow.types import Array
from pipeflow_operators.arguments import number
from pipeflow_operators.image.checks import with_channels_last
from pipeflow_operators.image.colour.edits import Edit, Editing


class Group(NamedTuple):
    """With some probability all of these edits, in a random order, each with an amount from `low` to `high`."""

    probability: float
    edits: tuple[tuple[Edit, float, float], ...]

    @classmethod
    def of(cls, kind: Edit, amount: float, probability: float = 1.0) -> "Group":
        return cls(probability, ((kind, amount, amount),))

    def drawn(self, draws: Array) -> tuple[Array, Array]:
        """Kinds and amounts, from one draw for the whole and two for each edit."""
        kinds, low, high = np.array(self.edits).T
        order, shares = draws[:, 1::2].argsort(axis=1), draws[:, 2::2]
        return kinds[order] * (draws[:, :1] < self.probability), low[order] + shares * (high - low)[order]


@dataclass(frozen=True)
class ColorJitter(Editing):
    groups: tuple[Group, ...]

    def edits(self, ctx: Context, frames: Frames) -> tuple[Array, Array]:
        ends = np.cumsum([1 + 2 * len(group.edits) for group in self.groups])
        draws = np.split(ctx.uniform(ends[-1])[frames.sample], ends[:-1], axis=1)
        kinds, amounts = zip(*map(Group.drawn, self.groups, draws), strict=True)
        return np.hstack(kinds), np.hstack(amounts)


def jitter_group(
    probability: float, brightness: Numbers, contrast: Numbers, saturation: Numbers, hue: Numbers, turn: Edit = Edit.HUE
) -> Group:
    """What is left as it is takes no step."""
    factors = {Edit.BRIGHTNESS: brightness, Edit.CONTRAST: contrast, Edit.SATURATION: saturation}
    edits = [(kind, *_range(kind.name.lower(), given, 1, 0, np.inf)) for kind, given in factors.items()]
    edits = [edit for edit in edits if edit[1:] != (1, 1)]
    if (turns := _range("hue", hue, 0, -0.5, 0.5)) != (0, 0):
        edits.append((turn, *turns))
    return Group(probability, tuple(edits) or ((Edit.NONE, 0, 0),))


def chance(name: str, value: float) -> float:
    return number(name, value, lambda p: 0 <= p <= 1, "from 0 to 1")


def _range(name: str, given: Numbers, neutral: float, least: float, most: float) -> tuple[float, float]:
    ends = [number(name, end) for end in ([given] if isinstance(given, DataNode) else np.ravel(given))]
    if len(ends) == 1:
        ends = [max(neutral - ends[0], least), neutral + ends[0]]
    if len(ends) != 2 or not least <= ends[0] <= ends[1] <= most:
        raise ValueError(f"{name} must be a spread around {neutral}, or (low, high), from {least} to {most}: {given!r}")
    return ends[0], ends[1]


@operator(gpu=True)
def color_jitter(
    images: DataNode,
    /,
    *,
    brightness: Numbers = 0.0,
    contrast: Numbers = 0.0,
    saturation: Numbers = 0.0,
    hue: Numbers = 0.0,
    probability: float = 1.0,
    grayscale_probability: float = 0.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Change brightness, contrast, saturation and hue at random and in a random order, as torchvision does.

    Images are uint8, or float32 from 0 to 1. A clip's frames share their draws.

    >>> fn.color_jitter(images, brightness=0.4, contrast=0.4, saturation=(0.5, 1.2), hue=0.1)
    >>> fn.color_jitter(fn.crop_mirror_normalize(images, std=255), contrast=0.4, hue=0.5)
    >>> fn.color_jitter(clips, contrast=0.8, probability=0.8, grayscale_probability=0.3)

    Args:
        brightness: The range (low, high) of the factor for all values. One number x means from 1 - x to 1 + x.
        contrast: Likewise, for distances from the image's mean grey.
        saturation: Likewise, for distances from each pixel's own grey.
        hue: The range of the shift in HSV, in turns from -0.5 to 0.5. One number x means from -x to x.
        probability: The chance that a sample is changed in these ways.
        grayscale_probability: The chance that it is then made grey, whether it was changed or not.
    """
    groups = [jitter_group(chance("probability", probability), brightness, contrast, saturation, hue)]
    if chance("grayscale_probability", grayscale_probability):
        groups.append(Group.of(Edit.SATURATION, 0, grayscale_probability))
    return with_channels_last(images, partial(ColorJitter(tuple(groups)).emit, seed=seed, device=device, name=name))
