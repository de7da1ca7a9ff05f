"""Orders for any reader's `sampler=`. All of them are sharded by the reader and resume on any number of ranks."""

import copy
import math
import numbers
import operator
import warnings
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import starts
from pipeflow.errors import DatasetError
from pipeflow.native.jit import array_of, compiled
from pipeflow.runtime.source import Dataset
from pipeflow.sampling.order import USUAL, Draws, Listing, Ordering, Packing, listing_of
from pipeflow.sampling.repeated import RepeatedAugmentation
from pipeflow.sampling.shards import ShuffledShards
from pipeflow.sampling.tables import equal_runs, narrowed, stable_order, tabulated

__all__ = [
    *("BlockShuffle", "Buckets", "ClassBalanced", "ContiguousShards", "Distributed"),
    *("Draws", "Indices", "Ordering", "Weighted"),
    *("Budget", "Packed", "ShardShuffle"),
    "RepeatedAugmentation",
]

_POSITIONS_AT_ONCE = 1 << 12
_TORCH_32_BIT_LIMIT = (2**32 - 1) // 20  # from this length on, torch shuffles in another way


@dataclass(frozen=True, eq=False)
class Indices(Ordering):
    """The listed samples, in this order unless the reader shuffles. An index may appear more than once."""

    indices: ArrayLike

    def __post_init__(self) -> None:
        _keep_array(self, "indices", "iu", np.int64)

    def bound(self, dataset: Dataset) -> Self:
        indices = np.asarray(self.indices)
        if len(outside := indices[(indices < 0) | (indices >= len(dataset))]):
            raise DatasetError(f"the sampler names sample {outside[0]}, but the data set has 0 to {len(dataset) - 1}")
        return self

    def length(self, size: int) -> int:
        return np.size(self.indices)

    def _listing(self, size: int, draws: Draws) -> Listing:
        return Listing(lambda positions: np.asarray(self.indices)[draws.usual_order_at(positions, self.length(size))])


@dataclass(frozen=True, eq=False)
class Weighted(Ordering):
    """Samples drawn in proportion to their weights, anew each epoch.

    Args:
        weights: One for each sample. They need not sum to 1.
        num_samples: The epoch's length over all ranks. By default, that of the data set.
        replacement: Whether a sample may be drawn more than once in an epoch.
    """

    weights: ArrayLike
    num_samples: int | None = None
    replacement: bool = True

    def __post_init__(self) -> None:
        weights = _keep_array(self, "weights", "biuf", np.float64)
        _keep_count(self, "num_samples")
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
            raise ValueError("weights must be finite and not negative, and one must be positive")
        if not self.replacement and (wanted := self.length(len(weights))) > np.count_nonzero(weights):
            raise ValueError(f"{wanted} samples cannot be drawn from {np.count_nonzero(weights)} without replacement")

    def bound(self, dataset: Dataset) -> Self:
        _one_for_each("weights", self.weights, dataset)
        return self

    def length(self, size: int) -> int:
        return self.num_samples or size

    def _listing(self, size: int, draws: Draws) -> Listing:
        weights = np.asarray(self.weights)
        if self.replacement:
            totals = self._totals
            return Listing(lambda positions: totals.searchsorted(draws.uniform_at(positions) * totals[-1], "right"))
        # The order in which exponential clocks with these rates ring is that of drawing one by one.
        with np.errstate(divide="ignore"):
            times = tabulated(lambda at: np.log(-np.log1p(-draws.uniform_at(at))) - np.log(weights[at]), size)
        return Listing(narrowed(stable_order(times)[: self.length(size)], size).take)

    @cached_property
    def _totals(self) -> Array:
        shares = np.asarray(self.weights) / np.max(self.weights)
        return np.asarray(shares.cumsum(out=shares))


