"""The image families on the GPU: one descriptor upload, then one launch for the filter weights and one for the pixels.

A thread makes one column of four output rows. Those rows share most of their source rows, so each source row is
filtered horizontally once and used four times, as in a separable filter but with no intermediate image. Neighbouring
threads read neighbouring source pixels and write neighbouring output pixels.
"""

import functools
from typing import TYPE_CHECKING, Any, TypeAlias

import numba
import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.cuda.kernel import GpuKernel, gpu_kernel
from pipeflow.families.image.filters import ONE, f32, first_tap, write_weights
from pipeflow.families.image.steps import STEP, Steps, apply_to_pixel
from pipeflow.families.image.tables import IMAGE
from pipeflow.native.intrinsics import aligned_quad, prefetch
from pipeflow.native.jit import Row, array_of, compiled, helper, record
from pipeflow.native.values import converters, rounded, storage_type

if TYPE_CHECKING:
    from pipeflow.cuda.queue import Queue

Quad: TypeAlias = tuple[Any, Any, Any, Any]  # one value for each of a thread's rows
u64 = np.uint64  # a signed index costs a wrap-around check
i32, u32 = np.int32, np.uint32  # Numba widens all arithmetic to 64 bits, which a GPU has to emulate; casts undo that

_ROW = record(
    image=IMAGE,
    firsts=i32,  # an index: where each column's source pixels start, then each group of four rows'
    x_weights=i32,  # [tap][column], so that a warp reads them together
    y_weights=i32,  # [group][source row][4]
    source_rows=i32,  # that a group reads
    unrolled=i32,  # how many horizontal taps to take at once
    steps=i32,
    step_count=i32,
    step_stride=i32,
)


def kernels(source: np.dtype[Any], target: np.dtype[Any], *, affine: bool) -> list[GpuKernel]:
    """`affine` says that all steps are, which takes fewer registers."""
    return [_tabulate, *(_renderer(source, target, affine, rgb) for rgb in {False, source == np.uint8})]


def render(queue: "Queue", images: Array, steps: Steps, source: Any, target: Any, *, affine: bool) -> None:
    rows = np.empty(len(images), _ROW)
    rgb, first_count, weight_count, most_groups, widest = lay_out(
        images, rows, source.dtype == np.uint8, *steps.table.shape[1:]
    )
    if weight_count >= 1 << 31:
        raise ValueError("the batch's images are too large to be resampled together on the GPU")
    table, step_table, lookups = queue.upload_tables(rows, steps.table, steps.lookups)
    memory = queue.allocate(4 * weight_count + 8 * first_count)
    weights, firsts = memory[: 4 * weight_count], memory[4 * weight_count :]
    queue.launch(_tabulate, (len(rows), 2, max(4 * most_groups, widest)), table, firsts, weights)
    arrays = table, step_table, lookups, firsts, weights, source, target
    queue.launch(_renderer(source.dtype, target.dtype, affine, rgb), (len(rows), most_groups, widest), *arrays)


@compiled(array_of(IMAGE), array_of(_ROW, writable=True), numba.boolean, numba.int64, numba.int64)
def lay_out(
    images: Array, rows: Array, rgb: bool, step_count: int, step_stride: int
) -> tuple[bool, int, int, int, int]:
    """Fill `rows`. Returns whether all images are packed RGB bytes, the tables' lengths, and the grid."""
    for image in images:
        rgb &= (image.channels == 3) & (image.source.stride_x == 3) & (image.source.stride_c == 1)
    firsts = weights = most_groups = widest = 0
    for n in range(len(images)):
        row = rows[n]
        row.image = images[n]
        image, taps = row.image, row.image.x.taps
        width, groups = image.target.width, (image.target.height + 3) // 4
        # Unrolling pads the taps with zero weights, which would spread a float image's NaNs.
        unrolled = 2 if taps <= 2 else 3 if -taps % 3 < -taps % 4 else 4
        row.unrolled = unrolled if rgb and taps > 1 and taps + -taps % unrolled <= image.source.width else 1
        image.x.taps += -taps % row.unrolled
        row.source_rows = min(image.y.taps + ((3 * abs(image.y.step) + ONE - 1) >> 32), image.source.height)
        row.firsts, row.y_weights, row.x_weights = firsts, weights, weights + 4 * row.source_rows * groups
        row.steps, row.step_count, row.step_stride = n * step_count * step_stride, step_count, step_stride
        firsts += width + groups
        weights += 4 * row.source_rows * groups + (image.x.taps * width + 3) // 4 * 4  # quads stay aligned
        most_groups, widest = max(most_groups, groups), max(widest, width)
    return rgb, firsts, weights, most_groups, widest


