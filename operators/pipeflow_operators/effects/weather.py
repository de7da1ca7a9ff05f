"""Fog, rain and snow. Each sample has its own pattern, which the frames of a clip share."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.families.grid import GridKernel, grid_kernel
from pipeflow.families.pixels import Frames, PixelOperator, colour_at, frame_row, white
from pipeflow.graph.node import DataNode
from pipeflow.graph.operator import Argument, between
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, PerSample
from pipeflow.kernels.maths import nearest
from pipeflow.kernels.tables import converters, storage_type
from pipeflow.native.jit import Row, helper
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.random import draw
from pipeflow.types import Array

f32, i32, u64 = np.float32, np.int32, np.uint64

_FOG = frame_row(channels=np.int64, colour_stride=np.int64, stream=u64, per_pixel=f32, intensity=f32, gray=f32)
_RAIN = frame_row(stream=u64, length=np.int64, thickness=np.int64, slant=f32, opacity=f32)
_FLAKES = frame_row(channels=np.int64, centres=np.int64)
_FLAKE = ((255, 120, 75), (120, 80, 40), (75, 40, 0))  # brightness, by the distance from its centre along y and x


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
        opacity = row.intensity + cloud * row.intensity * (f32(1) - row.intensity)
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
    device: Device | None = None,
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


@functools.cache
def _rainers(dtype: np.dtype[Any]) -> tuple[GridKernel, GridKernel]:
    (load, store), water = converters(dtype), f32(white(dtype) * 200 / 255)

    @grid_kernel(_RAIN, storage_type(dtype), storage_type(dtype))
    def darken_value(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        at = y * row.width + x
        target[u64(row.target + at)] = store((f32(1) - row.opacity) * load(source[u64(row.source + at)]))

    @grid_kernel(_RAIN, storage_type(dtype), storage_type(dtype), block=(1, 128))
    def draw_streak(row: Row, _y: int, streak: int, source: Array, target: Array) -> None:
        """Streaks that cross write the same values. They may start outside, so that edges get as wet as the rest."""
        drift = f32(row.length - 1) * row.slant
        top = i32(draw(row.stream, 2 * streak) * f32(row.size_y + row.length - 1)) - (row.length - 1)
        start = draw(row.stream, 2 * streak + 1) * (f32(row.size_x + row.thickness - 1) + abs(drift))
        start -= max(drift, f32(0)) + f32(row.thickness) - f32(0.5)
        for y in range(max(top, 0), min(top + row.length, row.size_y)):
            left = i32(nearest(start + f32(y - top) * row.slant))
            for x in range(max(left, 0) * row.step, min(left + row.thickness, row.size_x) * row.step):
                at = y * row.size_x * row.step + x
                value = load(source[u64(row.source + at)])
                target[u64(row.target + at)] = store(value + row.opacity * (water - value))

    return darken_value, draw_streak


@dataclass(frozen=True)
class Rain(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {
        "rain": between(0, 100),
        "rain_width": between(1, 255),
        "rain_height": between(1, 1024),
        "rain_transparency": between(0, 1),
        "rain_slant_angle": between(-90, 90),
    }

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return _rainers(dtype)

    def apply(
        self,
        ctx: Context,
        frames: Frames,
        rain: Array,
        rain_width: Array,
        rain_height: Array,
        rain_slant_angle: Array,
        rain_transparency: Array | None = None,
    ) -> Ragged:
        darken, draw_streaks = _rainers(frames.dtype)
        opacity = 0.2 + 0.1 * ctx.uniform(1)[frames.sample, 0] if rain_transparency is None else rain_transparency
        output = frames.map(ctx, darken, opacity=opacity)
        length, thickness, slant = np.floor(rain_height), np.floor(rain_width), np.sin(np.radians(rain_slant_angle))
        reach = (frames.extent("H") + length - 1) * (frames.extent("W") + thickness - 1 + (length - 1) * abs(slant))
        rows = frames.table(_RAIN, output, height=1, width=np.rint(0.004 * rain * reach), opacity=opacity, slant=slant)
        rows["stream"], rows["length"], rows["thickness"] = ctx.streams()[frames.sample], length, thickness
        draw_streaks.run(ctx, rows, frames.batch.data, output.data)
        return output


@operator(gpu=True)
def rain(
    images: DataNode,
    /,
    *,
    rain: PerSample[float] = 1.5,
    rain_width: PerSample[int] = 1,
    rain_height: PerSample[int] = 16,
    rain_transparency: PerSample[float] | None = None,
    rain_slant_angle: PerSample[float] = 0.0,
    seed: int | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Blend in a black layer with light streaks, which also darkens the images.

    >>> fn.rain(images, rain=3, rain_height=6, rain_transparency=0.4, rain_slant_angle=15)

    Args:
        rain: Streaks per 250 pixels, from 0 to 100.
        rain_width: A streak's width in pixels.
        rain_height: Its height.
        rain_transparency: The layer's share of the result. By default it is drawn for each sample, from 0.2 to 0.3.
        rain_slant_angle: In degrees. A streak moves right by its sine for each line that it falls.
    """
    shape = {"rain_width": rain_width, "rain_height": rain_height, "rain_slant_angle": rain_slant_angle}
    amount = {"rain": rain, "rain_transparency": rain_transparency}
    return Rain().emit(images, **amount, **shape, seed=seed, device=device, name=name)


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
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Scatter soft white flakes, five pixels wide. White is the type's largest value, or 1 for floats.

    >>> fn.snow(images, snow=0.3)

    Args:
        snow: The amount. At 1 there are three flakes in 100 pixels.
    """
    return Snow().emit(images, snow=snow, seed=seed, device=device, name=name)
