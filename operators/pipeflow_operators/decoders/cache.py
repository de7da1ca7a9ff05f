"""Decoded images, kept in memory up to a budget.

The first images to arrive stay for good. Under shuffling, evicting the oldest would drop each before its next turn.
"""

import threading
from collections.abc import Callable

import numpy as np

from pipeflow.custom import Context, Ragged, Row, address, helper, record
from pipeflow.custom.kernels import Task, array_at, task
from pipeflow.native.foreign import big_endian
from pipeflow.types import Array

u64 = np.uint64

_ENTRY_BYTES = 256  # what Python needs to remember an image counts towards the budget too
_FILE = record(data=np.int64, size=np.int64, digest=(u64, 4))
_ODD = u64(0x9E3779B97F4A7C15)


class ImageCache:
    """Images are known by their files' contents, so it works behind any source and a changed file is decoded anew."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._lock = threading.Lock()
        self._memory = np.empty(0, np.uint8)
        self._ready: dict[bytes, int] = {}  # addresses
        self._unfilled: dict[bytes, int] = {}  # places whose batch failed or was cancelled
        self._filling: set[bytes] = set()

    def prepare(self) -> None:
        _digest.load()
        if not self._memory.size:
            self._memory = np.empty(self.budget, np.uint8)  # a page costs nothing until it is written

    def addresses(
        self, ctx: Context, files: Ragged, variants: Array, sizes: Array, fill: Callable[[Array], None]
    ) -> Array:
        """Where each image is, or 0 if there is no room. `fill(places)` decodes the new ones; others' places are 0."""
        keys = _keys(ctx, files, variants)
        found = np.array([self._ready.get(key, 0) for key in keys])
        places = found * 0
        with self._lock:
            for index in np.flatnonzero(found == 0).tolist():
                places[index] = self._claim(keys[index], int(sizes[index]))
        if places.any():
            filled = False
            try:
                fill(places)
                filled = True
            finally:
                with self._lock:
                    for index in np.flatnonzero(places).tolist():
                        self._filling.remove(keys[index])
                        good = filled and index not in ctx.failures
                        (self._ready if good else self._unfilled)[keys[index]] = int(places[index])
            ctx.stop_at_failures()
        return np.asarray(found + places)

    def _claim(self, key: bytes, size: int) -> int:
        if key in self._ready or key in self._filling:
            return 0
        if not (place := self._unfilled.pop(key, 0)):
            size = -(-size // 64) * 64 + _ENTRY_BYTES
            if self.used + size > self.budget:
                return 0
            place = address(self._memory) + self.used
            self.used += size
        self._filling.add(key)
        return place


def _keys(ctx: Context, files: Ragged, variants: Array) -> list[bytes]:
    rows = np.empty(ctx.size, _FILE)
    rows["data"], rows["size"] = files.addresses, files.sizes
    ctx.run(Task(_digest, rows), light=True)
    rows["data"] = variants
    return list(rows.view(f"V{_FILE.itemsize}").tolist())


@task(_FILE)
def _digest(file: Row, scratch: int) -> bool:
    """256 bits, in four lanes that the processor runs side by side. It is not meant to withstand forged files."""
    data, whole = array_at(file.data, file.size, np.uint8), file.size // 32 * 32
    a, b, c, d = u64(1), u64(2), u64(3), u64(4)
    for at in range(0, whole, 32):
        a, b, c, d = (
            _stirred(b ^ big_endian(data, at)),
            _stirred(c ^ big_endian(data, at + 8)),
            _stirred(d ^ big_endian(data, at + 16)) + a,
            _stirred(a ^ big_endian(data, at + 24)),
        )
    for at in range(whole, file.size):
        a, b, c, d = b, c, d + a, _stirred(a ^ u64(data[at]))
    file.digest[0], file.digest[1], file.digest[2], file.digest[3] = a, b, c, d
    return True


@helper
def _stirred(word: np.uint64) -> np.uint64:
    word *= _ODD
    word = (word ^ (word >> u64(32))) * _ODD  # one product alone passes a change of the top bit straight through
    return word ^ (word >> u64(29))
