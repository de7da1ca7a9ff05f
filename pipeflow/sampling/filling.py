"""Samplers that fill rows or batches by the samples' lengths."""

import copy
import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeflow.core.dtypes import Array
from pipeflow.sampling.fields import keep_array, keep_count, one_for_each
from pipeflow.sampling.order import USUAL, Draws, Listing, Ordering, Packing, listing_of
from pipeflow.sampling.streaming import BlockShuffle, ShardShuffle

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset


@dataclass(frozen=True, eq=False)
class _Filling(Ordering):
    """Another order, cut up by the samples' lengths."""

    deals: ClassVar = True

    lengths: ArrayLike
    _: KW_ONLY
    within: Ordering = USUAL

    def _check(self, kinds: str, dtype: Any, limit: str) -> None:
        lengths, within = keep_array(self, "lengths", kinds, dtype), self.within
        if not lengths.min() >= 0:
            raise ValueError("lengths must not be negative or NaN")
        if lengths.min() > getattr(self, limit):
            raise ValueError(f"no sample fits {limit}={getattr(self, limit)}: the shortest has {lengths.min()}")
        streams = isinstance(within, ShardShuffle | BlockShuffle)
        if not isinstance(within, Ordering) or within.rounding or (within.deals and not streams):
            raise ValueError(f"within cannot be {type(within).__name__}; it takes a sampler that only chooses an order")

    def bound(self, dataset: "Dataset") -> Self:
        one_for_each("lengths", self.lengths, dataset)
        bound = copy.copy(self)  # `replace` would copy the lengths
        object.__setattr__(bound, "within", self.within.bound(dataset))
        return bound

    def length(self, size: int) -> int:
        return self.within.length(size)

    def scatters(self, shuffle: bool) -> bool:
        return self.within.scatters(shuffle)

    @property
    def shards_at_once(self) -> int:
        return self.within.shards_at_once

    @property
    def _reach(self) -> int:
        return self.within._reach

    def _lengths(self, indices: Array) -> Array:
        return np.asarray(np.asarray(self.lengths)[indices])

    def _listing(self, size: int, draws: Draws) -> Listing:
        return listing_of(self.within, size, draws)


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed(_Filling):
    """Every sample once, in rows that `fn.pack` fills. The pipeline's `batch_size` counts rows.

    Args:
        lengths: Each sample's number of tokens, as `pipeflow.scan` can find them.
        capacity: The length of a row. A longer sample fails, and so follows `on_error`.
        within: Another sampler, such as `ShardShuffle` or `Indices`, whose epoch is the one that is packed.
    """

    capacity: int

    def __post_init__(self) -> None:
        keep_count(self, "capacity", required=True)
        if self.capacity >= 1 << 31:
            raise ValueError(f"capacity must be below 2**31, not {self.capacity}")
        if (lengths := np.asarray(self.lengths)).dtype.kind == "f" and np.isfinite(lengths).all():
            whole = lengths.astype(np.int64)  # a table's column of counts often has floats
            object.__setattr__(self, "lengths", whole if (whole == lengths).all() else lengths)
        self._check("iu", np.int64, "capacity")

    @property
    def _packing(self) -> Packing:
        return Packing(self.capacity, True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Budget(_Filling):
    """Every sample once, in batches that are filled by length. `batch_size` is the most samples that one may have.

    Args:
        lengths: Each sample's length in any unit, such as seconds or tokens.
        max_total: The most that the lengths of one rank's batch may add up to. A longer sample follows `on_error`.
        within: Another sampler, such as `ShardShuffle` or `Indices`, whose epoch is the one that is cut up.
    """

    max_total: float

    def __post_init__(self) -> None:
        if not (isinstance(self.max_total, numbers.Real) and 0 < self.max_total < math.inf):
            raise ValueError(f"max_total must be a positive number, not {self.max_total!r}")
        object.__setattr__(self, "max_total", float(self.max_total))
        self._check("iuf", np.float64, "max_total")

    @property
    def _packing(self) -> Packing:
        return Packing(self.max_total, False)
