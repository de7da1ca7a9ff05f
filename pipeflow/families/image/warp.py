"""Warps: each output pixel is interpolated at a place in the source that a `Map` names."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.cuda.kernel import GpuKernel, gpu_kernel
from pipeflow.families.image.filters import f32
from pipeflow.families.image.steps import STEP, Steps, apply_to_pixel
from pipeflow.families.image.tables import IMAGE
from pipeflow.native.jit import Row, helper, record
from pipeflow.native.values import converters, storage_type

if TYPE_CHECKING:
    from pipeflow.cuda.queue import Queue

u64 = np.uint64


class Border(IntEnum):
    """What lies outside the source."""

    CONSTANT = 0
    REPLICATE = 1
    REFLECT = 2  # cba|abc
    REFLECT_101 = 3  # cb|abc
    WRAP = 4


_CONSTANT, _REPLICATE, _REFLECT, _REFLECT_101, _WRAP = map(int, Border)
_FAR = f32(2**30)
NO_FIELD = np.zeros(1, f32)
# Source pixels are taken `taps` at a time along each axis: 1, 2 or 4. Later channels have the fourth's fill.
SAMPLING = record(taps=np.int32, border=np.int32, fill=(f32, 4))
_GPU_ROW = record(image=IMAGE, sampling=SAMPLING, steps=np.int64, step_count=np.int32, step_stride=np.int32)


@dataclass(frozen=True, eq=False)
class Map:
    """`locate(parameters, y, x, fields)` gives output pixel (y, x)'s place in the source, in float32 pixel indices.

    `parameters` is the image's own record, and `fields` two flat float32 arrays that all images share.
    """

    parameters: np.dtype[Any]
    locate: Callable[..., Any]

    def table(self, count: int, **values: Any) -> Array:
        table = np.empty(count, self.parameters)
        for name in self.parameters.names or ():
            table[name] = values[name]
        return table


def pixel_map(**fields: Any) -> Callable[[Callable[..., Any]], Map]:
    """Declare a map whose parameters have these names and types."""
    return lambda locate: Map(record(**fields), helper(locate))


@dataclass(frozen=True)
class Work:
    """One batch of a warp."""

    map: Map
    parameters: Array
    fields: tuple[Any, Any]
    sampling: Array


def launch(queue: "Queue", work: Work, images: Array, steps: Steps, source: Any, target: Any) -> None:
    rows = np.empty(len(images), _GPU_ROW)
    rows["image"], rows["sampling"] = images, work.sampling
    rows["steps"] = np.arange(len(rows)) * steps.table[0].size
    rows["step_count"], rows["step_stride"] = steps.table.shape[1:]
    arrays = queue.upload_tables(rows, work.parameters, steps.table, steps.lookups, *work.fields, source, target)
    extent = len(rows), int(images["target"]["height"].max()), int(images["target"]["width"].max())
    queue.launch(gpu_warper(work.map, source.dtype, target.dtype), extent, *arrays)


@helper
def output_index(axis: Row, j: int) -> Any:
    """Pixel j of the stage's output in the warp's own, which may have been cropped and flipped since."""
    return np.int32((axis.origin >> 32) + j * (axis.step >> 32))


@helper
def folded(index: Any, extent: Any, border: int) -> Any:
    """The source pixel that stands at an index, or -1 for the fill value."""
    if 0 <= index < extent:
        return np.int32(index)
    if border == _CONSTANT:
        return np.int32(-1)
    if border == _REPLICATE:
        return np.int32(0 if index < 0 else extent - 1)
    period = extent if border == _WRAP else 2 * extent if border == _REFLECT else max(2 * extent - 2, 1)
    index = np.int32(np.uint32(index if index >= 0 else -1 - index) % np.uint32(period)) ^ (index >> 31)
    index = index + period if index < 0 else index
    return np.int32(index if index < extent else period - index - (border == _REFLECT))


@helper
def first_tap(position: Any, taps: int) -> Any:
    """The first source pixel to take, and how far the position is past the last one at or before it."""
    position = min(position, _FAR) if position > -_FAR else -_FAR  # NaN is far outside too
    position += f32(0.5) if taps == 1 else f32(0)
    whole = np.int32(np.int32(position) - (f32(np.int32(position)) > position))
    return np.int32(whole - (taps == 4)), position - f32(whole)


@helper
def tap_weight(tap: int, taps: int, fraction: Any) -> Any:
    if taps == 1:
        return f32(1)
    distance = f32(math.fabs(f32(tap - (taps == 4)) - fraction))
    if taps == 2:
        return f32(1) - distance
    if distance < f32(1):  # the cubic of OpenCV's warps
        return (f32(1.25) * distance - f32(2.25)) * distance * distance + f32(1)
    return ((f32(-0.75) * distance + f32(3.75)) * distance - f32(6)) * distance + f32(3)


@functools.cache
def interpolator(dtype: np.dtype[Any]) -> Any:
    load = converters(dtype)[0]

    @helper
    def interpolate(image: Row, sampling: Row, source: Array, y: Any, x: Any, c: int) -> Any:
        """Channels c to c + 2 at a place. Past the last channel, the last is repeated."""
        view, taps, border = image.source, sampling.taps, sampling.border
        (top, down), (left, across) = first_tap(y, taps), first_tap(x, taps)
        d, e = min(c + 1, image.channels - 1), min(c + 2, image.channels - 1)
        red = green = blue = f32(0)
        for j in range(taps):
            line = folded(top + j, view.height, border)
            for k in range(taps):
                column, weight = folded(left + k, view.width, border), tap_weight(j, taps, down)
                weight *= tap_weight(k, taps, across)
                if line < 0 or column < 0:
                    pixel = sampling.fill[min(c, 3)], sampling.fill[min(d, 3)], sampling.fill[min(e, 3)]
                else:
                    at, stride = view.offset + line * view.stride_y + column * view.stride_x, view.stride_c
                    pixel = (
                        load(source[u64(at + c * stride)]),
                        load(source[u64(at + d * stride)]),
                        load(source[u64(at + e * stride)]),
                    )
                red, green, blue = red + weight * pixel[0], green + weight * pixel[1], blue + weight * pixel[2]
        return red, green, blue

    return interpolate


@functools.cache
def gpu_warper(map: Map, source_dtype: np.dtype[Any], target_dtype: np.dtype[Any]) -> GpuKernel:
    locate, interpolate, convert = map.locate, interpolator(source_dtype), converters(target_dtype)[1]

    @gpu_kernel(_GPU_ROW, map.parameters, STEP, f32, f32, f32, storage_type(source_dtype), storage_type(target_dtype))
    def warp(sample: int, y: int, x: int, *arrays: Array) -> None:
        rows, maps, steps, lookups, first_field, second_field, source, target = arrays
        row = rows[u64(sample)]
        image, view = row.image, row.image.target
        if y >= view.height or x >= view.width:
            return
        fields = first_field, second_field
        place = locate(maps[u64(sample)], output_index(image.y, y), output_index(image.x, x), fields)
        at, c = view.offset + y * view.stride_y + x * view.stride_x, 0
        while c < image.stored:
            pixel = interpolate(image, row.sampling, source, place[0], place[1], c)
            red, green, blue = apply_to_pixel(row, c, pixel, steps, lookups)
            target[u64(at + c * view.stride_c)] = convert(red)
            if c + 1 < image.stored:
                target[u64(at + (c + 1) * view.stride_c)] = convert(green)
            if c + 2 < image.stored:
                target[u64(at + (c + 2) * view.stride_c)] = convert(blue)
            c += 3

    return warp
