"""Warps on the CPU, a row at a time: locate its pixels, read those that lie inside quickly, then mend the rest."""

import functools
from typing import Any

import numba
import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import address
from pipeflow.families.image import cpu
from pipeflow.families.image.filters import f32
from pipeflow.families.image.steps import Steps
from pipeflow.families.image.tables import span
from pipeflow.families.image.warp import SAMPLING, Border, Map, Work, first_tap, interpolator, output_index
from pipeflow.native.intrinsics import address_of, array_at, arrays_at, call, private_copy, word_at
from pipeflow.native.jit import Kernel, Row, callback, helper, record, task
from pipeflow.native.tasks import Task
from pipeflow.native.values import converters, storage_type

u64 = np.uint64

_JOB = record(row=cpu.ROW, sampling=SAMPLING, locate=np.int64, map=np.int64, fields=(np.int64, 4))
_FIELDS = numba.types.UniTuple(numba.float32[::1], 2)
_WORK_ROWS = 10  # of four bytes a pixel: its place (2), its corner (2), its fractions (2) and its neighbours (4)
_CONSTANT, _REPLICATE = int(Border.CONSTANT), int(Border.REPLICATE)
_ON_THE_EDGE, _OUTSIDE = -1, -2


def kernels(map: Map, source: np.dtype[Any], target: np.dtype[Any]) -> list[Kernel]:
    return [_warp, _row_locator(map), _row_sampler(source), *cpu.finishers(target)]


def warping(
    work: Work, images: Array, steps: Steps, source: cpu.Memory, target: cpu.Memory, scratch: int
) -> tuple[Task, int]:
    """The task, and the scratch memory that it needs, whose first `scratch` bytes it leaves alone."""
    rows = np.empty(len(images), _JOB)
    rows["row"] = computing = cpu.computing_rows(images, steps, source, target, scratch, _row_sampler(source.dtype))
    rows["sampling"], rows["locate"] = work.sampling, _row_locator(work.map).address
    rows["map"] = address(work.parameters) + np.arange(len(rows)) * work.parameters.itemsize
    rows["fields"] = [number for field in work.fields for number in (address(field), field.size)]
    floats = images["target"]["width"].astype(np.int64) * (images["channels"] + _WORK_ROWS)
    return Task(_warp, rows), int(computing["workspace"][0] + 4 * floats.max())


@task(_JOB)
def _warp(job: Row, scratch: int) -> bool:
    row, width = job.row, np.int64(job.row.image.target.width)
    places = scratch + row.workspace
    planes = places + 4 * _WORK_ROWS * width
    for y in range(row.image.target.height if width * row.image.channels else 0):
        call(job.locate, (job, y, places))
        call(row.read_row, (job, row.source + row.source_in_scratch * scratch, places, planes))
        call(row.finish_row, (row, y, planes))
    return True


@functools.cache
def _row_locator(map: Map) -> Kernel:
    locate, parameters = map.locate, numba.from_dtype(map.parameters)

    @callback(_JOB, np.int64, np.int64)
    def locate_row(job: Row, y: int, places: int) -> bool:
        image, own = private_copy(job.row.image), private_copy(array_at(job.map, 1, parameters)[0])
        width, fields = np.int64(image.target.width), arrays_at(address_of(job.fields), _FIELDS)
        ys, xs = array_at(places, width, f32), array_at(places + 4 * width, width, f32)
        for x in range(width):
            ys[u64(x)], xs[u64(x)] = locate(own, output_index(image.y, y), output_index(image.x, x), fields)
        return True

    return locate_row


