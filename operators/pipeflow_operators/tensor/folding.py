"""The kernel of the reductions. Both devices combine values in the same order."""

import functools
from typing import Any

import numpy as np

from pipeflow.custom import GridKernel, Row, grid_kernel, helper, record
from pipeflow.types import Array

# The source is blocks of `length` elements. Result j of a block combines its elements j, j + lanes, j + 2 * lanes...
# `width` counts the results of all blocks, and `height` is 1.
_FIELDS = dict.fromkeys(("height", "width", "source", "target", "length", "lanes"), np.int64)
_VECTOR = 16  # fewer lanes than this are not worth a vectorised loop
_LINES = 4  # are folded at once, since starting that loop costs more than a short line does


@helper
def _sum(total: Any, value: Any, centre: Any) -> Any:
    return total + value


@helper
def _squares(total: Any, value: Any, centre: Any) -> Any:
    return total + value * value


@helper
def _deviations(total: Any, value: Any, centre: Any) -> Any:
    return total + (value - centre) * (value - centre)


@helper
def _min(total: Any, value: Any, centre: Any) -> Any:
    return value if value < total else total


@helper
def _max(total: Any, value: Any, centre: Any) -> Any:
    return value if value > total else total


@helper
def _divided(total: Any, divisor: Any) -> Any:
    return total / divisor


@helper
def _whole(total: Any, divisor: Any) -> Any:
    return total


_STEPS = {"sum": _sum, "squares": _squares, "deviations": _deviations, "min": _min, "max": _max}


@functools.cache
def fold_kernel(kind: str, source_type: np.dtype[Any], dtype: np.dtype[Any]) -> GridKernel:
    """Takes the source, the target, and centres that are laid out like the target. Only floats are divided."""
    step, finish, wide = _STEPS[kind], _divided if dtype.kind == "f" else _whole, dtype.type
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    neutral = wide({"max": limits[0], "min": limits[1]}.get(kind, 0))
    row_type = record(**_FIELDS, divisor=dtype)

    @helper
    def result(row: Row, block: Any, lane: Any, source: Array, target: Array, centres: Array) -> None:
        to, total = np.uint64(row.target + block * row.lanes + lane), neutral
        at, end = row.source + block * row.length + lane, row.source + (block + 1) * row.length
        while at < end:
            total = wide(step(total, wide(source[np.uint64(at)]), centres[to]))
            at += row.lanes
        target[to] = finish(total, row.divisor)

    @grid_kernel(row_type, source_type, dtype, dtype, block=(1, 128))
    def fold(row: Row, y: int, x: int, source: Array, target: Array, centres: Array) -> None:
        block = np.int64(np.uint64(x) // np.uint64(row.lanes))
        result(row, block, x - block * row.lanes, source, target, centres)

    def fold_by_lines(row: Row, source: Array, target: Array, centres: Array) -> None:
        if row.lanes == 1 and row.length == 3:  # over the colours: vectorised across pixels
            for x in range(row.width):
                to, total = np.uint64(row.target + x), neutral
                for colour in range(3):
                    total = wide(step(total, wide(source[np.uint64(row.source + 3 * x + colour)]), centres[to]))
                target[to] = finish(total, row.divisor)
            return
        for block in range(row.width // max(row.lanes, 1)):
            if row.lanes < _VECTOR:
                for lane in range(row.lanes):
                    result(row, block, lane, source, target, centres)
                continue
            first = row.target + block * row.lanes
            for lane in range(row.lanes):
                target[np.uint64(first + lane)] = neutral
            grouped = row.length - row.length % (_LINES * row.lanes)
            for line in range(0, grouped, _LINES * row.lanes):
                at = row.source + block * row.length + line
                for lane in range(row.lanes):
                    to = np.uint64(first + lane)
                    total = target[to]
                    for n in range(_LINES):
                        total = wide(step(total, wide(source[np.uint64(at + n * row.lanes + lane)]), centres[to]))
                    target[to] = total
            for line in range(grouped, row.length, row.lanes):
                at = row.source + block * row.length + line
                for lane in range(min(row.lanes, row.length - line)):
                    to = np.uint64(first + lane)
                    target[to] = step(target[to], wide(source[np.uint64(at + lane)]), centres[to])
            for lane in range(row.lanes):
                target[np.uint64(first + lane)] = finish(target[np.uint64(first + lane)], row.divisor)

    return fold.by_rows(fold_by_lines)
