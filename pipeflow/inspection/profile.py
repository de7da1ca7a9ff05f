"""A pipeline's counters as a table, a verdict and a trace."""

import json
import os
import resource
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Literal, TypeAlias

from pipeflow.errors import printable
from pipeflow.graph.node import Graph, Node
from pipeflow.inspection.explain import stage_name
from pipeflow.runtime.counters import PHASES, Counters, Span
from pipeflow.runtime.streamed import Streamed
from pipeflow.runtime.workers import usable_cores

Calls: TypeAlias = Literal["", "source", "in turn", "per batch"]

_FOR_STORAGE = "keep a local copy of the data, shuffle in blocks, or raise prefetch_queue_depth"
_FOR_CORES = "give it cores that other processes do not use, and keep busy Python threads out of this one"
_FOR_DECODING = (
    "store the data in a form that decodes faster; images also have cache_size= and reduced_scale=True, "
    "and videos gain from more key frames"
)
_REMEDIES = {
    "read": "use fewer and larger files, such as WebDataset shards; videos gain from a smaller size or more key frames",
    "decode": _FOR_DECODING,
    "process": "give it less data, as by cropping before it, or move it to the GPU",
    "transfer": "move less data, as by uploading uint8 and normalising on the GPU",
}
_FOR_PYTHON = "write it with Numba or built-in operators"


@dataclass(frozen=True)
class Stage:
    """Seconds per batch. The phases and `planning` are CPU time, summed over threads."""

    name: str
    location: str
    reads: bool  # whether it is a source
    read: float
    decode: float
    process: float
    transfer: float
    planning: float  # once per batch, in Python
    python: float  # the part of the phases that is one Python call per sample
    blocked: float  # in the stage, but not running
    output_bytes: float
    tallies: Mapping[str, int] = field(default_factory=dict, hash=False)  # sums over all batches; see `Context.tally`
    calls: Calls = ""  # how it calls the user's code, where that limits what more threads can do

    @property
    def cpu(self) -> float:
        return self.read + self.decode + self.process + self.transfer + self.planning


