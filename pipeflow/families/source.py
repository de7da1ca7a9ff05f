"""Readers. One knows its length and how to fetch sample i; the sampler does the rest."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pipeflow.graph.operator import Operator
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.runtime.context import Context

# DALI's arguments for its shuffle buffer and its I/O.
READER_HINTS = (
    *("initial_fill", "read_ahead", "prefetch_queue_depth", "lazy_init"),
    *("dont_use_mmap", "tensor_init_bytes", "skip_cached_images"),
)


class Dataset(ABC):
    """An opened source. Several batches are fetched at a time."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What errors and `loader.info` call a sample."""

    @abstractmethod
    def fetch(self, ctx: "Context", indices: Array) -> Ragged | tuple[Ragged, ...]: ...

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that change when samples are added, removed or reordered, but not when the data set is moved."""

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.blake2b(self.identity(), digest_size=12).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Source(Operator):
    shuffle: bool = False
    shard_id: int = 0
    num_shards: int = 1
    pad_last_batch: bool = False
    stick_to_shard: bool = False

    def __post_init__(self) -> None:
        if not all(hasattr(value, "__index__") for value in (self.shard_id, self.num_shards)):
            raise TypeError(f"shard_id and num_shards must be integers, not {self.shard_id!r} and {self.num_shards!r}")
        if not 0 <= self.shard_id < self.num_shards:
            raise ValueError(f"shard_id must be from 0 to num_shards - 1, but is {self.shard_id} of {self.num_shards}")

    def open(self) -> Dataset:
        """List the samples. Called by `Pipeline.build`; raise `DatasetError` if there are none."""
        raise NotImplementedError
