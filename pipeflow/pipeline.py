"""The pipeline: its settings, its graph and its executor."""

import functools
import inspect
import operator
import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import Token
from typing import TYPE_CHECKING, Any, Self, get_args, overload

from pipeflow import cuda
from pipeflow.errors import DeviceError, GraphError, SampleError
from pipeflow.explain import explain
from pipeflow.graph.node import DataNode, Graph
from pipeflow.graph.registry import refuse_unknown
from pipeflow.graph.trace import Trace, as_seed, calling, constant, current_trace
from pipeflow.passes import compile_graph
from pipeflow.runtime.delivery import BatchInfo, Delivery, OnError
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.failures import FailureLog
from pipeflow.runtime.program import Program
from pipeflow.runtime.sampler import Step
from pipeflow.runtime.workers import usable_cores
from pipeflow.tensors import Batch

if TYPE_CHECKING:
    from pipeflow.cuda.device import Device

# DALI's settings for its own executor, which are accepted and have no effect.
_HINTS = (
    *("exec_async", "exec_dynamic", "experimental_exec_dynamic", "concurrency", "stream_policy"),
    *("bytes_per_sample", "set_affinity", "max_streams", "default_cuda_stream_priority", "enable_memory_stats"),
    *("py_num_workers", "py_start_method"),
)


