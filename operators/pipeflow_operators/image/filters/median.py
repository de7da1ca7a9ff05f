"""The median of a window.

It is found bit by bit, from the highest: a bit is set if at most half of the window lies below the result with it.
That takes no sorting and no branch, so on the CPU whole lines are worked on at once. There, the usual 3x3 and 5x5
windows go through sorting networks instead.
"""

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
    Numbers,
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    frame_row,
    grid_kernel,
    helper,
    operator,
)
from pipeflow.types import Array
from pipeflow_operators.image.checks import bits_of
from pipeflow_operators.image.filters.linear import odd_sizes

u64 = np.uint64

_ROW = frame_row(window_y=np.int64, window_x=np.int64, work=np.int64, counts=np.int64)


def _ordering(dtype: np.dtype[Any]) -> tuple[Any, Any, Any]:
    """The unsigned type of the same size, and helpers to and from keys of that type which sort as the values do."""
    unsigned, top = bits_of(dtype), 8 * dtype.itemsize - 1
    flip_positive = unsigned(0 if dtype.kind == "u" else 1 << top)
    flip_negative = ~unsigned(0) if dtype.kind == "f" else flip_positive

    @helper
    def to_key(value: Any) -> Any:
        return unsigned(value ^ (flip_negative if value >> top else flip_positive))

    @helper
    def from_key(key: Any) -> Any:
        return unsigned(key ^ (flip_positive if key >> top else flip_negative))

    return unsigned, to_key, from_key


@helper
def _line_at(row: Row, y: int) -> Any:
    return row.source + min(max(y, 0), row.size_y - 1) * row.size_x * row.step


