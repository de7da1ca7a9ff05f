"""Making Accelerate, and so Hugging Face's `Trainer`, work with pipeflow's loaders.

Accelerate takes a loader apart and builds torch's from the pieces, and has no way to register another kind. So a few of
its functions are wrapped once it has been imported. They pass anything that is not pipeflow's straight on.
"""

import contextlib
import copy
import functools
import importlib.abc
import importlib.util
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from pipeflow import GraphError, Loader
from pipeflow.samplers import Ordering
from pipeflow_plugins.dataloader import orders
from pipeflow_plugins.dataloader.loader import DataLoader
from pipeflow_plugins.dataloader.loop import Loop
from pipeflow_plugins.dataloader.memory import moved
from pipeflow_plugins.dataloader.steps import InBlocks
from pipeflow_plugins.pytorch import torch


class Prepared:
    """A loader as Accelerate drives it. It has all of the loader's attributes."""

    _is_accelerate_prepared = True

    def __init__(self, loader: Loader | DataLoader, accelerator: Any = None, skip: int | None = None) -> None:
        self.loader, self._accelerator, self._skip = loader, accelerator, skip
        self.placement: Any = None
        # Gradient accumulation and `gather_for_metrics` read these.
        self.end_of_dataloader, self.remainder, self.is_uneven = False, -1, False

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being copied
            raise AttributeError(name)
        if name == "dataset" and isinstance(self.loader, Loader):  # only its length is asked for
            return range(self._sampler.length) if self._sampler else None
        return getattr(self.loader, name)

    @property
    def use_stateful_dataloader(self) -> bool:
        return bool(self._accelerator and self._accelerator.use_stateful_dataloader)

    @property
    def total_batch_size(self) -> int:
        if sampler := self._sampler:
            return int(sampler.span)
        share = getattr(self.loader, "_share", None)
        return int((share.batch_size or 1) * share.ranks if share else self.batch_size)

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def __len__(self) -> int:
        return max(0, len(self.loader) - (self._skip or 0))

    def __iter__(self) -> Iterator[Any]:
        accelerator, loader = self._accelerator, self.loader
        batches = self._batches()
        epoch, self.end_of_dataloader = loader.epoch, False
        if accelerator:
            self._describe_last_step()
            accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in batches:
                self.end_of_dataloader = loader.epoch > epoch
                yield batch if self.placement is None else moved(batch, self.placement, accelerator.non_blocking)
        finally:
            if accelerator:
                accelerator.gradient_state._remove_dataloader(self)

    @property
    def _sampler(self) -> Any:
        loader = self.loader
        if isinstance(loader, DataLoader):
            return orders.sampler_of(loader) if orders.reader_keywords(loader) else None
        return loader._position.step.sampler if loader.pipe.program.sources else None

    def _batches(self) -> Iterator[Any]:
        loader = self.loader
        if isinstance(loader, DataLoader):
            if self._accelerator:  # which calls the sampler's `set_epoch` for the script
                loader.set_epoch(loader.epoch + loader._begun)
            return Loop(loader, self._skip).opened()
        batches = Loader.__iter__(loader)
        if self._skip is None:
            return batches
        if loader.pipe.program.streams:  # not every external source can jump
            return itertools.islice(batches, self._skip, None)
        step = self._sampler.step(epoch := loader.epoch)
        for _ in range(min(self._skip, len(loader))):
            step = step.next
        loader._position.step = step
        return batches if step.epoch == epoch else iter(())

    def _describe_last_step(self) -> None:
        sampler, share = self._sampler, getattr(self.loader, "_share", None)
        self.remainder, self.is_uneven = -1, False
        if sampler and sampler.last_batch != "drop":
            padded = sampler.last_batch == "pad" and isinstance(sampler, InBlocks) and not sampler.ordering.deals
            self.remainder = sampler.length % sampler.span if padded else 0
            self.is_uneven = sampler.ranks > 1 and not padded
        elif share and share.last_batch == "pad" and share.batch_size:
            keys = getattr(self.batch_sampler, "sampler", self.sampler)
            self.remainder = len(keys) % self.total_batch_size if hasattr(keys, "__len__") else -1


