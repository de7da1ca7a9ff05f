"""What an operator can ask of the engine while it runs one batch."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.pool import Pool
from pipeflow.core.ragged import Ragged, address, starts
from pipeflow.graph.node import DataNode, Node
from pipeflow.native.tasks import Chain, Task
from pipeflow.runtime import strided
from pipeflow.runtime.counters import Counters
from pipeflow.runtime.strided import Strided
from pipeflow.runtime.workers import Threads, thread_resource
from pipeflow.sampling import random
from pipeflow.sampling.sampler import Samples

if TYPE_CHECKING:
    from pipeflow.cuda.queue import Queue

T = TypeVar("T")
Observer: TypeAlias = Callable[["Context", Array, list[Any]], None]  # is shown each node's rows and outputs

NO_LIMIT = 1 << 52  # bytes; a float counts exactly up to here
_SAMPLES_PER_LIGHT_HELPER = 32


class Cancelled(Exception):
    """Nobody wants this batch any more."""


class Rejected(Exception):
    """The operator stopped at bad samples. It is run again without them."""


class Uneven(ValueError):
    """An argument's shape differs between the samples. The operator is run again on each group that is alike."""

    def __init__(self, shapes: Array) -> None:
        super().__init__("an argument's shape differs between the samples of a batch")
        self.shapes = shapes


@dataclass(frozen=True)
class Resources:
    """What one batch runs on."""

    workers: Threads
    pool: Pool
    gpu: "Queue | None"
    cancelled: Array  # one flag, which compiled code reads too
    counters: Counters
    observer: Observer | None
    max_sample_bytes: int = NO_LIMIT

    @cached_property
    def unlimited(self) -> "Resources":
        """For copying finished samples, which can no longer fail."""
        return Resources(self.workers, self.pool, self.gpu, self.cancelled, self.counters, self.observer)


