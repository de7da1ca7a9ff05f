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
from pipeflow.runtime.evaluation import evaluate
from pipeflow.runtime.program import Program
from pipeflow.runtime.stand_ins import mended
from pipeflow.sampling.sampler import Sampler, Samples, Step

if TYPE_CHECKING:
    from pipeflow.cuda.export import Export

OnError: TypeAlias = Literal["raise", "skip", "replace"]


@dataclass(frozen=True, eq=False)
class BatchInfo:
    """Describes a batch. Its first `valid` samples belong to the epoch, and any others are padding."""

    epoch: int
    indices: Array  # in the (first) reader's data set; if sources are interleaved, in that of each sample's source
    valid: int
    _name: Callable[..., str] = field(repr=False)
    source_ids: Array | None = None  # under `fn.interleave`, the number of each sample's source
    rows: Array | None = None  # under `samplers.Packed`, the row that each sample is in
    _readers: Array | None = field(default=None, repr=False)

    @property
    def padding(self) -> int:
        return len(self.indices) - self.valid

    @property
    def valid_rows(self) -> int:
        """Like `valid`, for the outputs of `fn.pack`: how many of their rows come before any that are padding."""
        return int(self.rows[self.valid - 1]) + 1 if self.rows is not None and self.valid else self.valid

    @cached_property
    def sources(self) -> list[str]:
        """Each sample's name, such as its file's path."""
        readers = [] if self._readers is None else [self._readers.tolist()]
        return list(map(self._name, self.indices.tolist(), *readers))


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
    epoch, located = int(samples.epochs[0]), program.locate(sampler, samples)
    result = evaluate(program, sampler, samples, resources, located)
    if len(result.rows) < len(samples):
        samples, result = mended(program, sampler, samples, result, resources, replaces=on_error == "replace")
        located = program.locate(sampler, samples)
    packing = sampler.ordering._packing
    in_rows = packing is not None and packing.of_rows
    rows = np.unique(samples.groups, return_inverse=True)[1] if in_rows and samples.groups is not None else None
    valid = int(np.count_nonzero(samples.valid))
    info = BatchInfo(epoch, located.indices, valid, program.source_name, located.sources, rows, located.readers)
    outputs = [
        batch if batch.is_packed else Context(resources.unlimited, output.node, samples, sampler.seed).gather(batch)
        for output, batch in zip(program.graph.outputs, result.outputs, strict=False)
    ]
    exports = resources.gpu.publish([batch.data for batch in outputs]) if resources.gpu else [None] * len(outputs)
    return Delivery(outputs, exports, info, [error for _, error in sorted(result.failures.items())])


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
