"""A definition at work: its executor, its failures and what it is fed."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property

from pipeflow.building.definition import Definition
from pipeflow.errors import DeviceError, GraphError
from pipeflow.runtime import forking
from pipeflow.runtime.delivery import BatchInfo, Delivery
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.failures import FailureLog
from pipeflow.runtime.feeds import Feed
from pipeflow.runtime.position import Position
from pipeflow.runtime.program import Program
from pipeflow.runtime.streams import Ended, Iteration, Stream
from pipeflow.sampling.sampler import Sampler, Step
from pipeflow.sampling.sharding import LastBatch
from pipeflow.tensors import Batch


class Runner:
    """Gives the batch of any step. Only a `Pipeline` refers to it, so its threads end with that."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.settings = definition.settings
        self.log = FailureLog(self.settings.on_error, self.settings.error_budget)
        self.executor_type: Callable[..., Executor] = Executor
        self.executor: Executor | None = None
        self._last_sampler: Sampler | None = None
        self._stop: weakref.finalize[[], Runner] = weakref.finalize(self, definition.opened.close)
        self._close_streams = weakref.finalize(self, _close_all, definition.streams.values())
        self._closed = False
        self._set_up = 0  # calls of `iter_setup` whose batches have not been taken
        self._locks: dict[int, threading.RLock] = {}
        self._unanswered: int | None = None  # the turn of inputs whose `run` raised

    @property
    def turn(self) -> "threading.RLock":
        """Held while a batch is taken, so that each thread gets its own. A forked child has a fresh one."""
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())

    @property
    def program(self) -> Program:
        """Builds it if need be, which waits for the first batch of each source that is fed."""
        definition = self.definition
        if definition.program is None:
            with self.turn:
                with definition.building:
                    definition.begin_tracing()
                with contextlib.suppress(Ended):
                    self._call_iter_setup(definition.feeds, 1)
                while feed := self._build_or_find_unfed():
                    feed.wait_for_first()
        assert definition.program is not None
        return definition.program

    def _build_or_find_unfed(self) -> Feed | None:
        with (definition := self.definition).building:
            return None if definition.build() else next(feed for feed in definition.feeds if not feed.seen)

    @property
    def sampler(self) -> Sampler:
        """That of the last step asked for. A loader's differs from `run`'s, as after loading a state."""
        return self._last_sampler or self.program.endless_sampler(self.settings.batch_size, self.settings.seed)

    # Epochs, for loaders

    def epochs(self, last_batch: LastBatch) -> Position:
        program = self.program
        if not (program.sources or program.streams):
            raise GraphError("a pipeline without a reader or an external source has no epochs; use pipe.run()")
        return Position(program, program.sampler(self.settings.batch_size, self.settings.seed, last_batch))

    def seek(self, position: Position) -> None:
        """Bring the external sources to a position."""
        if self.program.streams:
            self._seek_streams(*position.in_streams)

    def fetch(self, step: Step) -> tuple[list[Batch], BatchInfo]:
        """The batch of one step. If this raises, asking for the same step again carries on.

        Where there are only streams, a batch that is dropped or fails as a whole has no outputs.
        """
        delivery = self._delivery(step)
        self.log.settle(delivery, step)
        if not delivery.outputs and (self.program.sources or not self.program.streams):
            raise self.log.nothing_left(filters=self.program.filters)
        self.running_executor().advance()
        self._set_up -= 1
        return self._batches(delivery), delivery.info

    def peek(self, step: Step) -> list[Batch]:
        """What `fetch` will give, with nothing consumed or reported."""
        return self._batches(self._delivery(step))

    # The endless stream of `Pipeline.run`

    @cached_property
    def endless(self) -> Position:
        return Position(self.program, self.program.endless_sampler(self.settings.batch_size, self.settings.seed))

    def run(self, feed: Callable[[], None] | None = None) -> list[Batch]:
        """`feed` gives the sources this caller's inputs, with no other caller's in between."""
        batches: list[Batch] = []
        with self.turn:
            if feed:
                self._drop_unanswered()
                feed()
                self._unanswered = self.program.streams.turn
            while not batches:
                try:
                    batches, _ = self.fetch(self.endless.step)
                except Ended:
                    raise StopIteration from None
                self.endless.advance()
        return batches

    def reset(self) -> None:
        with self.turn:
            if (program := self.definition.program) and any(stream.has_ended() for stream in program.streams):
                self._seek_streams(epoch := program.streams.epoch + 1, 0)
                if not program.sources:
                    self.endless.begin(epoch)

    def _drop_unanswered(self) -> None:
        """What is left of a call that raised must not be the answer to the next one's inputs."""
        if self._unanswered is None or self._unanswered != (streams := self.program.streams).turn:
            return
        if sum(bool(feed.waiting) for feed in self._fed) == len(streams):
            self.running_executor().cancel()
            streams.advance()
            self.endless.advance()

    # Threads

    def running_executor(self) -> Executor:
        self.check_open()
        if self.executor is None or self.executor.pid != os.getpid():  # threads do not survive a fork
            program, settings = self.program, self.settings
            if (device := self.definition.device) and device.pid != os.getpid():
                raise DeviceError("CUDA cannot be used after fork. Build the pipeline in a spawned process instead")
            if self.executor and program.streams:
                raise RuntimeError("an external source that has run cannot be used after fork. Make a new pipeline")
            if forking.is_torn(self.executor):
                raise RuntimeError("this process was forked in the middle of a batch. Make a new pipeline in it")
            threads, depth = settings.num_threads, settings.prefetch_queue_depth
            self.executor = self.executor_type(program, threads, depth, self.log.on_error, device)
            self.executor.max_sample_bytes = settings.max_sample_bytes
            self._stop.detach()  # the executor closes the program, once its threads are done with it
            self._stop = weakref.finalize(self, self.executor.close)  # also runs at exit
        return self.executor

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the pipeline is closed")

    def close(self) -> None:
        self._closed = True
        self._close_streams()
        self._stop()
        self.executor = None

    @cached_property
    def _fed(self) -> list[Feed]:
        return [stream for stream in self.program.streams if isinstance(stream, Feed)]

    def _seek_streams(self, epoch: int, iteration: Iteration) -> None:
        if (streams := self.program.streams).epoch != epoch or streams.iteration != iteration:
            self.running_executor().cancel()
            streams.seek(epoch, iteration)

    def _delivery(self, step: Step) -> Delivery:
        executor, self._last_sampler = self.running_executor(), step.sampler
        self._call_iter_setup(self._fed, max(1, self.settings.prefetch_queue_depth) if self._fed else 1)
        for feed in self._fed:
            feed.demand()
        return executor.peek(step)

    def _batches(self, delivery: Delivery) -> list[Batch]:
        parts = zip(delivery.outputs, self.program.graph.outputs, delivery.exports, strict=False)
        return [Batch(data, node.spec.layout, export, delivery.info) for data, node, export in parts]

    def _call_iter_setup(self, feeds: list[Feed], ahead: int) -> None:
        while self._set_up < ahead and not any(feed.is_ending for feed in feeds):
            try:
                self.definition.hooks.iter_setup()
                self._set_up += 1
            except StopIteration:
                if not feeds:
                    raise Ended from None
                for feed in feeds:
                    feed.put(Ended())


def _close_all(streams: Iterable[Stream]) -> None:
    for stream in streams:
        stream.close()
