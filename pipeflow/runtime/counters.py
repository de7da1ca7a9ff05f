"""Where a pipeline's time goes. These are always on, and cost a few clock readings per stage and batch."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pipeflow.graph.node import Node

PHASES = ("read", "decode", "process", "transfer")
_RECENT_SPANS = 20_000
_AT_ONCE = 1e-4  # seconds


class Span(NamedTuple):
    name: Node | str
    thread: str
    start: float
    end: float


class Counters:
    """Seconds are summed by (stage, measure), where the measure is a phase or one of these:

    - "planning": the CPU time of the stage's lane, most of which holds the GIL;
    - "python": the part of the phases that is spent in a Python call per sample;
    - "blocked": time in which its lane or workers were in the stage but not running, as when storage is slow.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[Node, str], float] = defaultdict(float)
        self.output_bytes: Counter[Node] = Counter()
        self.runs: Counter[Node] = Counter()
        self.tallies: Counter[tuple[Node, str]] = Counter()
        self.spans: deque[Span] = deque(maxlen=_RECENT_SPANS)
        self.batches = self.samples = self.ready = 0  # the last sums the finished batches at each request
        self.waited = self.first = self.last = 0.0
        self._lock = threading.Lock()
        self._lane = threading.local()

    def start_stage(self) -> tuple[float, float]:
        self._lane.shared = (0.0, 0.0)
        ended: tuple[float, float] = getattr(self._lane, "ended", (0.0, 0.0))
        # A thread's CPU clock costs a system call, so a stage that follows another at once starts where that ended.
        return ended if time.perf_counter() - ended[0] < _AT_ONCE else _clocks()

    def end_stage(self, stage: Node, started: tuple[float, float], output_bytes: int) -> None:
        self._lane.ended = ended = _clocks()
        shared_wall, shared_cpu = self._lane.shared
        wall, cpu = ended[0] - started[0] - shared_wall, ended[1] - started[1] - shared_cpu
        self.spans.append(Span(stage, threading.current_thread().name, started[0], ended[0]))
        with self._lock:
            self.seconds[stage, "planning"] += cpu
            self.seconds[stage, "blocked"] += max(wall - cpu, 0)
            self.output_bytes[stage] += output_bytes
            self.runs[stage] += 1

    def sharing(self, share: Callable[[], None]) -> None:
        """Leave the lane's time in `share` out of its planning. The work itself is counted by `work`."""
        started = _clocks()
        try:
            share()
        finally:
            (wall, cpu), (shared_wall, shared_cpu) = _since(started), getattr(self._lane, "shared", (0, 0))
            self._lane.shared = shared_wall + wall, shared_cpu + cpu

    def work(self, stage: Node, phase: str, work: Callable[[], Mapping[str, float] | None]) -> None:
        """Run one thread's part of a stage. It may return the share of its time that each measure is to get."""
        started = _clocks()
        shares = work() or {phase: 1}
        wall, cpu = _since(started)
        self.spans.append(Span(stage, threading.current_thread().name, started[0], started[0] + wall))
        with self._lock:
            self.seconds[stage, "blocked"] += max(wall - cpu, 0)
            for measure, share in shares.items():
                self.seconds[stage, measure] += cpu * share

    def tally(self, stage: Node, label: str, count: int) -> None:
        with self._lock:
            self.tallies[stage, label] += int(count)

    def took_batch(self, asked: float, samples: int, ready: int) -> None:
        """The first batch only starts the clock, since it waits for everything to get going."""
        now = time.perf_counter()
        if self.first:
            self.batches, self.samples, self.ready = self.batches + 1, self.samples + samples, self.ready + ready
            self.waited += now - asked
        self.first, self.last = self.first or now, now
        self.spans.append(Span("waiting for a batch", threading.current_thread().name, asked, now))


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.thread_time()


def _since(started: tuple[float, float]) -> tuple[float, float]:
    wall, cpu = _clocks()
    return wall - started[0], cpu - started[1]
