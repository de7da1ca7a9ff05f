"""Shuffling pixels with their neighbours."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Frames,
    GridKernel,
    MovingOperator,
    PerSample,
    Ragged,
    Row,
    between,
    frame_row,
    grid_kernel,
    helper,
    operator,
)
from pipeflow.custom.kernels import draw
from pipeflow.types import Array
from pipeflow_operators.image.checks import bits_of

u64 = np.uint64

_ROW = frame_row(channels=np.int64, stream=u64, choices=np.int32)


@helper
def _nearby(row: Row, position: int, size: int, number: int) -> Any:
    offset = np.int32(draw(row.stream, number) * np.float32(row.choices)) - (row.choices >> 1)
    return min(max(position + offset, 0), size - 1)


@functools.cache
def _jitterer(dtype: np.dtype[Any]) -> GridKernel:
    bits = bits_of(dtype)

    @grid_kernel(_ROW, bits, bits)
    def jitter_pixel(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        pixel = y * row.width + x
        origin = _nearby(row, y, row.height, 2 * pixel) * row.width + _nearby(row, x, row.width, 2 * pixel + 1)
        for c in range(row.channels):
            target[u64(row.target + pixel * row.channels + c)] = source[u64(row.source + origin * row.channels + c)]

    return jitter_pixel


@dataclass(frozen=True)
class Jitter(MovingOperator):
    rules: ClassVar[dict[str, Argument]] = {
        "mask": Argument(),
        **dict.fromkeys(("nDegree", "kernel_size"), between(1, 65_535)),
    }

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_jitterer(dtype)]

    def apply(self, ctx: Context, frames: Frames, mask: Array, **size: Array) -> Ragged:
        choices = np.where(mask != 0, next(iter(size.values())), 1)
        return frames.map(ctx, _jitterer(frames.dtype), stream=ctx.streams()[frames.sample], choices=choices)


@operator(gpu=True, hints=("fill_value", "interp_type"))
def jitter(
    images: DataNode,
    /,
    *,
    nDegree: PerSample[int] | None = None,
    kernel_size: PerSample[int] | None = None,
    mask: PerSample[int] = 1,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace each pixel by a random one nearby. The frames of a clip move alike.

    Offsets are whole pixels and stop at the image's edge, so DALI's `interp_type` and `fill_value` have no effect.

    >>> fn.jitter(images, nDegree=5)

    Args:
        nDegree: The number of possible offsets along each axis, from `-(nDegree // 2)` on. By default 2.
        kernel_size: rocAL's name for the same.
        mask: Leave the sample as it is, if 0.
    """
    if nDegree is not None and kernel_size is not None:
        raise ValueError("give nDegree or kernel_size, not both")
    size = {"nDegree": 2 if nDegree is None else nDegree} if kernel_size is None else {"kernel_size": kernel_size}
    return Jitter().emit(images, **size, mask=mask, seed=seed, device=device, name=name)
