"""The `DataLoader` itself: its arguments, its epochs and its state."""

import itertools
import operator
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

from pipeflow import BatchInfo, DeviceError, ErrorBudgetExceeded, SampleError, StateError
from pipeflow.custom import derive_key
from pipeflow.external.fingerprint import fingerprint
from pipeflow.graph.trace import as_seed
from pipeflow.runtime.delivery import OnError
from pipeflow.samplers import Distributed
from pipeflow.sampling import state
from pipeflow.sampling.sampler import Sampler, Step
from pipeflow.sampling.sharding import LastBatch
from pipeflow_plugins.dataloader.folders import FolderBatches, NotConverted, unwrapped
from pipeflow_plugins.dataloader.generators import drawn_aside
from pipeflow_plugins.dataloader.items import ItemBatches
from pipeflow_plugins.dataloader.memory import moved
from pipeflow_plugins.dataloader.steps import InBlocks, SampledStep, sampled
from pipeflow_plugins.pytorch import torch

data = torch.utils.data

_TORCHS_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass(frozen=True)
class Share:
    """This rank's part of each step, if Accelerate shares the loader out."""

    rank: int
    ranks: int
    batch_size: int | None
    last_batch: LastBatch
    batches: Iterable[Any]  # for a sampler that only torch can run


@dataclass(frozen=True)
class _Place:
    """Where the next batch is. `position` counts samples if pipeflow makes the order, and batches otherwise."""

    epoch: int = 0
    position: int = 0
    check: int | None = None  # of the last batch's indices, to notice a sampler that does not repeat itself
    sampler_epoch: int | None = None  # a `DistributedSampler`'s, which `position` belongs to