def _prepare(accelerator: Any, loader: Any, device_placement: bool | None) -> Prepared:
    if not isinstance(loader, Prepared):
        rank, ranks = _data_parallel_place(accelerator)
        share = _shared_data_loader if isinstance(loader, DataLoader) else _shared_loader
        loader = Prepared(share(accelerator, copy.copy(loader), rank, ranks), accelerator)
        if accelerator.device_placement if device_placement is None else device_placement:
            loader.placement = accelerator.device
    if loader not in accelerator._dataloaders:
        accelerator._dataloaders.append(loader)
    prepared: Prepared = loader
    return prepared


def _data_parallel_place(accelerator: Any) -> tuple[int, int]:
    """With model parallelism, several ranks read one shard. Accelerate is asked by having it shard a stand-in."""
    probe = sys.modules["accelerate.data_loader"].prepare_data_loader(
        torch.utils.data.DataLoader(range(1)),
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        torch_device_mesh=accelerator._prepare_device_mesh(),
    )
    return getattr(probe.batch_sampler, "process_index", 0), getattr(probe.batch_sampler, "num_processes", 1)


def _common_seed(accelerator: Any, own: int | None, draw: Any) -> int:
    """Rank 0's. `Trainer` asks for a seedable sampler, whose order a resumed run must be able to find again."""
    if own is None and accelerator.use_seedable_sampler:
        data_seed = accelerator.dataloader_config.data_seed
        own = (torch.initial_seed() if data_seed is None else data_seed) % (1 << 52)
    return int(sys.modules["accelerate.utils"].broadcast_object_list([draw() if own is None else own])[0])


def _batch_size(accelerator: Any, given: int, ranks: int) -> int:
    if accelerator.split_batches and given % ranks:
        raise ValueError(f"split_batches needs a batch size that {ranks} ranks can share, not {given}")
    return given // ranks if accelerator.split_batches else given


def _shared_data_loader(accelerator: Any, loader: DataLoader, rank: int, ranks: int) -> DataLoader:
    loader._seed = _common_seed(accelerator, loader._seed, loader._key)
    shards = ranks > 1 and not isinstance(loader.sampler, torch.utils.data.DistributedSampler)
    if shards or isinstance(loader.sampler, Ordering):  # which would shard itself, even over ranks that share a model
        even, size = accelerator.even_batches and shards, getattr(orders.index_batches(loader), "batch_size", None)
        batches = sys.modules["accelerate.data_loader"].BatchSamplerShard(
            orders.index_batches(loader), ranks, rank, accelerator.split_batches, even
        )
        last_batch = "drop" if batches.drop_last else "pad" if even else "partial"
        loader._share = orders.Share(rank, ranks, size and _batch_size(accelerator, size, ranks), last_batch, batches)  # type: ignore[arg-type]
    return loader


def _shared_loader(accelerator: Any, loader: Loader, rank: int, ranks: int) -> Loader:
    program, step = loader.pipe.program, loader._position.step
    sampler = step.sampler
    if sampler.ranks > 1:
        if sampler.ranks != ranks:
            raise GraphError(f"the pipeline's readers have {sampler.ranks} shards, but Accelerate has {ranks} ranks")
        return loader
    if program.streams:
        if ranks > 1:
            warnings.warn(
                "Accelerate cannot shard an external source, so that must give each rank its own part", stacklevel=2
            )
        return loader
    moved_on = step.epoch or step.position or loader._restored is not None  # then its seeds are settled
    if not moved_on:
        seed = _common_seed(accelerator, sampler.seed if loader.pipe.seeded else None, lambda: sampler.seed)
        sampler = program.sampler(sampler.batch_size, seed, sampler.last_batch)
    size = _batch_size(accelerator, sampler.batch_size, ranks)
    sampler = InBlocks.like(sampler, rank=rank, ranks=ranks, batch_size=size)
    if not sampler.steps:
        raise ValueError(f"dropping leaves nothing: a step takes {sampler.span} of {sampler.length} samples")
    loader._position = copy.copy(loader._position)
    loader._position.step = sampler.step(step.epoch, step.position, step.segments)
    return loader


