"""Shuffles for storage that is slow to seek."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeflow.core.dtypes import Array
from pipeflow.errors import DatasetError
from pipeflow.sampling.fields import keep_array, keep_count
from pipeflow.sampling.order import Draws, Listing, Ordering
from pipeflow.sampling.shards import ShuffledShards
from pipeflow.sampling.tables import equal_runs, stable_order

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset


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
        keep_count(self, "block_size", required=True)
        keep_count(self, "window", required=True)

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
        keep_count(self, "window", required=True)
        if self.shard_sizes is not None and keep_array(self, "shard_sizes", "iu", np.int64).min() < 0:
            raise ValueError("shard_sizes must not be negative")

    def bound(self, dataset: "Dataset") -> Self:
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
