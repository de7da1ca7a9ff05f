"""Conversions between RGB, BGR, grey and YCbCr."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    GridKernel,
    GridOperator,
    ImageOperator,
    Matrix,
    Node,
    Pointwise,
    Ragged,
    Row,
    Spec,
    emit,
    grid_kernel,
    image_layout,
    operator,
    record,
)
from pipeflow.custom.kernels import converters
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.image.colour.base import LUMA

f32, u64 = np.float32, np.uint64

_PIXELS = record(source=np.int64, target=np.int64, height=np.int64, width=np.int64, weights=(f32, 3))
_STORE = converters(np.dtype(np.uint8))[1]
_RED, _, _BLUE = np.eye(3)
# BT.601 with headroom: luma spans 219 levels from 16, and chroma 224 around 128.
_YCBCR = np.array([219 * LUMA, 112 * (_BLUE - LUMA) / (1 - LUMA[2]), 112 * (_RED - LUMA) / (1 - LUMA[0])]) / 255
# By colour space: the matrix and offset that make it from RGB, and the matrix back once the offset is taken off.
_SPACES = {
    types.RGB: (np.eye(3), np.zeros(3), np.eye(3)),
    types.BGR: (np.eye(3)[::-1], np.zeros(3), np.eye(3)[::-1]),
    types.GRAY: (LUMA[None], np.zeros(1), np.ones((3, 1))),
    types.YCbCr: (_YCBCR, np.array([16, 128, 128]), np.linalg.inv(_YCBCR)),
}


@dataclass(frozen=True)
class Convert(Pointwise):
    source: DALIImageType
    target: DALIImageType
    affine: ClassVar[bool] = False

    def infer(self, *inputs: Spec) -> Spec:
        spec, layout = inputs[0], image_layout(inputs[0])
        if spec.dtype != np.uint8 and (
            spec.dtype not in ("u2", "f2", "f4") or types.YCbCr in (self.source, self.target)
        ):
            raise ValueError(f"it takes uint8 images, or without YCbCr also uint16 and floats, not {spec.dtype}")
        return spec if "C" in layout else Spec(spec.dtype, spec.ndim + 1, f"{layout}C")

    def plan(self, ctx: Context, channels: Array) -> Matrix:
        (_, taken_off, to_rgb), (from_rgb, added, _) = _SPACES[self.source], _SPACES[self.target]
        matrix = from_rgb @ to_rgb
        return Matrix(matrix, added - matrix @ taken_off)


@grid_kernel(_PIXELS, np.uint8, np.uint8, block=(1, 128))
def _to_grey(row: Row, y: int, x: int, source: Array, target: Array) -> None:
    at, (first, second, third) = row.source + 3 * x, (row.weights[0], row.weights[1], row.weights[2])
    luma = first * f32(source[u64(at)]) + (second * f32(source[u64(at + 1)]) + third * f32(source[u64(at + 2)]))
    target[u64(row.target + x)] = _STORE(luma)


@dataclass(frozen=True)
class ToGrey(GridOperator):
    """Straight from bytes to bytes, for images that no stage is making, and so with nothing to fuse with."""

    source: DALIImageType

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_to_grey]

    def compute(self, ctx: Context, images: Ragged) -> Ragged:
        channels = images.shapes[:, 2]
        ctx.require(channels == 3, lambda i: f"the image must have 3 channels, not {channels[i]}")
        output, rows = ctx.allocate(images.shapes // (1, 1, 3), np.uint8), np.empty(ctx.size, _PIXELS)
        rows["source"], rows["target"], rows["height"], rows["width"] = images.offsets, output.offsets, 1, output.sizes
        rows["weights"] = LUMA @ _SPACES[self.source][2]
        _to_grey.run(ctx, rows, images.data, output.data)
        return output


@operator(gpu=True)
def color_space_conversion(
    images: DataNode,
    /,
    *,
    image_type: DALIImageType,
    output_type: DALIImageType,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Convert between RGB, BGR, GRAY and YCbCr (BT.601, with luma from 16 to 235).

    >>> fn.color_space_conversion(images, image_type=types.RGB, output_type=types.GRAY)
    >>> fn.color_space_conversion(squares, image_type=types.BGR, output_type=types.GRAY)
    >>> fn.color_space_conversion(masks, image_type=types.GRAY, output_type=types.YCbCr)
    """
    for argument, space in (("image_type", image_type), ("output_type", output_type)):
        if space not in _SPACES:
            raise ValueError(f"{argument} must be RGB, BGR, GRAY or YCbCr, not {space!r}")
    bytes_alone = images.spec == Spec(np.dtype(np.uint8), 3, "HWC") and not isinstance(
        images.node.operator, ImageOperator
    )
    if bytes_alone and image_type in (types.RGB, types.BGR) and output_type == types.GRAY:
        return emit(ToGrey(DALIImageType(image_type)), images, device=device, name=name)
    return emit(Convert(DALIImageType(image_type), DALIImageType(output_type)), images, device=device, name=name)
