"""Any map-style data set as a pipeline.

Items may be any objects, so they stay with their worker. The graph carries their rows, which lets the engine skip and
replace them as it does for any reader. That costs more than cheap items do, so it runs only once one has failed.
"""

import operator
import threading
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from pipeflow import BatchInfo, Pipeline
from pipeflow.core.dtypes import Array
from pipeflow.custom import Cancelled, Context, Dataset, Ragged, Source, Spec, calling, derive_key, emit_reader
from pipeflow.external.fingerprint import fingerprint
from pipeflow.graph.node import Origin
from pipeflow.pipeline import runner_of
from pipeflow.runtime.delivery import Delivery
from pipeflow.runtime.executor import Executor
from pipeflow.sampling.sampler import Step
from pipeflow_plugins.dataloader.fetcher import Failures, Seeds
from pipeflow_plugins.dataloader.memory import pinned, pinning_device
from pipeflow_plugins.dataloader.steps import RowFinder
from pipeflow_plugins.dataloader.workers import InProcess, Line, Workers

_epoch_key = lru_cache(8)(partial(derive_key, "items"))


class _Lane(threading.local):
    """The batch that this thread is making."""

    line: Line
    keys: list[Any] | None = None  # of a step that a torch sampler chose
    rows = 0  # how many items its worker has been asked for
    batch: Any = None
    failures: Failures | None = None  # of a batch that has been read, until the graph asks for it


class _Items(Dataset):
    def __init__(self, source: Any) -> None:
        self.lane = _Lane()
        self.pins: int | None = None
        self.workers: Workers | InProcess | None = None
        self.epoch = -1  # the one that the workers serve
        self._source, self._finder = source, RowFinder()

    def __len__(self) -> int:
        return len(self._source) if isinstance(self._source, Sized) else 0

    def name(self, index: int) -> str:
        known = index >= 0 or self.lane.keys
        return f"{type(self._source).__name__}[{repr(self._key(index)) if known else '...'}]"

    def identity(self) -> bytes:
        return repr((len(self), type(self._source).__name__, fingerprint(self._source))).encode()

    def attempt(self, step: Step) -> BatchInfo | None:
        """Leave the step's batch with the lane and describe it, unless the graph has something to do."""
        lane, sampler = self.lane, step.sampler
        lane.keys, lane.rows, lane.batch, lane.failures = getattr(step, "keys", None), 0, None, None
        if sampler.ordering._packing:  # the graph fails samples that are too long
            return None
        indices, positions, valid = self._finder.rows(step)
        lane.failures, lane.batch = self._read("load", indices, sampler.seed, positions)
        return None if lane.failures else BatchInfo(step.epoch, indices, valid, self.name)

    def fetch(self, ctx: Context, indices: Array) -> Ragged:
        lane = self.lane
        failures, lane.failures = lane.failures, None
        if not failures:
            method = "add" if lane.rows else "load"
            failures, lane.batch = self._read(method, indices, ctx.seed, ctx.samples.positions.tolist())
        ctx.fail_all(failures)
        lane.rows += len(indices)
        return Ragged.dense(np.arange(lane.rows - len(indices), lane.rows))

    def take(self) -> Any:
        batch, self.lane.batch = self.lane.batch, None
        return pinned(batch, self.pins)

    def close(self) -> None:
        if self.workers:
            self.workers.stop()

    def _read(self, method: str, indices: Array, seed: int, positions: Sequence[int]) -> tuple[Failures, Any]:
        keys, given = indices.tolist(), self.lane.keys
        if keys[0] < 0:
            keys = list(map(self._key, keys))
        elif given and type(given[0]) is not int:  # the data set may rely on their type, as with `index.item()`
            keys = list(map({operator.index(key): key for key in given}.get, keys))
        return self.lane.line(method, keys, Seeds(_epoch_key(seed, self.epoch), positions))

    def _key(self, index: int) -> Any:
        return self.lane.keys[~index] if index < 0 and self.lane.keys else index


@dataclass(frozen=True, eq=False)
class ItemReader(Source):
    items: _Items = field(repr=False)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int64), 0)

    def open(self) -> _Items:
        return self.items


class _Collating(Executor):
    """Its one output is the batch that the worker collates from the rows that the graph has left."""

    def __init__(self, items: _Items, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._items = items

    def launch(self, work: Callable[[], None]) -> None:
        if isinstance(self._items.workers, InProcess):  # connections and debuggers rely on torch's using this thread
            work()
        else:
            super().launch(work)

    def produce(self, step: Step, cancelled: Array) -> Delivery:
        items, lane = self._items, self._items.lane
        if step.epoch != items.epoch or not items.workers:  # the script may change the data set before the next epoch
            raise Cancelled
        with items.workers.line() as lane.line:
            attempted = lane.failures and isinstance(items.workers, InProcess)  # by `ItemBatches.batch`
            if not attempted and (info := items.attempt(step)):
                delivery = Delivery([], [None], info, [])
            elif not (delivery := super().produce(step, cancelled)).outputs:
                return delivery
            elif lane.batch is None:
                _, lane.batch = lane.line("collate", delivery.outputs[0].data.tolist())
        holder = np.empty(1, object)
        holder[0] = items.take()
        return replace(delivery, outputs=[Ragged.dense(holder)])


class ItemBatches:
    """The batches of a `DataLoader` whose data set runs as Python."""

    any_keys = True
    in_python: Sequence[str] = ()  # it has no steps of a transform

    def __init__(self, loader: Any, location: str, reason: str, reader: dict[str, Any], **settings: Any) -> None:
        self._items, self.reason = _Items(loader.dataset), reason
        self._items.pins = pinning_device(loader)
        depth = loader.num_workers * max(1, loader.prefetch_factor or 0)
        self.pipe = Pipeline(num_threads=1, prefetch_queue_depth=depth, **settings)
        with self.pipe, calling(Origin("the DataLoader's data set", location)):
            self.pipe.set_outputs(*emit_reader(ItemReader(self._items), **reader))
        self._runner = runner_of(self.pipe)
        self._runner.executor_type = partial(_Collating, self._items)
        self._mended: Step | None = None  # its delivery is with the executor, and outlasts a `SampleError`

    def batch(self, loader: Any, step: Step) -> tuple[Any, BatchInfo]:
        items = self._items
        if step.epoch != items.epoch or not (items.workers and items.workers.running):
            self.rest(loader)
            if not (items.workers and items.workers.running):
                seed = derive_key("workers", step.sampler.seed, step.epoch, step.sampler.rank) >> 2
                items.workers = Workers(loader, seed) if loader.num_workers else InProcess(loader)
            items.epoch = step.epoch
        if isinstance(items.workers, InProcess) and step is not self._mended:  # there is nothing to prefetch
            items.lane.line = items.workers.call
            if info := items.attempt(step):
                return items.take(), info
            self._mended = step
        (output,), info = self._runner.fetch(step)
        self._mended = None  # or it would keep all later steps of a torch sampler alive
        return output.at(0).item(), info

    def rest(self, loader: Any) -> None:
        """A loop has ended."""
        self._items.epoch, self._items.lane.failures, self._mended = -1, None, None
        if self._runner.executor:
            self._runner.executor.cancel()
        if not loader.persistent_workers:
            self._items.close()
