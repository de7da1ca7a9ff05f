"""A block shuffle for a stream without epochs."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.samplers import BlockShuffle
from pipeflow.sampling.order import Draws
from pipeflow.types import Array


@dataclass(frozen=True, eq=False)
class BlocksInTurns(BlockShuffle):
    """Ranks take the stream's rows in turns, so this interleaves their runs of blocks."""

    deals: ClassVar = False

    ranks: int = 1

    def order(self, size: int, draws: Draws) -> Array:
        rounds = np.concatenate([np.arange(rank, size, self.ranks) for rank in range(self.ranks)])
        table = np.empty(size, np.int64)
        table[rounds] = super().order(size, draws)
        return table