@gpu_kernel(_ROW, np.int64, f32, block=(2, 32))
def _tabulate(sample: int, axis: int, j: int, rows: Array, firsts: Array, weights: Array) -> None:
    row = rows[u64(sample)]
    image, view, height, width = row.image, row.image.source, row.image.target.height, row.image.target.width
    if axis == 0 and j < width:
        left = first_tap(image.x, view.width, j)
        firsts[u64(row.firsts + j)] = left * view.stride_x
        write_weights(image.x, view.width, j, left, image.x.taps, weights, row.x_weights + j, width)
    elif axis == 1 and j >> 2 < (height + 3) >> 2:
        extent, group = view.height, j >> 2
        ends = first_tap(image.y, extent, 4 * group), first_tap(image.y, extent, min(4 * group + 3, height - 1))
        top = min(ends[0], ends[1], extent - row.source_rows)
        if j & 3 == 0:
            firsts[u64(row.firsts + width + group)] = view.offset + top * view.stride_y
        at = row.y_weights + 4 * group * row.source_rows + (j & 3)
        write_weights(image.y, extent, min(j, height - 1), top, row.source_rows, weights, at, 4)


def _filter(dtype: np.dtype[Any], rgb: bool, unrolled: int) -> Any:
    """A helper that gives channels c to c + 2 of a thread's four rows."""
    load, accumulate = converters(dtype)[0], _accumulate_nonzero if dtype.kind == "f" else _accumulate

    @helper
    def blend(source: Array, at: int, across: Quad, stride_x: int, second: int, third: int) -> Any:
        red, green, blue = load(source[u64(at)]), load(source[u64(at + second)]), load(source[u64(at + third)])
        red, green, blue = across[0] * red, across[0] * green, across[0] * blue
        for k in range(1, unrolled):
            red += across[k] * load(source[u64(at + k * stride_x)])
            green += across[k] * load(source[u64(at + k * stride_x + second)])
            blue += across[k] * load(source[u64(at + k * stride_x + third)])
        return red, green, blue

    @helper
    def filtered(row: Row, corner: int, group: int, x: int, c: int, weights: Array, source: Array) -> Any:
        image, view, width = row.image, row.image.source, row.image.target.width
        # As constants, these become immediate offsets from one address per source row.
        stride_x = 3 if rgb else view.stride_x
        second = 1 if rgb else min(1, image.channels - 1 - c) * view.stride_c
        third = 2 if rgb else min(2, image.channels - 1 - c) * view.stride_c
        stride_y, span = view.stride_y, i32(4 * row.source_rows)
        first = i32(row.y_weights + group * span)
        reds = greens = blues = (f32(0), f32(0), f32(0), f32(0))
        column, taps_left = i32(row.x_weights + x), image.x.taps
        while True:
            across = (
                weights[u32(column)],
                weights[u32(column + width)] if unrolled > 1 else f32(0),
                weights[u32(column + 2 * width)] if unrolled > 2 else f32(0),
                weights[u32(column + 3 * width)] if unrolled > 3 else f32(0),
            )
            at, down, end = corner, first, i32(first + span)
            while down < end:
                red, green, blue = blend(source, at, across, stride_x, second, third)
                shares = aligned_quad(weights, u32(down))
                reds, greens = accumulate(reds, shares, red), accumulate(greens, shares, green)
                blues = accumulate(blues, shares, blue)
                at, down = at + stride_y, i32(down + 4)
            column, taps_left = i32(column + unrolled * width), i32(taps_left - unrolled)
            corner += unrolled * stride_x
            if taps_left <= 0:
                return reds, greens, blues

    return filtered


@helper
def _accumulate(total: Quad, share: Quad, value: Any) -> Quad:
    a, b, c, d = total
    return a + share[0] * value, b + share[1] * value, c + share[2] * value, d + share[3] * value


@helper
def _accumulate_nonzero(total: Quad, share: Quad, value: Any) -> Quad:
    """A NaN must not reach the rows of the group that do not use it."""
    a, b, c, d = _accumulate(total, share, value)
    return (
        a if share[0] else total[0],
        b if share[1] else total[1],
        c if share[2] else total[2],
        d if share[3] else total[3],
    )


