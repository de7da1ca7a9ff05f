"""A pipeline whose batches are made on Ray actors.

A batch is a pure function of its step, so any actor can make any batch, and a lost one is simply asked for again.
"""

import atexit
import contextlib
import functools
import os
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, TypeAlias

from pipeflow import DatasetError, DeviceError, GraphError, Pipeline
from pipeflow.core.ragged import Ragged
from pipeflow.errors import import_extra
from pipeflow.pipeline import runner_of
from pipeflow.runtime.context import Cancelled
from pipeflow.runtime.delivery import Delivery, OnError
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Sampler, Step
from pipeflow.types import Array

ray = import_extra("ray", extra="ray")

_Reply: TypeAlias = tuple[Delivery, list[BaseException | None]]  # with its failures' causes

# The last is what an actor's calls raise when Ray's memory monitor has killed it.
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError)
_POLL_SECONDS = 0.1  # how soon a lane notices that its batch is no longer wanted


def on_actors(
    define: Callable[[], Pipeline], actors: int = 2, *, num_cpus: float = 1, retries: int = 3, **options: Any
) -> Pipeline:
    """The pipeline that `define()` returns, with its batches made on the Ray cluster. Any loader takes it.

    Args:
        define: Called here and on each actor, which must all see the same data under the same paths.
        actors: How many to start. Each has `prefetch_queue_depth` batches in flight.
        num_cpus: What each reserves, and its number of threads.
        retries: How often a batch is asked for again after its actor has died. The actor is replaced.
        options: More of Ray's actor options, such as `resources` or `runtime_env`.
    """
    if isinstance(define, Pipeline) or not isinstance(pipe := define(), Pipeline):
        raise TypeError("on_actors takes a function that returns a Pipeline, such as lambda: train(root)")
    if actors < 1 or retries < 0:
        raise ValueError(f"actors must be at least 1 and retries at least 0, not {actors} and {retries}")
    if not pipe.prefetch_queue_depth:
        raise ValueError("actors work ahead of the loader, so prefetch_queue_depth must be at least 1")
    _require_ray()
    if pipe.program.streams:
        raise GraphError("an external source lives in one process, so actors cannot share it; use fn.readers.dataset")
    if pipe.program.device:
        raise DeviceError('a pipeline on Ray actors runs on their CPUs; define it with device="cpu"')
    if actors * num_cpus > (cores := ray.cluster_resources().get("CPU", 0)):
        wanted = f"{actors} actors need {actors * num_cpus:g} CPUs"
        warnings.warn(f"{wanted}, but the cluster has {cores:g}. Loading waits until it has grown", stacklevel=2)
    worker = ray.remote(_Worker).options(num_cpus=num_cpus, max_concurrency=pipe.prefetch_queue_depth, **options)
    threads = max(1, int(num_cpus))
    start = functools.partial(worker.remote, ray.put(define), threads, os.getcwd(), _identity(pipe.program))
    runner_of(pipe).executor_type = functools.partial(_Dispatcher, _Team(start, actors, retries))
    return pipe


@dataclass(frozen=True)
class _Team:
    start: Callable[[], Any]
    size: int
    retries: int


