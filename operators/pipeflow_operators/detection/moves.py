"""What happens to boxes when their image is flipped, pasted or rotated."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    between,
    emit,
    emit_all,
    operator,
)
from pipeflow.types import Array
from pipeflow_operators.coordinates import affine
from pipeflow_operators.coordinates.points import VectorMap, as_float32
from pipeflow_operators.detection.boxes import BoxLayout, box_specs, clipped, enclosing, fraction, kept, owners
from pipeflow_operators.image.warps import matrices
from pipeflow_operators.image.warps.base import size_rule, whole_size

_GROWTH = {"fixed": 0.0, "halfway": 0.5, "expand": 1.0}


@dataclass(frozen=True)
class BoxMap(VectorMap):
    ltrb: bool

    def stretched(self, ctx: Context, boxes: Ragged, gain: Array, offset: Array) -> Ragged:
        """Each (x, y) becomes `(x, y) * gain + offset`. Where the gain is negative, the far side becomes the near."""
        along, across = affine.diagonal(np.maximum(gain, 0)), affine.diagonal(np.minimum(gain, 0))
        shift = offset[..., None]
        if self.ltrb:
            matrices = np.block([[along, across, shift], [across, along, shift]])
        else:
            matrices = np.block([[along + across, across, shift], [0 * along, along - across, 0 * shift]])
        sizes = boxes.sizes
        whole = (sizes % 4 == 0) & ((boxes.shapes[:, -1] == 4) | (boxes.shapes.shape[1] == 1) | (sizes == 0))
        ctx.require(whole, lambda i: f"a box has 4 values, but the shape is {boxes.shapes[i]}")
        rows = replace(boxes, shapes=np.column_stack([sizes // 4, np.full(ctx.size, 4)]))
        return replace(self.mapped(ctx, rows, matrices), shapes=boxes.shapes)


class BoxFlip(BoxMap):
    rules: ClassVar = {"horizontal": Argument(), "vertical": Argument()}

    def compute(self, ctx: Context, boxes: Ragged, horizontal: Array, vertical: Array) -> Ragged:
        flipped = np.stack([horizontal, vertical], axis=1) != 0
        return self.stretched(ctx, boxes, 1 - 2.0 * flipped, 1.0 * flipped)


class BoxPaste(BoxMap):
    rules: ClassVar = {"ratio": between(1, 2**31), "paste_x": between(0, 1), "paste_y": between(0, 1)}

    def compute(self, ctx: Context, boxes: Ragged, ratio: Array, paste_x: Array, paste_y: Array) -> Ragged:
        gain = np.stack([1 / ratio] * 2, axis=1)
        return self.stretched(ctx, boxes, gain, np.stack([paste_x, paste_y], axis=1) * (1 - gain))


@dataclass(frozen=True)
class BoxRotate(Operator):
    layout: BoxLayout
    normalized: bool
    axes: tuple[int, int]  # of the width and the height in `input_shape`
    keep_size: bool
    growth: float
    threshold: float
    rules: ClassVar = {"angle": Argument(), "input_shape": between(1, 2**31, width=None), "size": size_rule(2)}

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return box_specs(*inputs)

    def run_cpu(
        self, ctx: Context, boxes: Ragged, *labels: Ragged, angle: Array, input_shape: Array, size: Array | None = None
    ) -> tuple[Ragged, ...]:
        _check_shape(input_shape.shape[1], self.axes)
        corners, owner, extent = self.layout.read(ctx, boxes, *labels), owners(boxes), input_shape[:, self.axes]
        turn = affine.rotation(-angle[:, None], center=extent / 2)
        shape = extent[:, ::-1]
        canvas = whole_size(size, shape if self.keep_size else matrices.canvas(turn[..., :2], shape))[:, ::-1]
        turn[..., 2] += (canvas - extent) / 2
        corners = corners * extent[owner, None] if self.normalized else corners
        turned = enclosing(turn[owner], corners)
        sides, sideways = corners[:, 1] - corners[:, 0], abs(angle % 180 - 90) < 45
        excess = turned[:, 1] - turned[:, 0] - np.where(sideways[owner, None], sides[:, ::-1], sides)
        turned += (1 - self.growth) * np.stack([excess, -excess], axis=1) / 2
        moved, keep = clipped(turned, canvas[owner], self.threshold)
        moved = moved / canvas[owner, None] if self.normalized else moved
        return tuple(kept(ctx, self.layout, moved, keep | (self.threshold == 0), boxes, *labels))


def _check_shape(length: int, axes: tuple[int, int]) -> None:
    if length <= max(axes):
        raise ValueError(f"input_shape has {length} values, too few for shape_layout")


@operator(gpu=True)
def bb_flip(
    boxes: DataNode,
    /,
    *,
    horizontal: PerSample[int] = 1,
    vertical: PerSample[int] = 0,
    ltrb: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Mirror boxes, in fractions of their image, as `flip` with the same arguments mirrors the image.

    >>> fn.bb_flip(boxes, horizontal=1, vertical=1, ltrb=True)

    Args:
        ltrb: A box is (left, top, right, bottom). By default it is (left, top, width, height).
    """
    flips = {"horizontal": horizontal, "vertical": vertical}
    return emit(BoxFlip(bool(ltrb)), as_float32(boxes), device=device, name=name, **flips)


