"""Indexing a tar as WebDataset's writers make it, without the GIL, so that streaming does not hold up training.

Anything else, and any damage, is left to `tar.members`.
"""

from typing import BinaryIO, NamedTuple

import numpy as np
from numba import types

from pipeflow.custom import helper
from pipeflow.custom.kernels import array_of, compiled
from pipeflow.types import Array
from pipeflow_operators.readers.records.tar import BLOCK, LONGEST_END

_READ = 4 << 20
_NAME, _SIZE, _CHECKSUM, _KIND, _PREFIX = 100, 124, 148, 156, 345  # a name's length, and where the other fields are
_REGULAR, _FOLDER, _PAX, _SLASH, _DOT, _SPACE, _ZERO = b"05x/. 0"
_TIME = tuple(b"time=")
_GOES_ON, _ENDS, _IRREGULAR = range(3)


class Members(NamedTuple):
    keys: Array
    extensions: Array
    starts: Array
    sizes: Array


@helper
def _octal(block: Array, start: int, length: int) -> int:
    """Or -1, unless the field is digits and then padding."""
    number, at = 0, start
    while at < start + length and _ZERO <= block[at] < _ZERO + 8:
        number, at = 8 * number + np.int64(block[at]) - _ZERO, at + 1  # type: ignore[assignment]
    for rest in range(at, start + length):
        if block[rest] != 0 and block[rest] != _SPACE:
            return -1
    return number


@helper
def _has_only_times(block: Array, at: int, end: int) -> bool:
    """Whether each of a pax header's records, such as "28 mtime=1700000000.1234567\\n", is of a time."""
    while at < end:
        length, key = 0, at
        while key < min(end, at + 3) and _ZERO <= block[key] <= _ZERO + 9:
            length, key = 10 * length + np.int64(block[key]) - _ZERO, key + 1  # type: ignore[assignment]
        if not key + 2 + len(_TIME) <= at + length <= end:
            return False
        for n in range(len(_TIME)):
            if block[key + 2 + n] != _TIME[n]:
                return False
        at += length
    return True


@compiled(*[array_of(np.uint8, writable=True)] * 2, array_of(np.int64, writable=True), types.int64, nogil=True)
def _walk(block: Array, names: Array, spans: Array, limit: int) -> tuple[int, int, int]:
    """How many members begin before `limit`, where the next header is, and why the walk stopped there."""
    count = at = 0
    while at < limit:
        total = 0
        for n in range(BLOCK):
            total += _SPACE if _CHECKSUM <= n < _KIND else block[at + n]
        if total == _SPACE * (_KIND - _CHECKSUM):
            return count, at, _ENDS
        size, kind = _octal(block, at + _SIZE, 12), block[at + _KIND]
        if size < 0 or total != _octal(block, at + _CHECKSUM, _KIND - _CHECKSUM) or block[at + _PREFIX]:
            return count, at, _IRREGULAR
        if kind == _REGULAR:
            length, base, dot = 0, 0, -1
            while length < _NAME and block[at + length]:
                if block[at + length] == _SLASH:
                    base, dot = length + 1, -1
                elif block[at + length] == _DOT and dot < 0:
                    dot = length
                length += 1
            if base < dot < length - 1:
                for n in range(dot):
                    names[2 * count * _NAME + n] = block[at + n]
                for n in range(length - dot - 1):
                    names[(2 * count + 1) * _NAME + n] = block[at + dot + 1 + n]
                spans[2 * count], spans[2 * count + 1] = at + BLOCK, size
                count += 1
        elif kind == _PAX:
            if size > BLOCK or not _has_only_times(block, at + BLOCK, at + BLOCK + size):
                return count, at, _IRREGULAR
        elif kind != _FOLDER or size:
            return count, at, _IRREGULAR
        at += BLOCK + (size + BLOCK - 1) // BLOCK * BLOCK
    return count, at, _GOES_ON


def regular_members(file: BinaryIO, size: int) -> Members | None:
    """The files whose names have a key and an extension, if the archive is sound and has only short names."""
    block, position, state = np.empty(_READ, np.uint8), 0, _GOES_ON
    all_names, all_spans = [], []
    while state == _GOES_ON:
        file.seek(position)
        filled = file.readinto(block[: max(0, size - position)])  # type: ignore[attr-defined]
        if filled < 2 * BLOCK:
            return None
        names, spans = np.zeros((filled // BLOCK, 2), f"S{_NAME}"), np.empty((filled // BLOCK, 2), np.int64)
        # A header counts only if the block after it is here too, which a pax header needs.
        count, reached, state = _walk(block, names.view(np.uint8).ravel(), spans.ravel(), filled - 2 * BLOCK + 1)
        all_names.append(names[:count].copy())
        all_spans.append(spans[:count] + np.array([position, 0]))
        position += reached
    file.seek(position)
    if state == _IRREGULAR or size - position >= LONGEST_END or file.read(size - position).strip(b"\0"):
        return None
    return Members(*np.concatenate(all_names).T, *np.concatenate(all_spans).T)
