"""Conversions between the usual ways to write a box."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    ArrayOperator,
    Context,
    DataNode,
    DeviceName,
    Extents,
    Node,
    Numbers,
    PerSample,
    Ragged,
    Spec,
    emit,
    operator,
    positive,
)
from pipeflow.types import Array
from pipeflow_operators.arguments import one_of

# By format: how its two numbers along an axis follow from the start and the end.
_FORMATS = {"xyxy": ((1, 0), (0, 1)), "xywh": ((1, 0), (-1, 1)), "cxcywh": ((0.5, 0.5), (-1, 1))}


@dataclass(frozen=True)
class ConvertBoxes(ArrayOperator):
    source: str
    target: str
    rules: ClassVar[dict[str, Argument]] = dict.fromkeys(("to_pixels", "to_fractions"), positive(None))

    def infer(self, *inputs: Spec) -> Spec:
        if not inputs[0].ndim:
            raise ValueError("boxes must have 4 values along their last axis, not be a scalar")
        return Spec(np.dtype(np.float32), inputs[0].ndim, inputs[0].layout)

    def known_shape(self, node: Node, index: int) -> Extents:
        return node.inputs[0].extents

    def compute(self, xp: Any, ctx: Context, boxes: Ragged, **sizes: Array) -> Ragged:
        widths = boxes.shapes[:, -1]
        ctx.require((widths == 4) | (boxes.sizes == 0), lambda i: f"a box has 4 values, not {widths[i]}")
        scale = np.ones((ctx.size, 2))
        for name, size in sizes.items():
            if size.shape[1] > 3:
                raise ValueError(f"{name} must be a height and a width, or an HWC shape, not {size[0].tolist()}")
            if size.shape[1] == 3 and (planar := (size[:, 0] <= 4) & (size[:, 2] > 4)).any():
                shape = size[planar][0].astype(int).tolist()
                raise ValueError(f"{name} must be a height and a width, or an HWC shape, but {shape} is CHW")
            scale *= size[:, 1::-1] ** (1 if name == "to_pixels" else -1)
        output = ctx.allocate(boxes.shapes, np.float32)
        if boxes.data.size:
            matrix = (np.array(_FORMATS[self.target]) @ np.linalg.inv(_FORMATS[self.source])).tolist()
            given, written = boxes.data.reshape(-1, 2, 2).astype(np.float32), output.data.reshape(-1, 2, 2)
            factors = scale.astype(np.float32).repeat(boxes.sizes // 4, axis=0)
            factors = factors if xp is np else ctx.gpu.upload(factors.ravel()).reshape(-1, 2)
            for n, (first, second) in enumerate(matrix):
                written[:, n] = (first * given[:, 0] + second * given[:, 1]) * factors
        return output


@operator(gpu=True)
def box_convert(
    boxes: DataNode,
    /,
    *,
    in_fmt: str,
    out_fmt: str,
    to_pixels: PerSample[Numbers] | None = None,
    to_fractions: PerSample[Numbers] | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Write boxes in another format, as float32. The formats have torchvision's names.

    >>> fn.box_convert(boxes, in_fmt="xyxy", out_fmt="cxcywh")
    >>> fn.box_convert(boxes, in_fmt="xyxy", out_fmt="xywh", to_pixels=images.shape().cpu())

    Args:
        in_fmt: "xyxy" for two corners, "xywh" for the top left corner and the size, as in COCO, or "cxcywh" for the
            centre and the size, as in YOLO.
        out_fmt: Likewise.
        to_pixels: The image's (height, width) or HWC shape, if the boxes are fractions of it and should be pixels.
        to_fractions: The same, for the other way.
    """
    primitive = ConvertBoxes(one_of("in_fmt", in_fmt, _FORMATS), one_of("out_fmt", out_fmt, _FORMATS))
    return emit(primitive, boxes, to_pixels=to_pixels, to_fractions=to_fractions, device=device, name=name)
