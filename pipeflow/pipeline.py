"""The pipeline as users run it."""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from pipeflow.errors import DeviceError, GraphError, SampleError
from pipeflow.graph.conversion import do_not_convert as do_not_convert
from pipeflow.graph.node import DataNode
from pipeflow.inspection.methods import Inspectable
from pipeflow.runtime.delivery import BatchInfo, Delivery
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.failures import FailureLog
from pipeflow.runtime.feeds import Feed
from pipeflow.runtime.intake import stream_handle
from pipeflow.runtime.program import Program
from pipeflow.runtime.sampler import Step
from pipeflow.runtime.streams import Ended, Iteration, Stream
from pipeflow.settings import SETTINGS
from pipeflow.tensors import Batch


class Pipeline(Inspectable):
    """A graph of operators and the threads that run it.

    Define the graph with `@pipeline_def`, in a with-block that calls `set_outputs`, or by overriding `define_graph`.

    Args:
        batch_size: Samples per batch on this rank.
        num_threads: Worker threads. By default, this rank's share of the cores.
        device_id: The GPU for nodes that use one. By default, the current device.
        seed: Keys all random draws. By default a random one, which `pipe.seed` shows.
        prefetch_queue_depth: Batches in flight. With 0, each is made only when it is asked for.
        enable_conditionals: Let `if`, `and`, `or` and `not` on nodes decide sample by sample.
        on_error: What a bad sample does: "raise" a `SampleError`, or warn and "skip" or "replace" it.
        error_budget: How many samples this rank may skip or replace in an epoch. By default 100, or 1% of the data
            set if that is more.
        optimize: False runs every operator by itself. A fused resize may round a value the other way, by one level,
            and a later operator such as `equalize` may magnify that.
        py_num_workers: Processes for each source with `parallel=True`. By default `num_threads`; 0 starts none.
        output_dtype: The type that the outputs must have: one for all, or a list with None for any.
        output_ndim: Likewise their rank.
        output_layout: Likewise their layout.
    """

    def _begin(self) -> None:
        super()._begin()
        self.executor_type: Callable[..., Executor] = Executor
        self._log = FailureLog(self.on_error, self.error_budget)
        self._executor: Executor | None = None
        self._stop: weakref.finalize[[], Pipeline] = weakref.finalize(self, self._opened.close)
        self._close_streams = weakref.finalize(self, _close_all, self._streams.values())
        self._closed = False
        self._next_run: Step | None = None
        self._fed: list[Feed] = []  # the built graph's
        self._set_up = 0  # calls of `iter_setup` whose batches have not been taken

    def build(self) -> None:
        """List the data and compile the kernels. Anything that needs this calls it.

        If the graph has a source that is fed, this waits until its first batch shows its type.
        """
        self._begin_tracing()
        if all(feed.seen for feed in self._feeds):
            self._build()

    @property
    def program(self) -> Program:
        if self._program is None:
            self._begin_tracing()
            with contextlib.suppress(Ended):
                self._call_iter_setup(self._feeds, 1)
            while not self._build():
                next(feed for feed in self._feeds if not feed.seen).wait_for_first()
        assert self._program is not None
        return self._program

    def _build(self) -> bool:
        if self._program is None and (graph := self._settled_graph()):
            self._check_outputs(graph.outputs)
            self._program, self._fed = self._compile(graph), self._feeds
        return self._program is not None

    # Running

    def run(self, **inputs: Any) -> Any:
        """The next batch of an endless stream: a tuple of `Batch`, or a dict if the outputs were one.

        Batches are full, except where a bad sample is left out. `on_error="replace"` keeps those full too.
        An external source may give shorter ones, and when it ends this raises `StopIteration` until `reset`.
        `inputs` are first fed to the sources that they name.
        """
        for name, data in inputs.items():
            self.feed_input(name, data)
        batches: list[Batch] = []
        while not batches:
            try:
                batches, _ = self.fetch(step := self._run_step())
            except Ended:
                raise StopIteration from None
            self._next_run = step.next
        outputs = self.structured(batches)
        return (outputs,) if isinstance(outputs, Batch) else outputs

    def schedule_run(self) -> None:
        """Start on the batch that `share_outputs` will give, without waiting for it."""
        self._running_executor().start(self._run_step())

    def share_outputs(self) -> Any:
        """The same as `run`."""
        return self.run()

    outputs = share_outputs

    def release_outputs(self) -> None:
        """Does nothing: a batch is released when nothing refers to it any more."""

    def reset(self) -> None:
        """Start the external sources' next epoch, if one of them has ended. Readers go on by themselves."""
        if self._program and any(stream.has_ended() for stream in self._program.streams):
            self.seek(epoch := self._program.streams.epoch + 1, 0)
            if not self._program.sources:
                self._next_run = self._run_step().sampler.step(epoch)

    def close(self) -> None:
        """Stop the threads and free the buffers. Batches already taken stay valid."""
        self._closed = True
        self._close_streams()
        self._stop()
        self._executor = None

    def _run_step(self) -> Step:
        if self._next_run is None:
            self._next_run = self.program.endless_sampler(self.batch_size, self.seed).step(0)
        return self._next_run

    # Feeding

    def feed_input(
        self,
        data_node: DataNode | str,
        data: Any,
        layout: str | None = None,
        cuda_stream: Any = None,
        use_copy_kernel: bool = False,
    ) -> None:
        """Queue one batch for an `fn.external_source` that has no `source`, given by its node or its name.

        `cuda_stream` is one that may still be writing `data`. `use_copy_kernel` is a hint.
        """
        feed = self._feed_of(data_node)
        if self._program and layout and layout != feed.spec.layout:
            raise GraphError(f"the pipeline is built, so the layout {layout!r} must be given to fn.external_source")
        feed.feed(data, layout or "", stream_handle(cuda_stream), self.batch_size)

    def iter_setup(self) -> None:
        """Override this to call `feed_input` for one batch, or to raise `StopIteration` at the end of an epoch."""

    def _call_iter_setup(self, feeds: list[Feed], ahead: int) -> None:
        while self._set_up < ahead and not any(feed.is_ending for feed in feeds):
            try:
                self.iter_setup()
                self._set_up += 1
            except StopIteration:
                if not feeds:
                    raise Ended from None
                for feed in feeds:
                    feed.put(Ended())

    # For loaders

    def fetch(self, step: Step) -> tuple[list[Batch], BatchInfo]:
        """The batch of one step. If this raises, asking for the same step again carries on.

        Where there are only streams, a batch that is dropped or fails as a whole has no outputs.
        """
        delivery = self._delivery(step)
        self._log.settle(delivery, step)
        if not delivery.outputs and (self.program.sources or not self.program.streams):
            raise self._log.nothing_left()
        self._running_executor().advance()
        self._set_up -= 1
        return self._batches(delivery), delivery.info

    def peek(self, step: Step) -> list[Batch]:
        """What `fetch` will give, with nothing consumed or reported."""
        return self._batches(self._delivery(step))

    def seek(self, epoch: int, iteration: Iteration) -> None:
        """Say which of the external sources' batches the next step gets."""
        if (streams := self.program.streams).epoch != epoch or streams.iteration != iteration:
            self._running_executor().cancel()
            streams.seek(epoch, iteration)

    def structured(self, items: Sequence[Any]) -> Any:
        """One item per output, arranged as the outputs were: alone, in a tuple or in a dict."""
        return self._structure(items)

    def _delivery(self, step: Step) -> Delivery:
        executor, self._sampler_in_use = self._running_executor(), step.sampler
        self._call_iter_setup(self._fed, max(1, self.prefetch_queue_depth) if self._fed else 1)
        for feed in self._fed:
            feed.demand()
        return executor.peek(step)

    def _batches(self, delivery: Delivery) -> list[Batch]:
        parts = zip(delivery.outputs, self.program.graph.outputs, delivery.exports, strict=False)
        return [Batch(data, node.spec.layout, export, delivery.info) for data, node, export in parts]

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the pipeline is closed")

    def _running_executor(self) -> Executor:
        self._check_open()
        if self._executor is None or self._executor.pid != os.getpid():  # threads do not survive a fork
            program = self.program
            if self._device and self._device.pid != os.getpid():
                raise DeviceError("CUDA cannot be used after fork. Build the pipeline in a spawned process instead")
            if self._executor and program.streams:
                raise RuntimeError("an external source that has run cannot be used after fork. Make a new pipeline")
            depth, on_error = self.prefetch_queue_depth, self._log.on_error
            self._executor = self.executor_type(program, self.num_threads, depth, on_error, self._device)
            self._stop.detach()  # the executor closes the program, once its threads are done with it
            self._stop = weakref.finalize(self, self._executor.close)  # also runs at exit
        return self._executor

    # Describing

    @property
    def failures(self) -> list[SampleError]:
        """Each skipped or replaced sample's latest error, the newest last. Its `count` says how often it failed.

        Beyond 10,000 samples, or `error_budget` if that is more, those that failed longest ago are forgotten.
        """
        return self._log.failures

    @property
    def class_names(self) -> list[str]:
        """The names of the class folders that a reader found, by label."""
        for dataset in self.program.datasets.values():
            if dataset.class_names:
                return list(dataset.class_names)
        raise ValueError("class names come from the class folders of a reader's file_root, and this pipeline has none")

    def reader_meta(self, name: str | None = None) -> dict[str, Any]:
        """A named reader's size and shard, or a dict of all readers'."""
        readers = self.program.reader_meta()
        if name is not None and name not in readers:
            raise KeyError(f"no reader is named {name!r}; the readers are {list(readers)}")
        return readers if name is None else readers[name]

    def epoch_size(self, name: str | None = None) -> Any:
        """A named reader's number of samples over all shards, or a dict of all readers'."""
        if name is not None:
            return self.reader_meta(name)["epoch_size_padded"]
        return {reader: meta["epoch_size_padded"] for reader, meta in self.reader_meta().items()}


@overload
def pipeline_def(function: Callable[..., Any], /, **settings: Any) -> Callable[..., Pipeline]: ...
@overload
def pipeline_def(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Pipeline]]: ...
def pipeline_def(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Turn a function that returns nodes into one that returns a `Pipeline`.

    Settings of `Pipeline` may be given here or in the call. One in the call that the function declares reaches both.
    """
    if function is None:
        return functools.partial(pipeline_def, **settings)
    parameters = inspect.signature(function).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    @functools.wraps(function)
    def create(*arguments: Any, **keywords: Any) -> Pipeline:
        own = {k: v for k, v in keywords.items() if k in parameters or (open_ended and k not in SETTINGS)}
        given = {k: v for k, v in keywords.items() if k in SETTINGS or k not in own}
        pipe = Pipeline(**(settings | given))
        pipe.define(functools.partial(function, *arguments, **own))
        return pipe

    return create


def _close_all(streams: Iterable[Stream]) -> None:
    for stream in streams:
        stream.close()
