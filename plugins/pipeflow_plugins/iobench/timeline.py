"""A rank's clock, and the trace of what it did when."""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from pipeflow import Pipeline
from pipeflow.pipeline import runner_of
from pipeflow.runtime.delivery import Delivery
from pipeflow.runtime.executor import Executor
from pipeflow.sampling.sampler import Step
from pipeflow.types import Array


class Timeline:
    """`events` are in Chrome's trace format, and are kept only if `tracing`."""

    def __init__(
        self,
        rank: int = 0,
        tracing: bool = False,
        now: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.now, self.sleep = now, sleep
        self._rank, self._tracing, self._origin = rank, tracing, now()
        self._threads: dict[str, int] = {}
        self._lock = threading.Lock()
        self.events: list[dict[str, Any]] = []
        self._add("process_name", "M", 0, {"name": f"rank {rank}"})

    @contextlib.contextmanager
    def span(self, name: str, **details: Any) -> Iterator[dict[str, Any]]:
        """Record a block, unless it fails. More details may be added to the dict that it gives."""
        start = self.now()
        yield details
        if self._tracing:
            times = {"ts": (start - self._origin) * 1e6, "dur": (self.now() - start) * 1e6}
            self._add(name, "X", self._thread(), details, **times)

    def watch(self, pipe: Pipeline, split: str) -> None:
        """Record each batch that a pipeline reads, on the thread that does so."""
        if self._tracing:
            runner_of(pipe).executor_type = functools.partial(_Watched, self, split)

    def _thread(self) -> int:
        """Numbered by name, so that each epoch's new threads share the rows of the last one's."""
        name = threading.current_thread().name
        with self._lock:
            if name not in self._threads:
                self._add("thread_name", "M", self._threads.setdefault(name, len(self._threads)), {"name": name})
            return self._threads[name]

    def _add(self, name: str, phase: str, thread: int, details: dict[str, Any], **times: float) -> None:
        self.events.append({"name": name, "ph": phase, "pid": self._rank, "tid": thread, "args": details} | times)


class _Watched(Executor):
    def __init__(self, timeline: Timeline, split: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._timeline, self._split = timeline, split

    def produce(self, step: Step, cancelled: Array) -> Delivery:
        with self._timeline.span("read", split=self._split, epoch=step.epoch + 1) as details:
            delivery = super().produce(step, cancelled)
            size = sum(int(output.sizes.sum()) * output.data.itemsize for output in delivery.outputs)
            details.update(samples=delivery.info.sources, bytes=size)
        return delivery


def write_trace(file: TextIO, timelines: Iterable[list[dict[str, Any]]]) -> None:
    json.dump({"traceEvents": [event for events in timelines for event in events], "displayTimeUnit": "ms"}, file)
