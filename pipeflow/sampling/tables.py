"""Keeping tables with an entry for each sample small, and making each only once."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from pipeflow.core.dtypes import Array

T = TypeVar("T")

_EPOCHS_KEPT = 3  # the consumer's, and those that prefetching has reached
_AT_ONCE = 1 << 14


class Recent(dict[Hashable, Any]):
    """Tables of a whole epoch, of which only the newest are kept."""

    def __init__(self) -> None:
        self._making = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recent, ()

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        table: T | None = self.get(key)
        if table is None:
            with self._making:
                if (table := self.get(key)) is None:
                    for old in list(self)[: 1 - _EPOCHS_KEPT]:
                        del self[old]
                    table = self[key] = make()
        return table


def narrowed(values: Array, limit: int) -> Array:
    """Integers from 0 to `limit` in as few bytes as will do. NumPy also sorts the narrowest ones much faster."""
    return values.astype(np.min_scalar_type(limit) if limit < 1 << 32 else np.int64, copy=False)


def tabulated(function: Callable[[Array], Array], count: int) -> Array:
    """`function(arange(count))`, in pieces, so that its temporary arrays stay small."""
    first = function(np.arange(min(count, _AT_ONCE)))
    table = np.empty(count, first.dtype)
    table[: len(first)] = first
    for start in range(_AT_ONCE, count, _AT_ONCE):
        piece = function(np.arange(start, min(count, start + _AT_ONCE)))
        table = table.astype(np.result_type(table, piece), copy=False)
        table[start : start + _AT_ONCE] = piece
    return table


def equal_runs(values: Array) -> Iterator[tuple[Any, slice]]:
    """Each run of equal values: the value, and where the run lies."""
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return ((values[a].item(), slice(a, b)) for a, b in itertools.pairwise(bounds) if a < b)


def stable_order(values: Array) -> Array:
    """A stable argsort of floats. Sorting integers that hold a value's first bits and its index is much faster."""
    bits = len(values).bit_length()

    def key(at: Array) -> Array:
        raw = (values[at] + 0.0).view(np.int64)  # the sum turns -0 into 0
        return np.asarray(np.where(raw < 0, raw ^ (1 << 63) - 1, raw) >> bits << bits | at)

    keys = tabulated(key, len(values))
    keys.sort()
    ties = tabulated(lambda at: keys[at] >> bits == keys[at + 1] >> bits, len(keys) - 1)
    keys &= (1 << bits) - 1
    tied = np.flatnonzero(np.append(ties, False) | np.append(False, ties))
    keys[tied] = keys[tied][values[keys[tied]].argsort(kind="stable")]
    return keys