@helper
def _apply_to_quads(row: Row, c: int, reds: Quad, greens: Quad, blues: Quad, steps: Array, lookups: Array) -> Any:
    a = apply_to_pixel(row, c, (reds[0], greens[0], blues[0]), steps, lookups)
    b = apply_to_pixel(row, c, (reds[1], greens[1], blues[1]), steps, lookups)
    d = apply_to_pixel(row, c, (reds[2], greens[2], blues[2]), steps, lookups)
    e = apply_to_pixel(row, c, (reds[3], greens[3], blues[3]), steps, lookups)
    return (a[0], b[0], d[0], e[0]), (a[1], b[1], d[1], e[1]), (a[2], b[2], d[2], e[2])


@helper
def _apply_affine(values: Quad, step: Row) -> Quad:
    (a, b, c, d), low, high, gain, bias = values, step.low, step.high, step.gain, step.bias
    if low < high:
        a, b, c, d = rounded(a, low, high), rounded(b, low, high), rounded(c, low, high), rounded(d, low, high)
    return a * gain + bias, b * gain + bias, c * gain + bias, d * gain + bias


@functools.cache
def _renderer(source_dtype: np.dtype[Any], target_dtype: np.dtype[Any], affine: bool, rgb: bool) -> GpuKernel:
    """`rgb` is for batches of packed RGB bytes. Other images are taken three channels at a time, tap by tap."""
    filter_1, filter_2, filter_3, filter_4 = (_filter(source_dtype, rgb, n) for n in (1, 2, 3, 4))
    convert, stored = converters(target_dtype)[1], map(storage_type, (source_dtype, target_dtype))

    @helper
    def store(values: Quad, target: Array, at: int, stride: int, count: Any) -> None:
        target[u64(at)] = convert(values[0])
        if count > 1:
            target[u64(at + stride)] = convert(values[1])
        if count > 2:
            target[u64(at + 2 * stride)] = convert(values[2])
        if count > 3:
            target[u64(at + 3 * stride)] = convert(values[3])

    @gpu_kernel(_ROW, STEP, f32, np.int64, f32, *stored, block=(2, 32))
    def render(sample: int, group: Any, x: Any, *arrays: Array) -> None:
        rows, steps, lookups, firsts, weights, source, target = arrays
        row = rows[u32(sample)]
        view, channels = row.image.target, 3 if rgb and affine else row.image.stored
        x, group, width, rows_left = i32(x), i32(group), view.width, i32(view.height - 4 * group)
        if (x >= width) | (rows_left <= 0):
            return
        corner = firsts[u32(row.firsts + x)] + firsts[u32(row.firsts + width + group)]
        ahead, pitch, count = corner, row.image.source.stride_y, row.source_rows
        while count > 1:  # or each source row would wait for memory in turn
            ahead, count = ahead + pitch, i32(count - 1)
            prefetch(source, ahead)
        for c in range(0, channels, 3):
            start = corner + c * row.image.source.stride_c
            if rgb and row.unrolled == 4:
                reds, greens, blues = filter_4(row, start, group, x, c, weights, source)
            elif rgb and row.unrolled == 3:
                reds, greens, blues = filter_3(row, start, group, x, c, weights, source)
            elif rgb and row.unrolled == 2:
                reds, greens, blues = filter_2(row, start, group, x, c, weights, source)
            else:
                reds, greens, blues = filter_1(row, start, group, x, c, weights, source)
            step, steps_left = i32(row.steps + c), row.step_count
            while affine and steps_left > 0:
                reds = _apply_affine(reds, steps[u32(step)])
                greens = _apply_affine(greens, steps[u32(step + min(1, channels - 1 - c))])
                blues = _apply_affine(blues, steps[u32(step + min(2, channels - 1 - c))])
                step, steps_left = i32(step + row.step_stride), i32(steps_left - 1)
            if not affine:
                reds, greens, blues = _apply_to_quads(row, c, reds, greens, blues, steps, lookups)
            # Read before the first store, which might alias them for all that the compiler knows.
            stride_y, stride_c = view.stride_y, view.stride_c
            at = view.offset + u32(4 * group) * stride_y + u32(x) * view.stride_x + c * stride_c
            store(reds, target, at, stride_y, rows_left)
            if c + 1 < channels:
                store(greens, target, at + stride_c, stride_y, rows_left)
            if c + 2 < channels:
                store(blues, target, at + 2 * stride_c, stride_y, rows_left)

    return render
