"""An epoch that takes whole shards in random order, and mixes a few of them at a time."""

from dataclasses import dataclass

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import starts
from pipeflow.sampling import random
from pipeflow.sampling.order import Draws, Listing
from pipeflow.sampling.tables import equal_runs

_ATTEMPTS_PER_DISTANCE = 64


@dataclass(frozen=True)
class ShuffledShards(Listing):
    """Positions run through one shard after another, so that neighbouring ranks have at most one in common."""

    bounds: Array  # of the shuffled shards, as positions
    window: int
    key: int

    @classmethod
    def of(cls, sizes: Array, window: int, draws: Draws) -> "ShuffledShards":
        shards = draws.permutation(len(sizes))
        shards = shards[sizes[shards] > 0]
        bounds = np.append(0, sizes[shards].cumsum())
        shifts = starts(sizes)[shards] - bounds[:-1]
        key = random.derive_key("window", draws.seed, draws.epoch)
        return cls(lambda at: at + shifts[bounds.searchsorted(at, "right") - 1], bounds, window, key)

    def arranged(self, places: Array, start: int, stop: int) -> Array:
        first, positions = self._shard(np.array(start)), np.empty_like(places)
        for number, run in equal_runs((self._shard(places) - first) // self.window):
            low, high = self.bounds.take(first + np.array([number, number + 1]) * self.window, mode="clip").tolist()
            low, high, own = max(low, start), min(high, stop), places[run]
            positions[run] = low + random.permute(self.key, np.full(len(own), low), own - low, high - low)
        return positions

    def near(self, positions: Array, attempts: Array, chances: Array) -> Array:
        """Twice from the same shard. Then from those beside it, in case the whole shard is bad."""
        distances = (attempts // _ATTEMPTS_PER_DISTANCE + 1) * np.where(attempts % 2, -1, 1) * (attempts > 1)
        shards = (self._shard(positions) + distances) % (len(self.bounds) - 1)
        low, high = self.bounds[shards], self.bounds[shards + 1]
        return np.asarray(low + (chances * (high - low)).astype(np.int64))

    def _shard(self, positions: Array) -> Array:
        return self.bounds.searchsorted(positions, "right") - 1
