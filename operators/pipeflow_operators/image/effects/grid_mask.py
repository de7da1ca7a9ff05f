"""Hiding a grid of squares."""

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
    frame_row,
    grid_kernel,
    operator,
    positive,
)
from pipeflow.types import Array
from pipeflow_operators.image.checks import bits_of

u32, u64 = np.uint32, np.uint64

# Places in the grid are in 2**-32 of a tile, so that integers wrap around as the pattern does, alike on all devices.
_GRID = frame_row(channels=np.int64, **dict.fromkeys(("u", "u_x", "u_y", "v", "v_x", "v_y", "half_side"), u32))


@functools.cache
def _masker(dtype: np.dtype[Any]) -> GridKernel:
    bits = bits_of(dtype)

    @grid_kernel(_GRID, bits, bits)
    def mask_pixel(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        u, v = u32(row.u + u32(x) * row.u_x + u32(y) * row.u_y), u32(row.v + u32(x) * row.v_x + u32(y) * row.v_y)
        hidden = u32(max(u, v) >> 1) < row.half_side
        at = (y * row.width + x) * row.channels
        for c in range(row.channels):
            value = source[u64(row.source + at + c)]
            target[u64(row.target + at + c)] = bits(0) if hidden else value

    return mask_pixel


@dataclass(frozen=True)
class GridMask(MovingOperator):
    rules: ClassVar[dict[str, Argument]] = {
        "tile": positive(),
        **dict.fromkeys(("ratio", "angle", "shift_x", "shift_y"), Argument()),
    }

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_masker(dtype)]

    def apply(
        self, ctx: Context, frames: Frames, tile: Array, ratio: Array, angle: Array, shift_x: Array, shift_y: Array
    ) -> Ragged:
        cos, sin = np.cos(angle), np.sin(angle)
        # The nudge outweighs the rounding of the steps, so a pixel on an edge is always after it.
        nudge = np.minimum(tile * 2.0**-16, 0.01)
        pixels = {"u": nudge - shift_x, "u_x": cos, "u_y": -sin, "v": nudge - shift_y, "v_x": sin, "v_y": cos}
        fields = {key: np.rint(value / tile % 1 * 2**32).astype(np.int64) for key, value in pixels.items()}
        return frames.map(ctx, _masker(frames.dtype), half_side=ratio.clip(0, 1) * 2**31, **fields)


@operator(gpu=True)
def grid_mask(
    images: DataNode,
    /,
    *,
    tile: PerSample[int] = 100,
    ratio: PerSample[float] = 0.5,
    angle: PerSample[float] = 0.0,
    shift_x: PerSample[float] = 0.0,
    shift_y: PerSample[float] = 0.0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Set a regular grid of squares to zero (GridMask).

    >>> fn.grid_mask(images, tile=9, ratio=0.4, angle=0.3, shift_x=2, shift_y=-1)

    Args:
        tile: The distance from one square to the next, in pixels.
        ratio: A square's side, as a fraction of `tile`.
        angle: The grid's rotation about the top left corner, in radians, counter-clockwise.
        shift_x: How far the grid is then moved along its own x axis, in pixels.
        shift_y: The same along its y axis.
    """
    shifts = {"shift_x": shift_x, "shift_y": shift_y}
    return GridMask().emit(images, tile=tile, ratio=ratio, angle=angle, **shifts, device=device, name=name)
