"""The correlation that the linear filters share: a sum of terms, each a product of weights along z, y and x."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import Context, Frames, GridKernel, Ragged, Row, frame_row, grid_kernel, helper, record
from pipeflow.custom.kernels import converters, storage_type
from pipeflow.types import Array

f32, u64 = np.float32, np.uint64

BORDERS = ("reflect_101", "reflect_1001", "wrap", "clamp", "constant")
REFLECT_101, REFLECT_1001, WRAP, CLAMP, CONSTANT = range(len(BORDERS))
FLOAT = np.dtype(np.float32)

_TAPS = record(weights=np.int64, count=np.int64, first=np.int64)  # `first` counts from the output's position
_ROW = frame_row(
    **dict.fromkeys(("z", "size_z", "out_y", "out_x", "taps", "terms", "border", "work", "pitch", "ring"), np.int64),
    fill=f32,
)


@dataclass(frozen=True)
class Stencil:
    """Arrays start with `[frame, term, axis]`, where the axes are z, y and x."""

    weights: Array  # with a last axis for the taps
    counts: Array
    firsts: Array
    lines: Array | None = None  # if each term is the one before it a line lower: how many have taps, for each frame

    @classmethod
    def centred(cls, weights: Array, counts: Array) -> "Stencil":
        return cls(weights, counts, -(counts // 2))

    def along(self, axis: int) -> "Stencil":
        """The factor along one axis, of a stencil with a single term."""
        kept = np.arange(3) == axis
        return Stencil(np.where(kept[:, None], self.weights, 1), np.where(kept, self.counts, 1), self.firsts * kept)


def kernels(source: np.dtype[Any], target: np.dtype[Any], device: str, *, separable: bool) -> list[GridKernel]:
    """Those that `correlate`, or `correlate_separable`, will run."""
    if device == "cpu":
        return [_by_lines(source, target)]
    pairs = [(source, FLOAT), (FLOAT, FLOAT), (FLOAT, target)] if separable else [(source, target)]
    return [_by_values(*pair) for pair in pairs]


def correlate(
    ctx: Context, frames: Frames, stencil: Stencil, output: Ragged, border: int = REFLECT_101, fill: Array | float = 0
) -> Ragged:
    """Fill `output`. A constant border needs terms with a single weight, 1, along z and along y."""
    _, terms, _, longest = stencil.weights.shape
    taps = np.empty(stencil.counts.shape, _TAPS)
    taps["weights"] = np.arange(taps.size).reshape(taps.shape) * longest
    taps["count"], taps["first"] = stencil.counts, stencil.firsts
    out_y, out_x = (replace(frames, batch=output).extent(axis) for axis in "HW")
    rows = frames.table(_ROW, output, out_y=out_y, out_x=out_x, border=border, fill=fill, terms=terms)
    rows["z"], rows["size_z"], rows["taps"] = frames.index("D"), frames.extent("D"), np.arange(len(rows)) * terms * 3
    arrays = taps.ravel(), np.ascontiguousarray(stencil.weights, f32).ravel(), frames.batch.data, output.data
    dtypes = frames.batch.data.dtype, output.data.dtype
    if ctx.node.device == "gpu":
        rows["height"], rows["width"] = out_y, out_x * rows["step"]
        _by_values(*dtypes).run(ctx, rows, *arrays)
    else:
        rows["terms"], rows["ring"] = (terms, 1) if stencil.lines is None else (stencil.lines, stencil.lines)
        rows["pitch"] = (rows["size_x"] + longest) * rows["step"] // 16 * 16 + 16
        work = ctx.allocate((rows["pitch"] * (rows["ring"] + 1))[:, None], f32)
        rows["height"], rows["width"], rows["work"] = 1, 1, work.offsets
        _by_lines(*dtypes).run(ctx, rows, *arrays, work.data)
    return output


def correlate_separable(ctx: Context, frames: Frames, stencil: Stencil, output: Ragged) -> Ragged:
    """`correlate` for a single term. GPU threads share no partial sums, so there it takes a pass for each axis."""
    if ctx.node.device == "cpu":
        return correlate(ctx, frames, stencil, output)
    for axis in (0, 1) if "D" in frames.layout else (1,):
        frames = replace(frames, batch=correlate(ctx, frames, stencil.along(axis), ctx.allocate(output.shapes, f32)))
    return correlate(ctx, frames, stencil.along(2), output)


@helper
def inside(index: Any, size: Any, border: Any) -> Any:
    """The index that stands in for one outside `range(size)`, or -1 for the constant."""
    if 0 <= index < size:
        return index
    if border == CONSTANT:
        return -1
    if border == CLAMP or size == 1:
        return min(max(index, 0), size - 1)
    if border == WRAP:
        return index % size
    repeats_edge = np.int64(border == REFLECT_1001)
    period = 2 * (size - 1 + repeats_edge)
    index %= period
    return index if index < size else period - repeats_edge - index


@helper
def _line_at(row: Row, z: int, y: int) -> Any:
    """Where a line starts in the source, or -1 if it is constant. `z` counts from this frame."""
    slice_, line = inside(row.z + z, row.size_z, row.border), inside(y, row.size_y, row.border)
    if slice_ < 0 or line < 0:
        return -1
    return row.source + ((slice_ - row.z) * row.size_y + line) * row.size_x * row.step


@helper
def _term(row: Row, taps: Array, term: int) -> Any:
    at = row.taps + 3 * term
    return taps[u64(at)], taps[u64(at + 1)], taps[u64(at + 2)]


@functools.cache
def _by_values(source_type: np.dtype[Any], target_type: np.dtype[Any]) -> GridKernel:
    load, store = converters(source_type)[0], converters(target_type)[1]

    @grid_kernel(_ROW, _TAPS, f32, storage_type(source_type), storage_type(target_type))
    def correlate_value(row: Row, y: int, x: int, taps: Array, weights: Array, source: Array, target: Array) -> None:
        pixel = x // row.step
        total = f32(0)
        for term in range(row.terms):
            deep, down, across = _term(row, taps, term)
            for k in range(deep.count):
                for j in range(down.count):
                    line = _line_at(row, deep.first + k, y + down.first + j)
                    partial = f32(0)
                    for i in range(across.count):
                        column = inside(pixel + across.first + i, row.size_x, row.border)
                        at = u64(line + x + (column - pixel) * row.step)
                        value = row.fill if line < 0 or column < 0 else load(source[at])
                        partial += weights[u64(across.weights + i)] * value
                    total += weights[u64(deep.weights + k)] * weights[u64(down.weights + j)] * partial
        target[u64(row.target + y * row.width + x)] = store(total)

    return correlate_value


def _adder(load: Any) -> Any:
    """A helper that adds up to four weighted lines to `total`, or to 0 unless `keep`, and returns how many."""

    @helper
    def add(total: Array, keep: bool, values: Array, at: Any, weights: Array, scale: Any) -> int:
        a, b, c, d = at
        p = weights[0] * scale
        if len(weights) < 3 or min(b, c, d) < 0:
            for i in range(len(total)):
                total[u64(i)] = (total[u64(i)] if keep else f32(0)) + p * load(values[u64(a + i)])
            return 1
        q, r = weights[1] * scale, weights[2] * scale
        if len(weights) == 3:
            for i in range(len(total)):
                first = (total[u64(i)] if keep else f32(0)) + p * load(values[u64(a + i)])
                total[u64(i)] = first + q * load(values[u64(b + i)]) + r * load(values[u64(c + i)])
            return 3
        s = weights[3] * scale
        for i in range(len(total)):
            first = (total[u64(i)] if keep else f32(0)) + p * load(values[u64(a + i)]) + q * load(values[u64(b + i)])
            total[u64(i)] = first + r * load(values[u64(c + i)]) + s * load(values[u64(d + i)])
        return 4

    return add


_add_floats = _adder(converters(FLOAT)[0])


@helper
def _pad(row: Row, line: Array, before: int, after: int) -> None:
    """Put the border on each side of the `size_x` pixels that start at pixel `before`."""
    for n in range(before + after):
        pixel = n if n < before else n + row.size_x
        origin = inside(pixel - before, row.size_x, row.border)
        for c in range(row.step):
            line[u64(pixel * row.step + c)] = row.fill if origin < 0 else line[u64((before + origin) * row.step + c)]


@functools.cache
def _by_lines(source_type: np.dtype[Any], target_type: np.dtype[Any]) -> GridKernel:
    """A cell is a whole frame. For each line and term, source lines are summed, and then shifted copies of the sum."""
    add_sources, store = _adder(converters(source_type)[0]), converters(target_type)[1]

    @helper
    def sum_lines(row: Row, y: int, deep: Row, down: Row, weights: Array, source: Array, line: Array) -> None:
        for k in range(deep.count):
            z, scale, j = deep.first + k, weights[u64(deep.weights + k)], 0
            while j < down.count:
                top, left = y + down.first + j, weights[down.weights + j : down.weights + down.count]
                upper = _line_at(row, z, top), _line_at(row, z, top + 1)
                lower = _line_at(row, z, top + 2), _line_at(row, z, top + 3)
                if upper[0] < 0:
                    line[:] = row.fill
                    return
                j += add_sources(line, j + k > 0, source, upper + lower, left, scale)

    @grid_kernel(_ROW, _TAPS, f32, storage_type(source_type), storage_type(target_type), f32)
    def correlate_frame(
        row: Row, _y: int, _x: int, taps: Array, weights: Array, source: Array, target: Array, work: Array
    ) -> None:
        step, length = row.step, row.out_x * row.step
        total = work[row.work : row.work + length]
        for y in range(row.out_y):
            for term in range(row.terms):
                deep, down, across = _term(row, taps, term)
                before, line = -across.first, work[row.work + (1 + (y + term) % row.ring) * row.pitch :]
                if y == 0 or term >= row.ring - 1:  # the other lines of a ring are left from the last `y`
                    sum_lines(row, y, deep, down, weights, source, line[before * step : (before + row.size_x) * step])
                    _pad(row, line, before, row.out_x + across.count - 1 - before - row.size_x)
                i = 0
                while i < across.count:
                    at = i * step, (i + 1) * step, (i + 2) * step, (i + 3) * step
                    left = weights[across.weights + i : across.weights + across.count]
                    i += _add_floats(total, term + i > 0, line, at, left, f32(1))
            for i in range(length):
                target[u64(row.target + y * length + i)] = store(total[u64(i)])

    return correlate_frame