@dataclass(frozen=True, eq=False)
class ClassBalanced(Ordering):
    """Every class equally often. A class repeats a sample only once it has used all of its others.

    Args:
        labels: Each sample's class, as a number or a string. By default, the reader's labels.
        num_samples: The epoch's length over all ranks. By default, that of the data set.
    """

    labels: ArrayLike | None = None
    num_samples: int | None = None

    def __post_init__(self) -> None:
        if self.labels is not None:
            labels = _keep_array(self, "labels", "biufSU", None)
            object.__setattr__(self, "labels", _numbered(labels))
        _keep_count(self, "num_samples")

    def bound(self, dataset: Dataset) -> Self:
        labels = dataset.labels if self.labels is None else self.labels
        labels = _one_for_each("labels", labels, dataset)
        return replace(self, labels=labels) if self.labels is None else self

    def length(self, size: int) -> int:
        return self.num_samples or size

    def _listing(self, size: int, draws: Draws) -> Listing:
        counts = np.bincount(labels := np.asarray(self.labels))
        labels, classes, firsts = narrowed(labels, len(counts)), len(counts), starts(counts)
        shuffled = tabulated(lambda positions: narrowed(draws.permutation_at(positions, size), size), size)
        members = shuffled[labels[shuffled].argsort(kind="stable")]

        @lru_cache(2)
        def turns(first: int, last: int) -> Array:
            """The order of the classes in these rounds, in each of which every class has one turn."""
            chances = draws.uniform_at(np.arange(first * classes, (last + 1) * classes))
            return chances.reshape(-1, classes).argsort(kind="stable")

        def indices(positions: Array) -> Array:
            (rounds, places), chosen = np.divmod(positions, classes), np.empty_like(positions)
            for _, run in equal_runs(rounds * classes // _POSITIONS_AT_ONCE):
                first = rounds[run].min()
                chosen[run] = turns(first, rounds[run].max())[rounds[run] - first, places[run]]
            return np.asarray(members[firsts[chosen] + rounds % counts[chosen]], np.int64)

        return Listing(indices)


@dataclass(frozen=True, eq=False)
class Buckets(Ordering):
    """Every sample once, in steps whose samples have similar keys on all ranks. Each bucket has its own last batch.

    Args:
        keys: A number for each sample, such as its length. By default, what the reader offers: aspect ratios or
            durations. Whole numbers may be ids, so if there are enough buckets, each gets its own.
        boundaries: Where buckets meet, in ascending order. A key on a boundary belongs to the bucket above.
        num_buckets: Instead of `boundaries`: how many buckets of about equal size to make. The default is 8, with a
            warning if that puts different whole numbers together.
    """

    deals: ClassVar = True

    keys: ArrayLike | None = None
    _: KW_ONLY
    boundaries: ArrayLike | None = None
    num_buckets: int | None = None

    def __post_init__(self) -> None:
        _keep_count(self, "num_buckets")
        dtype: Any = np.float64
        if self.keys is not None:
            keys = _keep_array(self, "keys", "biuf", None)
            if np.isnan(keys).any():
                raise ValueError("keys must not be NaN")
            if keys.dtype.kind != "f" and abs(floats := keys.astype(dtype)).max() >= 2**53:
                dtype = (
                    dtype if len(np.unique(floats)) == len(np.unique(keys)) else keys.dtype
                )  # floats would merge them
            _keep_array(self, "keys", "biuf", dtype)
        if self.boundaries is not None:
            if self.num_buckets is not None:
                raise ValueError("give boundaries or num_buckets, not both")
            whole = np.asarray(self.boundaries).dtype.kind in "iu"
            limits = _keep_array(self, "boundaries", "iuf", dtype if whole else np.float64)
            if np.isnan(limits).any() or (limits[1:] < limits[:-1]).any():
                raise ValueError("boundaries must be in ascending order")

    def bound(self, dataset: Dataset) -> Self:
        keys = _one_for_each("keys", dataset.bucket_keys if self.keys is None else self.keys, dataset)
        if self.boundaries is not None:
            return replace(self, keys=keys)
        count = self.num_buckets or 8
        quantiles = np.sort(keys)[np.arange(count) * len(keys) // count]
        if self.keys is not None and (keys % 1 == 0).all():
            ids = np.unique(keys)
            if len(ids) > count and self.num_buckets is None:
                warnings.warn(
                    f"Buckets puts {len(ids):,} different keys into {count} ranges, so a batch may mix them. If they "
                    f"are ids, give num_buckets={len(ids)}. If they are sizes, num_buckets={count} silences this",
                    stacklevel=1,
                )
            # Quantiles that already tell them apart stay, because saved states name the boundaries.
            elif len(np.unique(quantiles.searchsorted(ids, "right"))) < len(ids) <= count:
                quantiles = ids
        return replace(self, keys=keys, boundaries=quantiles, num_buckets=None)

    def buckets(self, indices: Array) -> Array:
        return np.asarray(self.boundaries).searchsorted(np.asarray(self.keys)[indices], "right")


@dataclass(frozen=True, eq=False)
class ContiguousShards(Ordering):
    """Rank r of W keeps the samples from r*N//W up to (r+1)*N//W. A reader that shuffles does so within them."""

    deals: ClassVar = True

    def shard_keys(self, indices: Array) -> Array:
        return indices

    def scatters(self, shuffle: bool) -> bool:
        return shuffle


@dataclass(frozen=True, eq=False)
class BlockShuffle(Ordering):
    """A shuffle for storage that is slow to seek: blocks in random order, and samples mixed within a few of them.

    Each rank takes its own run of blocks, which is new each epoch.

    Args:
        block_size: Consecutive samples in a block.
        window: How many blocks are mixed at a time.
    """

    deals: ClassVar = True

    block_size: int
    window: int = 8

    def __post_init__(self) -> None:
        _keep_count(self, "block_size", required=True)
        _keep_count(self, "window", required=True)

    @property
    def _reach(self) -> int:
        return self.block_size * self.window

    def _listing(self, size: int, draws: Draws) -> Listing:
        windows = draws.permutation(-(-size // self.block_size)) // self.window
        blocks, block_size = windows.argsort(kind="stable"), min(self.block_size, size)
        short, missing = int(windows[-1]), -size % block_size  # the last block's window, and what it lacks
        span = block_size * min(self.window, len(blocks))

        @lru_cache(4)
        def mixed(window: int) -> Array:
            own = blocks[window * self.window : (window + 1) * self.window]
            members = (own[:, None] * block_size + np.arange(block_size)).ravel()
            members = members[members < size]
            return np.asarray(members[stable_order(draws.uniform_at(members))])

        def indices(positions: Array) -> Array:
            owners, places = np.divmod(positions + missing * (positions >= (short + 1) * span - missing), span)
            for window, run in equal_runs(owners):
                places[run] = mixed(window)[places[run]]
            return np.asarray(places)

        return Listing(indices)

    def shard_keys(self, indices: Array) -> Array:
        return np.arange(len(indices))

    def scatters(self, shuffle: bool) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class ShardShuffle(Ordering):
    """A shuffle for streaming: whole shards in random order, and samples mixed within a few of them.

    Each rank takes its own run of shards, which is new each epoch. It needs no table of the samples.

    Args:
        window: How many shards are mixed at a time.
        shard_sizes: How many samples each shard has. By default, what the reader says.
    """

    deals: ClassVar = True

    window: int = 8
    _: KW_ONLY
    shard_sizes: ArrayLike | None = None

    def __post_init__(self) -> None:
        _keep_count(self, "window", required=True)
        if self.shard_sizes is not None and _keep_array(self, "shard_sizes", "iu", np.int64).min() < 0:
            raise ValueError("shard_sizes must not be negative")

    def bound(self, dataset: Dataset) -> Self:
        sizes = dataset.shard_sizes if self.shard_sizes is None else self.shard_sizes
        if sizes is None:
            raise DatasetError("this reader knows no shards: give ShardShuffle shard_sizes=, or use BlockShuffle")
        if (total := np.sum(sizes)) != len(dataset):
            raise DatasetError(f"the sampler's shards have {total} samples, but the data set has {len(dataset)}")
        return replace(self, shard_sizes=sizes)

    def scatters(self, shuffle: bool) -> bool:
        return False

    @property
    def shards_at_once(self) -> int:
        return self.window

    @cached_property
    def _reach(self) -> int:
        return math.ceil(self.window * float(np.asarray(self.shard_sizes).mean()))

    def _listing(self, size: int, draws: Draws) -> Listing:
        return ShuffledShards.of(np.asarray(self.shard_sizes), self.window, draws)


@dataclass(frozen=True, eq=False)
class _Filling(Ordering):
    """Another order, cut up by the samples' lengths."""

    deals: ClassVar = True

    lengths: ArrayLike
    _: KW_ONLY
    within: Ordering = USUAL

    def _check(self, kinds: str, dtype: Any, limit: str) -> None:
        lengths, within = _keep_array(self, "lengths", kinds, dtype), self.within
        if not lengths.min() >= 0:
            raise ValueError("lengths must not be negative or NaN")
        if lengths.min() > getattr(self, limit):
            raise ValueError(f"no sample fits {limit}={getattr(self, limit)}: the shortest has {lengths.min()}")
        streams = isinstance(within, ShardShuffle | BlockShuffle)
        if not isinstance(within, Ordering) or within.rounding or (within.deals and not streams):
            raise ValueError(f"within cannot be {type(within).__name__}; it takes a sampler that only chooses an order")

    def bound(self, dataset: Dataset) -> Self:
        _one_for_each("lengths", self.lengths, dataset)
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
        _keep_count(self, "capacity", required=True)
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Distributed(Ordering):
    """The indices of torch's `DistributedSampler` with these arguments, padding included. It does not need torch."""

    keyed_by_reader: ClassVar = False

    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", operator.index(self.seed))

    def bound(self, dataset: Dataset) -> Self:
        if self.shuffle and len(dataset) >= _TORCH_32_BIT_LIMIT:
            raise DatasetError(f"Distributed shuffles fewer than {_TORCH_32_BIT_LIMIT:,} samples")
        return self

    def order(self, size: int, draws: Draws) -> Array:
        order = np.arange(size)
        if self.shuffle:
            # NumPy promises that its legacy generator never changes. It is the Mersenne Twister that torch has.
            twister = np.random.RandomState((self.seed + draws.epoch) % 2**32)
            _swap_forward(order, twister.randint(2**32, size=size - 1, dtype=np.uint32))
        return order

    def scatters(self, shuffle: bool) -> bool:
        return self.shuffle

    @property
    def rounding(self) -> Literal["up", "down"]:
        return "down" if self.drop_last else "up"


@compiled(array_of(np.int64, writable=True), array_of(np.uint32))
def _swap_forward(order: Array, draws: Array) -> None:
    for i in range(len(draws)):
        other = i + np.int64(draws[i]) % (len(order) - i)
        order[i], order[other] = order[other], order[i]


def _keep_array(sampler: Ordering, name: str, kinds: str, dtype: Any) -> Array:
    """Make a field an array of its own, so that what the caller changes later cannot change the order."""
    array = np.asarray(getattr(sampler, name))
    array = np.asarray(array.tolist()) if array.dtype == object else array  # as a table's column of strings is
    array = array[:, 0] if array.shape[1:] == (1,) else array  # as `scan` gives shapes and labels
    if array.ndim != 1 or not array.size or array.dtype.kind not in kinds:
        what = "numbers" if "f" in kinds else "integers"
        raise ValueError(f"{name} must be a flat list of one or more {what}, not {array.dtype} of shape {array.shape}")
    object.__setattr__(sampler, name, array := np.array(array, dtype))
    return array


def _numbered(labels: Array) -> Array:
    """Each label's place among the different ones, in ascending order."""
    if labels.dtype.kind == "i" and 0 <= labels.min() <= labels.max() <= len(labels):  # which need no sorting
        return np.asarray(((np.bincount(labels) > 0).cumsum() - 1)[labels])
    return np.unique(labels).searchsorted(labels)


def _keep_count(sampler: Ordering, name: str, *, required: bool = False) -> None:
    if (value := getattr(sampler, name)) is not None or required:
        if not hasattr(value, "__index__") or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
        object.__setattr__(sampler, name, operator.index(value))


def _one_for_each(name: str, values: ArrayLike | None, dataset: Dataset) -> Array:
    if values is None:
        raise DatasetError(f"this reader does not know its samples' {name}: give the sampler {name}=")
    if np.size(values) != len(dataset):
        raise DatasetError(f"the sampler has {np.size(values)} {name}, but the data set has {len(dataset)} samples")
    return np.ravel(values)
