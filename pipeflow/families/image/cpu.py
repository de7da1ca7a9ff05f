"""The image families on the CPU.

`render` makes a few output rows at a time, so that all of its steps work in the processor's cache. Only its two ends
depend on the data types; they are small kernels of their own, so a new type does not compile the rest again.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import address
from pipeflow.families.image.bands import BAND, blend_columns, interleave, pitch_for, tabulate_columns
from pipeflow.families.image.filters import ONE, f32, first_tap, write_weights
from pipeflow.families.image.steps import STEP, Steps, apply_to_planes
from pipeflow.families.image.tables import IMAGE, span
from pipeflow.native.intrinsics import address_of, array_at, call, prefetch_bytes
from pipeflow.native.jit import Kernel, Row, callback, helper, record, task
from pipeflow.native.tasks import Task
from pipeflow.native.values import converters, storage_type

u64 = np.uint64  # a signed index costs a wrap-around check, which stops vectorisation

ROW = record(
    image=IMAGE,
    source=np.int64,
    source_in_scratch=np.int64,
    target=np.int64,
    steps=np.int64,  # the address of this image's steps
    step_count=np.int64,
    step_stride=np.int64,
    workspace=np.int64,  # an offset into the scratch memory
    lookups=np.int64,
    lookup_count=np.int64,
    read_row=np.int64,  # this and the next two are functions
    finish_row=np.int64,
    store_row=np.int64,
)
_STEP = numba.from_dtype(STEP)
_ROWS_AHEAD = 4
_PADDING = 320  # the most words that rounding up the workspace's rows and tables can add


@dataclass(frozen=True)
class Memory:
    """What the offsets of views count from: one address, or one per sample."""

    address: Array | int
    in_scratch: Array | bool
    dtype: np.dtype[Any]


def kernels(source: np.dtype[Any], target: np.dtype[Any]) -> list[Kernel]:
    return [_render, _row_blender(source), *finishers(target)]


def finishers(target: np.dtype[Any]) -> list[Kernel]:
    return [_finish_row, _row_storer(target)]


def render(images: Array, steps: Steps, source: Memory, target: Memory, scratch: int) -> tuple[Task, int]:
    """The task, and the scratch memory that it needs, whose first `scratch` bytes it leaves alone."""
    rows = computing_rows(images, steps, source, target, scratch, _row_blender(source.dtype))
    width = images["target"]["width"].astype(np.int64)
    tables = images["y"]["taps"] + (width + 3) * (images["x"]["taps"] + 2)
    lines = BAND * (2 * images["source"]["width"].astype(np.int64) + width) * images["channels"]
    return Task(_render, rows), int(rows["workspace"][0] + 4 * (_PADDING + (tables + lines).max()))


def computing_rows(images: Array, steps: Steps, source: Memory, target: Memory, scratch: int, reader: Kernel) -> Array:
    rows, table = np.empty(len(images), ROW), steps.table
    rows["image"], rows["target"] = images, target.address
    rows["source"], rows["source_in_scratch"] = source.address, source.in_scratch
    rows["steps"] = address(table) + np.arange(len(table)) * table.strides[0]
    rows["step_count"], rows["step_stride"] = table.shape[1:]
    rows["lookups"], rows["lookup_count"] = address(steps.lookups), len(steps.lookups)
    rows["workspace"] = -(-scratch // 64) * 64
    rows["read_row"], rows["finish_row"] = reader.address, _finish_row.address
    rows["store_row"] = _row_storer(target.dtype).address
    return rows


@task(ROW)
def _render(row: Row, scratch: int) -> bool:
    image, source, target = row.image, row.image.source, row.image.target
    height, width, channels = np.int64(target.height), np.int64(target.width), np.int64(image.channels)
    if height * width * channels == 0:
        return True
    wide, narrow = pitch_for(source.width * channels), pitch_for(width * channels)
    y_weights = array_at(scratch + row.workspace, image.y.taps, f32)
    lefts = array_at(_after(y_weights), (width + 3) & -4, np.int64)
    x_weights = array_at(_after(lefts), len(lefts) * image.x.taps, f32)
    lines = array_at(_after(x_weights), BAND * wide, f32)  # for each output row, its source rows blended into one
    band = array_at(_after(lines), BAND * wide, f32)
    planes = array_at(_after(band), BAND * narrow, f32)  # the output rows, each channel by channel
    pixels = row.source + row.source_in_scratch * scratch

    if image.x.taps == 1 and abs(image.x.step) == ONE and source.width == width and _starts_at_an_end(image):
        packed_rgb = channels == source.stride_x == 3 and source.stride_c == 1
        for y in range(height):
            if image.y.taps == 1 and (source.stride_x == 1 or packed_rgb):
                call(row.read_row, (row, pixels, first_tap(image.y, source.height, y), 0, address_of(planes)))
            else:
                _blend_rows(row, pixels, y, y_weights, lines)
                _split(lines, planes, width, channels)
            if image.x.step < 0:
                _reverse(planes, lines, width, channels)
            call(row.finish_row, (row, y, address_of(lines if image.x.step < 0 else planes)))
        return True

    tabulate_columns(image.x, source.width, width, channels, lefts, x_weights)
    for x in range(len(lines)):
        lines[u64(x)] = 0  # leftovers in the spare lanes could be denormal numbers, which are slow
    for top in range(0, height, BAND):
        count: Any = min(BAND, height - top)
        for n in range(count):
            _blend_rows(row, pixels, top + n, y_weights, lines[n * wide :])
        interleave(lines, band)
        blend_columns(band, lefts, x_weights, width, channels, planes)
        for n in range(count):
            call(row.finish_row, (row, top + n, address_of(planes[n * narrow :])))
    return True


@helper
def _starts_at_an_end(image: Row) -> Any:
    return image.x.origin >> 32 == (0 if image.x.step > 0 else image.source.width - 1)


@helper
def _after(array: Array) -> Any:
    """The address of the next cache line."""
    return (address_of(array) + array.size * array.itemsize + 63) & -64


@helper
def _blend_rows(row: Row, pixels: int, y: int, weights: Array, line: Array) -> None:
    axis, extent = row.image.y, row.image.source.height
    top = first_tap(axis, extent, y)
    write_weights(axis, extent, y, top, axis.taps, weights, np.int64(0), np.int64(1))
    call(row.read_row, (row, pixels, top, address_of(weights), address_of(line)))


@helper
def _split(line: Array, planes: Array, width: Any, channels: Any) -> None:
    if channels == 3:  # written out, this vectorises
        red, green, blue = planes[:width], planes[width:], planes[2 * width :]
        for x in range(width):
            red[u64(x)], green[u64(x)], blue[u64(x)] = line[u64(3 * x)], line[u64(3 * x + 1)], line[u64(3 * x + 2)]
    else:
        for c in range(channels):
            for x in range(width):
                planes[u64(c * width + x)] = line[u64(x * channels + c)]


@helper
def _reverse(planes: Array, mirrored: Array, width: Any, channels: Any) -> None:
    for c in range(channels):
        plane, written = planes[c * width :], mirrored[c * width :]
        for x in range(width):
            written[u64(x)] = plane[u64(width - 1 - x)]


@callback(ROW, np.int64, np.int64)
def _finish_row(row: Row, y: int, planes_address: int) -> bool:
    """Apply the steps to a row that is stored channel by channel, and write it."""
    width, channels = np.int64(row.image.target.width), np.int64(row.image.channels)
    planes, lookups = array_at(planes_address, channels * width, f32), array_at(row.lookups, row.lookup_count, f32)
    steps = array_at(row.steps, row.step_count * row.step_stride, _STEP)
    for n in range(row.step_count):
        apply_to_planes(steps[n * row.step_stride :], lookups, planes, width, channels)
    return bool(call(row.store_row, (row, y, planes_address)))


@functools.cache
def _row_blender(dtype: np.dtype[Any]) -> Kernel:
    stored, load = storage_type(dtype), converters(dtype)[0]

    @helper
    def split_row(pixels: Array, view: Row, planes: Array, width: Any, channels: int) -> None:
        if view.stride_x == 3:
            red, green, blue = planes[:width], planes[width:], planes[2 * width :]
            for x in range(width):
                pixel = load(pixels[u64(3 * x)]), load(pixels[u64(3 * x + 1)]), load(pixels[u64(3 * x + 2)])
                red[u64(x)], green[u64(x)], blue[u64(x)] = pixel
            return
        for c in range(channels):
            read, plane = pixels[c * view.stride_c :], planes[c * width :]
            for x in range(width):
                plane[u64(x)] = load(read[u64(x)])

    @callback(ROW, np.int64, np.int64, np.int64, np.int64)
    def blend_rows(row: Row, base: int, top: int, weights_address: int, wide_address: int) -> bool:
        """Sum `taps` rows pixel by pixel. Without weights, give one row channel by channel instead."""
        view, channels, taps = row.image.source, row.image.channels, row.image.y.taps
        pixels, weights = array_at(base, span(view, channels), stored), array_at(weights_address, taps, f32)
        wide = array_at(wide_address, view.width * channels, f32)
        start, pitch = view.offset + top * view.stride_y, view.stride_y
        if weights_address == 0:
            split_row(pixels[start:], view, wide, np.int64(view.width), channels)
            return True
        if view.stride_x != channels or view.stride_c != 1:
            for c in range(channels):
                for x in range(view.width):
                    at, total = start + x * view.stride_x + c * view.stride_c, f32(0)
                    for k in range(taps):
                        total += weights[k] * load(pixels[u64(at + k * pitch)])
                    wide[x * channels + c] = total
            return True
        if not row.source_in_scratch:  # a crop's rows are too short for the processor to foresee
            ahead = taps + _ROWS_AHEAD
            for k in range(ahead, ahead + 1 + min(row.image.y.step >> 32, taps)):
                prefetch_bytes(base + (start + k * pitch) * pixels.itemsize, len(wide) * pixels.itemsize)
        # Two rows per pass halve the traffic on `wide`. An odd count starts with a single one.
        upper, weight = pixels[start:], weights[0]
        if taps % 2:
            for x in range(len(wide)):
                wide[u64(x)] = weight * load(upper[u64(x)])
        else:
            lower, other = pixels[start + pitch :], weights[1]
            for x in range(len(wide)):
                wide[u64(x)] = weight * load(upper[u64(x)]) + other * load(lower[u64(x)])
        for k in range(2 - taps % 2, taps, 2):
            upper, lower = pixels[start + k * pitch :], pixels[start + (k + 1) * pitch :]
            weight, other = weights[k], weights[k + 1]
            for x in range(len(wide)):
                wide[u64(x)] = wide[u64(x)] + weight * load(upper[u64(x)]) + other * load(lower[u64(x)])
        return True

    return blend_rows


@functools.cache
def _row_storer(dtype: np.dtype[Any]) -> Kernel:
    stored, convert = storage_type(dtype), converters(dtype)[1]

    @callback(ROW, np.int64, np.int64)
    def store_row(row: Row, y: int, planes_address: int) -> bool:
        view, channels, width = row.image.target, row.image.stored, np.int64(row.image.target.width)
        pixels = array_at(row.target, span(view, channels), stored)[view.offset + y * view.stride_y :]
        planes = array_at(planes_address, channels * width, f32)
        if channels == 3 and view.stride_x == 3 and view.stride_c == 1:
            red, green, blue = planes[:width], planes[width:], planes[2 * width :]
            for x in range(width):
                pixel = convert(red[u64(x)]), convert(green[u64(x)]), convert(blue[u64(x)])
                pixels[u64(3 * x)], pixels[u64(3 * x + 1)], pixels[u64(3 * x + 2)] = pixel
            return True
        for c in range(channels):
            plane, written, stride = planes[c * width :], pixels[c * view.stride_c :], view.stride_x
            if stride == 1:
                prefetch_bytes(
                    address_of(written) + _ROWS_AHEAD * view.stride_y * pixels.itemsize, width * pixels.itemsize
                )
            for x in range(width):  # LLVM makes a vectorised copy of this loop for a stride of 1
                written[u64(x * stride)] = convert(plane[u64(x)])
        return True

    return store_row
