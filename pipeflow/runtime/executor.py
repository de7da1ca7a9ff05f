"""Prefetching.

Each batch in flight has a lane: a thread that plans it node by node and hands the per-sample work to the shared
workers. While one lane plans, the workers have another's samples to get on with.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.pool import Pool, map_pages
from pipeflow.cuda.queue import Queue
from pipeflow.runtime import forking
from pipeflow.runtime.context import NO_LIMIT, Cancelled, Observer, Resources
from pipeflow.runtime.counters import Counters
from pipeflow.runtime.delivery import Delivery, OnError, produce
from pipeflow.runtime.lookahead import Lookahead
from pipeflow.runtime.program import Program
from pipeflow.runtime.streams import RECHECK_SECONDS, Ended
from pipeflow.runtime.workers import Threads, on_pipeline_thread, thread_resource
from pipeflow.sampling.sampler import Step

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

_CLOSE_SECONDS = 0.5  # a user's function that is still running after this is left to finish by itself


class _Request:
    """Not a `Future`, whose lock Ctrl-C can leave taken, so that the lane would never get to deliver."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.following = step  # the step after it, once it is queued
        self.cancelled = np.zeros(1, np.int64)
        self.asked: Step | None = None  # the object that `peek` was last called with
        self.outcome: Delivery | BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def finish(self, outcome: Delivery | BaseException) -> None:
        self.outcome = outcome
        self._pending.release()

    def wait(self) -> Delivery | BaseException:
        while self.outcome is None:
            self._pending.acquire(timeout=RECHECK_SECONDS)
        return self.outcome

    def result(self) -> Delivery:
        if isinstance(outcome := self.wait(), BaseException):
            raise outcome
        return outcome


class Executor:
    """Keeps `depth` batches in flight, guessing that the steps after the last one asked for come next."""

    def __init__(self, program: Program, threads: int, depth: int, on_error: OnError, device: "Gpu | None") -> None:
        self.pid = os.getpid()
        self.counters = Counters()
        self.observer: Observer | None = None
        self.max_sample_bytes: int | None = None
        self._program = program
        self._on_error: OnError = on_error
        self._device = device
        self._depth = depth
        self._pool = Pool(device.allocate_pinned if device else map_pages)
        self._workers = Threads(threads, "pipeflow-worker")
        self._lanes = Threads(max(1, depth), "pipeflow-lane")
        self._lookahead = Lookahead(program)
        self._requests: deque[_Request] = deque()
        self._lock = threading.RLock()  # `close` may come from another thread, or from a signal handler
        self._closed = False

    def start(self, step: Step) -> _Request:
        """Have a step's batch made, unless that is under way."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the pipeline is closed")
            head = self._requests[0] if self._requests else None
            stale = head is None or (head.step != step if head.asked is None else head.asked is not step)
            if stale or self._requests[-1].cancelled[0]:  # Ctrl-C may have cut `cancel` short
                self.cancel()
                self._submit(step, max(1, self._depth))
            return self._requests[0]

    def peek(self, step: Step) -> Delivery:
        """Wait for a step's batch. It stays at the head of the queue until `advance`.

        The same `step` object gets the same delivery again. An equal one is a new pass, and gets all failures anew.
        """
        request, now = self.start(step), time.perf_counter()
        with self._lock:
            again, ready = request.asked is step, sum(other.outcome is not None for other in self._requests)
        request.asked = step
        if isinstance(outcome := request.wait(), BaseException):
            self.cancel()  # so that asking again tries again
            for stream in () if isinstance(outcome, Ended) else self._program.streams:
                stream.forget(outcome)
        elif not again:
            self.counters.took_batch(now, outcome.info.valid, ready)
        return request.result()

    def advance(self) -> None:
        with self._lock:
            if not self._closed:
                following = self._requests[-1].following
                self._requests.popleft()
                self._program.streams.advance()
                self._submit(following, self._depth)

    def cancel(self) -> None:
        """Throw away the batches in flight."""
        with self._lock:
            while self._requests:
                self._requests[-1].cancelled[0] = 1
                self._requests.pop()
        for stream in self._program.streams:
            stream.wake()

    def make(self, step: Step) -> Delivery:
        """One step's batch, with no guess at the next. Several threads may ask at once."""
        request = _Request(step)
        with self._lock:
            if self._closed:
                raise RuntimeError("the pipeline is closed")
            self.launch(partial(self._run, request))
        return request.result()

    def launch(self, work: Callable[[], None]) -> None:
        """Have a lane make a batch. A subclass without a GPU or a depth may call `work` at once instead."""
        self._lanes.submit(work)

    def produce(self, step: Step, cancelled: Array) -> Delivery:
        """What a lane does for a step. A subclass may have it done elsewhere."""
        limit = min(self.max_sample_bytes or NO_LIMIT, NO_LIMIT)
        resources = Resources(self._workers, self._pool, self._queue(), cancelled, self.counters, self.observer, limit)
        return produce(self._program, step, self._on_error, resources)

    def anticipate(self, step: Step) -> None:
        """Tell the data sets what follows the batches in flight."""
        self._lookahead.announce_from(step)

    def close(self) -> None:
        if os.getpid() != self.pid:  # a forked child has none of the threads
            return
        self._closed = True
        self.cancel()
        self._lanes.stop(then=self._release)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in (*self._lanes.threads, *self._workers.threads):
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        forking.forget(self)

    def _release(self) -> None:
        """Runs when the last lane has ended, so that nothing is closed under a fetch."""
        self._workers.stop()
        self._program.close()

    def _submit(self, step: Step, depth: int) -> None:
        while len(self._requests) < depth:
            streams = self._program.streams
            request = _Request(replace(step, turn=streams.turn + len(self._requests)) if streams else step)
            request.following = step = step.next
            self.launch(partial(self._run, request))
            self._requests.append(request)  # last, so that Ctrl-C cannot leave one that never runs
        if self._depth:
            self.anticipate(step)

    def _run(self, request: _Request) -> None:
        # Streams may wait for ever, and cannot be used after a fork in any case. A caller would wait for itself.
        if not self._program.streams and on_pipeline_thread():
            forking.begin_batch(self)
        try:
            if request.cancelled[0]:
                raise Cancelled
            request.finish(self.produce(request.step, request.cancelled))
        except Cancelled:  # not kept: its traceback would hold the batch's buffers in a reference cycle
            request.finish(RuntimeError("the pipeline is closed"))
        except BaseException as error:
            request.finish(error)
        forking.end_batch()
        # Only now, because this waits for the GPU and the consumer need not.
        with contextlib.suppress(Exception):  # a queue that cannot be opened has just been reported
            if gpu := self._queue():
                gpu.end_batch()
        self._pool.end_batch()

    def _queue(self) -> Queue | None:
        device = self._device
        return thread_resource("queue", lambda: Queue.open(device, self._pool)) if device else None
