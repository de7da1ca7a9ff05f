"""Conversions between RGB, BGR, grey and YCbCr."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, DataNode, DeviceName, Matrix, Pointwise, Spec, emit, image_layout, operator
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.image.colour.base import LUMA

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
    >>> fn.color_space_conversion(masks, image_type=types.GRAY, output_type=types.YCbCr)
    """
    for argument, space in (("image_type", image_type), ("output_type", output_type)):
        if space not in _SPACES:
            raise ValueError(f"{argument} must be RGB, BGR, GRAY or YCbCr, not {space!r}")
    return emit(Convert(DALIImageType(image_type), DALIImageType(output_type)), images, device=device, name=name)