class _Dispatcher(Executor):
    """Each lane hands its step to an actor and waits, so order, prefetching and failures work as they do locally."""

    def __init__(self, team: _Team, program: Program, threads: int, depth: int, on_error: OnError, device: None):
        _require_ray()
        super().__init__(program, 1, depth * team.size, on_error, device)
        self._team = team
        self._actors = [team.start() for _ in range(team.size)]
        self._replacing = threading.Lock()
        self._free: SimpleQueue[int] = SimpleQueue()  # an actor's number for each further batch that it can take
        for place in range(depth * team.size):
            self._free.put(place % team.size)
        atexit.register(self.close)  # before Ray's own handler, which would disconnect under the lanes

    def anticipate(self, step: Step) -> None:
        """The trainer reads no data."""

    def produce(self, step: Step, cancelled: Array) -> Delivery:
        orders = tuple(replace(order, ordering=None) for order in step.sampler.orders)  # the actors have those tables
        number = self._free.get()
        try:
            delivery, causes = self._ask(number, replace(step, sampler=replace(step.sampler, orders=orders)), cancelled)
        finally:
            self._free.put(number)
        for error, cause in zip(delivery.failures, causes, strict=True):
            error.__cause__ = cause
        info = replace(delivery.info, _name=self._program.source_name)
        return replace(delivery, outputs=[self._owned(output) for output in delivery.outputs], info=info)

    def close(self) -> None:
        atexit.unregister(self.close)
        super().close()
        with self._replacing:
            while self._actors and self.pid == os.getpid() and ray.is_initialized():
                with contextlib.suppress(ValueError):  # it ended with an earlier session of Ray
                    ray.kill(self._actors.pop())

    def _ask(self, number: int, step: Step, cancelled: Array) -> _Reply:
        for _ in range(1 + self._team.retries):
            with self._replacing:
                _check_wanted(cancelled)
                actor = self._actors[number]
                reference = actor.make.remote(step)
            # Not ray.wait and ray.get, which start a new cluster if the user has just shut Ray down.
            reply: Future[_Reply] = reference.future()
            while not wait([reply], _POLL_SECONDS).done:
                _check_wanted(cancelled)
            try:
                return reply.result()
            except _DEATHS as error:
                death = error
            with self._replacing:
                _check_wanted(cancelled)
                if self._actors[number] is actor:  # or another lane has already replaced it
                    self._actors[number] = self._team.start()
        where = f"the batch at position {step.position} of epoch {step.epoch}"
        raise RuntimeError(f"{1 + self._team.retries} Ray actor(s) in a row died on {where}") from death

    def _owned(self, output: Ragged) -> Ragged:
        """Ray's arrays are read-only views of its object store, but frameworks write to what they are given."""
        data = self._pool.host_array(output.data.nbytes).view(output.data.dtype)
        data[:] = output.data
        return Ragged(data, output.shapes.copy(), output.offsets.copy())


class _Worker:
    """An actor. It builds at its first batch, so that an error in that reaches the trainer as what it is."""

    def __init__(self, define: Callable[[], Pipeline], threads: int, folder: str, identity: Any) -> None:
        with contextlib.suppress(OSError):  # where this machine has the trainer's folder, relative paths mean the same
            os.chdir(folder)
        self._define, self._threads, self._identity = define, threads, identity
        self._lock = threading.Lock()
        self._completed = functools.lru_cache(4)(self._complete)  # a sampler keeps its epochs' tables

    def make(self, step: Step) -> _Reply:
        with self._lock:
            executor, sampler = self._executor, self._completed(step.sampler)
        delivery = executor.make(replace(step, sampler=sampler))
        causes = [_sendable(error.__cause__) for error in delivery.failures]  # pickling drops them
        return replace(delivery, info=replace(delivery.info, _name=str)), causes

    @functools.cached_property
    def _pipe(self) -> Pipeline:
        pipe = self._define()
        if _identity(pipe.program) != self._identity:
            raise DatasetError("a Ray actor finds other samples or outputs than the trainer does")
        return pipe

    @functools.cached_property
    def _executor(self) -> Executor:
        pipe = self._pipe
        executor = Executor(pipe.program, self._threads, pipe.prefetch_queue_depth, pipe.on_error, None)
        executor.max_sample_bytes = pipe.max_sample_bytes
        return executor

    def _complete(self, sampler: Sampler) -> Sampler:
        pairs = zip(self._pipe.program.orders.values(), sampler.orders, strict=True)
        return replace(sampler, orders=tuple(replace(own, seed=sent.seed) for own, sent in pairs))


def _identity(program: Program) -> Any:
    readers = [(dataset.fingerprint, program.orders[node].fingerprint) for node, dataset in program.datasets.items()]
    return readers, [(output.spec, output.device) for output in program.graph.outputs]


def _sendable(cause: BaseException | None) -> BaseException | None:
    """The exception with its traceback as a note, or a stand-in if it would not survive the journey."""
    if cause is None:
        return None
    try:
        copy: BaseException = ray.cloudpickle.loads(ray.cloudpickle.dumps(cause))
    except Exception:
        copy = RuntimeError(f"{type(cause).__name__}: {cause}")
    if frames := traceback.format_tb(cause.__traceback__):
        copy.add_note("On a Ray actor:\n" + "".join(frames).rstrip())
    return copy


def _require_ray() -> None:
    if not ray.is_initialized():  # any other call would start a cluster, with Ray's defaults
        raise RuntimeError("Ray is not running; call ray.init() first, and close the pipeline before ray.shutdown()")


def _check_wanted(cancelled: Array) -> None:
    if cancelled[0]:
        raise Cancelled
    _require_ray()
