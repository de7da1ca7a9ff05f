"""Which sample stands at each position of an epoch. None of it depends on the batch size or the ranks."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.sampling import random
from pipeflow.sampling.tables import Recent, equal_runs, narrowed, tabulated

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset

Measure: TypeAlias = Callable[["Ordering", Array], Array | None]  # such as `Ordering.buckets`


@dataclass(frozen=True)
class Draws:
    """An epoch's random numbers. They are the same on every rank and with every version of NumPy."""

    epoch: int
    seed: int
    shuffle: bool  # the reader's `random_shuffle`

    def permutation(self, count: int) -> Array:
        return tabulated(lambda positions: self.permutation_at(positions, count), count)

    def permutation_at(self, positions: Array, count: int) -> Array:
        """`permutation(count)[positions]`, without making the rest."""
        key = random.derive_key("order", self.seed)
        return random.permute(key, np.full(len(positions), self.epoch), positions, count)

    def uniform(self, count: int) -> Array:
        """Draws from [0, 1). A second call gives the same ones."""
        key = random.derive_key("sampler", self.seed)
        return random.uniform(key, np.array([self.epoch]), np.zeros(1, np.int64), np.array([count]))

    def uniform_at(self, positions: Array) -> Array:
        """Those of the `uniform` draws that stand at some positions."""
        return random.uniform_at(random.derive_key("sampler", self.seed), self.epoch, positions)

    def usual_order(self, count: int) -> Array:
        """What a reader does without a sampler."""
        return self.usual_order_at(np.arange(count), count)

    def usual_order_at(self, positions: Array, count: int) -> Array:
        return self.permutation_at(positions, count) if self.shuffle else positions


@dataclass(frozen=True)
class Listing:
    """One epoch of an order."""

    indices: Callable[[Array], Array]  # of the samples at some positions

    def arranged(self, places: Array, start: int, stop: int) -> Array:
        """Which position comes at each place, for a rank that has those from `start` up to `stop`."""
        return places

    def near(self, positions: Array, attempts: Array, chances: Array) -> Array | None:
        """Stand-ins that are stored close to these positions, if others would be costly to fetch."""
        return None


class Packing(NamedTuple):
    capacity: float
    of_rows: bool  # whether samples fill rows, several of which make a batch, or fill batches


@dataclass(frozen=True, eq=False)
class Ordering:
    """What a reader takes as `sampler=`: a frozen dataclass whose fields decide the order of every epoch."""

    keyed_by_reader: ClassVar[bool] = True  # False if the reader's `random_shuffle` and `seed` could have no effect
    deals: ClassVar[bool] = False  # whether it has `buckets` or `shard_keys`
    _former: ClassVar["Ordering | None"] = None  # what the same arguments once meant, which a saved state may name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in () if cls.deals else sorted({"buckets", "shard_keys"} & vars(cls).keys()):
            warnings.warn(f"{cls.__name__}.{name} has no effect unless the class sets deals = True", stacklevel=2)

    def bound(self, dataset: "Dataset") -> Self:
        """This ordering, completed from a data set. Raise `DatasetError` if the two do not fit."""
        return self

    def length(self, size: int) -> int:
        """The length of every epoch of a data set of `size` samples."""
        return size

    def order(self, size: int, draws: Draws) -> Array:
        """The index of the sample at each position of one epoch."""
        return self._listing(size, draws).indices(np.arange(self.length(size)))

    def buckets(self, indices: Array) -> Array | None:
        """A number for each sample, if a step must not mix different numbers. The class must set `deals = True`."""
        return None

    def shard_keys(self, indices: Array) -> Array | None:
        """A number for each sample, if ranks take ranges of these numbers instead of turns. It needs `deals` too."""
        return None

    def scatters(self, shuffle: bool) -> bool:
        """Whether successive samples lie anywhere in the data set."""
        return True

    @property
    def rounding(self) -> Literal["up", "down"] | None:
        """Which way an epoch is brought to a multiple of the number of ranks, if it is."""
        return None

    @property
    def shards_at_once(self) -> int:
        """How many whole shards a rank reads at a time, or 0 if the order knows nothing of shards."""
        return 0

    @property
    def _has_buckets(self) -> bool:
        return self.buckets(np.arange(0)) is not None

    @property
    def _reach(self) -> int:
        """About how many samples are mixed at a time, if each rank takes a run of positions. Otherwise 0."""
        return 0

    @property
    def _packing(self) -> Packing | None:
        return None

    def _lengths(self, indices: Array) -> Array | None:
        return None

    def _listing(self, size: int, draws: Draws) -> Listing:
        """`order` in a form that needs no table."""
        return Listing(lambda positions: draws.usual_order_at(positions % size, size))

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for value in (getattr(self, setting.name) for setting in fields(self)):
            if isinstance(value, Ordering):
                digest.update(value.fingerprint().encode())
            elif not hasattr(value, "__array__"):
                digest.update(repr(value).encode())
            else:  # whose repr leaves out its middle. The bytes of an array of objects are addresses.
                array = np.asarray(value)
                digest.update(repr(array.tolist()).encode() if array.dtype == object else array.ravel().view("B").data)
        return f"{type(self).__name__} {digest.hexdigest()}"


