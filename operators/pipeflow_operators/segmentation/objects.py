"""The box of a random object in a mask."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    between,
    emit_all,
    operator,
)
from pipeflow.types import Array
from pipeflow_operators.segmentation import blobs

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True)
class RandomObjectBox(Operator):
    format: str
    ignore_class: bool
    largest: int | None
    output_class: bool
    rules: ClassVar = {
        "foreground_prob": between(0, 1),
        "background": between(-(2**31), 2**31 - 1),
        "threshold": Argument(None),
    }
    ragged_arguments: ClassVar = ("classes", "class_weights")

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if inputs[0].dtype.kind == "f" or inputs[0].ndim == 0:
            raise ValueError(f"a mask must be a tensor of integer labels, not {inputs[0]}")
        corner, label = Spec(np.dtype(np.int32), 1), Spec(np.dtype(np.int32), 0)
        return (corner,) * (1 if self.format == "box" else 2) + (label,) * self.output_class

    def known_shape(self, node: Node, index: int) -> tuple[int, ...]:
        return (node.inputs[0].spec.ndim * (2 if self.format == "box" else 1),) * node.specs[index].ndim

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        blobs.prepare(node.inputs[0].spec.dtype)

    def run_cpu(
        self,
        ctx: Context,
        masks: Ragged,
        foreground_prob: Array,
        threshold: Array,
        background: Array | None = None,
        **lists: Ragged,
    ) -> tuple[Ragged, ...]:
        _check_threshold(threshold.shape[1], masks.shapes.shape[1])
        draws, labels = ctx.uniform(3), np.zeros(ctx.size, np.int32)
        boxes = np.stack([masks.shapes * 0, masks.shapes], axis=1).astype(np.int32)

        def choose(i: int) -> None:
            given = {name: batch[i].ravel() for name, batch in lists.items()}
            labels[i], weights = _classes(None if background is None else int(background[i]), **given)
            if draws[i, 0] < foreground_prob[i] and masks[i].size:
                values, found = blobs.find_blobs(masks[i])
                sides = found[:, 1] - found[:, 0]
                eligible = np.flatnonzero((values != labels[i]) & (sides >= threshold[i]).all(axis=1))
                if not self.ignore_class:
                    eligible = eligible[_of_one_class(values[eligible], weights, draws[i, 1])]
                if self.largest:
                    eligible = eligible[np.argsort(-sides[eligible].prod(axis=1), kind="stable")[: self.largest]]
                if len(eligible):
                    chosen = eligible[int(draws[i, 2] * len(eligible))]
                    boxes[i], labels[i] = found[chosen], values[chosen]

        ctx.map(choose)
        if self.format == "anchor_shape":
            boxes[:, 1] -= boxes[:, 0]
        outputs = [boxes.reshape(ctx.size, -1)] if self.format == "box" else [boxes[:, 0], boxes[:, 1]]
        return tuple(map(Ragged.dense, outputs + [labels] * self.output_class))


def _classes(
    background: int | None, classes: Array | None = None, class_weights: Array | None = None
) -> tuple[int, dict[int, float] | None]:
    """The background's label, and each class's weight unless all others are classes and weigh the same."""
    if classes is None:
        background = background or 0
        if class_weights is None:
            return background, None
        first = int(background == 0)
        candidates = np.arange(first, first + len(class_weights) + 1)
        classes = candidates[candidates != background][: len(class_weights)]
    elif background is None:
        background = int(classes.min()) - 1 if 0 in classes else 0
    weights = np.ones(len(classes)) if class_weights is None else class_weights
    if background in classes or len(set(classes.tolist())) < len(classes):
        raise ValueError(f"classes must differ from each other and from the background, {background}: {classes}")
    if len(weights) != len(classes) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weights must be {len(classes)} numbers, none negative, not {weights}")
    return background, dict(zip(classes.tolist(), weights.tolist(), strict=True))


def _of_one_class(values: Array, weights: dict[int, float] | None, draw: float) -> Array:
    """Which values belong to a class that is drawn from those among them."""
    present = np.unique(values)
    edges = np.cumsum([1.0 if weights is None else weights.get(value, 0.0) for value in present.tolist()])
    if not edges.any():
        return np.zeros(len(values), bool)
    return np.asarray(values == present[np.searchsorted(edges / edges[-1], draw, "right")])


def _check_threshold(length: int, ndim: int) -> None:
    if length not in (1, ndim):
        raise ValueError(f"threshold takes 1 or {ndim} values, not {length}")


@operator(name="segmentation.random_object_bbox", hints=("cache_objects",))
def random_object_bbox(
    masks: DataNode,
    /,
    *,
    format: Literal["anchor_shape", "start_end", "box"] = "anchor_shape",
    foreground_prob: PerSample[float] = 1.0,
    background: PerSample[int] | None = None,
    classes: PerSample[Numbers] | None = None,
    class_weights: PerSample[Numbers] | None = None,
    ignore_class: bool = False,
    threshold: PerSample[Numbers] = 0,
    k_largest: int | None = None,
    output_class: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode | tuple[DataNode, ...]:
    """Draw a class and then one of its objects, and give its box as int32. With no object, the box is the whole mask.

    An object is a region of one label whose pixels are joined by their faces, in any number of dimensions.

    >>> fn.segmentation.random_object_bbox(masks, foreground_prob=0.8, classes=(1, 2), k_largest=2, output_class=True)

    Args:
        format: Two outputs, the start and the size ("anchor_shape") or the end ("start_end"), or start and end in one.
        foreground_prob: The chance of looking for an object at all.
        background: The label that is no object. By default 0, or if that is in `classes`, one below them all.
        classes: The labels to draw from. By default all but the background.
        class_weights: Their relative chances. Without `classes` they are for 1, 2, ..., or if the background is not 0,
            for the other labels from 0 up.
        ignore_class: Draw evenly from all objects, instead of drawing a class first.
        threshold: Pass over objects whose box is smaller than this along any axis. One value, or one for each axis.
        k_largest: Draw only from so many of the largest boxes.
        output_class: Give the object's label too, or the background's if there is none.
    """
    if format not in ("anchor_shape", "start_end", "box"):
        raise ValueError(f'format must be "anchor_shape", "start_end" or "box", not {format!r}')
    if k_largest is not None and (not isinstance(k_largest, int | np.integer) or k_largest < 1):
        raise ValueError(f"k_largest must be an integer of at least 1, not {k_largest!r}")
    lists = {key: v for key, v in {"classes": classes, "class_weights": class_weights}.items() if v is not None}
    if ignore_class and (lists or output_class):
        raise ValueError("ignore_class does not go with classes, class_weights or output_class")
    primitive = RandomObjectBox(format, ignore_class, k_largest, bool(output_class))
    numbers = {"foreground_prob": foreground_prob, "background": background, "threshold": threshold}
    outputs = emit_all(primitive, masks, device=device, name=name, seed=seed, **numbers, **lists)
    if not isinstance(threshold, DataNode):
        _check_threshold(np.size(threshold), masks.spec.ndim)
    if not any(isinstance(value, DataNode) for value in (background, *lists.values())):
        _classes(np.array(background).item(), **{key: np.array(value).ravel() for key, value in lists.items()})
    return outputs[0] if len(outputs) == 1 else outputs
