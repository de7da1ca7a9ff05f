"""The order of torch's `DistributedSampler`."""

import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.errors import DatasetError
from pipeflow.native.jit import array_of, compiled
from pipeflow.sampling.order import Draws, Ordering

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset

_TORCH_32_BIT_LIMIT = (2**32 - 1) // 20  # from this length on, torch shuffles in another way


@dataclass(frozen=True, eq=False, kw_only=True)
class Distributed(Ordering):
    """The indices of torch's `DistributedSampler` with these arguments, padding included. It does not need torch."""

    keyed_by_reader: ClassVar = False

    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", operator.index(self.seed))

    def bound(self, dataset: "Dataset") -> Self:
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
