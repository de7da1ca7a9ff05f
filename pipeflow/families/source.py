"""Readers. One knows its length and how to fetch sample i; the sampler does the rest."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

from pipeflow.graph.node import DataNode
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import Device, emit_all, resolve_device, transfer
from pipeflow.runtime.order import Ordering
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

    lookahead = 0  # how many samples beyond the batches in flight `anticipate` should hear of
    class_names: Sequence[str] = ()  # by label, if the data set names them

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What errors and `loader.info` call a sample."""

    @abstractmethod
    def fetch(self, ctx: "Context", indices: Array, /, *unnamed: Any, **arguments: Any) -> Ragged | tuple[Ragged, ...]:
        """The samples' outputs. `arguments` are the node's, one row per sample."""

    def anticipate(self, indices: Array) -> None:  # noqa: B027
        """These samples will probably be fetched soon. Slow storage can start on them, but must not block or raise.

        It hears of one batch at a time, in order. The first batches after a start or a jump come unannounced.
        """

    def close(self) -> None:  # noqa: B027
        """Free files and threads. It is called once, when no fetch is running; `name` must still work afterwards."""

    @property
    def labels(self) -> Array | None:
        """Every sample's class, if that is known without reading the samples."""
        return None

    @property
    def bucket_keys(self) -> Array | None:
        """A number for every sample, such as its aspect ratio or duration, for `samplers.Buckets` to group by."""
        return None

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that change when samples are added, removed or reordered, but not when the data set is moved."""

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.blake2b(self.identity(), digest_size=12).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Source(Operator):
    phase: ClassVar[str] = "read"
    uploads: ClassVar[bool] = False  # whether `device` may name the GPU, to which the outputs are then copied

    shuffle: bool = False
    sampler: Ordering | None = None
    shard_id: int = 0
    num_shards: int = 1
    pad_last_batch: bool = False
    stick_to_shard: bool = False

    def __post_init__(self) -> None:
        if not all(hasattr(value, "__index__") for value in (self.shard_id, self.num_shards)):
            raise TypeError(f"shard_id and num_shards must be integers, not {self.shard_id!r} and {self.num_shards!r}")
        if not 0 <= self.shard_id < self.num_shards:
            raise ValueError(f"shard_id must be from 0 to num_shards - 1, but is {self.shard_id} of {self.num_shards}")
        if not isinstance(self.sampler, Ordering | None):
            raise TypeError(
                f"sampler must be an object from pipeflow.samplers, not {type(self.sampler).__name__}. "
                "For a fixed list of indices, use samplers.Indices"
            )

    @property
    def scattered(self) -> bool:
        """Whether successive samples lie anywhere in the data set, so that reading on past one is wasted."""
        return self.sampler.scatters(self.shuffle) if self.sampler else self.shuffle

    def open(self) -> Dataset:
        """List the samples. Called by `Pipeline.build`; raise `DatasetError` if there are none."""
        raise NotImplementedError


class ReaderOptions(TypedDict, total=False):
    """The keywords of `emit_reader`, for a reader's `**options: Unpack[ReaderOptions]`."""

    random_shuffle: bool
    shuffle_after_epoch: bool
    shuffle_after_epoch_seed: int | None
    sampler: Ordering | None
    shard_id: int
    num_shards: int
    stick_to_shard: bool
    pad_last_batch: bool
    seed: int | None
    device: Device | None
    name: str | None


def emit_reader(
    source: Source,
    /,
    *,
    random_shuffle: bool = False,
    shuffle_after_epoch: bool = False,
    shuffle_after_epoch_seed: int | None = None,
    sampler: Ordering | None = None,
    shard_id: int = 0,
    num_shards: int = 1,
    stick_to_shard: bool = False,
    pad_last_batch: bool = False,
    seed: int | None = None,
    device: Device | None = None,
    name: str | None = None,
    **arguments: Any,
) -> tuple[DataNode, ...]:
    """Add a reader's node, with the settings that all readers take.

    Args:
        random_shuffle: Permute the whole data set anew each epoch.
        shuffle_after_epoch: The same as `random_shuffle`.
        shuffle_after_epoch_seed: The same as `seed`.
        sampler: Another order, from `pipeflow.samplers`.
        shard_id: This rank.
        num_shards: The number of ranks.
        stick_to_shard: Shown by `reader_meta`. A rank always takes the same positions of each epoch's order.
        pad_last_batch: Make `Pipeline.run` pad each epoch to whole batches instead of running on into the next.
        seed: Keys the shuffle. It must be the same on all ranks.
    """
    source = replace(
        source,
        shuffle=bool(random_shuffle or shuffle_after_epoch),
        sampler=sampler,
        shard_id=shard_id,
        num_shards=num_shards,
        stick_to_shard=stick_to_shard,
        pad_last_batch=pad_last_batch,
    )
    seed = seed if shuffle_after_epoch_seed is None else shuffle_after_epoch_seed
    if sampler and not sampler.keyed_by_reader and (source.shuffle or seed not in (None, -1)):
        raise ValueError(f"{type(sampler).__name__} takes its own shuffle and seed, so the reader must have neither")
    place = resolve_device(device or "cpu") if source.uploads else "cpu"
    outputs = emit_all(source, device=None if source.uploads else device, name=name, seed=seed, **arguments)
    return tuple(transfer(output, place) for output in outputs)
