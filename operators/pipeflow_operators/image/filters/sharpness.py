"""Pillow's sharpness enhancement."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Frames,
    Node,
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    frame_row,
    grid_kernel,
    helper,
    operator,
)
from pipeflow.types import Array
from pipeflow_operators.image.checks import require_uint8

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

f32, i32, u64 = np.float32, np.int32, np.uint64

_ROW = frame_row(factor=f32)


@helper
def _three(source: Array, at: int, step: int) -> Any:
    return i32(source[u64(at - step)]) + i32(source[u64(at)]) + i32(source[u64(at + step)])


@grid_kernel(_ROW, np.uint8, np.uint8)
def _sharpen_interior(row: Row, y: int, x: int, source: Array, target: Array) -> None:
    pitch = row.size_x * row.step
    place = (y + 1) * pitch + row.step + x
    at = row.source + place
    own = i32(source[u64(at)])
    window = _three(source, at - pitch, row.step) + _three(source, at, row.step) + _three(source, at + pitch, row.step)
    smooth = f32(i32(f32(i32(window + 4 * own)) * f32(1 / 13) + f32(0.5)))
    change = min(f32(255), row.factor * (f32(own) - smooth))  # rounded by itself, as in Pillow, and not in an FMA
    target[u64(row.target + place)] = i32(min(f32(255), max(f32(0), smooth + change)))


@dataclass(frozen=True)
class Sharpness(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"factor": Argument()}

    def check_type(self, dtype: np.dtype[Any]) -> None:
        require_uint8(dtype)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        CopyOperator().prepare(node, device)
        _sharpen_interior.prepare(node, device)

    def apply(self, ctx: Context, frames: Frames, factor: Array) -> Ragged:
        output = ctx.gather(frames.batch)
        height, width = (frames.size - 2).clip(0).T
        rows = frames.table(_ROW, output, height=height, width=width * frames.step, factor=factor)
        _sharpen_interior.run(ctx, rows, frames.batch.data, output.data)
        return output


@operator(gpu=True)
def sharpness(
    images: DataNode, /, *, factor: PerSample[float] = 2.0, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Move uint8 images away from a smoothed copy, as Pillow's `ImageEnhance.Sharpness` does. Edge pixels stay.

    >>> fn.sharpness(images, factor=1.7)

    Args:
        factor: 0 gives the smoothed copy, 1 the input, and more than 1 a sharper image.
    """
    return Sharpness().emit(images, factor=factor, device=device, name=name)
