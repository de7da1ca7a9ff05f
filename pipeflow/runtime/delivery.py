"""From a step to a finished batch, with the `on_error` policy applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged
from pipeflow.errors import SampleError
from pipeflow.runtime.context import Context, Resources
from pipeflow.runtime.evaluation import Result, evaluate
from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Sampler, Samples, Step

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
    if program.streams:
        samples = _fitted_to_streams(program, sampler, samples, program.streams.count(step.turn, resources.cancelled))
        if sampler.last_batch == "drop" and len(samples) < sampler.batch_size:
            return Delivery([], [], BatchInfo(step.epoch, samples.picks[:0], 0, program.source_name), [])
    result = evaluate(program, sampler, samples, resources)
    picks, valid, rows, outputs = samples.picks.copy(), samples.valid, result.rows, result.outputs
    # Padding repeats a sample whose failure is reported at its own turn.
    failures = [error for row, error in sorted(result.failures.items()) if valid[row]]
    contexts = [Context(resources.unlimited, output.node, samples, sampler.seed) for output in program.graph.outputs]
    if result.failures:
        failed = np.array(sorted(result.failures))
        if on_error != "replace":
            valid[failed] = False
            # Stand-ins are then only padding: to keep batches full if that was asked for, and never to be empty.
            failed = failed if sampler.last_batch == "pad" else failed[: 0 if len(rows) else 1]
        parts = [result, *_run_stand_ins(program, sampler, samples, failed, picks, resources)]
        found = {row: (part, n) for part in parts for n, row in enumerate(part.rows.tolist())}
        rows = np.array(sorted(found, key=lambda row: (not valid[row], row)), np.int64)
        outputs = [
            ctx.stack([part.outputs[k][n] for part, n in map(found.__getitem__, rows.tolist())], output.index)
            for k, (ctx, output) in enumerate(zip(contexts, program.graph.outputs, strict=True))
            if found
        ]
    indices = program.indices(sampler, replace(samples, picks=picks).take(rows) if result.failures else samples)
    info = BatchInfo(int(samples.epochs[0]), indices, int(valid[rows].sum()), program.source_name)
    outputs = [ctx.pack(batch) for ctx, batch in zip(contexts, outputs, strict=False)]
    exports = resources.gpu.publish([batch.data for batch in outputs]) if resources.gpu else [None] * len(outputs)
    return Delivery(outputs, exports, info, failures)


def _fitted_to_streams(program: Program, sampler: Sampler, samples: Samples, count: int) -> Samples:
    """A step's rows, given that the streams have `count` samples for it. Readers, if there are any, decide the size."""
    if program.sources:
        if count < (needed := int(samples.valid.sum())):
            raise ValueError(f"an external source gave {count} samples, but the readers' batch has {needed}")
        return replace(samples, rows=samples.rows % count)
    if sampler.last_batch != "pad":
        return samples.take(np.arange(count))
    rows = samples.rows % count
    return replace(samples, picks=samples.picks[rows], valid=samples.rows < count, rows=rows)


def _run_stand_ins(
    program: Program, sampler: Sampler, samples: Samples, rows: Array, picks: Array, resources: Resources
) -> list[Result]:
    """Fill `rows` with other samples, and note in `picks` which."""
    parts = []
    # A stream has nothing but this batch to offer, and a reader beside it must stay paired with it while it can.
    neighbours = len(samples) - 1 if program.streams else 0
    others = 0 if program.streams and not program.sources else min(_REPLACEMENT_ATTEMPTS, sampler.length)
    for attempt in range(-neighbours, others):
        if not len(rows):
            break
        if attempt < 0:
            neighbour = samples.take((rows + attempt) % len(samples))
            stand_ins = replace(samples.take(rows), picks=neighbour.picks, rows=neighbour.rows)
        else:
            stand_ins = sampler.stand_ins(samples.take(rows), attempt)
        picks[rows] = stand_ins.picks
        part = evaluate(program, sampler, stand_ins, resources)
        part.rows, rows = rows[part.rows], np.delete(rows, part.rows)
        parts.append(part)
    return parts
