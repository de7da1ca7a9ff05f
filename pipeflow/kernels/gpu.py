"""The image families on the GPU: one descriptor upload, then one launch for the filter weights and one for the pixels.

A thread makes one column of four output rows. Those rows share most of their source rows, so each source row is
filtered horizontally once and used four times, as in a separable filter but with no intermediate image. Neighbouring
threads read neighbouring source pixels and write neighbouring output pixels.
"""

import functools
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pipeflow.cuda.kernel import GpuKernel, gpu_kernel
from pipeflow.kernels.filters import ONE, f32, first_tap, write_weights
from pipeflow.kernels.steps import STEP, Steps, apply_affine, apply_to_pixel
from pipeflow.kernels.tables import IMAGE, converters, storage_type
from pipeflow.native.intrinsics import aligned_quad
from pipeflow.native.jit import Row, helper, record
from pipeflow.runtime.ragged import starts
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.cuda.queue import Queue

Quad: TypeAlias = tuple[Any, Any, Any, Any]  # one value for each of a thread's rows
u64 = np.uint64  # a signed index costs a wrap-around check

_ROW = record(
    image=IMAGE,
    firsts=np.int64,  # an offset: each column's first source pixel, then each group of four rows'
    x_weights=np.int64,  # [tap][column], so that a warp reads them together
    y_weights=np.int64,  # [group][source row][4]
    steps=np.int64,
    step_count=np.int32,
    step_stride=np.int32,
    source_rows=np.int32,  # that a group reads
    unrolled=np.int32,  # how many horizontal taps to take at once
)


def kernels(
    source: np.dtype[Any], target: np.dtype[Any], *, renders: bool, copies: bool, affine: bool
) -> list[GpuKernel]:
    """`affine` says that all steps are, which takes fewer registers."""
    rendering = [_tabulate, _renderer(source, target, affine)] if renders else []
    return rendering + ([_copier(target.itemsize)] if copies else [])


def copy(queue: "Queue", images: Array, source: Any, target: Any) -> None:
    extent = len(images), int(images["target"]["height"].max()), int(images["target"]["width"].max())
    queue.launch(_copier(target.itemsize), extent, *queue.upload_tables(images), source, target)


def render(queue: "Queue", images: Array, steps: Steps, source: Any, target: Any, *, affine: bool) -> None:
    rows = np.empty(len(images), _ROW)
    rows["image"] = images
    view, width, groups = images["source"], images["target"]["width"], (images["target"]["height"] + 3) // 4
    # Unrolling pads the taps with zero weights, which would spread a float image's NaNs.
    taps = images["x"]["taps"].astype(np.int64)
    unrolled = np.where(taps <= 2, taps, np.where(-taps % 3 < -taps % 4, 3, 4))
    packed_rgb = (images["channels"] == 3) & (view["stride_x"] == 3) & (view["stride_c"] == 1)
    fits = packed_rgb & (source.dtype.kind != "f") & (taps + -taps % np.maximum(unrolled, 1) <= view["width"])
    rows["unrolled"] = unrolled = np.where(fits & (unrolled > 0), unrolled, 1)
    rows["image"]["x"]["taps"] = taps = taps + -taps % unrolled
    spread = (3 * abs(images["y"]["step"]) + ONE - 1) >> 32
    rows["source_rows"] = source_rows = np.minimum(images["y"]["taps"] + spread, view["height"])

    first_counts, y_counts, x_counts = width + groups, 4 * groups * source_rows, taps * width
    rows["firsts"], rows["y_weights"] = starts(first_counts), starts(y_counts)
    rows["x_weights"] = y_counts.sum() + starts(x_counts)
    rows["steps"] = np.arange(len(rows)) * steps.table[0].size
    rows["step_count"], rows["step_stride"] = steps.table.shape[1:]

    table, step_table, lookups = queue.upload_tables(rows, steps.table, steps.lookups)
    firsts, weights = queue.allocate(4 * int(first_counts.sum())), queue.allocate(4 * int((y_counts + x_counts).sum()))
    most_groups, widest = int(groups.max()), int(width.max())
    queue.launch(_tabulate, (len(rows), 2, max(4 * most_groups, widest)), table, firsts, weights)
    arrays = table, step_table, lookups, firsts, weights, source, target
    queue.launch(_renderer(source.dtype, target.dtype, affine), (len(rows), most_groups, widest), *arrays)


@gpu_kernel(_ROW, np.int32, f32, block=(2, 64))
def _tabulate(sample: int, axis: int, j: int, rows: Array, firsts: Array, weights: Array) -> None:
    row = rows[u64(sample)]
    image, height, width = row.image, row.image.target.height, row.image.target.width
    if axis == 0 and j < width:
        left = first_tap(image.x, image.source.width, j)
        firsts[u64(row.firsts + j)] = left
        write_weights(image.x, image.source.width, j, left, image.x.taps, weights, row.x_weights + j, width)
    elif axis == 1 and j >> 2 < (height + 3) >> 2:
        extent, group = image.source.height, j >> 2
        ends = first_tap(image.y, extent, 4 * group), first_tap(image.y, extent, min(4 * group + 3, height - 1))
        top = min(ends[0], ends[1], extent - row.source_rows)
        if j & 3 == 0:
            firsts[u64(row.firsts + width + group)] = top
        at = row.y_weights + 4 * group * row.source_rows + (j & 3)
        write_weights(image.y, extent, min(j, height - 1), top, row.source_rows, weights, at, 4)


