"""From a step to a finished batch, with the `on_error` policy applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from pipeflow.errors import SampleError
from pipeflow.runtime.context import Context, Resources
from pipeflow.runtime.evaluation import Result, evaluate
from pipeflow.runtime.program import Program
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.sampler import Step
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.cuda.export import Export

OnError: TypeAlias = Literal["raise", "skip", "replace"]

_REPLACEMENT_ATTEMPTS = 64


@dataclass(frozen=True, eq=False)
class BatchInfo:
    """Describes a batch. Its first `valid` samples belong to the epoch, and any others are padding."""

    epoch: int
    indices: Array  # in the (first) reader's data set
    valid: int
    _name: Callable[[int], str] = field(repr=False)

    @property
    def padding(self) -> int:
        return len(self.indices) - self.valid

    @cached_property
    def sources(self) -> list[str]:
        """Each sample's name, such as its file's path."""
        return [self._name(index) for index in self.indices.tolist()]


@dataclass
class Delivery:
    outputs: list[Ragged]  # packed; none if no sample could be loaded
    exports: Sequence["Export | None"]  # how to hand over each output that is on the GPU
    info: BatchInfo
    failures: list[SampleError]


def produce(program: Program, step: Step, on_error: OnError, resources: Resources) -> Delivery:
    sampler, samples = step.sampler, step.samples()
    result = evaluate(program, sampler, samples, resources)
    picks, valid, rows, outputs = samples.picks, samples.valid, result.rows, result.outputs
    # Padding repeats a sample whose failure is reported at its own turn.
    failures = [error for row, error in sorted(result.failures.items()) if valid[row]]
    contexts = [Context(resources, output.node, samples, sampler.seed) for output in program.graph.outputs]
    if result.failures:
        failed = np.array(sorted(result.failures))
        if on_error != "replace":
            valid[failed] = False
            # Stand-ins are then only padding: to keep batches full if that was asked for, and never to be empty.
            failed = failed if sampler.last_batch == "pad" else failed[: 0 if len(rows) else 1]
        parts = [result, *_run_stand_ins(program, step, failed, picks, resources)]
        found = {row: (part, n) for part in parts for n, row in enumerate(part.rows.tolist())}
        rows = np.array(sorted(found, key=lambda row: (not valid[row], row)), np.int64)
        outputs = [
            ctx.stack([part.outputs[k][n] for part, n in map(found.__getitem__, rows.tolist())], output.index)
            for k, (ctx, output) in enumerate(zip(contexts, program.graph.outputs, strict=True))
            if found
        ]
    indices = program.indices(sampler, samples.take(rows))
    info = BatchInfo(int(samples.epochs[0]), indices, int(valid[rows].sum()), program.source_name)
    outputs = [ctx.pack(batch) for ctx, batch in zip(contexts, outputs, strict=False)]
    exports = resources.gpu.publish([batch.data for batch in outputs]) if resources.gpu else [None] * len(outputs)
    return Delivery(outputs, exports, info, failures)


def _run_stand_ins(program: Program, step: Step, rows: Array, picks: Array, resources: Resources) -> list[Result]:
    """Fill `rows` with other samples, and note in `picks` which."""
    samples, parts = step.samples(), []
    for attempt in range(min(_REPLACEMENT_ATTEMPTS, step.sampler.length)):
        if not len(rows):
            break
        stand_ins = step.sampler.stand_ins(samples.take(rows), attempt)
        picks[rows] = stand_ins.picks
        part = evaluate(program, step.sampler, stand_ins, resources)
        part.rows, rows = rows[part.rows], np.delete(rows, part.rows)
        parts.append(part)
    return parts
