"""Snow. Each sample has its own pattern, which the frames of a clip share."""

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
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    between,
    frame_row,
    grid_kernel,
    helper,
    operator,
)
from pipeflow.custom.kernels import converters, draw, storage_type
from pipeflow.types import Array
from pipeflow_operators.image.checks import white

f32, i32, u64 = np.float32, np.int32, np.uint64

_FLAKES = frame_row(channels=np.int64, centres=np.int64)
_FLAKE = ((255, 120, 75), (120, 80, 40), (75, 40, 0))  # brightness, by the distance from its centre along y and x


@grid_kernel(frame_row(stream=u64, centres=np.int64, chance=f32), np.uint8)
def _scatter_flakes(row: Row, y: int, x: int, centres: Array) -> None:
    centres[u64(row.centres + y * row.width + x)] = draw(row.stream, y * row.width + x) < row.chance


@helper
def _flake_line(centres: Array, at: int, profile: tuple[int, int, int]) -> Any:
    near, far = centres[u64(at - 1)] + centres[u64(at + 1)], centres[u64(at - 2)] + centres[u64(at + 2)]
    return profile[0] * i32(centres[u64(at)]) + profile[1] * i32(near) + profile[2] * i32(far)


@functools.cache
def _snower(dtype: np.dtype[Any]) -> GridKernel:
    (load, store), brightest = converters(dtype), f32(white(dtype))

    @grid_kernel(_FLAKES, np.uint8, storage_type(dtype), storage_type(dtype))
    def snow_pixel(row: Row, y: int, x: int, centres: Array, source: Array, target: Array) -> None:
        pitch = row.width + 4
        own = row.centres + (y + 2) * pitch + x + 2
        total = _flake_line(centres, own, _FLAKE[0])
        total += _flake_line(centres, own - pitch, _FLAKE[1]) + _flake_line(centres, own + pitch, _FLAKE[1])
        total += _flake_line(centres, own - 2 * pitch, _FLAKE[2]) + _flake_line(centres, own + 2 * pitch, _FLAKE[2])
        opacity = min(f32(1), f32(i32(total)) * f32(1 / 255))
        at = (y * row.width + x) * row.channels
        for c in range(row.channels):
            value = load(source[u64(row.source + at + c)])
            target[u64(row.target + at + c)] = store(value + opacity * (brightest - value))

    return snow_pixel


@dataclass(frozen=True)
class Snow(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"snow": between(0, 100)}

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_scatter_flakes, _snower(dtype)]

    def apply(self, ctx: Context, frames: Frames, snow: Array) -> Ragged:
        centres = ctx.allocate(frames.size + 4, np.uint8)  # flakes reach in from outside too
        rows = frames.table(_scatter_flakes.row, centres=centres.offsets, chance=0.03 * snow)
        rows["stream"], (rows["height"], rows["width"]) = ctx.streams()[frames.sample], centres.shapes.T
        _scatter_flakes.run(ctx, rows, centres.data)
        return frames.map(ctx, _snower(frames.dtype), centres.data, centres=centres.offsets)


@operator(gpu=True)
def snow(
    images: DataNode,
    /,
    *,
    snow: PerSample[float] = 0.5,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Scatter soft white flakes, five pixels wide. White is the type's largest value, or 1 for floats.

    >>> fn.snow(images, snow=0.3)

    Args:
        snow: The amount. At 1 there are three flakes in 100 pixels.
    """
    return Snow().emit(images, snow=snow, seed=seed, device=device, name=name)
