"""The `DataLoader` itself: its arguments, its epochs and its state."""

import operator
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import GenericAlias
from typing import Any, Self

from pipeflow import BatchInfo, DeviceError, SampleError, StateError
from pipeflow.external.fingerprint import fingerprint
from pipeflow.graph.trace import as_seed
from pipeflow.pipeline import runner_of
from pipeflow.runtime.delivery import OnError
from pipeflow.samplers import Ordering
from pipeflow.sampling import state
from pipeflow_plugins.dataloader import orders
from pipeflow_plugins.dataloader.folders import FolderBatches, NotConverted, marks_of
from pipeflow_plugins.dataloader.items import ItemBatches
from pipeflow_plugins.dataloader.loop import Loop, Place
from pipeflow_plugins.pytorch import torch
from pipeflow_plugins.transforms.convert import warn_of

data = torch.utils.data


class DataLoader(data.DataLoader):  # type: ignore[name-defined, misc]
    """torch's `DataLoader`, with the same arguments, attributes and batches.

    An `ImageFolder` with torchvision's or timm's transforms becomes a graph of pipeflow's operators, run by
    `num_workers` threads, or by one for each core if that is 0. Any other data set runs as it does under torch, with
    Python's, NumPy's and torch's generators seeded for each sample.

    Args:
        sampler: One of torch's, or of `pipeflow.samplers` other than `Packed`. Those follow `shuffle`, and are sharded
            over the ranks of `torch.distributed`.
        device: Where batches are put. With "cuda", an `ImageFolder` is decoded and transformed there too.
        seed: Keys the shuffle and all draws. By default it is drawn from `generator` or torch's, at first use.
        on_error: What a bad sample does: "raise" a `SampleError`, or warn and "skip" or "replace" it.
        error_budget: How many samples may be skipped or replaced in an epoch. By default 100, or 1% if that is more.
        convert: False runs an `ImageFolder` as any other data set.
    """

    sampler: Any
    generator: Any
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | Ordering | None = None,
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
        orders.check_ordering(sampler, batch_sampler, batch_size)
        self._shuffles = isinstance(sampler, Ordering) and bool(shuffle)  # torch refuses a sampler with `shuffle`
        shuffle = None if self._shuffles else shuffle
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
        self._share: orders.Share | None = None
        self._seed, self._place = self.seed, Place()
        self._begun = self._restored = False  # whether a loop has taken from `_place`, and whether a state set it
        self._built: tuple[Any, ItemBatches | FolderBatches] | None = None
        self._loop: object = None  # the newest, which the state follows
        self._location = f"{(caller := sys._getframe(1)).f_code.co_filename}:{caller.f_lineno}"

    def __iter__(self) -> Iterator[Any]:
        self._key()
        return Loop(self)

    def __len__(self) -> int:
        if (self._share or isinstance(self.sampler, Ordering)) and orders.reader_keywords(self):
            return orders.sampler_of(self).steps_in(self.epoch)
        return len(self._share.batches) if self._share else int(super().__len__())  # type: ignore[arg-type]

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
            self._go_to(Place(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON data."""
        place = self._place
        if not orders.reader_keywords(self):
            own = {"epoch": place.epoch, "batches": place.position, "seed": self._key(), "check": place.check}
            return {"version": state.FORMAT_VERSION, "batch_size": self.batch_size, "data": self._identity(), **own}
        step = orders.sampler_of(self).step_at(place.epoch, place.position, place.segments)
        return state.save(step, self._current().pipe.program.fingerprints) | {"sampler_epoch": place.sampler_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop continue from a saved position."""
        if not isinstance(state_dict, Mapping) or ("batches" in state_dict) == bool(orders.reader_keywords(self)):
            raise StateError("this is not a state from state_dict() of a DataLoader with this kind of sampler")
        if orders.reader_keywords(self):
            fingerprints = self._batches().pipe.program.fingerprints
            step = state.restore(state_dict, orders.sampler_of(self), fingerprints, keep_seed=False)
            place = Place(step.epoch, step.position, None, state_dict.get("sampler_epoch"), step.segments)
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
            device = getattr(self.generator, "device", "cpu")
            self._seed = int(torch.randint(1 << 52, (), generator=self.generator, device=device))
        return self._seed

    def _batches(self, *, for_loop: bool = False) -> ItemBatches | FolderBatches:
        """The pipeline, which is built anew if the script has changed the data set, its transform or its sampler."""
        size, reader = self._size(), orders.reader_keywords(self) or {"num_shards": 1}
        own = size, self.num_workers, self.prefetch_factor, self.on_error, self.error_budget, self.device, self.convert
        marks = own, orders.marks_of(self), marks_of(self.dataset)
        same = self._built[1] if self._built and self._built[0] == marks else None
        # Steps that run as Python may depend on anything, so they start afresh for each loop, as torch's workers do.
        if same and not (for_loop and same.in_python and not self.persistent_workers):
            return same
        self.close()
        budget = max(100, size // 100) if self.error_budget is None else self.error_budget
        settings = {"batch_size": self.batch_size or 1, "on_error": self.on_error, "error_budget": budget}
        try:
            batches: ItemBatches | FolderBatches = FolderBatches(self, reader, **settings)
        except NotConverted as reason:
            batches = ItemBatches(self, self._location, str(reason), reader, **settings)
        self._built = marks, batches
        if same:
            runner_of(batches.pipe).log = runner_of(same.pipe).log
        else:
            warn_of(batches.in_python)
        return batches

    def _current(self) -> ItemBatches | FolderBatches:
        return self._built[1] if self._built else self._batches()

    def _size(self) -> int:
        return len(self.dataset) if isinstance(self.dataset, Sized) and not self._streams else 0

    def _identity(self) -> int:
        return zlib.crc32(repr((self._size(), type(self.dataset).__name__, fingerprint(self.dataset))).encode())

    # Where it stands

    def _go_to(self, place: Place) -> None:
        self._place, self._loop = place, None
        self._begun = self._restored = False

    def _counted_place(self, saved: Mapping[str, Any]) -> Place:
        numbers = [saved.get(name) for name in ("epoch", "batches", "seed")]
        if saved.get("version") != state.FORMAT_VERSION or any(type(n) is not int or n < 0 for n in numbers):
            raise StateError("the loader state is damaged, or has a format that this pipeflow does not read")
        if saved.get("data") != self._identity():
            raise StateError("the loader state was saved with a different data set")
        if saved["batches"] and (then := saved.get("batch_size")) != self.batch_size:
            raise StateError(f"this sampler or data set resumes only with the batch size that it had, which is {then}")
        return Place(saved["epoch"], saved["batches"], saved.get("check"))

    def _begin(self, loop: object) -> Place:
        place = Place(self.epoch + 1) if self._begun else self._place
        if type(self.sampler) is data.DistributedSampler and place.sampler_epoch != self.sampler.epoch:
            # A script that resumes by naming the sampler's epoch gets that epoch's draws too.
            place = Place(max(place.epoch, self.sampler.epoch), sampler_epoch=self.sampler.epoch)
        self._place, self._loop, self._begun, self._restored = place, loop, True, False
        return place
