"""Which sample stands at each position of an epoch. None of it depends on the batch size or the ranks."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.sampling import random

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset

T = TypeVar("T")

_EPOCHS_KEPT = 3  # the consumer's, and those that prefetching has reached


@dataclass(frozen=True)
class Draws:
    """An epoch's random numbers. They are the same on every rank and with every version of NumPy."""

    epoch: int
    seed: int
    shuffle: bool  # the reader's `random_shuffle`

    def permutation(self, count: int) -> Array:
        key = random.derive_key("order", self.seed)
        return random.permute(key, np.full(count, self.epoch), np.arange(count), count)

    def uniform(self, count: int) -> Array:
        """Draws from [0, 1). A second call gives the same ones."""
        key = random.derive_key("sampler", self.seed)
        return random.uniform(key, np.array([self.epoch]), np.zeros(1, np.int64), np.array([count]))

    def usual_order(self, count: int) -> Array:
        """What a reader does without a sampler."""
        return self.permutation(count) if self.shuffle else np.arange(count)


@dataclass(frozen=True, eq=False)
class Ordering:
    """What a reader takes as `sampler=`: a frozen dataclass whose fields decide the order of every epoch."""

    keyed_by_reader: ClassVar[bool] = True  # False if the reader's `random_shuffle` and `seed` could have no effect
    deals: ClassVar[bool] = False  # whether it has `buckets` or `shard_keys`

    def bound(self, dataset: "Dataset") -> Self:
        """This ordering, completed from a data set. Raise `DatasetError` if the two do not fit."""
        return self

    def length(self, size: int) -> int:
        """The length of every epoch of a data set of `size` samples."""
        return size

    def order(self, size: int, draws: Draws) -> Array:
        """The index of the sample at each position of one epoch."""
        return draws.usual_order(size)

    def buckets(self, indices: Array) -> Array | None:
        """A number for each sample, if a step must not mix different numbers."""
        return None

    def shard_keys(self, indices: Array) -> Array | None:
        """A number for each sample, if ranks take ranges of these numbers instead of taking turns."""
        return None

    def scatters(self, shuffle: bool) -> bool:
        """Whether successive samples lie anywhere in the data set."""
        return True

    @property
    def rounding(self) -> Literal["up", "down"] | None:
        """Which way an epoch is brought to a multiple of the number of ranks, if it is."""
        return None

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for value in (getattr(self, setting.name) for setting in fields(self)):
            if not hasattr(value, "__array__"):
                digest.update(repr(value).encode())
            else:  # whose repr leaves out its middle. The bytes of an array of objects are addresses.
                array = np.asarray(value)
                digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        return f"{type(self).__name__} {digest.hexdigest()}"


class Recent(dict[Hashable, Any]):
    """Tables of a whole epoch, of which only the newest are kept."""

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        table: T | None = self.get(key)
        if table is None:
            table = self[key] = make()
            for old in list(self)[:-_EPOCHS_KEPT]:
                self.pop(old, None)  # another lane may have been first
        return table


@dataclass(frozen=True)
class Order:
    """The global order of one reader's samples. Without an `ordering` it needs no table."""

    size: int
    shuffle: bool
    seed: int
    ordering: Ordering | None = field(default=None, compare=False)
    fingerprint: str = ""  # the ordering's
    _tables: Recent = field(default_factory=Recent, init=False, compare=False, repr=False)

    @property
    def length(self) -> int:
        return self.ordering.length(self.size) if self.ordering else self.size

    def indices(self, epochs: Array, positions: Array) -> Array:
        if self.ordering:
            indices = np.empty(len(positions), np.int64)
            for epoch in set(epochs.tolist()):
                indices[epochs == epoch] = self.table(epoch)[positions[epochs == epoch]]
            return indices
        if not self.shuffle:
            return positions % self.size
        return random.permute(random.derive_key("order", self.seed), epochs, positions, self.size)

    def table(self, epoch: int) -> Array:
        return self._tables.get_or_make(epoch, lambda: self._checked_order(epoch))

    def _checked_order(self, epoch: int) -> Array:
        assert self.ordering
        table = np.asarray(self.ordering.order(self.size, Draws(epoch, self.seed, self.shuffle)))
        if table.shape != (self.length,) or table.dtype.kind not in "iu" or table.min() < 0 or table.max() >= self.size:
            kind = type(self.ordering).__name__
            raise ValueError(f"{kind}.order must give {self.length} integers from 0 to {self.size - 1}")
        return table