class Pipeline:
    """A graph of operators and the threads that run it.

    Define the graph with `@pipeline_def`, in a with-block that calls `set_outputs`, or by overriding `define_graph`.

    Args:
        batch_size: Samples per batch on this rank.
        num_threads: Worker threads. By default, this rank's share of the cores.
        device_id: The GPU for nodes that use one. By default, the current device.
        seed: Keys all random draws. By default a random one, which `pipe.seed` shows.
        prefetch_queue_depth: Batches in flight.
        enable_conditionals: Not supported yet.
        on_error: What a bad sample does: "raise" a `SampleError`, or warn and "skip" or "replace" it.
        error_budget: How many samples this rank may skip or replace in an epoch. By default 100, or 1% of the data
            set if that is more.
        optimize: False runs every operator by itself.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        num_threads: int | None = None,
        device_id: int | None = None,
        seed: int | None = None,
        exec_pipelined: bool = True,  # a hint, named here to keep DALI's positions
        prefetch_queue_depth: int | Mapping[str, int] = 2,
        *,
        enable_conditionals: bool = False,
        on_error: OnError = "raise",
        error_budget: int | None = None,
        optimize: bool = True,
        **hints: Any,
    ) -> None:
        with calling("Pipeline"):
            refuse_unknown(hints, SETTINGS)
            if enable_conditionals:
                raise ValueError("enable_conditionals=True is not supported yet")
            if on_error not in get_args(OnError):
                raise ValueError(f'on_error must be "raise", "skip" or "replace", not {on_error!r}')
            if isinstance(prefetch_queue_depth, Mapping):  # DALI's separate CPU and GPU queues
                prefetch_queue_depth = max(prefetch_queue_depth.values())
            self.batch_size = self.max_batch_size = _integer("batch_size", batch_size)
            self.num_threads = usable_cores() if num_threads in (None, -1) else _integer("num_threads", num_threads)
            self.prefetch_queue_depth = _integer("prefetch_queue_depth", prefetch_queue_depth)
            budget = None if error_budget is None else _integer("error_budget", error_budget, least=0)
            seed = as_seed(seed)
            if device_id is not None and not hasattr(device_id, "__index__"):
                raise TypeError(f"device_id must be an integer or None, not {device_id!r}")
        self.device_id = None if device_id == -1 else device_id
        self.seeded = seed is not None
        self.seed = secrets.randbits(52) if seed is None else seed  # small enough for any JSON reader
        self.optimize = optimize
        self.executor_type: Callable[..., Executor] = Executor
        self._log = FailureLog(on_error, budget)
        self._trace = Trace(device_id)
        self._tokens: list[Token[Trace | None]] = []
        self._graph: Graph | None = None
        self._structure: Callable[[Sequence[Any]], Any] = tuple
        self._program: Program | None = None
        self._device: Device | None = None
        self._executor: Executor | None = None
        self._stop: weakref.finalize[[], Pipeline] = weakref.finalize(self, lambda: None)
        self._closed = False
        self._next_run: Step | None = None

    # Defining

    def __enter__(self) -> Self:
        self._tokens.append(current_trace.set(self._trace))
        return self

    def __exit__(self, *exception: object) -> None:
        current_trace.reset(self._tokens.pop())

    def define_graph(self) -> Any:
        """Override this to return the outputs: a node, a tuple or a dict."""
        raise GraphError("the pipeline has no outputs: call set_outputs, or override define_graph")

    def set_outputs(self, *outputs: Any) -> None:
        """Name the outputs: one or more nodes, or one dict of them."""
        if self._program:
            raise GraphError("the pipeline is already built")
        returned = outputs[0] if len(outputs) == 1 else outputs
        if isinstance(returned, Mapping):
            keys, values = list(returned), list(returned.values())
            self._structure = lambda items: dict(zip(keys, items, strict=True))
        elif isinstance(returned, tuple | list):
            values, self._structure = list(returned), tuple
        else:
            values, self._structure = [returned], operator.itemgetter(0)
        if not values or any(value is None or isinstance(value, tuple | list | Mapping) for value in values):
            raise GraphError(f"a pipeline's outputs are a node, or a flat tuple or dict of nodes, not {returned!r}")
        graph = Graph(tuple(value if isinstance(value, DataNode) else constant(value) for value in values))
        names = [node.name for node in graph.nodes if node.name is not None]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise GraphError(f"operator names must be unique, but {min(repeated)!r} is used more than once")
        self._graph = graph
        if not self._tokens:  # the nodes were made outside any pipeline; the next ones start afresh
            current_trace.set(None)

    # Running

    def build(self) -> None:
        """List the data and compile the kernels. Anything that needs this calls it."""
        if self._program:
            return
        if self._graph is None:
            with self:
                self.set_outputs(self.define_graph())
        assert self._graph is not None
        graph = compile_graph(self._graph, optimize=self.optimize)
        if any(node.device == "gpu" for node in graph.nodes):
            self._device = cuda.open_device(self.device_id)
            self.device_id = self._device.id
        self._program = Program(graph, self._device)
        self._stop = weakref.finalize(self, self._program.close)

    @property
    def program(self) -> Program:
        self.build()
        assert self._program is not None
        return self._program

    def run(self) -> Any:
        """The next batch of an endless stream: a tuple of `Batch`, or a dict if the outputs were one.

        Batches are full, except where a bad sample is left out. `on_error="replace"` keeps those full too.
        """
        if self._next_run is None:
            self._next_run = self.program.endless_sampler(self.batch_size, self.seed).step(0)
        batches, _ = self.fetch(self._next_run)
        self._next_run = self._next_run.next
        outputs = self.structured(batches)
        return (outputs,) if isinstance(outputs, Batch) else outputs

    def fetch(self, step: Step) -> tuple[list[Batch], BatchInfo]:
        """The batch of one step, for loaders. If this raises, asking for the same step again carries on."""
        executor = self._running_executor()
        delivery = executor.peek(step)
        self._log.settle(delivery, step)
        executor.advance()
        return self._batches(delivery), delivery.info

    def peek(self, step: Step) -> list[Batch]:
        """What `fetch` will give, with nothing consumed or reported."""
        return self._batches(self._running_executor().peek(step))

    def _batches(self, delivery: Delivery) -> list[Batch]:
        parts = zip(delivery.outputs, self.program.graph.outputs, delivery.exports, strict=False)
        return [Batch(data, node.spec.layout, export, delivery.info) for data, node, export in parts]

    def structured(self, items: Sequence[Any]) -> Any:
        """One item per output, arranged as the outputs were: alone, in a tuple or in a dict."""
        return self._structure(items)

    def reset(self) -> None:
        """Does nothing: readers go on to the next epoch by themselves, as DALI's do."""

    def close(self) -> None:
        """Stop the threads and free the buffers. Batches already taken stay valid."""
        self._closed = True
        self._stop()
        self._executor = None

    def _running_executor(self) -> Executor:
        if self._closed:
            raise RuntimeError("the pipeline is closed")
        if self._executor is None or self._executor.pid != os.getpid():  # threads do not survive a fork
            program = self.program
            if self._device and self._device.pid != os.getpid():
                raise DeviceError("CUDA cannot be used after fork. Build the pipeline in a spawned process instead")
            depth, on_error = self.prefetch_queue_depth, self._log.on_error
            self._executor = self.executor_type(program, self.num_threads, depth, on_error, self._device)
            self._stop.detach()  # the executor closes the program, once its threads are done with it
            self._stop = weakref.finalize(self, self._executor.close)  # also runs at exit
        return self._executor

    # Describing

    @property
    def failures(self) -> list[SampleError]:
        """The samples that were skipped or replaced so far."""
        return self._log.failures

    def reader_meta(self, name: str | None = None) -> dict[str, Any]:
        """A named reader's size and shard, or a dict of all readers'."""
        readers = {}
        for node, source in self.program.sources.items():
            length = self.program.orders[node].length
            readers[node.name or node.key] = {
                "epoch_size": length,
                "epoch_size_padded": length + (-length % source.num_shards if source.pad_last_batch else 0),
                "number_of_shards": source.num_shards,
                "shard_id": source.shard_id,
                "pad_last_batch": source.pad_last_batch,
                "stick_to_shard": source.stick_to_shard,
            }
        if name is not None and name not in readers:
            raise KeyError(f"no reader is named {name!r}; the readers are {list(readers)}")
        return readers if name is None else readers[name]

    def epoch_size(self, name: str | None = None) -> Any:
        """A named reader's number of samples over all shards, or a dict of all readers'."""
        if name is not None:
            return self.reader_meta(name)["epoch_size_padded"]
        return {reader: meta["epoch_size_padded"] for reader, meta in self.reader_meta().items()}

    def explain(self) -> str:
        """The stages that the optimised graph runs, and where."""
        stages = explain(self.program)
        where = f"GPU {self._device.id} ({self._device.name})" if self._device else "no GPU"
        return f"batch size {self.batch_size}, {self.num_threads} threads, {where}\n{stages}"


SETTINGS = {*inspect.signature(Pipeline).parameters, *_HINTS} - {"hints"}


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
        with Pipeline(**(settings | given)) as pipe:
            pipe.set_outputs(function(*arguments, **own))
        return pipe

    return create


def _integer(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)
