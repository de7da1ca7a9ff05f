"""Blocks whose cells have one shape in each column. They stay as they were decoded, and a batch is one copy away."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged, address, helper
from pipeflow.custom.kernels import array_of, compiled
from pipeflow.native.foreign import LONG, POINTER, c_function
from pipeflow.types import Array
from pipeflow_operators.codecs import packed_rows

_memcpy = c_function("memcpy", POINTER, POINTER, POINTER, LONG)
_NUMBERS = array_of(np.int64)


@dataclass(frozen=True)
class Dense:
    columns: Sequence[Array]
    problems: Mapping[int, str]
    cells: Sequence[tuple[tuple[int, ...], int, np.dtype[Any]]]  # each column's shape, count of values, and type
    addresses: Array
    row_bytes: Array
    size: int

    @classmethod
    def of(cls, columns: Sequence[packed_rows.Column], problems: Mapping[int, str]) -> "Dense | None":
        if any(isinstance(column, Ragged) for column in columns):
            return None
        arrays = list(map(np.ascontiguousarray, columns))
        cells = [(array.shape[1:], math.prod(array.shape[1:]), array.dtype) for array in arrays]
        row_bytes = np.array([count * dtype.itemsize for _, count, dtype in cells], np.int64)
        addresses = np.array(list(map(address, arrays)), np.int64)
        return cls(arrays, problems, cells, addresses, row_bytes, sum(array.nbytes for array in arrays))

    @staticmethod
    def alike(blocks: Sequence["Dense"]) -> bool:
        return all(block.cells == blocks[0].cells for block in blocks[1:])


def prepare_dense() -> None:
    _gather_short.load()
    _gather_long.load()


def gather_dense(ctx: Context, blocks: Sequence[Dense], which: Array, rows: Array) -> list[Ragged]:
    """For each sample, row `rows[i]` of `blocks[which[i]]`."""
    size = len(rows)
    arrays = [
        packed_rows.allocate(ctx, size * count, dtype).reshape(size, *shape) for shape, count, dtype in blocks[0].cells
    ]
    targets = np.array(list(map(address, arrays)), np.int64)
    sources = np.concatenate([block.addresses for block in blocks])
    is_short = size * (blocks[0].size // len(blocks[0].columns[0])) <= packed_rows.SHORT_COPY
    (_gather_short if is_short else _gather_long)(targets, blocks[0].row_bytes, sources, which, rows)
    return list(map(Ragged.dense, arrays))


def _gather(targets: Array, sizes: Array, sources: Array, which: Array, rows: Array) -> None:
    """Rows that follow each other in a block are copied together."""
    first = 0
    for end in range(1, len(rows) + 1):
        if end == len(rows) or which[end] != which[first] or rows[end] != rows[end - 1] + 1:
            for column in range(len(sizes)):
                size = sizes[column]
                source = sources[which[first] * len(sizes) + column] + rows[first] * size
                _copy(targets[column] + first * size, source, (end - first) * size)
            first = end


@helper
def _copy(target: int, source: int, size: int) -> None:
    """With a constant size, a copy is one move."""
    if size == 4:
        _memcpy(target, source, 4)
    elif size == 8:
        _memcpy(target, source, 8)
    else:
        _memcpy(target, source, size)


_gather_short = compiled(*[_NUMBERS] * 5)(_gather)
_gather_long = compiled(*[_NUMBERS] * 5, nogil=True)(_gather)