class DataLoader(data.DataLoader):  # type: ignore[name-defined, misc]
    """torch's `DataLoader`, with the same arguments, attributes and batches.

    An `ImageFolder` with torchvision's or timm's transforms becomes a graph of pipeflow's operators, run by
    `num_workers` threads, or by one for each core if that is 0. Any other data set runs as it does under torch, with
    Python's, NumPy's and torch's generators seeded for each sample.

    Args:
        device: Where batches are put. With "cuda", an `ImageFolder` is decoded and transformed there too.
        seed: Keys the shuffle and all draws. By default it is drawn from `generator` or torch's, at first use.
        on_error: What a bad sample does: "raise" a `SampleError`, or warn and "skip" or "replace" it.
        error_budget: How many samples may be skipped or replaced in an epoch. By default 100, or 1% if that is more.
        convert: False runs an `ImageFolder` as any other data set.
    """

    sampler: Any
    generator: Any

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
        seed: int | None = None,
        on_error: OnError = "raise",
        error_budget: int | None = None,
        convert: bool = True,
    ) -> None:
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last),
            *(timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        if on_error not in ("raise", "skip", "replace"):
            raise ValueError(f'on_error must be "raise", "skip" or "replace", not {on_error!r}')
        if on_error != "raise" and self._streams:
            raise ValueError("an IterableDataset cannot go on after an error, so it must catch its own: omit on_error")
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = None if device is None else torch.device(device)
        if self.device and self.device.type == "cuda" and not torch.cuda.is_available():
            raise DeviceError(f'device is "{device}", but PyTorch finds no GPU. With "auto" it falls back to the CPU')
        self.in_order, self.seed, self.convert = in_order, as_seed(seed), convert
        self.on_error, self.error_budget = on_error, error_budget
        self.info: BatchInfo | None = None  # describes the batch just yielded
        self._share: Share | None = None
        self._seed, self._place = self.seed, _Place()
        self._begun = self._restored = False  # whether a loop has taken from `_place`, and whether a state set it
        self._built: tuple[Any, ItemBatches | FolderBatches] | None = None
        self._loop: object = None  # the newest, which the state follows
        self._location = f"{(caller := sys._getframe(1)).f_code.co_filename}:{caller.f_lineno}"

    def __iter__(self) -> Iterator[Any]:
        self._key()
        return Loop(self)

    def __len__(self) -> int:
        if self._share is None:
            return int(super().__len__())
        return self._sampler().steps if self._reader() else len(self._share.batches)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": None, "_loop": None, "_iterator": None, "info": None}

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._place.epoch

    @property
    def failures(self) -> list[SampleError]:
        """Each skipped or replaced sample's latest error."""
        return self._built[1].pipe.failures if self._built else []

    def explain(self) -> str:
        """What runs as pipeflow's operators, and what as Python."""
        name = type(self.dataset).__name__
        where = f"in {self.num_workers} worker processes" if self.num_workers else "in this process"
        if self._streams:
            return f"{name} is iterable, so torch runs it {where}"
        stages = (batches := self._batches()).pipe.explain()
        if isinstance(batches, FolderBatches):
            return stages
        return f"{stages}\n{name} runs as Python {where}, because {batches.reason}"

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch, and tell the sampler and the data set. A state just loaded keeps its place."""
        if (epoch := operator.index(epoch)) not in state.EPOCHS:
            raise ValueError(f"epoch must not be negative or above {state.EPOCHS[-1]}, but is {epoch}")
        for part in (self.batch_sampler, getattr(self.batch_sampler, "sampler", self.sampler), self.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if not (self._restored and epoch == self.epoch):
            self._go_to(_Place(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON data."""
        place = self._place
        if not self._reader():
            own = {"epoch": place.epoch, "batches": place.position, "seed": self._key(), "check": place.check}
            return {"version": state.FORMAT_VERSION, "batch_size": self.batch_size, "data": self._identity(), **own}
        step = self._sampler().step_at(place.epoch, place.position)
        return state.save(step, self._current().pipe.program.fingerprints) | {"sampler_epoch": place.sampler_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop continue from a saved position."""
        if not isinstance(state_dict, Mapping) or ("batches" in state_dict) == bool(self._reader()):
            raise StateError("this is not a state from state_dict() of a DataLoader with this kind of sampler")
        if self._reader():
            fingerprints = self._batches().pipe.program.fingerprints
            step = state.restore(state_dict, self._sampler(), fingerprints, keep_seed=False)
            place = _Place(step.epoch, step.position, sampler_epoch=state_dict.get("sampler_epoch"))
        else:
            place = self._counted_place(state_dict)
        if place.position and place.sampler_epoch is not None:
            self.sampler.set_epoch(place.sampler_epoch)
        self._seed = state_dict["seed"]
        self._go_to(place)
        self._restored = True

    def close(self) -> None:
        """Stop the threads and the worker processes. A later loop starts them again."""
        if self._built:
            self._built[1].pipe.close()
        self._built = self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # What it is made of

    @property
    def _streams(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    def _key(self) -> int:
        if self._seed is None:
            self._seed = int(torch.randint(1 << 52, (), generator=self.generator, device="cpu"))
        return self._seed

    def _reader(self) -> dict[str, Any] | None:
        """A reader's keywords for the sampler's order, if pipeflow can make that order itself."""
        sampler, kind = self.sampler, type(self.sampler)
        if self._streams or (self.batch_size is None and self.batch_sampler is not None):
            return None
        source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
        if not (isinstance(source, Sized) and isinstance(self.dataset, Sized)):
            return None
        if not 0 < (size := len(source)) == len(self.dataset) or not data.DataLoader.__len__(self):
            return None
        if kind is data.DistributedSampler and sampler.num_replicas <= size:
            order = Distributed(shuffle=sampler.shuffle, seed=sampler.seed, drop_last=sampler.drop_last)
            return {"sampler": order, "shard_id": sampler.rank, "num_shards": sampler.num_replicas}
        shuffles = kind is data.RandomSampler and not sampler.replacement and sampler.num_samples == size
        if kind is data.SequentialSampler or (shuffles and sampler.generator is self.generator):
            return {"random_shuffle": shuffles, "num_shards": 1}
        return None

    def _batches(self) -> ItemBatches | FolderBatches:
        """The pipeline, which is built anew if the script has changed the data set or its transform."""
        inner, selections = unwrapped(self.dataset)
        transform, size = getattr(inner, "transform", None), self._size()
        marks: Any = (size, self.num_workers, self.prefetch_factor, self.on_error, self.device, self.convert)
        if "torchvision" in sys.modules and hasattr(inner, "samples") and hasattr(inner, "loader"):
            marks = (marks, transform, repr(transform), inner.loader, _digest([inner.samples, selections]))
        if self._built is None or self._built[0] != marks:
            self.close()
            reader = self._reader() or {"num_shards": 1}
            budget = max(100, size // 100) if self.error_budget is None else self.error_budget
            settings = {"batch_size": self.batch_size or 1, "on_error": self.on_error, "error_budget": budget}
            try:
                self._built = marks, FolderBatches(self, reader, **settings)
            except NotConverted as reason:
                self._built = marks, ItemBatches(self, self._location, str(reason), reader, **settings)
        return self._built[1]

    def _current(self) -> ItemBatches | FolderBatches:
        return self._built[1] if self._built else self._batches()

    def _size(self) -> int:
        return len(self.dataset) if isinstance(self.dataset, Sized) and not self._streams else 0

    def _identity(self) -> int:
        return zlib.crc32(repr((self._size(), type(self.dataset).__name__, fingerprint(self.dataset))).encode())

    # Where it stands

    def _sampler(self) -> Sampler:
        share, last_batch = self._share, "drop" if self.drop_last else "partial"
        program = self._current().pipe.program
        sampler = program.sampler(self.batch_size or 1, self._key(), last_batch)  # type: ignore[arg-type]
        if share is None:
            return sampler
        changes = {"rank": share.rank, "ranks": share.ranks, "last_batch": share.last_batch}
        return InBlocks.like(sampler, batch_size=share.batch_size or 1, **changes)

    def _go_to(self, place: _Place) -> None:
        self._place, self._loop = place, None
        self._begun = self._restored = False

    def _counted_place(self, saved: Mapping[str, Any]) -> _Place:
        numbers = [saved.get(name) for name in ("epoch", "batches", "seed")]
        if saved.get("version") != state.FORMAT_VERSION or any(type(n) is not int or n < 0 for n in numbers):
            raise StateError("the loader state is damaged, or has a format that this pipeflow does not read")
        if saved.get("data") != self._identity():
            raise StateError("the loader state was saved with a different data set")
        if saved["batches"] and (then := saved.get("batch_size")) != self.batch_size:
            raise StateError(f"this sampler or data set resumes only with the batch size that it had, which is {then}")
        return _Place(saved["epoch"], saved["batches"], saved.get("check"))

    def _begin(self, loop: object) -> _Place:
        place = _Place(self.epoch + 1) if self._begun else self._place
        if type(self.sampler) is data.DistributedSampler and place.sampler_epoch != self.sampler.epoch:
            # A script that resumes by naming the sampler's epoch gets that epoch's draws too.
            place = _Place(max(place.epoch, self.sampler.epoch), sampler_epoch=self.sampler.epoch)
        self._place, self._loop, self._begun, self._restored = place, loop, True, False
        return place

    def _first_step(self, place: _Place, skip: int | None) -> Step:
        """`skip` is a number of batches from the epoch's start, to begin at instead."""
        any_keys = self._batches().any_keys
        if self._reader():
            sampler = self._sampler()
            if place.sampler_epoch is not None:  # the order is that of the sampler's epoch, whatever the loader's is
                shift, (order,) = place.sampler_epoch - place.epoch, sampler.orders
                ordering = replace(order.ordering, seed=self.sampler.seed + shift)  # type: ignore[type-var]
                sampler = replace(sampler, orders=(replace(order, seed=shift, ordering=ordering),))
            step, ahead = sampler.step(place.epoch, place.position if skip is None else 0), skip or 0
        else:
            rank, ranks = (self._share.rank, self._share.ranks) if self._share else (0, 1)
            model = Sampler(self._size(), 1, rank, ranks, "partial", self._key(), ())
            step = sampled(self._drawn(place.epoch), model, place.epoch, any_keys=any_keys)
            ahead = place.position if skip is None else skip
        check = None
        for _ in range(ahead):
            if step.epoch == place.epoch:
                check, step = _check_of(step), step.next
        if skip is None and place.check not in (None, check) and not self._share:
            warnings.warn(
                "the sampler gives other batches than when the state was saved, so this epoch repeats some samples and "
                "misses others. Make its order a function of set_epoch, and give each rank its own state",
                stacklevel=4,
            )
        return step

    def _drawn(self, epoch: int) -> Iterator[Any]:
        batches = self._share.batches if self._share else self._index_batches
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        # Other samplers may rely on how the script has seeded its ranks.
        if self._share or type(sampler) in _TORCHS_RANDOM_SAMPLERS:
            return drawn_aside(lambda: iter(batches), derive_key("sampler", self._key(), epoch))
        return iter(batches)

    @property
    def _index_batches(self) -> Any:
        """The sampler's keys, in a list for each batch, even with `batch_size=None`."""
        return data.BatchSampler(self.sampler, 1, False) if self.batch_sampler is None else self.batch_sampler

    def _streamed(self, place: _Place) -> Iterator[Any]:
        """An iterable data set decides its own order and shards, so there is nothing for a graph to do."""
        seed, given = derive_key("stream", self._key(), place.epoch), self.generator
        self.generator = torch.Generator().manual_seed(seed)  # which seeds torch's workers
        try:
            batches = super().__iter__() if self.num_workers else drawn_aside(super().__iter__, seed)
        finally:
            self.generator = given
        return itertools.islice(batches, place.position, None) if place.position else batches


class Loop:
    """One epoch. It begins at its first batch, because Lightning calls `iter` before it sets the epoch."""

    def __init__(self, loader: DataLoader, skip: int | None = None) -> None:
        self._loader, self._skip = loader, skip
        self._place: _Place | None = None
        self._token, self._finished = object(), False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        if self._loader._loop is self._token and self._loader._built:
            self._loader._built[1].rest(self._loader)

    def __next__(self) -> Any:
        loader = self.opened()._loader
        if self._finished or self._place is None:
            raise StopIteration
        batch = self._from_stream(self._place) if loader._streams else self._from_pipeline(self._place)
        return batch if loader.device is None else moved(batch, loader.device, non_blocking=loader.pin_memory)

    def opened(self) -> Self:
        self._place = self._place or self._open()
        return self

    def _open(self) -> _Place:
        loader = self._loader
        place = loader._begin(self._token)
        if loader._streams:
            place = place if self._skip is None else _Place(place.epoch, self._skip)
            self._stream = loader._streamed(place)
            return place
        if loader.pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory=True has no effect, because PyTorch finds no GPU", stacklevel=3)
        self._step = loader._first_step(place, self._skip)
        if loader._built:
            loader._built[1].rest(loader)
        if self._step.epoch > place.epoch:
            self._reach(_Place(place.epoch + 1))
        return place

    def _from_stream(self, place: _Place) -> Any:
        try:
            batch = next(self._stream)
        except StopIteration:
            self._reach(_Place(place.epoch + 1))
            raise
        self._reach(_Place(place.epoch, place.position + 1))
        return batch

    def _from_pipeline(self, place: _Place) -> Any:
        loader, step = self._loader, self._step
        batches = loader._current()
        try:
            batch, loader.info = batches.batch(loader, step)
        except (SampleError, ErrorBudgetExceeded):
            raise  # asking again gives the rest of this batch
        except Exception:  # asking again gives the next batch, as it does under torch
            self._step, self._finished = step.next, step.next.epoch > place.epoch
            raise
        self._step = after = step.next
        if after.epoch > place.epoch:
            self._reach(_Place(after.epoch))
            batches.rest(loader)
        else:
            self._reach(_Place(after.epoch, after.position, _check_of(step), place.sampler_epoch))
        return batch

    def _reach(self, place: _Place) -> None:
        self._finished = not place.position
        self._place = place
        if self._loader._loop is self._token:
            self._loader._place, self._loader._begun = place, not self._finished


def _check_of(step: Step) -> int | None:
    return zlib.crc32(step.indices.tobytes()) if isinstance(step, SampledStep) else None


def _digest(value: Any) -> int:
    return zlib.crc32(pickle.dumps(value))
