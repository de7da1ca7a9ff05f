"""Indexing files in which each record's header gives its length."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from numba import types

from pipeflow.custom import helper
from pipeflow.custom.kernels import array_of, compiled
from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers.records.compressed import Plain
from pipeflow_operators.readers.records.shards import cut_short, shard_index
from pipeflow_operators.readers.records.zeros import ZEROED, zeros_from
from pipeflow_operators.storage import Index, Storage, display

_SMALL_READ, _LARGE_READ, _REMOTE_READ = 1 << 12, 1 << 20, 8 << 20
_NO_LIMIT = 1 << 62
_BETWEEN, _WITHIN, _SEARCHING = range(3)  # a walk is between records, within one, or has lost its way


@helper
def little_endian(data: Array, at: int, count: int) -> int:
    number = 0
    for n in range(count):
        number |= np.int64(data[at + n]) << 8 * n  # type: ignore[assignment]
    return number


def _follows_zeros(file: BinaryIO, position: int) -> bool:
    file.seek(max(0, position - 4))  # more than a record's padding
    return not any(file.read(4))


class Framing:
    """Finds a format's records, and after damage the next good one, so that a bad record costs only itself.

    `frame(data, at)` is a `@helper` that reads a header of `header` bytes. It gives the distance to the next header,
    or 0 if this is not one, whether it begins a record rather than continues one, and whether the record goes on.
    """

    def __init__(self, name: str, header: int, frame: Callable[[Array, int], tuple[int, bool, bool]]) -> None:
        @compiled(
            array_of(np.uint8, writable=True), types.int64, types.int64, array_of(np.int64, writable=True), nogil=True
        )
        def walk(block: Array, remaining: int, state: int, starts: Array) -> tuple[int, int, int]:
            """How many records begin in the block, where the walk ended (past it or at a bad header), and its state."""
            count = at = 0
            while at + header <= len(block):
                length, begins, goes_on = frame(block, at)
                if 0 < length <= remaining - at and (begins or state != _SEARCHING):
                    starts[count] = at
                    count += begins or state == _BETWEEN  # a part that continues nothing is a record, which will fail
                    at, state = at + length, _WITHIN if goes_on else _BETWEEN
                elif state == _SEARCHING:
                    at += 1
                else:
                    break
            return count, at, state

        self._name, self._header, self._walk = name, header, walk

    def begins(self, head: bytes) -> bool:
        return self._claimed_length(head) > 0

    def index(self, storage: Storage, path: str, source: Plain) -> Index:
        with storage.open(source.path, _REMOTE_READ) as file:
            starts, damage = self._scan(file, source.size)
            file.seek(0)
            is_foreign = source.size and len(damage) == len(starts) and not self.begins(file.read(self._header))
            if is_foreign and zeros_from(file, source.size):
                raise DatasetError(f"{display(path)} is not a {self._name} file")
            # Where zeros have replaced a header, they may have begun in the record before it.
            zeroed = [row - 1 for row in damage if row and damage[row] == ZEROED and _follows_zeros(file, starts[row])]
        if source.damage:
            if len(starts) - 1 not in damage:
                starts = np.append(starts, source.size)
            damage[len(starts) - 1] = source.damage
        return shard_index(starts, np.diff(starts, append=source.size), damage, source.packed, zeroed)

    def _scan(self, file: BinaryIO, size: int) -> tuple[Array, dict[int, str]]:
        pieces, reasons = [np.zeros(0, np.int64)], {}
        position, last, amount, state = 0, -1, _SMALL_READ, _BETWEEN
        while position < size:
            found, reached, state = self._read(file, position, amount, size, state)
            if reached == position:
                # The last record's own length may be what is wrong, so the search starts inside it.
                reached = self._search(file, last + 1, size)
                if reached > position:
                    file.seek(position)
                    head, found = file.read(min(self._header, size - position)), np.array([position])
                    complaint = self._complaint(position, self._claimed_length(head), reached, size)
                    reasons[position] = complaint if any(head) else ZEROED
            pieces.append(found)
            amount = _SMALL_READ if reached - position > 4 * _SMALL_READ * len(found) else _LARGE_READ
            position, last = reached, int(found[-1]) if len(found) else last
        starts = np.concatenate(pieces)
        return starts, {int(np.searchsorted(starts, start)): reason for start, reason in reasons.items()}

    def _complaint(self, position: int, length: int, resumed: int, size: int) -> str:
        if resumed == size and (length or size - position < self._header):
            return cut_short(position + (length or self._header), size)
        return f"the record's header is damaged; the next good one is {resumed - position:,} bytes on"

    def _search(self, file: BinaryIO, position: int, size: int) -> int:
        """Where the next good record begins."""
        while position + self._header <= size:
            found, position, _ = self._read(file, position, _LARGE_READ, size, _SEARCHING)
            if len(found):
                return int(found[0])
        return size

    def _read(self, file: BinaryIO, position: int, amount: int, size: int, state: int) -> tuple[Array, int, int]:
        file.seek(position)
        block = np.empty(min(amount, size - position), np.uint8)
        if file.readinto(block) < len(block):  # type: ignore[attr-defined]
            raise OSError(f"{file.name} changed while it was being indexed")
        starts = np.empty(len(block) // self._header + 1, np.int64)
        count, reached, state = self._walk(block, size - position, state, starts)
        return starts[:count] + position, position + reached, state

    def _claimed_length(self, head: bytes) -> int:
        block = np.frombuffer(bytearray(head[: self._header]), np.uint8)
        return int(self._walk(block, _NO_LIMIT, _BETWEEN, np.empty(2, np.int64))[1])