def listing_of(ordering: Ordering, size: int, draws: Draws) -> Listing:
    """A class that has its own `order`, as a user's does, is asked for the whole table."""
    nearest = next(kind for kind in type(ordering).__mro__ if {"order", "_listing"} & vars(kind).keys())
    if "_listing" in vars(nearest):
        return ordering._listing(size, draws)
    table, length = np.asarray(ordering.order(size, draws)), ordering.length(size)
    if table.shape != (length,) or table.dtype.kind not in "iu" or table.min() < 0 or table.max() >= size:
        raise ValueError(f"{type(ordering).__name__}.order must give {length} integers from 0 to {size - 1}")
    return Listing(narrowed(table, size).take)


USUAL = Ordering()


@dataclass(frozen=True)
class Order:
    """The global order of one reader's samples."""

    size: int
    shuffle: bool
    seed: int
    ordering: Ordering | None = field(default=None, compare=False)
    fingerprint: str = ""  # the ordering's
    _listings: Recent = field(default_factory=Recent, init=False, compare=False, repr=False)

    @property
    def length(self) -> int:
        return self.ordering.length(self.size) if self.ordering else self.size

    @property
    def reach(self) -> int:
        return (self.ordering or USUAL)._reach

    def as_saved(self, fingerprint: str) -> "Order":
        """The order that a state with this fingerprint goes on in."""
        former = (self.ordering or USUAL)._former
        is_named = former is not None and former.fingerprint() == fingerprint
        return replace(self, ordering=former, fingerprint=fingerprint) if is_named else self

    def indices(self, epochs: Array, positions: Array) -> Array:
        positions = positions.astype(np.int64, copy=False)
        if self.ordering:
            indices = np.empty(len(positions), np.int64)
            for epoch, run in equal_runs(epochs):
                indices[run] = self.listing(epoch).indices(positions[run])
            return indices
        if not self.shuffle:
            return positions % self.size
        return random.permute(random.derive_key("order", self.seed), epochs, positions, self.size)

    def listing(self, epoch: int) -> Listing:
        draws = Draws(epoch, self.seed, self.shuffle)
        return self._listings.get_or_make(epoch, lambda: listing_of(self.ordering or USUAL, self.size, draws))

    def measured(self, measure: Measure, epoch: int, positions: Array) -> Array:
        return np.asarray(measure(self.ordering or USUAL, self.indices(np.full(len(positions), epoch), positions)))

    def arranged(self, epoch: int, places: Array, start: int, stop: int) -> Array:
        return self.listing(epoch).arranged(places, start, stop)

    def near(self, epoch: int, positions: Array, attempts: Array, chances: Array) -> Array | None:
        return self.listing(epoch).near(positions, attempts, chances) if self.reach else None