@functools.cache
def _row_sampler(dtype: np.dtype[Any]) -> Kernel:
    stored, load, interpolate = storage_type(dtype), converters(dtype)[0], interpolator(dtype)
    is_bytes = bool(dtype == np.uint8)

    @helper
    def read_inside(source: Array, view: Row, taps: int, corners: Array, fractions: Array, plane: Array) -> None:
        below, beside, width = view.stride_y, view.stride_x, len(corners)
        for x in range(width):
            at = corners[u64(x)]
            if at >= 0 and taps == 1:
                plane[u64(x)] = load(source[u64(at)])
            elif at >= 0:
                upper = load(source[u64(at)]), load(source[u64(at + beside)])
                lower = load(source[u64(at + below)]), load(source[u64(at + below + beside)])
                plane[u64(x)] = _bilinear(upper, lower, fractions[u64(x)], fractions[u64(width + x)])

    @callback(_JOB, np.int64, np.int64, np.int64)
    def sample_row(job: Row, base: int, places: int, planes_address: int) -> bool:
        image, sampling = job.row.image, job.sampling
        view, width, channels = image.source, np.int64(image.target.width), image.channels
        source, planes = array_at(base, span(view, channels), stored), array_at(planes_address, channels * width, f32)
        ys, xs = array_at(places, width, f32), array_at(places + 4 * width, width, f32)
        corners, fractions = (
            array_at(places + 8 * width, width, np.int64),
            array_at(places + 16 * width, 2 * width, f32),
        )
        inside = _find_corners(view, sampling, ys, xs, corners, fractions)
        if inside and is_bytes and channels == view.stride_x == 3 and view.stride_c == 1:
            pixels, words = array_at(base, len(source), np.uint8), array_at(places + 24 * width, 4 * width, np.uint32)
            _read_rgb(pixels, view, sampling.taps, corners, fractions, words, planes)
        elif inside:
            for c in range(channels):
                read_inside(source[c * view.stride_c :], view, sampling.taps, corners, fractions, planes[c * width :])
        for c in range(channels if inside < width else 0):
            plane, fill = planes[c * width :], sampling.fill[min(c, 3)]
            for x in range(width):
                plane[u64(x)] = fill if corners[u64(x)] == _OUTSIDE else plane[u64(x)]
        for x in range(width if inside < width else 0):
            for c in range(0, channels if corners[u64(x)] == _ON_THE_EDGE else 0, 3):
                red, green, blue = interpolate(image, sampling, source, ys[x], xs[x], c)
                planes[min(c + 2, channels - 1) * width + x], planes[min(c + 1, channels - 1) * width + x] = blue, green
                planes[c * width + x] = red
        return True

    return sample_row


@helper
def _find_corners(view: Row, sampling: Row, ys: Array, xs: Array, corners: Array, fractions: Array) -> int:
    """Note the offset of each pixel's first tap, if all its taps lie inside. Returns how many pixels' do."""
    taps, filled, repeated = sampling.taps, sampling.border == _CONSTANT, sampling.border == _REPLICATE
    height, width, offset, below, beside = view.height, view.width, view.offset, view.stride_y, view.stride_x
    # Beyond an edge that is repeated, the place on the edge gives the same value.
    clamped, count = repeated and taps < 4 and min(height, width) >= taps, 0
    for x in range(len(xs)):
        (top, down), (left, across) = first_tap(ys[u64(x)], taps), first_tap(xs[u64(x)], taps)
        if clamped:
            (top, down), (left, across) = _clamp(top, down, height - taps), _clamp(left, across, width - taps)
        inside = (top >= 0) & (top <= height - taps) & (left >= 0) & (left <= width - taps) & (taps < 4)
        outside = filled & ((top <= -taps) | (top >= height) | (left <= -taps) | (left >= width))
        corners[u64(x)] = offset + top * below + left * beside if inside else _OUTSIDE if outside else _ON_THE_EDGE
        fractions[u64(x)], fractions[u64(len(xs) + x)] = down, across
        count += inside
    return count


@helper
def _clamp(first: Any, fraction: Any, last: Any) -> Any:
    return np.int32(min(max(first, 0), last)), f32(0) if first < 0 else f32(1) if first > last else fraction


@helper
def _bilinear(upper: Any, lower: Any, down: Any, across: Any) -> Any:
    back, up = f32(1) - across, f32(1) - down
    return (upper[0] * back + upper[1] * across) * up + (lower[0] * back + lower[1] * across) * down


@helper
def _read_rgb(
    source: Array, view: Row, taps: int, corners: Array, fractions: Array, words: Array, planes: Array
) -> None:
    """Packed bytes, in two loops: one that only fetches words, and one that vectorises. No word passes a row's end."""
    width, below, first = len(corners), view.stride_y, view.offset
    if taps == 1:
        for x in range(width):
            at = u64(corners[u64(x)] if corners[u64(x)] >= 0 else first)
            words[u64(x)] = source[at] | source[at + u64(1)] << 8 | source[at + u64(2)] << 16
        for c in range(3):
            for x in range(width):
                planes[u64(c * width + x)] = _byte(words[u64(x)], c)
        return
    for x in range(width):
        corner = corners[u64(x)] if corners[u64(x)] >= 0 else first
        words[u64(x)], words[u64(width + x)] = word_at(source, corner), word_at(source, corner + 2)
        words[u64(2 * width + x)] = word_at(source, corner + below)
        words[u64(3 * width + x)] = word_at(source, corner + below + 2)
    for c in range(3):
        for x in range(width):
            upper = _byte(words[u64(x)], c), _byte(words[u64(width + x)], c + 1)
            lower = _byte(words[u64(2 * width + x)], c), _byte(words[u64(3 * width + x)], c + 1)
            planes[u64(c * width + x)] = _bilinear(upper, lower, fractions[u64(x)], fractions[u64(width + x)])


@helper
def _byte(word: Any, number: int) -> Any:
    return f32(np.int32(np.uint32(word >> np.uint32(8 * number)) & np.uint32(255)))
