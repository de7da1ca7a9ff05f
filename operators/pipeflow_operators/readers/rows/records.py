"""Rows as self-describing records, so that a batch from any number of blocks is gathered without a step per row.

A record is the int64 shapes of a row's cells and then their bytes. Being in one piece, it takes one read from disk.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from pipeflow.graph.node import Spec
from pipeflow.native.foreign import INT, LONG, POINTER, c_function
from pipeflow.native.intrinsics import address_of
from pipeflow.native.jit import array_of, compiled
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged, address, starts
from pipeflow.types import Array

Column: TypeAlias = Array | Ragged  # an array's rows are along its first axis

_SHORT_COPY = 1 << 19  # up to here, giving up the GIL risks more than it saves
_SMALL_BATCH = 1 << 16  # below this, the buffer pool costs more than it saves
_NUMBERS = array_of(np.int64)

_memcpy = c_function("memcpy", POINTER, POINTER, POINTER, LONG)
_pread = c_function("pread", LONG, INT, POINTER, LONG, LONG)


def prepare() -> None:
    for kernel in (_copy_short, _copy_long, _take_short, _take_long, read_pieces):
        kernel.load()


def spans(firsts: Array, counts: Array) -> Array:
    """`range(first, first + count)` for each pair, end to end."""
    return np.asarray(np.repeat(firsts - starts(counts), counts) + np.arange(counts.sum()))


def copy(targets: Array, sources: Array, sizes: Array | int) -> None:
    """Copy pieces of memory between addresses, which the caller keeps alive."""
    sizes = np.full(len(targets), sizes) if isinstance(sizes, int) else sizes
    (_copy_short if sizes.sum() + 32 * len(sizes) <= _SHORT_COPY else _copy_long)(targets, sources, sizes)


def fetched(sources: Array, count: int) -> Array:
    """The `count` int64 values at each address."""
    values = np.empty((len(sources), count), np.int64)
    if count:
        copy(_row_addresses(values), sources, 8 * count)
    return values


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
    sources, axis, outputs = records + 8 * header.shape[1], 0, []
    scalars = np.ones(len(records), np.int64), np.arange(len(records)), len(records)
    for spec in specs:
        shapes = header[:, axis : axis + spec.ndim].copy()
        counts, offsets, total = _extents(shapes) if spec.ndim else scalars
        size, axis = total * spec.dtype.itemsize, axis + spec.ndim
        data = np.empty(size, np.uint8) if size < _SMALL_BATCH else ctx.resources.pool.host_array(size)
        (_take_short if size <= _SHORT_COPY else _take_long)(data, sources, counts, spec.dtype.itemsize)
        outputs.append(Ragged(data.view(spec.dtype), shapes, offsets))
    return outputs


def _extents(shapes: Array) -> tuple[Array, Array, int]:
    counts = shapes.prod(axis=1)
    ends = counts.cumsum()
    return counts, ends - counts, int(ends[-1])


def _row_bytes(array: Array) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def _row_addresses(array: Array) -> Array:
    return np.asarray(address(array) + np.arange(len(array)) * _row_bytes(array))


def _copy(targets: Array, sources: Array, sizes: Array) -> None:
    for n in range(len(sizes)):
        _memcpy(targets[n], sources[n], sizes[n])


def _take(target: Array, sources: Array, counts: Array, itemsize: int) -> None:
    """Lay the next cell of each record end to end, and move `sources` past them."""
    place = address_of(target)
    for n in range(len(counts)):
        _memcpy(place, sources[n], counts[n] * itemsize)
        place += counts[n] * itemsize
        sources[n] += counts[n] * itemsize


_TAKE = array_of(np.uint8, writable=True), array_of(np.int64, writable=True), _NUMBERS, LONG
_take_short, _take_long = compiled(*_TAKE)(_take), compiled(*_TAKE, nogil=True)(_take)
_copy_short = compiled(_NUMBERS, _NUMBERS, _NUMBERS)(_copy)
_copy_long = compiled(_NUMBERS, _NUMBERS, _NUMBERS, nogil=True)(_copy)


@compiled(_NUMBERS, _NUMBERS, _NUMBERS, INT, nogil=True)
def read_pieces(targets: Array, positions: Array, sizes: Array, descriptor: int) -> bool:
    for n in range(len(sizes)):
        done = 0
        while done < sizes[n]:
            count = _pread(descriptor, targets[n] + done, sizes[n] - done, positions[n] + done)
            if count <= 0:
                return False
            done += count
    return True
