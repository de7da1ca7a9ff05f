"""Rows as self-describing records, so that a batch from any number of blocks is gathered without a step per row.

A record is the int64 shapes of a row's cells and then their bytes. Being in one piece, it takes one read from disk.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import Context, Ragged, Spec, address, helper, starts
from pipeflow.custom.kernels import array_of, compiled
from pipeflow.native.foreign import INT, LONG, POINTER, address_of, c_function
from pipeflow.types import Array

Column: TypeAlias = Array | Ragged  # an array's rows are along its first axis

SHORT_COPY = 1 << 19  # up to here, giving up the GIL risks more than it saves
_SMALL_BATCH = 1 << 16  # below this, the buffer pool costs more than it saves
_TILE = 128
_ODD_MULTIPLIER = 0x2545F4914F6CDD1D
_NUMBERS = array_of(np.int64)

_memcpy = c_function("memcpy", POINTER, POINTER, POINTER, LONG)
_pread = c_function("pread", LONG, INT, POINTER, LONG, LONG)


def prepare() -> None:
    for kernel in (_copy_short, _copy_long, _fetch, _take_short, _take_long):
        kernel.load()


def prepare_spilling() -> None:
    _sum.load()
    read_pieces.load()


def spans(firsts: Array, counts: Array) -> Array:
    """`range(first, first + count)` for each pair, end to end."""
    return np.asarray(np.repeat(firsts - starts(counts), counts) + np.arange(counts.sum()))


def copy(targets: Array, sources: Array, sizes: Array | int) -> None:
    """Copy pieces of memory between addresses, which the caller keeps alive."""
    sizes = np.full(len(targets), sizes) if isinstance(sizes, int) else sizes
    (_copy_short if sizes.sum() + 32 * len(sizes) <= SHORT_COPY else _copy_long)(targets, sources, sizes)


def fetched(sources: Array, count: int) -> Array:
    """The `count` int64 values at each address."""
    values = np.empty((len(sources), count), np.int64)
    if count:
        _fetch(values.ravel(), sources, count)
    return values


def spec_of(column: Column) -> Spec:
    if isinstance(column, Ragged):
        return Spec(column.data.dtype, column.shapes.shape[1])
    return Spec(column.dtype, column.ndim - 1)


def joined(cells: Sequence[Array], spec: Spec) -> Ragged:
    """One or more arrays as a column."""
    shapes = np.array([cell.shape for cell in cells], np.int64).reshape(len(cells), spec.ndim)
    return Ragged.packed(np.concatenate(cells, axis=None, dtype=spec.dtype), shapes)


def pack(columns: Sequence[Column]) -> tuple[Array, Array]:
    """The records of these columns' rows, and where each starts, with the end as a last entry."""
    count = len(columns[0])
    shapes = [c.shapes if isinstance(c, Ragged) else np.broadcast_to(c.shape[1:], (count, c.ndim - 1)) for c in columns]
    header = np.concatenate(shapes, axis=1, dtype=np.int64, casting="unsafe")
    parts = [c if isinstance(c, Ragged) else np.ascontiguousarray(c) for c in (header, *columns)]
    sizes = [p.sizes * p.data.itemsize if isinstance(p, Ragged) else _row_bytes(p) for p in parts]
    bounds = np.zeros(count + 1, np.int64)
    np.cumsum(np.broadcast_to(sum(sizes), count), out=bounds[1:])
    records = np.empty(bounds[-1], np.uint8)
    targets = address(records) + bounds[:-1]
    for part, size in zip(parts, sizes, strict=True):
        copy(targets, part.addresses if isinstance(part, Ragged) else _row_addresses(part), size)
        targets += size
    return records, bounds


def unpack(ctx: Context, records: Array, specs: Sequence[Spec]) -> list[Ragged]:
    """A batch for each column, from the records at these addresses. Tables are wide, so a column must cost little."""
    header = fetched(records, sum(spec.ndim for spec in specs))
    counts = np.empty((header.shape[1], len(records)), np.int64)  # a column has the row of its first axis
    columns: list[int] = []
    outputs, axis, total = [], 0, 0
    for spec in specs:
        if spec.ndim:
            shapes = header[:, axis : axis + spec.ndim].copy()
            ends = shapes.prod(axis=1, out=counts[axis]).cumsum()
            outputs.append(Ragged(data := allocate(ctx, int(ends[-1]), spec.dtype), shapes, ends - counts[axis]))
        else:
            outputs.append(Ragged.dense(data := allocate(ctx, len(records), spec.dtype)))
        columns += address(data), spec.dtype.itemsize, axis if spec.ndim else -1
        axis, total = axis + spec.ndim, total + data.nbytes + 8 * len(records)
    take = _take_short if total <= SHORT_COPY else _take_long
    take(np.array(columns, np.int64), records + 8 * header.shape[1], counts.ravel())
    return outputs


