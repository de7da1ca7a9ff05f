"""What a pipeline can show of itself. The methods of `Pipeline` with these names document them."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pipeflow.building.runner import Runner
from pipeflow.errors import SampleWarning
from pipeflow.inspection import drawing, replay
from pipeflow.inspection.explain import as_text
from pipeflow.inspection.profile import Profile
from pipeflow.runtime.counters import Counters
from pipeflow.runtime.delivery import OnError
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.program import Program
from pipeflow.runtime.scopes import ROWS
from pipeflow.tensors import Batch

if TYPE_CHECKING:
    from PIL import Image

_PROFILE_SECONDS = 3


def explain(runner: Runner, format: Literal["text", "dot", "mermaid"]) -> str:
    if format not in ("text", "dot", "mermaid"):
        raise ValueError(f'format must be "text", "dot" or "mermaid", not {format!r}')
    if format != "text":
        return (drawing.as_dot if format == "dot" else drawing.as_mermaid)(runner.program.graph)
    stages, settings, device = as_text(runner.program), runner.settings, runner.definition.device
    where = f"GPU {device.id} ({device.name})" if device else "no GPU"
    return f"batch size {settings.batch_size}, {settings.num_threads} threads, {where}\n{stages}"


def profile(runner: Runner, seconds: float | None) -> Profile:
    if seconds is not None and not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be 0 or more, and finite, not {seconds}")
    graph, settings = runner.program.graph, (runner.settings.num_threads, runner.settings.prefetch_queue_depth)
    if seconds is None and runner.executor and runner.executor.counters.batches:
        return Profile.of(runner.executor.counters, graph, *settings)
    seconds = _PROFILE_SECONDS if seconds is None else seconds
    if runner.program.streams:
        counters = runner.running_executor().counters = Counters()
        with contextlib.suppress(StopIteration):
            while counters.last - counters.first < seconds or not counters.batches:
                runner.run()
        return _by_itself(Profile.of(counters, graph, *settings))
    with _aside(runner, runner.program) as executor:
        step, counters, failed = runner.sampler.step(0), executor.counters, dict[tuple[int, str], str]()
        while counters.last - counters.first < seconds or not counters.batches:
            failed |= {(error.index, error.source): str(error) for error in executor.peek(step).failures}
            executor.advance()
            step = step.next
    if failed:
        message = f"{len(failed):,} samples failed while profiling, such as {failed[min(failed)]}"
        warnings.warn(message, SampleWarning, stacklevel=3)
    return _by_itself(Profile.of(counters, graph, *settings))


def _by_itself(profile: Profile) -> Profile:
    """There was no loop, so time between the waits, as when the lanes held the GIL, is the pipeline's too."""
    return replace(profile, waiting=1.0)


def sample(runner: Runner, index: int, epoch: int) -> Any:
    program = runner.program
    step, row = replay.step_with(program, runner.sampler, index, epoch)
    with _aside(runner, program) as executor:
        delivery = executor.make(step)
    if not len(rows := np.flatnonzero(delivery.info.indices[: delivery.info.valid] == index)):
        dropped = IndexError(f"sample {index} is dropped from epoch {epoch} by fn.keep_if")
        raise next((error for error in delivery.failures if error.index == index), dropped)
    row = row if row in rows else int(rows[0])
    batches = (
        Batch(data, "", export).as_cpu() for data, export in zip(delivery.outputs, delivery.exports, strict=True)
    )
    packed = row if delivery.info.rows is None else int(delivery.info.rows[row])  # the row that the sample is in
    places = (packed if program.scopes.get(output.node) == ROWS else row for output in program.graph.outputs)
    return runner.definition.structure([batch.at(n) for batch, n in zip(batches, places, strict=True)])


def preview(runner: Runner, samples: int, epoch: int) -> "Image.Image":
    from pipeflow.inspection import preview as pictures

    if samples < 1 or epoch < 0:
        raise ValueError(f"samples must be at least 1 and epoch at least 0, not {samples} and {epoch}")
    turn = runner.program.streams.turn
    assert runner.definition.graph is not None
    program = runner.definition.compile(runner.definition.graph, optimize=False)
    step = replay.first_samples(program, replace(runner.sampler.step(epoch), turn=turn), samples)
    chosen = step.samples().take(np.arange(min(samples, len(step.samples()))))
    with _aside(runner, program) as executor:
        executor.observer = recorder = pictures.Recorder(chosen)
        failures = executor.make(step).failures
    indices, reasons = (
        program.locate(step.sampler, chosen)[1].tolist(),
        {(e.source, e.index): e.reason for e in failures},
    )
    named = zip(program.names(step.sampler, chosen), indices, strict=True)
    return pictures.draw(program.graph, recorder, [(name, reasons.get((name, i), "")) for name, i in named])


@contextlib.contextmanager
def _aside(runner: Runner, program: Program) -> Iterator[Executor]:
    """An executor of its own, so that the pipeline's batches and counters are left as they are."""
    runner.check_open()
    on_error: OnError = "replace" if runner.settings.on_error == "replace" and replay.mixes(program) else "skip"
    threads, depth = runner.settings.num_threads, runner.settings.prefetch_queue_depth
    executor = Executor(program.borrowed(), threads, depth, on_error, runner.definition.device)
    executor.max_sample_bytes = runner.settings.max_sample_bytes
    with contextlib.closing(executor):
        yield executor