def _filter(dtype: np.dtype[Any], unrolled: int) -> Any:
    """A helper that gives channels c to c + 2 of a thread's four rows. Above 1, `unrolled` means packed RGB."""
    load, accumulate = converters(dtype)[0], _accumulate_nonzero if dtype.kind == "f" else _accumulate

    @helper
    def filtered(row: Row, corner: int, group: int, x: int, c: int, weights: Array, source: Array) -> Any:
        image, view, width = row.image, row.image.source, row.image.target.width
        # As constants, these become immediate offsets from one address per source row.
        stride_x = 3 if unrolled > 1 else view.stride_x
        second = 1 if unrolled > 1 else min(1, image.channels - 1 - c) * view.stride_c
        third = 2 if unrolled > 1 else min(2, image.channels - 1 - c) * view.stride_c
        stride_y, source_rows = view.stride_y, row.source_rows
        reds = greens = blues = (f32(0), f32(0), f32(0), f32(0))
        tap = 0
        while tap < image.x.taps:
            column = row.x_weights + tap * width + x
            across = (
                weights[u64(column)],
                weights[u64(column + width)] if unrolled > 1 else f32(0),
                weights[u64(column + 2 * width)] if unrolled > 2 else f32(0),
                weights[u64(column + 3 * width)] if unrolled > 3 else f32(0),
            )
            at, down = corner + tap * stride_x + c * view.stride_c, row.y_weights + 4 * group * source_rows
            for _ in range(source_rows):
                red = green = blue = f32(0)
                for k in range(unrolled):
                    red += across[k] * load(source[u64(at + k * stride_x)])
                    green += across[k] * load(source[u64(at + k * stride_x + second)])
                    blue += across[k] * load(source[u64(at + k * stride_x + third)])
                shares = aligned_quad(weights, down)
                reds, greens = accumulate(reds, shares, red), accumulate(greens, shares, green)
                blues = accumulate(blues, shares, blue)
                at, down = at + stride_y, down + 4
            tap += unrolled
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


@functools.cache
def _renderer(source_dtype: np.dtype[Any], target_dtype: np.dtype[Any], affine: bool) -> GpuKernel:
    filter_1, filter_2, filter_3, filter_4 = (_filter(source_dtype, unrolled) for unrolled in (1, 2, 3, 4))
    convert = converters(target_dtype)[1]

    @helper
    def finish(row: Row, y: int, x: int, c: int, values: Quad, steps: Array, target: Array) -> None:
        a, b, d, e = values
        for n in range(row.step_count if affine else 0):
            step = steps[u64(row.steps + n * row.step_stride + c)]
            a, b, d, e = apply_affine(a, step), apply_affine(b, step), apply_affine(d, step), apply_affine(e, step)
        view = row.image.target
        at, stride, left = (
            view.offset + y * view.stride_y + x * view.stride_x + c * view.stride_c,
            view.stride_y,
            view.height - y,
        )
        target[u64(at)] = convert(a)
        if left > 1:
            target[u64(at + stride)] = convert(b)
        if left > 2:
            target[u64(at + 2 * stride)] = convert(d)
        if left > 3:
            target[u64(at + 3 * stride)] = convert(e)

    @gpu_kernel(_ROW, STEP, f32, np.int32, f32, storage_type(source_dtype), storage_type(target_dtype))
    def render(sample: int, group: int, x: int, *arrays: Array) -> None:
        rows, steps, lookups, firsts, weights, source, target = arrays
        row = rows[u64(sample)]
        view, width, channels = row.image.source, row.image.target.width, row.image.stored
        if x >= width or 4 * group >= row.image.target.height:
            return
        left, top = firsts[u64(row.firsts + x)], firsts[u64(row.firsts + width + group)]
        corner, c = view.offset + top * view.stride_y + left * view.stride_x, 0
        while c < channels:
            if row.unrolled == 4:
                reds, greens, blues = filter_4(row, corner, group, x, c, weights, source)
            elif row.unrolled == 3:
                reds, greens, blues = filter_3(row, corner, group, x, c, weights, source)
            elif row.unrolled == 2:
                reds, greens, blues = filter_2(row, corner, group, x, c, weights, source)
            else:
                reds, greens, blues = filter_1(row, corner, group, x, c, weights, source)
            if not affine:
                reds, greens, blues = _apply_to_quads(row, c, reds, greens, blues, steps, lookups)
            finish(row, 4 * group, x, c, reds, steps, target)
            if c + 1 < channels:
                finish(row, 4 * group, x, c + 1, greens, steps, target)
            if c + 2 < channels:
                finish(row, 4 * group, x, c + 2, blues, steps, target)
            c += 3

    return render


@functools.cache
def _copier(itemsize: int) -> GpuKernel:
    @gpu_kernel(IMAGE, f"u{itemsize}", f"u{itemsize}")
    def copy(sample: int, y: int, x: int, images: Array, source: Array, target: Array) -> None:
        image = images[u64(sample)]
        read, written = image.source, image.target
        if y < written.height and x < written.width:
            at = read.offset + y * read.stride_y + x * read.stride_x
            to = written.offset + y * written.stride_y + x * written.stride_x
            for c in range(image.channels):
                target[u64(to + c * written.stride_c)] = source[u64(at + c * read.stride_c)]

    return copy