def allocate(ctx: Context, count: int, dtype: np.dtype[Any]) -> Array:
    size = count * dtype.itemsize
    return np.empty(count, dtype) if size < _SMALL_BATCH else ctx.resources.pool.host_array(size).view(dtype)


def _row_bytes(array: Array) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def _row_addresses(array: Array) -> Array:
    return np.asarray(address(array) + np.arange(len(array)) * _row_bytes(array))


def _copy(targets: Array, sources: Array, sizes: Array) -> None:
    for n in range(len(sizes)):
        _memcpy(targets[n], sources[n], sizes[n])


@compiled(array_of(np.int64, writable=True), _NUMBERS, LONG)
def _fetch(values: Array, sources: Array, count: int) -> None:
    for n in range(len(sources)):
        for k in range(count):
            _memcpy(address_of(values) + 8 * (n * count + k), sources[n] + 8 * k, 8)


def _take(columns: Array, sources: Array, counts: Array) -> None:
    """Deal the records' cells to their columns, a tile at a time so that each record is brought to the cache once.

    A column is three numbers: the address that it is filled up to, its item size, and its row of `counts` or -1.
    """
    for first in range(0, len(sources), _TILE):
        tile = sources[first : first + _TILE]
        for column in range(0, len(columns), 3):
            target, size, row = columns[column], columns[column + 1], columns[column + 2]
            if row < 0 and size == 4:
                columns[column] = _take_scalars(target, tile, 4)
            elif row < 0 and size == 8:
                columns[column] = _take_scalars(target, tile, 8)
            else:
                for n in range(len(tile)):
                    length = size if row < 0 else size * counts[row * len(sources) + first + n]
                    _memcpy(columns[column], tile[n], length)
                    columns[column] += length
                    tile[n] += length


@helper
def _take_scalars(target: int, sources: Array, size: int) -> int:
    """With a constant size, a copy is one move, and the cache misses of successive rows overlap."""
    for n in range(len(sources)):
        _memcpy(target + n * size, sources[n], size)
        sources[n] += size
    return target + len(sources) * size


_TAKE = array_of(np.int64, writable=True), array_of(np.int64, writable=True), _NUMBERS
_take_short, _take_long = compiled(*_TAKE)(_take), compiled(*_TAKE, nogil=True)(_take)
_copy_short = compiled(_NUMBERS, _NUMBERS, _NUMBERS)(_copy)
_copy_long = compiled(_NUMBERS, _NUMBERS, _NUMBERS, nogil=True)(_copy)


def checksums(sources: Array, sizes: Array) -> Array:
    """A number for each piece of memory, which changes if any one word of it does, and almost surely if more do."""
    sums = np.empty(len(sizes), np.int64)
    _sum(sums, sources, sizes)
    return sums


@compiled(array_of(np.int64, writable=True), _NUMBERS, _NUMBERS, nogil=True)
def _sum(sums: Array, sources: Array, sizes: Array) -> None:
    for n in range(len(sizes)):
        place, total = address_of(sums) + 8 * n, 1
        for start in range(0, sizes[n], 8):
            sums[n] = 0  # it holds each word in turn
            if start + 8 <= sizes[n]:
                _memcpy(place, sources[n] + start, 8)
            else:
                _memcpy(place, sources[n] + start, sizes[n] - start)
            total = (total ^ sums[n]) * _ODD_MULTIPLIER
            total ^= (total >> 32) & 0xFFFFFFFF
        sums[n] = total


@compiled(_NUMBERS, _NUMBERS, _NUMBERS, INT, nogil=True)
def read_pieces(targets: Array, positions: Array, sizes: Array, descriptor: int) -> None:
    """What cannot be read is left as it was, for `checksums` to find."""
    for n in range(len(sizes)):
        done = 0
        while done < sizes[n]:
            count = _pread(descriptor, targets[n] + done, sizes[n] - done, positions[n] + done)
            if count <= 0:
                break
            done += count
