"""Policies as timm and torchvision define them, on Pillow's operations. All draws are one stage, and a layer a few."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, Fork, Frames, Operator, Ragged, Spec, add_node
from pipeflow.types import Array
from pipeflow_operators.image.colour.edits import Edit, Editing
from pipeflow_operators.image.effects.affine import Affine, about, turning
from pipeflow_operators.image.filters.histogram import autocontrast, equalize
from pipeflow_operators.image.filters.linear import gaussian_blur
from pipeflow_operators.image.filters.sharpness import sharpness

ROTATE, SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, SLIDE_X, SLIDE_Y = range(7)  # a shift is in pixels, and a slide a share

# By operation: the branch that does it, and its kind within that.
OPERATIONS = {
    "identity": ("keep", 0),
    "brightness": ("edit", Edit.BRIGHTNESS),
    "contrast": ("edit", Edit.CONTRAST),
    "color": ("edit", Edit.SATURATION),
    "solarize": ("edit", Edit.SOLARIZE),
    "solarize_add": ("edit", Edit.LIFT),
    "posterize": ("edit", Edit.POSTERIZE),
    "rotate": ("move", ROTATE),
    "shear_x": ("move", SHEAR_X),
    "shear_y": ("move", SHEAR_Y),
    "shift_x": ("move", SHIFT_X),
    "shift_y": ("move", SHIFT_Y),
    "slide_x": ("move", SLIDE_X),
    "slide_y": ("move", SLIDE_Y),
    **{name: (name, 0) for name in ("sharpness", "equalize", "auto_contrast", "blur")},
}


class Choice(NamedTuple):
    """An operation, and how its amount follows from `[N]` signs of 1 or -1 and `[N, 3]` uniform draws."""

    operation: str
    amount: Callable[[Array, Array], Any]
    probability: float = 1.0


@dataclass(frozen=True)
class Layers:
    """Each sample takes `count` of the choices in turn."""

    choices: Sequence[Choice]
    count: int
    weights: Sequence[float] | None = None  # with them, no choice is taken twice
    sequences: Sequence[Sequence[int]] | None = None  # take one of these lists of choices instead

    def picks(self, draws: Array) -> Array:
        """`[N, count]` choices, from as many draws."""
        if self.sequences is not None:
            return np.asarray(np.array(self.sequences)[(draws[:, 0] * len(self.sequences)).astype(np.int64)])
        if self.weights is None:
            return (draws * len(self.choices)).astype(np.int64)
        weights, picks = np.tile(np.array(self.weights, float), (len(draws), 1)), np.empty(draws.shape, np.int64)
        for layer in range(self.count):
            ends = weights.cumsum(axis=1)
            picks[:, layer] = (ends <= draws[:, layer, None] * ends[:, -1:]).sum(axis=1)
            weights[np.arange(len(draws)), picks[:, layer]] = 0
        return picks

    @property
    def branches(self) -> list[str]:
        return list(dict.fromkeys(["keep", *(OPERATIONS[choice.operation][0] for choice in self.choices)]))


@dataclass(frozen=True, eq=False)
class DrawLayers(Operator):
    """Gives each layer's branch, kind and amount."""

    layers: Layers

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(Spec(np.dtype(dtype), 0) for dtype in ("i8", "i8", "f8")) * self.layers.count

    def run_cpu(self, ctx: Context) -> tuple[Ragged, ...]:
        draws, names = ctx.uniform(6 * self.layers.count).reshape(ctx.size, -1, 6), self.layers.branches
        picks, signs = self.layers.picks(draws[..., 0]), np.where(draws[..., 1] < 0.5, -1.0, 1.0)
        branches, kinds, amounts = np.zeros_like(picks), np.zeros_like(picks), np.zeros(picks.shape)
        for pick in np.unique(picks).tolist():
            choice = self.layers.choices[pick]
            taken, (branch, kind) = (picks == pick) & (draws[..., 2] < choice.probability), OPERATIONS[choice.operation]
            branches[taken], kinds[taken] = names.index(branch), kind
            amounts[taken] = choice.amount(signs[taken], draws[taken, 3:])
        layers = zip(branches.T, kinds.T, amounts.T, strict=True)
        return tuple(Ragged.dense(values.copy()) for layer in layers for values in layer)


@dataclass(frozen=True)
class EditLayer(Editing):
    rules: ClassVar[dict[str, Argument]] = {"kind": Argument(), "amount": Argument()}

    def edits(self, ctx: Context, frames: Frames, kind: Array, amount: Array) -> tuple[Array, Array]:
        amount = np.where(kind == Edit.POSTERIZE, 2 ** (8 - amount.clip(0, 8)), amount)  # it is given in bits
        return kind[:, None], amount[:, None]


@dataclass(frozen=True)
class MoveLayer(Affine):
    whole_shifts: bool = False
    rules: ClassVar[dict[str, Argument]] = {"kind": Argument(), "amount": Argument()}

    def maps(self, ctx: Context, frames: Frames, draws: Array, kind: Array, amount: Array) -> tuple[Array, Array]:
        amounts, extents = (kind[:, None] == np.arange(7)) * amount[:, None], frames.size[:, ::-1]
        matrices = about(turning(amounts[:, ROTATE]), extents / 2, extents / 2)
        shifts = amounts[:, [SHIFT_X, SHIFT_Y]] + amounts[:, [SLIDE_X, SLIDE_Y]] * extents
        matrices[:, :, 2] += np.trunc(shifts) if self.whole_shifts else shifts
        matrices[:, [0, 1], [1, 0]] += amounts[:, [SHEAR_X, SHEAR_Y]]
        return frames.size, matrices


def apply_layers(images: DataNode, layers: Layers, move: MoveLayer, seed: int | None = None) -> DataNode:
    """Augment uint8 images or clips whose channels come last."""
    if images.spec.dtype != np.uint8:
        raise ValueError(f"the input must be uint8, not {images.spec.dtype}")
    if not layers.count:
        return images
    branches: dict[str, Callable[[DataNode, DataNode, DataNode], DataNode]] = {
        "keep": lambda images, kind, amount: images,
        "edit": lambda images, kind, amount: EditLayer().emit(images, kind=kind, amount=amount),
        "move": lambda images, kind, amount: move.emit(images, kind=kind, amount=amount),
        "sharpness": lambda images, kind, amount: sharpness(images, factor=amount),
        "equalize": lambda images, kind, amount: equalize(images, method="pillow"),
        "auto_contrast": lambda images, kind, amount: autocontrast(images),
        "blur": lambda images, kind, amount: gaussian_blur(images, sigma=amount),
    }
    drawn = add_node(DrawLayers(layers), (), "cpu", seed=seed)
    for branch, kind, amount in zip(drawn[::3], drawn[1::3], drawn[2::3], strict=True):
        fork = Fork("layer", branch, len(layers.branches))
        images = fork.merge(fork.trace([branches[name] for name in layers.branches], images, kind, amount))
    return images