@functools.cache
def _by_values(dtype: np.dtype[Any]) -> GridKernel:
    (unsigned, to_key, from_key), bits = _ordering(dtype), 8 * dtype.itemsize

    @grid_kernel(_ROW, unsigned, unsigned)
    def median_value(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        pixel, median = x // row.step, 0
        for bit in range(bits - 1, -1, -1):
            below = 0
            for j in range(row.window_y):
                line = _line_at(row, y + j - row.window_y // 2) + x - pixel * row.step
                for i in range(row.window_x):
                    column = min(max(pixel + i - row.window_x // 2, 0), row.size_x - 1)
                    below += 1 if np.int64(to_key(source[u64(line + column * row.step)])) < median + (1 << bit) else 0
            if below <= row.window_y * row.window_x // 2:
                median += 1 << bit
        target[u64(row.target + y * row.width + x)] = from_key(unsigned(median))

    return median_value


@helper
def _sorted(a: Any, b: Any, c: Any) -> Any:
    low, high = min(a, b), max(a, b)
    return min(low, c), max(low, min(high, c)), max(high, c)


@helper
def _median_of_nine(lines: Array, pitch: int, step: int, median: Array) -> None:
    for x in range(len(median)):
        a = _sorted(lines[u64(x)], lines[u64(x + step)], lines[u64(x + 2 * step)])
        at = x + pitch
        b = _sorted(lines[u64(at)], lines[u64(at + step)], lines[u64(at + 2 * step)])
        at += pitch
        c = _sorted(lines[u64(at)], lines[u64(at + step)], lines[u64(at + 2 * step)])
        middle = _sorted(a[1], b[1], c[1])[1]
        median[u64(x)] = _sorted(max(a[0], b[0], c[0]), middle, min(a[2], b[2], c[2]))[1]


@helper
def _sorted_five(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    a, b = min(a, b), max(a, b)
    c, d, e = _sorted(c, d, e)
    a, d = min(a, d), max(a, d)
    b, e = min(b, e), max(b, e)
    middle = _sorted(max(a, c), b, d)
    return min(a, c), middle[0], middle[1], middle[2], e


@helper
def _five_at(lines: Array, at: int, step: int) -> Any:
    a, b, c = lines[u64(at)], lines[u64(at + step)], lines[u64(at + 2 * step)]
    return _sorted_five(a, b, c, lines[u64(at + 3 * step)], lines[u64(at + 4 * step)])


@helper
def _median_of_25(lines: Array, pitch: int, step: int, median: Array) -> None:
    """Once a window's rows and columns are sorted, only the three middle antidiagonals can hold its median."""
    for x in range(len(median)):
        a, b, c = _five_at(lines, x, step), _five_at(lines, x + pitch, step), _five_at(lines, x + 2 * pitch, step)
        d, e = _five_at(lines, x + 3 * pitch, step), _five_at(lines, x + 4 * pitch, step)
        p, q = _sorted_five(a[0], b[0], c[0], d[0], e[0]), _sorted_five(a[1], b[1], c[1], d[1], e[1])
        r, s = _sorted_five(a[2], b[2], c[2], d[2], e[2]), _sorted_five(a[3], b[3], c[3], d[3], e[3])
        t = _sorted_five(a[4], b[4], c[4], d[4], e[4])
        middle = _sorted_five(p[4], q[3], r[2], s[1], t[0])[2]
        median[u64(x)] = _sorted(max(p[3], q[2], r[1], s[0]), middle, min(q[4], r[3], s[2], t[1]))[1]


@functools.cache
def _by_lines(dtype: np.dtype[Any]) -> GridKernel:
    """A cell is a whole frame. The window's lines are kept in a ring, as keys and with their borders."""
    (unsigned, to_key, from_key), bits = _ordering(dtype), 8 * dtype.itemsize

    @helper
    def read_line(row: Row, source: Array, at: int, line: Array) -> None:
        length, margin = row.size_x * row.step, row.window_x // 2 * row.step
        for x in range(length):
            line[u64(margin + x)] = to_key(source[u64(at + x)])
        for x in range(margin):
            line[u64(margin - 1 - x)] = line[u64(margin - 1 - x + row.step)]
            line[u64(margin + length + x)] = line[u64(margin + length + x - row.step)]

    @helper
    def search(row: Row, lines: Array, pitch: int, median: Array, below: Array) -> None:
        half, step = np.uint16(row.window_y * row.window_x // 2), row.step
        median[:] = 0
        for bit in range(bits - 1, -1, -1):
            flag = unsigned(1 << bit)
            below[:] = 0
            for j in range(row.window_y):
                for at in range(j * pitch, j * pitch + row.window_x * step, 5 * step):
                    left = row.window_x - (at - j * pitch) // step  # five values are read, and some may not count
                    for x in range(len(median)):
                        trial, count = unsigned(median[u64(x)] | flag), np.uint8(0)
                        for i in range(5):
                            count = np.uint8(count + ((lines[u64(at + x + i * step)] < trial) & (i < left)))
                        below[u64(x)] += count
            for x in range(len(median)):
                median[u64(x)] |= flag if below[u64(x)] <= half else unsigned(0)

    @grid_kernel(_ROW, unsigned, np.uint16, unsigned, unsigned)
    def median_frame(row: Row, _y: int, _x: int, work: Array, counts: Array, source: Array, target: Array) -> None:
        length = row.size_x * row.step
        pitch = length + (row.window_x + 3) * row.step
        median, lines = work[row.work : row.work + length], work[row.work + pitch :]
        for y in range(1 - row.window_y, row.size_y):
            read_line(row, source, _line_at(row, y + row.window_y // 2), lines[y % row.window_y * pitch :])
            if y < 0:
                continue
            if row.window_y == 3 and row.window_x == 3:
                _median_of_nine(lines, pitch, row.step, median)
            elif row.window_y == 5 and row.window_x == 5:
                _median_of_25(lines, pitch, row.step, median)
            else:
                search(row, lines, pitch, median, counts[row.counts : row.counts + length])
            for x in range(length):
                target[u64(row.target + y * length + x)] = from_key(median[u64(x)])

    return median_frame


@dataclass(frozen=True)
class MedianBlur(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"window_size": odd_sizes(2, 1, 255)}

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_by_values(dtype) if device == "gpu" else _by_lines(dtype)]

    def apply(self, ctx: Context, frames: Frames, window_size: Array) -> Ragged:
        dtype, (across, down) = frames.dtype, window_size.T.astype(np.int64)
        if ctx.node.device == "gpu":
            return frames.map(ctx, _by_values(dtype), window_y=down, window_x=across)
        pitch = (frames.extent("W") + across + 3) * frames.step
        work, counts = ctx.allocate((pitch * (down + 1))[:, None], dtype), ctx.allocate(pitch[:, None], np.uint16)
        fields = {"window_y": down, "window_x": across, "work": work.offsets, "counts": counts.offsets}
        return frames.map(ctx, _by_lines(dtype), work.data, counts.data, height=1, width=1, **fields)


@operator(gpu=True)
def median_blur(
    images: DataNode,
    /,
    *,
    window_size: PerSample[Numbers] = 3,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace each value by the median of its channel in a window around it. Edge pixels repeat outside the image.

    >>> fn.median_blur(images, window_size=(5, 3))

    Args:
        window_size: One size, or the width and the height. Odd, up to 255.
    """
    return MedianBlur().emit(images, window_size=window_size, device=device, name=name)