@dataclass(frozen=True, repr=False)
class Profile:
    """Print it for a table. On a GPU the times are the host's: they cover planning and launching, not kernels."""

    stages: tuple[Stage, ...]
    batches: int
    samples: int
    seconds: float
    waiting: float  # the share of the time in which the consumer waited for a batch
    queue_depth: float  # the finished batches that it found, on average
    prefetch_queue_depth: int
    threads: int
    peak_memory: int  # of the process, in bytes
    _spans: tuple[Span, ...] = field(default=())

    @classmethod
    def of(cls, counters: Counters, graph: Graph, threads: int, depth: int) -> "Profile":
        if not counters.batches:
            raise RuntimeError("a profile needs at least two batches")
        stages, tallies = [], list(counters.tallies.items())
        for node in graph.nodes:
            runs = max(counters.runs[node], 1)
            sums = {measure: counters.seconds[node, measure] for measure in (*PHASES, "planning", "python", "blocked")}
            means = {key: total / runs for key, total in (sums | {"output_bytes": counters.output_bytes[node]}).items()}
            own = {label: count for (stage, label), count in tallies if stage is node}
            reads = node.operator.phase == "read"
            stages.append(
                Stage(stage_name(node), node.origin.location, reads, **means, tallies=own, calls=_calls(node))
            )
        seconds, ready = counters.last - counters.first, counters.ready / counters.batches
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        totals = counters.batches, counters.samples, seconds, counters.waited / seconds
        return cls(tuple(stages), *totals, ready, depth, threads, peak, tuple(counters.spans.copy()))

    @property
    def tallies(self) -> dict[str, int]:
        """What the operators have counted in all batches made so far, prefetched ones included, by label."""
        totals = Counter[str]()
        for stage in self.stages:
            totals.update(stage.tallies)
        return dict(totals)

    @property
    def verdict(self) -> str:
        """One sentence that names the bottleneck and the remedy."""
        if self.waiting < 0.05:
            return f"The pipeline keeps up: your loop waits {self.waiting:.0%} of the time, so tune the loop instead."
        cause, remedy = self._bottleneck()
        return f"The bottleneck is that {cause}: {remedy}."

    def _total(self, measure: str) -> float:
        return float(sum(getattr(stage, measure) for stage in self.stages))

    def _top(self, measure: str) -> Stage:
        return max(self.stages, key=attrgetter(measure))

    def _bottleneck(self) -> tuple[str, str]:
        """The cause and its remedy. What one thread at a time must do is compared with a batch's time."""
        wait, cpu = self.waiting * self.seconds / self.batches, self._total("cpu")
        period, planning = self.seconds / self.batches, self._total("planning")
        busiest = max(self.stages, key=lambda stage: stage.cpu + stage.blocked)
        if cpu + self._total("blocked") < wait / 2:
            if sources := [stage.name for stage in self.stages if stage.calls == "source"]:
                cause = f"the stages wait for the batches of {' and '.join(sources)}"
                return cause, "make the source faster, or give it parallel=True"
            return "most time passes outside the stages, as on Ray actors or a GPU", "profile the work there"
        if busiest.calls == "in turn" and busiest.cpu + busiest.blocked > wait / 2:
            cause = f"the calls of {busiest.name} take turns"
            return cause, f"give it thread_safe=True if it waits or frees the GIL, and otherwise {_FOR_PYTHON}"
        if cpu < period / 2 and (idle := self._top("blocked")).blocked > wait / 2:
            if idle.decode + idle.process - idle.python > idle.cpu / 2 and not idle.reads:  # kernels wait for nothing
                return f"{idle.name} is kept from running", _FOR_CORES
            more = "prefetch_queue_depth" if idle.calls == "per batch" else "num_threads"
            remedy = _FOR_STORAGE if idle.reads else f"raise {more}, so that its waits overlap"
            return f"{idle.name} mostly waits instead of computing", remedy
        if (python := self._top("python")).python > cpu / 2 and self.threads > 1 and cpu < 1.3 * period:
            remedy = _FOR_DECODING if python.decode > python.process else _FOR_PYTHON
            remedy = "give it parallel=True" if python.reads else remedy
            return f"{python.name} runs Python for each sample, which one thread at a time can do", remedy
        phase = max(PHASES, key=self._total)
        if planning > min(self._total(phase), 0.6 * period):
            planner = self._top("planning")
            cause = f"Python work per batch takes {planning / cpu:.0%} of the CPU time, above all in {planner.name}"
            return cause, _FOR_PYTHON if planner.calls == "per batch" else "use larger batches, or fewer operators"
        top = self._top(phase)
        more = f"raise num_threads to {usable_cores()}" if self.threads < usable_cores() else "add cores"
        more = more if self.prefetch_queue_depth else "raise prefetch_queue_depth from 0"
        cause = f"the {phase} phase of {top.name} takes {getattr(top, phase) / cpu:.0%} of the CPU time"
        return cause, f"{more}, or {_REMEDIES[phase]}"

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the last 20,000 spans for Perfetto or chrome://tracing."""
        threads = {name: n for n, name in enumerate(sorted({span.thread for span in self._spans}))}
        events = [{"ph": "M", "name": "thread_name", "tid": n, "args": {"name": name}} for name, n in threads.items()]
        for span in self._spans:
            times = {"ts": span.start * 1e6, "dur": (span.end - span.start) * 1e6}
            name = span.name if isinstance(span.name, str) else stage_name(span.name)
            events.append({"ph": "X", "name": name, "tid": threads[span.thread], **times})
        Path(path).write_text(json.dumps({"traceEvents": [{"pid": os.getpid(), **event} for event in events]}))

    def __repr__(self) -> str:
        measures, rows = (*PHASES, "planning", "blocked"), dict[str, Counter[str]]()
        for stage in self.stages:  # one call in the user's code may be several stages
            row = rows.setdefault(printable(f"{stage.name} ({os.path.basename(stage.location)})"), Counter())
            row.update({key: getattr(stage, key) for key in (*measures, "cpu", "output_bytes")})
        rows["all"] = sum(rows.values(), Counter())
        width = max(map(len, rows))
        lines = [f"{'ms per batch':{width}}{''.join(f'{measure:>10}' for measure in measures)}  CPU share  output MB"]
        for name, row in rows.items():
            times = "".join(f"{row[key] * 1e3:10.2f}" if row[key] else f"{'-':>10}" for key in measures)
            share = row["cpu"] / rows["all"]["cpu"]
            lines.append(f"{name:{width}}{times}{share:11.0%}{row['output_bytes'] / 1e6:11.1f}")
        for stage in self.stages:
            if counts := ", ".join(f"{label}: {count:,}" for label, count in stage.tallies.items() if count):
                lines.append(printable(f"{stage.name} counted {counts}"))
        return "\n".join(
            [
                f"{self.samples / self.seconds:,.0f} samples/s over {self.batches:,} batches, {self.threads} threads",
                f"The consumer waited {self.waiting:.0%} of the time, and found {self.queue_depth:.1f} of "
                f"{self.prefetch_queue_depth} batches ready. Peak memory: {self.peak_memory / 1e6:,.0f} MB",
                *("", *lines, "", self.verdict),
            ]
        )


def _calls(node: Node) -> Calls:
    if isinstance(node.operator, Streamed):
        return "source"
    if (call := getattr(node.operator, "call", None)) is None:  # as the operators that call a user's function have
        return ""
    return "in turn" if hasattr(call.lock, "acquire") else "per batch" if call.batched else ""
