"""Fog. Each sample has its own pattern, which the frames of a clip share."""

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
from pipeflow.custom.kernels import colour_at, converters, draw, storage_type
from pipeflow.types import Array
from pipeflow_operators.image.checks import white

f32, i32, u64 = np.float32, np.int32, np.uint64

_FOG = frame_row(channels=np.int64, colour_stride=np.int64, stream=u64, per_pixel=f32, intensity=f32, gray=f32)


@helper
def _eased(position: np.float32) -> Any:
    """The whole part, and the fraction bent so that the slope is 0 at both ends."""
    cell = i32(position)
    rest = position - f32(cell)
    return cell, rest * rest * (f32(3) - f32(2) * rest)


@helper
def _smooth_noise(stream: np.uint64, y: np.float32, x: np.float32) -> Any:
    """Draws from -1 to 1 at whole coordinates below 1,024, interpolated."""
    (top, down), (left, across) = _eased(y), _eased(x)
    at = top * 1024 + left
    upper = draw(stream, at) + across * (draw(stream, at + 1) - draw(stream, at))
    lower = draw(stream, at + 1024) + across * (draw(stream, at + 1025) - draw(stream, at + 1024))
    return f32(2) * (upper + down * (lower - upper)) - f32(1)


@functools.cache
def _fogger(dtype: np.dtype[Any]) -> GridKernel:
    (load, store), brightest = converters(dtype), f32(white(dtype))

    @grid_kernel(_FOG, storage_type(dtype), storage_type(dtype))
    def fog_pixel(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        v, u = f32(i32(y)) * row.per_pixel, f32(i32(x)) * row.per_pixel
        # Banks that are wider than tall, and wisps that run askew so that the lattice does not show.
        banks = _smooth_noise(row.stream, v * f32(3.5) + f32(0.3), u * f32(2) + f32(0.6))
        wisps = _smooth_noise(row.stream, v * f32(9) + u * f32(2) + f32(64), u * f32(5) - v * f32(2) + f32(64))
        cloud = f32(0.7) * banks + f32(0.3) * wisps
        opacity = row.intensity + cloud * f32(0.8) * min(row.intensity, f32(1) - row.intensity)
        light = opacity * brightest * (f32(0.85) + f32(0.06) * cloud)
        pixel = y * row.width + x
        r = load(source[u64(row.source + colour_at(row, pixel, 0))])
        g = load(source[u64(row.source + colour_at(row, pixel, 1))])
        b = load(source[u64(row.source + colour_at(row, pixel, 2))])
        veil = light + (f32(1) - opacity) * row.gray * (f32(0.299) * r + f32(0.587) * g + f32(0.114) * b)
        kept = (f32(1) - opacity) * (f32(1) - row.gray)
        target[u64(row.target + colour_at(row, pixel, 0))] = store(veil + kept * r)
        target[u64(row.target + colour_at(row, pixel, 1))] = store(veil + kept * g)
        target[u64(row.target + colour_at(row, pixel, 2))] = store(veil + kept * b)

    return fog_pixel


@dataclass(frozen=True)
class Fog(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"intensity_factor": between(0, 1), "gray_factor": between(0, 1)}
    whole_pixels: ClassVar[bool] = True

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_fogger(dtype)]

    def apply(self, ctx: Context, frames: Frames, intensity_factor: Array, gray_factor: Array) -> Ragged:
        fields = {"colour_stride": frames.colour_stride(ctx), "per_pixel": 1 / frames.size.max(axis=1)}
        fields |= {"stream": ctx.streams()[frames.sample], "intensity": intensity_factor, "gray": gray_factor}
        return frames.map(ctx, _fogger(frames.dtype), **fields)


@operator(gpu=True)
def fog(
    images: DataNode,
    /,
    *,
    intensity_factor: PerSample[float] = 0.5,
    gray_factor: PerSample[float] = 0.5,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Veil RGB or grey images in patchy, light grey fog. White is the type's largest value, or 1 for floats.

    >>> fn.fog(images, intensity_factor=0.4, gray_factor=0.3)

    Args:
        intensity_factor: The fog's mean opacity, from 0 to 1.
        gray_factor: How much of their colour the images lose first, from 0 to 1.
    """
    factors = {"intensity_factor": intensity_factor, "gray_factor": gray_factor}
    return Fog().emit(images, **factors, seed=seed, device=device, name=name)