def _skipping(loader: Any, num_batches: int) -> Prepared:
    if num_batches < 0:
        raise ValueError(f"num_batches must not be negative, but is {num_batches}")
    view = copy.copy(loader) if isinstance(loader, Prepared) else Prepared(loader)
    inner, view._skip = view.loader, (view._skip or 0) + num_batches
    settled = view._accelerator and view._accelerator.use_seedable_sampler
    if isinstance(inner, Loader) and not (settled or inner.pipe.seeded or inner._restored is not None):
        readers = inner.pipe.program.options.values()
        if any(reader.shuffle and reader.order_seed is None and reader.num_shards == 1 for reader in readers):
            warnings.warn("the pipeline has no seed, so it skips other batches than the last run saw", stacklevel=3)
    return view


def _gathered(accelerator: Any, values: Any, as_objects: bool) -> Any:
    """`gather_for_metrics` for ranks whose batches may differ in size and hold padding anywhere."""
    utils, info = sys.modules["accelerate.utils"], accelerator.gradient_state.active_dataloader.info

    def rows(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        own = tensor[: info.valid] if len(tensor) == len(info.indices) else tensor
        counts = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
        parts = accelerator.gather(padded).split(max(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    if not as_objects:
        with contextlib.suppress(TypeError):
            utils.recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
            return utils.recursively_apply(rows, values)
    return utils.gather_object(values[: info.valid] if len(values) == len(info.indices) else values)


def _is_ours(value: Any) -> bool:
    return isinstance(value, Loader | Prepared) or (isinstance(value, DataLoader) and not value._streams)


def _wrap(accelerate: Any) -> None:
    kind, skip = accelerate.Accelerator, accelerate.skip_first_batches
    prepare_one, prepare_loader, gather = kind._prepare_one, kind.prepare_data_loader, kind.gather_for_metrics

    @functools.wraps(prepare_one)
    def _prepare_one(self: Any, obj: Any, first_pass: bool = False, device_placement: bool | None = None) -> Any:
        if first_pass and _is_ours(obj):
            return _prepare(self, obj, device_placement)
        return prepare_one(self, obj, first_pass, device_placement)

    @functools.wraps(prepare_loader)
    def prepare_data_loader(
        self: Any, data_loader: Any, device_placement: bool | None = None, *rest: Any, **more: Any
    ) -> Any:
        if _is_ours(data_loader):
            return _prepare(self, data_loader, device_placement)
        return prepare_loader(self, data_loader, device_placement, *rest, **more)

    @functools.wraps(gather)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        if isinstance(active := self.gradient_state.active_dataloader, Prepared) and active.is_uneven:
            return _gathered(self, input_data, use_gather_object)
        return gather(self, input_data, use_gather_object)

    @functools.wraps(skip)
    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        ours = _is_ours(dataloader) or isinstance(dataloader, DataLoader)
        return _skipping(dataloader, num_batches) if ours else skip(dataloader, num_batches)

    kind._prepare_one, kind.prepare_data_loader = _prepare_one, prepare_data_loader
    kind.gather_for_metrics = gather_for_metrics
    for module in list(sys.modules.values()):  # those that have imported it by name, as `Trainer` does
        if getattr(module, "__dict__", {}).get("skip_first_batches") is skip:
            vars(module)["skip_first_batches"] = skip_first_batches


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing Accelerate takes seconds, which a program that does not use it should not pay."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "accelerate":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) and spec.loader and spec.origin:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _wrap(module)

            spec.loader = copy.copy(spec.loader)  # which may serve other modules too
            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install() -> None:
    if "accelerate" in sys.modules:
        _wrap(sys.modules["accelerate"])
    else:
        sys.meta_path.insert(0, _AfterImport())
