"""From a `DataLoader`'s samplers to pipeflow's orders, where there is one that does the same."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeflow.custom import derive_key
from pipeflow.samplers import Budget, Distributed, Ordering, Packed
from pipeflow.sampling.sampler import Sampler
from pipeflow.sampling.sharding import LastBatch
from pipeflow_plugins.dataloader.generators import drawn_aside
from pipeflow_plugins.dataloader.steps import InBlocks
from pipeflow_plugins.pytorch import torch

if TYPE_CHECKING:
    from pipeflow_plugins.dataloader.loader import DataLoader

data = torch.utils.data

_TORCHS_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_BATCHES_AT_ONCE = 64  # that are drawn from those, since swapping the generators costs more than a batch's draws


@dataclass(frozen=True)
class Share:
    """This rank's part of each step, if Accelerate shares the loader out."""

    rank: int
    ranks: int
    batch_size: int | None
    last_batch: LastBatch
    batches: Iterable[Any]  # for a sampler that only torch can run


def check_ordering(sampler: Any, batch_sampler: Any, batch_size: int | None) -> None:
    if isinstance(sampler, Packed) or isinstance(batch_sampler, Packed):
        raise TypeError(
            "samplers.Packed fills rows for fn.pack, so it needs a pipeline with fn.readers.dataset, and a Loader. "
            "With a DataLoader, use sampler=samplers.Budget(lengths, max_total=...) and join the items in collate_fn"
        )
    if isinstance(inner := getattr(batch_sampler, "sampler", batch_sampler), Ordering):
        raise TypeError(f"give samplers.{type(inner).__name__} as sampler=, with a batch_size and no batch_sampler")
    if isinstance(sampler, Budget) and batch_size in (None, 1):
        raise ValueError("samplers.Budget needs a batch_size, which is the most samples that a batch may have")


def reader_keywords(loader: "DataLoader") -> dict[str, Any] | None:
    """A reader's keywords for the sampler's order, if pipeflow can make that order itself."""
    sampler, kind = loader.sampler, type(loader.sampler)
    if loader._streams or (loader.batch_size is None and loader.batch_sampler is not None):
        return None
    if isinstance(sampler, Ordering):
        if not _batches_as_given(loader):
            raise ValueError(f"with samplers.{kind.__name__}, batch_sampler cannot be changed. Make a new DataLoader")
        if not loader._size():
            raise ValueError(f"samplers.{kind.__name__} needs a data set that has a length and is not empty")
        return {"sampler": sampler, "random_shuffle": loader._shuffles} | _shard(loader)
    source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    if not (isinstance(source, Sized) and isinstance(loader.dataset, Sized) and _batches_as_given(loader)):
        return None
    if not 0 < (size := len(source)) == len(loader.dataset) or not data.DataLoader.__len__(loader):
        return None
    if kind is data.DistributedSampler and sampler.num_replicas <= size:
        order = Distributed(shuffle=sampler.shuffle, seed=sampler.seed, drop_last=sampler.drop_last)
        return {"sampler": order, "shard_id": sampler.rank, "num_shards": sampler.num_replicas}
    shuffles = kind is data.RandomSampler and not sampler.replacement and sampler.num_samples == size
    if kind is data.SequentialSampler or (shuffles and sampler.generator is loader.generator):
        return {"random_shuffle": shuffles, "num_shards": 1}
    return None


def marks_of(loader: "DataLoader") -> Any:
    """What changes if `reader_keywords` do."""
    keywords = reader_keywords(loader) or {}
    if isinstance(order := keywords.get("sampler"), Distributed) and order is not loader.sampler:
        keywords["sampler"] = order.shuffle, order.seed, order.drop_last
    return keywords


def _batches_as_given(loader: "DataLoader") -> bool:
    """Scripts change the `batch_sampler` that torch has made, and endless loaders put their own in its place."""
    own, given = loader.batch_sampler, (loader.batch_size, loader.drop_last)
    plain = type(own) is data.BatchSampler and own.sampler is loader.sampler
    return own is None or (plain and (own.batch_size, own.drop_last) == given)


def _shard(loader: "DataLoader") -> dict[str, int]:
    group = torch.distributed
    if loader._share or not (group.is_available() and group.is_initialized()):
        return {"num_shards": 1}
    return {"shard_id": group.get_rank(), "num_shards": group.get_world_size()}


def sampler_of(loader: "DataLoader", epochs_ahead: int | None = None) -> Sampler:
    """For a loader that has `reader_keywords`. A `DistributedSampler`'s epoch may be ahead of the loader's."""
    last_batch: LastBatch = "drop" if loader.drop_last else "partial"
    sampler = loader._current().pipe.program.sampler(loader.batch_size or 1, loader._key(), last_batch)
    if epochs_ahead is not None:
        (order,) = sampler.orders
        ordering = replace(order.ordering, seed=loader.sampler.seed + epochs_ahead)  # type: ignore[type-var]
        sampler = replace(sampler, orders=(replace(order, seed=epochs_ahead, ordering=ordering),))
    if (share := loader._share) is None:
        return sampler
    changes = {"rank": share.rank, "ranks": share.ranks, "last_batch": share.last_batch}
    return InBlocks.like(sampler, batch_size=share.batch_size or 1, **changes)


def index_batches(loader: "DataLoader") -> Any:
    """The sampler's keys, in a list for each batch, even with `batch_size=None`."""
    return data.BatchSampler(loader.sampler, 1, False) if loader.batch_sampler is None else loader.batch_sampler


def drawn(loader: "DataLoader", epoch: int) -> Iterator[Any]:
    """An epoch's lists of keys, for a loader that has no `reader_keywords`."""
    batches = loader._share.batches if loader._share else index_batches(loader)
    is_torchs = type(getattr(loader.batch_sampler, "sampler", loader.sampler)) in _TORCHS_RANDOM_SAMPLERS
    if not (loader._share or is_torchs):  # other samplers may rely on how the script has seeded its ranks
        return iter(batches)
    at_once = _BATCHES_AT_ONCE if is_torchs and type(index_batches(loader)) is data.BatchSampler else 1
    return drawn_aside(lambda: iter(batches), derive_key("sampler", loader._key(), epoch), at_once)
