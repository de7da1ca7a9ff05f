"""Rain. Each sample has its own pattern, which the frames of a clip share."""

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
    operator,
)
from pipeflow.custom.kernels import converters, draw, nearest, storage_type
from pipeflow.types import Array
from pipeflow_operators.image.checks import white

f32, i32, u64 = np.float32, np.int32, np.uint64

_RAIN = frame_row(stream=u64, length=np.int64, thickness=np.int64, slant=f32, opacity=f32)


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
    device: DeviceName | None = None,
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
