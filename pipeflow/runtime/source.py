"""Readers. One knows its length and how to fetch sample i; the sampler does the rest."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged
from pipeflow.graph.arguments import take_options
from pipeflow.graph.node import DataNode, DeviceName
from pipeflow.graph.operator import Operator
from pipeflow.graph.registry import forwarding
from pipeflow.graph.trace import emit_all, resolve_device
from pipeflow.runtime.context import Context
from pipeflow.sampling.order import Ordering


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
    def fetch(self, ctx: Context, indices: Array, /, *unnamed: Any, **arguments: Any) -> Ragged | tuple[Ragged, ...]:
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

    @property
    def shard_sizes(self) -> Array | None:
        """How many samples each shard has, in index order, for `samplers.ShardShuffle`."""
        return None

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that change when samples are added, removed or reordered, but not when the data set is moved."""

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.blake2b(self.identity(), digest_size=12).hexdigest()


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """The keywords that all readers take.

    Args:
        random_shuffle: Permute the whole data set anew each epoch.
        shuffle_after_epoch: The same. Under `run` and DALI's iterators, all readers that have it share one order.
        shuffle_after_epoch_seed: Keys either shuffle, in place of `seed`. It must be the same on all ranks.
        sampler: Another order, from `pipeflow.samplers`.
        shard_id: This rank.
        num_shards: The number of ranks.
        stick_to_shard: Shown by `reader_meta`. A rank always takes the same positions of each epoch's order.
        pad_last_batch: Make `Pipeline.run` and DALI's iterators fill an epoch's last batch with its last sample.
        seed: Keys the shuffle. With several shards, a `Loader` needs it to be the same on all ranks, and `run` and
            DALI's iterators use a fixed key instead.
    """

    hints: ClassVar = (  # DALI's arguments for its shuffle buffer and its I/O
        *("initial_fill", "read_ahead", "prefetch_queue_depth", "lazy_init"),
        *("dont_use_mmap", "tensor_init_bytes", "skip_cached_images"),
    )

    random_shuffle: bool = False
    shuffle_after_epoch: bool = False
    shuffle_after_epoch_seed: int | None = None
    sampler: Ordering | None = None
    shard_id: int = 0
    num_shards: int = 1
    stick_to_shard: bool = False
    pad_last_batch: bool = False
    seed: int | None = None
    device: DeviceName | None = None
    name: str | None = None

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
        if self.sampler and not self.sampler.keyed_by_reader and (self.shuffle or self.order_seed not in (None, -1)):
            name = type(self.sampler).__name__
            raise ValueError(f"{name} takes its own shuffle and seed, so the reader must have neither")

    @property
    def shuffle(self) -> bool:
        return bool(self.random_shuffle or self.shuffle_after_epoch)

    @property
    def order_seed(self) -> int | None:
        return self.seed if self.shuffle_after_epoch_seed is None else self.shuffle_after_epoch_seed


@dataclass(frozen=True, kw_only=True)
class Source(Operator):
    """A reader's settings. Add its node with `emit_reader`."""

    phase: ClassVar[str] = "read"
    uploads: ClassVar[bool] = False  # whether `device` may name the GPU, to which the outputs are then copied

    reader_options: ReaderOptions = field(default_factory=ReaderOptions)
    shard_is_given: bool = False

    @property
    def scattered(self) -> bool:
        """Whether successive samples lie anywhere in the data set, so that reading on past one is wasted."""
        options = self.reader_options
        return options.sampler.scatters(options.shuffle) if options.sampler else options.shuffle

    def open(self) -> Dataset:
        """List the samples. Called by `Pipeline.build`; raise `DatasetError` if there are none."""
        raise NotImplementedError


@forwarding(ReaderOptions)
def emit_reader(source: Source, /, **keywords: Any) -> tuple[DataNode, ...]:
    """Add a reader's node. Keywords other than those that all readers take become the node's arguments."""
    source = replace(source, shard_is_given="num_shards" in keywords)
    options = take_options(ReaderOptions, keywords)
    device, source = options.device, replace(source, reader_options=options)
    place = resolve_device(device or "cpu") if source.uploads else "cpu"
    keywords |= {"device": None if source.uploads else device, "name": options.name, "seed": options.order_seed}
    return tuple(output.to(place) for output in emit_all(source, **keywords))