@operator(gpu=True)
def bbox_paste(
    boxes: DataNode,
    /,
    *,
    ratio: PerSample[float],
    paste_x: PerSample[float] = 0.5,
    paste_y: PerSample[float] = 0.5,
    ltrb: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Move boxes, in fractions of their image, as `paste` with the same arguments moves the image.

    >>> fn.bbox_paste(boxes, ratio=2.5, paste_x=0.1, ltrb=True)

    Args:
        ratio: The canvas's size over the image's, at least 1.
        paste_x: Where the image goes, from 0 at the left to 1 at the right. `paste_y` runs from the top.
        ltrb: A box is (left, top, right, bottom). By default it is (left, top, width, height).
    """
    place = {"ratio": ratio, "paste_x": paste_x, "paste_y": paste_y}
    return emit(BoxPaste(bool(ltrb)), as_float32(boxes), device=device, name=name, **place)


@operator
def bbox_rotate(
    boxes: DataNode,
    labels: DataNode | None = None,
    /,
    *,
    angle: PerSample[float],
    input_shape: PerSample[Numbers],
    shape_layout: str = "HW",
    bbox_layout: str = "xyXY",
    bbox_normalized: bool = True,
    keep_size: bool = False,
    size: PerSample[Numbers] | None = None,
    mode: Literal["expand", "halfway", "fixed"] = "expand",
    remove_threshold: float = 0.1,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode | tuple[DataNode, ...]:
    """Move boxes as `rotate` with the same `angle`, `keep_size` and `size` moves the image. Gives labels too, if any.

    >>> fn.bbox_rotate(boxes, box_labels, angle=20.0, input_shape=(48, 64), keep_size=True)

    Args:
        input_shape: The image's shape before it is rotated.
        shape_layout: Its axes, of which H and W are read.
        bbox_layout: "xyXY" for corners, or "xyWH" for a corner and a size.
        bbox_normalized: Boxes are in fractions of the image, and otherwise in pixels.
        mode: "expand" encloses the rotated box. "fixed" keeps its size, with the sides swapped if it turns by nearer
            90 degrees than 0. "halfway" is their mean.
        remove_threshold: Boxes are clipped, and dropped if less than this share of their area is left.
    """
    if mode not in _GROWTH:
        raise ValueError(f"mode must be one of {', '.join(_GROWTH)}, not {mode!r}")
    if not {"H", "W"} <= set(shape_layout):
        raise ValueError(f"shape_layout must have H and W, not {shape_layout!r}")
    size = None if isinstance(size, list | tuple) and not size else size
    if keep_size and size is not None:
        raise ValueError("give keep_size or size, not both")
    axes, threshold = (shape_layout.index("W"), shape_layout.index("H")), fraction("remove_threshold", remove_threshold)
    if not isinstance(input_shape, DataNode):
        _check_shape(np.size(input_shape), axes)
    primitive = BoxRotate(BoxLayout.of(bbox_layout), bbox_normalized, axes, keep_size, _GROWTH[mode], threshold)
    inputs = (boxes,) if labels is None else (boxes, labels)
    outputs = emit_all(primitive, *inputs, angle=angle, input_shape=input_shape, size=size, device=device, name=name)
    return outputs[0] if labels is None else outputs