@dataclass(frozen=True)
class Context:
    """One node's view of one batch. Samples that failed earlier are already gone from it."""

    resources: Resources
    node: Node
    samples: Samples
    seed: int
    failures: dict[int, tuple[Node, BaseException]] = field(default_factory=dict)
    owners: Array | None = None  # the sample of each row, if rows are parts of samples
    stage: Node | None = None  # the node that is run, if `node` is one of its members

    @property
    def size(self) -> int:
        return len(self.samples)

    @property
    def gpu(self) -> "Queue":
        assert self.resources.gpu is not None, "this pipeline has no node on the GPU"
        return self.resources.gpu

    def at(self, node: Node) -> "Context":
        """The same batch as another node sees it, for an operator that stands for several."""
        return Context(
            self.resources, node, self.samples, self.seed, self.failures, self.owners, self.stage or self.node
        )

    def repeated(self, owners: Array) -> "Context":
        """A row for each part of a sample, such as a clip's frames. They share its draws, and fail it together."""
        return replace(self, samples=self.samples.take(owners), owners=owners)

    def largest_of_sample(self, values: Array) -> Array:
        """For each row, the largest of the values of its sample's rows."""
        if self.owners is None:
            return values
        return np.asarray(np.maximum.reduceat(values, np.flatnonzero(np.diff(self.owners, prepend=-1)))[self.owners])

    # Random numbers

    def uniform(self, count: int) -> Array:
        """`[N, count]` draws from [0, 1). A second call gives the same ones, so take all that you need at once."""
        return self.ragged_uniform(np.full(self.size, count)).reshape(self.size, count)

    def ragged_uniform(self, counts: Array) -> Array:
        """`counts[i]` draws for each sample i, end to end."""
        self.require_room(counts * 8.0)
        return random.uniform(self._key, self.samples.epochs, self.samples.positions, counts)

    def streams(self) -> Array:
        """Each sample's key for `random.draw`, with which a kernel takes as many draws as it likes."""
        return random.streams(random.derive_key(self._key, "kernel"), self.samples.epochs, self.samples.positions)

    def generator(self, index: int) -> np.random.Generator:
        """A generator of one sample's own, for per-sample Python code."""
        return np.random.default_rng([self._key, self.samples.epochs[index], self.samples.positions[index]])

    @property
    def _key(self) -> int:
        # As in DALI, an operator's own seed makes it reproducible whatever the pipeline's is.
        return random.derive_key(self.seed if self.node.seed is None else 0, self.node.key)

    # Bad samples

    def fail(self, index: int, cause: BaseException) -> None:
        """Drop a sample once the operator returns."""
        self.failures.setdefault(index if self.owners is None else int(self.owners[index]), (self.node, cause))

    def require(self, ok: Array, complaint: Callable[[int], str]) -> None:
        """Fail the samples for which `ok`, of shape `[N, ...]`, is not all true. The code below never sees them."""
        if not ok.all():
            for index in np.flatnonzero(~ok.reshape(self.size, -1).all(axis=1)).tolist():
                self.fail(index, ValueError(complaint(index)))
            raise Rejected

    def require_alike(self, shapes: Array) -> None:
        """The code below sees one shape. If the samples' `shapes` differ, the operator is run on each kind alone."""
        if (shapes != shapes[0]).any():
            raise Uneven(shapes)

    def require_room(self, sizes: Array) -> None:
        """Fail the samples for which an array of `sizes[i]` bytes would exceed the pipeline's `max_sample_bytes`.

        `allocate` does this by itself. Call it before making large arrays in any other way.
        """
        if sizes.sum() > (limit := self.resources.max_sample_bytes):
            totals = sizes if self.owners is None else np.bincount(self.owners, sizes)[self.owners]
            advice = f"more than max_sample_bytes={limit:,}. If that is meant, give the pipeline a higher limit"
            self.require(totals <= limit, lambda i: f"the sample needs {totals[i]:,.0f} bytes here, {advice}")

    def checked(self, arguments: Mapping[str, Array]) -> dict[str, Array]:
        """The node's arguments, shaped and tested by its operator's rules."""
        return {name: self._checked(name, values) for name, values in arguments.items()}

    def _checked(self, name: str, values: Array) -> Array:
        if (rule := self.node.operator.rules.get(name)) is None:
            return values
        if not isinstance(self.node.arguments[name], DataNode):  # constants were tested while tracing
            return rule.shaped(name, values)
        try:
            shaped = rule.shaped(name, values)
        except ValueError as error:
            self.fail_all(dict.fromkeys(range(self.size), error))
            raise Rejected from None
        self.require(rule.accepts(shaped), lambda i: rule.complaint(name, values[i]))
        return shaped

    def stop_at_failures(self) -> None:
        """If any sample has failed, start the operator again without it."""
        if self.failures:
            raise Rejected

    # Memory

    def allocate(self, shapes: Array, dtype: Any, *, on_gpu: bool | None = None) -> Ragged:
        """An unfilled, packed batch, by default on the node's device."""
        itemsize, first = np.dtype(dtype).itemsize, shapes[:1]
        if uniform := len(shapes) and shapes.tobytes() == first.tobytes() * len(shapes):
            size = (count := int(math.prod(first[0].tolist()))) * len(shapes) * itemsize
        else:
            size = int((counts := shapes.prod(axis=1, dtype=float)).sum()) * itemsize  # integers could wrap round
        if size > self.resources.max_sample_bytes and len(shapes) == self.size:
            self.require_room(shapes.prod(axis=1, dtype=float) * itemsize)
        on_gpu = self.node.device == "gpu" if on_gpu is None else on_gpu
        data = self.gpu.allocate(size) if on_gpu else self.resources.pool.host_array(size)
        offsets = np.arange(len(shapes)) * count if uniform else starts(counts.astype(np.int64))
        return Ragged(data.view(dtype), shapes, offsets)

    def stack(self, samples: Sequence[Any], output: int = 0) -> Ragged:
        """Copy arrays, all on one device, into a batch for one of the node's outputs. None is a failed sample."""
        spec = self.node.specs[output]
        shapes = [(0,) * spec.ndim if sample is None else sample.shape for sample in samples]
        on_gpu = any(hasattr(sample, "__cuda_array_interface__") for sample in samples)
        batch = self.allocate(np.array(shapes, np.int64).reshape(len(shapes), spec.ndim), spec.dtype, on_gpu=on_gpu)
        for index, sample in enumerate(samples):
            if sample is not None:
                batch[index][...] = sample
        return batch

    def pack(self, batch: Ragged) -> Ragged:
        """The batch without the gaps that dropped samples leave."""
        return strided.packed(self, batch)

    def copy(self, *pairs: tuple[Strided, Strided]) -> None:
        """Copy each (source, target) in one pass. Targets are on one device and apart; sources may be on the host."""
        strided.copy(self, *pairs)

    def gather(self, source: Strided | Ragged) -> Ragged:
        """Boxes, or whole samples, as a new batch."""
        return strided.copied(self, source) if isinstance(source, Ragged) else strided.gathered(self, source)

    def merge(self, parts: Sequence[tuple[Array, Ragged]]) -> Ragged:
        """One batch from several, each of which is given with the rows that it fills."""
        if len(parts) == 1:
            return parts[0][1]
        shapes = np.empty((self.size, self.node.specs[0].ndim), np.int64)
        for rows, batch in parts:
            shapes[rows] = batch.shapes
        output = self.allocate(shapes, self.node.specs[0].dtype)
        strided.copy_samples(self, output, parts)
        return output

    # Profiles

    def tally(self, label: str, count: int = 1) -> None:
        """Count something, such as the samples that took one route. `Pipeline.profile` shows the sums."""
        self.resources.counters.tally(self.stage or self.node, label, count)

    # Parallel work

    @property
    def cancelled(self) -> Array:
        """One flag, which is set once nobody wants this batch. Long work should then raise `Cancelled`."""
        return self.resources.cancelled

    def per_thread(self, key: Hashable, create: Callable[[], AbstractContextManager[T]]) -> T:
        """The calling thread's own instance of something. It is entered on first use, and left when the thread ends."""
        return thread_resource(key, create)

    def map(self, function: Callable[[int], T], indices: Iterable[int] | None = None) -> list[T | None]:
        """`function(i)` for every sample, or for some, on the workers. An exception fails that sample."""
        results: list[T | None] = [None] * self.size
        chosen = list(range(self.size) if indices is None else indices)
        unclaimed = iter(chosen)

        def work() -> dict[str, float]:
            for index in unclaimed:
                if self.resources.cancelled[0]:
                    break
                try:
                    results[index] = function(index)
                except Exception as error:
                    self.fail(index, error)
            return {self.node.operator.phase: 1, "python": 1}

        if chosen:
            self.share(work, len(chosen))
        return results

    def run(self, *tasks: Task, scratch: int = 0, light: bool = False) -> None:
        """Take each sample through the tasks in turn, on one worker, with `scratch` bytes to pass data along in.

        `light` work, such as reading, starts at once on the calling thread instead of queueing behind earlier batches.
        """
        chain = Chain(tasks, self.resources.cancelled)

        def work() -> dict[str, float]:
            memory = self.resources.pool.host_array(scratch) if scratch else None
            spent, shares = chain.run(0 if memory is None else address(memory)).tolist(), dict[str, float]()
            for task, time in zip(tasks, spent, strict=True):
                phase = task.phase or self.node.operator.phase
                shares[phase] = shares.get(phase, 0) + time / sum(spent)
            return shares

        rows = len(tasks[0].table)
        self.share(work, rows // _SAMPLES_PER_LIGHT_HELPER if light else rows, join_in=light)
        self.fail_all(chain.failures())

    def share(self, work: Callable[[], Mapping[str, float] | None], helpers: int, *, join_in: bool = False) -> None:
        """Run `work`, which claims items until none is left, on up to `helpers` workers. See `Counters.work`."""
        counters = self.resources.counters
        counted = partial(counters.work, self.stage or self.node, self.node.operator.phase, work)
        counters.sharing(partial(self.resources.workers.share, counted, helpers, join_in=join_in))
        if self.resources.cancelled[0]:
            raise Cancelled

    def fail_all(self, causes: Mapping[int, BaseException]) -> None:
        """`fail` for several samples, by index."""
        for index, cause in causes.items():
            self.fail(index, cause)
