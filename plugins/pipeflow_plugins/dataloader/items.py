"""Any map-style data set as a pipeline.

Items may be any objects, so they stay with their worker. The graph carries their rows, which lets the engine order,
seed, skip and replace them as it does for any reader.
"""

import threading
from collections.abc import Sized
from dataclasses import dataclass, field, replace
from functools import partial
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
from pipeflow_plugins.dataloader.memory import pinned, pinning_device
from pipeflow_plugins.dataloader.workers import InProcess, Line, Workers


class _Lane(threading.local):
    """The batch that this thread is making."""

    line: Line
    keys: list[Any] | None = None  # of a step that a torch sampler chose
    rows = 0  # how many items its worker has been asked for
    batch: Any = None


class _Items(Dataset):
    def __init__(self, source: Any) -> None:
        self.lane = _Lane()
        self.pins: int | None = None
        self.workers: Workers | InProcess | None = None
        self.epoch = -1  # the one that the workers serve
        self._source = source

    def __len__(self) -> int:
        return len(self._source) if isinstance(self._source, Sized) else 0

    def name(self, index: int) -> str:
        known = index >= 0 or self.lane.keys
        return f"{type(self._source).__name__}[{repr(self._key(index)) if known else '...'}]"

    def identity(self) -> bytes:
        return repr((len(self), type(self._source).__name__, fingerprint(self._source))).encode()

    def fetch(self, ctx: Context, indices: Array) -> Ragged:
        lane, keys = self.lane, indices.tolist()
        keys = keys if min(keys) >= 0 else list(map(self._key, keys))
        failures, lane.batch = lane.line("add" if lane.rows else "load", keys, ctx.streams().tolist())
        ctx.fail_all(failures)
        lane.rows += len(keys)
        return Ragged.dense(np.arange(lane.rows - len(keys), lane.rows))

    def close(self) -> None:
        if self.workers:
            self.workers.stop()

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
        if not self._depth:  # torch reads on the caller's thread then, which connections and debuggers rely on
            self._lanes.submit = lambda call: call()  # type: ignore[method-assign]

    def produce(self, step: Step, cancelled: Array) -> Delivery:
        items, lane = self._items, self._items.lane
        if step.epoch != items.epoch or not items.workers:  # the script may change the data set before the next epoch
            raise Cancelled
        with items.workers.line() as lane.line:
            lane.keys, lane.rows, lane.batch = getattr(step, "keys", None), 0, None
            delivery = super().produce(step, cancelled)
            if not delivery.outputs:
                return delivery
            if lane.batch is None:
                _, lane.batch = lane.line("collate", delivery.outputs[0].data.tolist())
        holder = np.empty(1, object)
        holder[0], lane.batch = pinned(lane.batch, items.pins), None
        return replace(delivery, outputs=[Ragged.dense(holder)])


class ItemBatches:
    """The batches of a `DataLoader` whose data set runs as Python."""

    any_keys = True

    def __init__(self, loader: Any, location: str, reason: str, reader: dict[str, Any], **settings: Any) -> None:
        self._items, self.reason = _Items(loader.dataset), reason
        self._items.pins = pinning_device(loader)
        depth = loader.num_workers * max(1, loader.prefetch_factor or 0)
        self.pipe = Pipeline(num_threads=1, prefetch_queue_depth=depth, **settings)
        with self.pipe, calling(Origin("the DataLoader's data set", location)):
            self.pipe.set_outputs(*emit_reader(ItemReader(self._items), **reader))
        self._runner = runner_of(self.pipe)
        self._runner.executor_type = partial(_Collating, self._items)

    def batch(self, loader: Any, step: Step) -> tuple[Any, BatchInfo]:
        items = self._items
        if step.epoch != items.epoch or not (items.workers and items.workers.running):
            self.rest(loader)
            if not (items.workers and items.workers.running):
                seed = derive_key("workers", step.sampler.seed, step.epoch, step.sampler.rank) >> 2
                items.workers = Workers(loader, seed) if loader.num_workers else InProcess(loader)
            items.epoch = step.epoch
        (output,), info = self._runner.fetch(step)
        return output.at(0).item(), info

    def rest(self, loader: Any) -> None:
        """A loop has ended."""
        self._items.epoch = -1
        if self._runner.executor:
            self._runner.executor.cancel()
        if not loader.persistent_workers:
            self._items.close()
