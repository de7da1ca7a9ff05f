"""The methods of `Pipeline` that show what it does."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pipeflow.definition import Definition
from pipeflow.errors import SampleWarning
from pipeflow.inspection import drawing, replay
from pipeflow.inspection.explain import explain
from pipeflow.inspection.profile import Profile
from pipeflow.runtime.counters import Counters
from pipeflow.runtime.delivery import OnError
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.program import Program
from pipeflow.runtime.sampler import Sampler
from pipeflow.tensors import Batch

if TYPE_CHECKING:
    from PIL import Image

_PROFILE_SECONDS = 3


class Inspectable(Definition):
    _executor: Executor | None
    _sampler_in_use: Sampler | None = None  # a loader's differs from `run`'s, as after loading a state

    @property
    def program(self) -> Program:
        raise NotImplementedError

    def run(self) -> Any:
        raise NotImplementedError

    def _running_executor(self) -> Executor:
        raise NotImplementedError

    def explain(self, format: Literal["text", "dot", "mermaid"] = "text") -> str:
        """The stages that the optimised graph runs, and where: as text, or drawn for Graphviz or Mermaid."""
        if format not in ("text", "dot", "mermaid"):
            raise ValueError(f'format must be "text", "dot" or "mermaid", not {format!r}')
        if format != "text":
            return (drawing.as_dot if format == "dot" else drawing.as_mermaid)(self.program.graph)
        stages = explain(self.program)
        where = f"GPU {self._device.id} ({self._device.name})" if self._device else "no GPU"
        return f"batch size {self.batch_size}, {self.num_threads} threads, {where}\n{stages}"

    def profile(self, seconds: float | None = None) -> Profile:
        """Where the time has gone so far. With `seconds`, or before any use, it runs by itself at full speed instead.

        That leaves loaders where they are, but does use up the batches of external sources.
        """
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be 0 or more, and finite, not {seconds}")
        graph, settings = self.program.graph, (self.num_threads, self.prefetch_queue_depth)
        if seconds is None and self._executor and self._executor.counters.batches:
            return Profile.of(self._executor.counters, graph, *settings)
        seconds = _PROFILE_SECONDS if seconds is None else seconds
        if self.program.streams:
            counters = self._running_executor().counters = Counters()
            with contextlib.suppress(StopIteration):
                while counters.last - counters.first < seconds or not counters.batches:
                    self.run()
            return Profile.of(counters, graph, *settings)
        with self._aside(self.program) as executor:
            step, counters, failed = self._sampler.step(0), executor.counters, dict[int, str]()
            while counters.last - counters.first < seconds or not counters.batches:
                failed |= {error.index: str(error) for error in executor.peek(step).failures}
                executor.advance()
                step = step.next
        if failed:
            message = f"{len(failed):,} samples failed while profiling, such as {failed[min(failed)]}"
            warnings.warn(message, SampleWarning, stacklevel=2)
        return Profile.of(counters, graph, *settings)

    def sample(self, index: int, epoch: int = 0) -> Any:
        """Make sample `index` of the data set exactly as training does in an epoch, as NumPy arrays."""
        program = self.program
        step, row = replay.step_with(program, self._sampler, index, epoch)
        with self._aside(program) as executor:
            delivery = executor.make(step)
        if not len(rows := np.flatnonzero(delivery.info.indices[: delivery.info.valid] == index)):
            raise next(error for error in delivery.failures if error.index == index)
        row = row if row in rows else int(rows[0])
        batches = (
            Batch(data, "", export).as_cpu() for data, export in zip(delivery.outputs, delivery.exports, strict=True)
        )
        return self._structure([batch.at(row) for batch in batches])

    def preview(self, samples: int = 4, epoch: int = 0) -> "Image.Image":
        """A picture of an epoch's first samples, up to a batch, after each operator. A notebook shows it inline."""
        from pipeflow.inspection import preview

        if samples < 1 or epoch < 0:
            raise ValueError(f"samples must be at least 1 and epoch at least 0, not {samples} and {epoch}")
        turn = self.program.streams.turn
        assert self._graph is not None
        program = self._compile(self._graph, optimize=False)
        step = replay.first_samples(program, replace(self._sampler.step(epoch), turn=turn), samples)
        chosen = step.samples().take(np.arange(min(samples, len(step.samples()))))
        with self._aside(program) as executor:
            executor.observer = recorder = preview.Recorder(list(range(len(chosen))))
            failures = executor.make(step).failures
        indices, reasons = program.indices(step.sampler, chosen).tolist(), {e.index: e.reason for e in failures}
        return preview.draw(program.graph, recorder, [(program.source_name(i), reasons.get(i, "")) for i in indices])

    @property
    def _sampler(self) -> Sampler:
        return self._sampler_in_use or self.program.endless_sampler(self.batch_size, self.seed)

    @contextlib.contextmanager
    def _aside(self, program: Program) -> Iterator[Executor]:
        """An executor of its own, so that the pipeline's batches and counters are left as they are."""
        self._check_open()
        on_error: OnError = "replace" if self.on_error == "replace" and replay.mixes(program) else "skip"
        executor = Executor(program.borrowed(), self.num_threads, self.prefetch_queue_depth, on_error, self._device)
        with contextlib.closing(executor):
            yield executor

    def _check_open(self) -> None:
        raise NotImplementedError
