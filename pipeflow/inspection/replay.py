"""Making chosen samples again, without disturbing a pipeline's own batches."""

import operator
from dataclasses import dataclass, fields, replace

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.errors import GraphError
from pipeflow.graph.registry import entries
from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Sampler, Samples, Step

_POSITIONS_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class _Chosen(Step):
    chosen: Samples

    def samples(self) -> Samples:
        return self.chosen.take(np.arange(len(self.chosen)))


def mixes(program: Program) -> bool:
    return any(node.origin.operator in entries and entries[node.origin.operator].mixes for node in program.graph.nodes)


def step_with(program: Program, sampler: Sampler, index: int, epoch: int) -> tuple[Step, int]:
    """A step that makes a sample of the data set as an epoch does, and the sample's row in it."""
    if not program.sources or program.streams:
        raise GraphError("a sample can be made again only if all data comes from readers, not from external sources")
    if sampler.quotas:
        raise GraphError(
            "an index does not name one sample of interleaved sources. Make a pipeline of its source alone"
        )
    if operator.index(epoch) < 0:
        raise ValueError(f"epoch must not be negative, but is {epoch}")
    position = _position(sampler, operator.index(index), epoch)
    if mixes(program):
        return _batch_of(sampler, position, epoch)
    positions, rows = np.array([position]), np.arange(1)
    return _with_only(sampler.step(epoch), Samples(rows + epoch, positions, positions, rows == 0, rows, 0)), 0


def first_samples(program: Program, step: Step, count: int) -> Step:
    """The step, cut down to its first samples unless the others have a part in them."""
    samples = step.samples()
    return step if mixes(program) or program.streams else _with_only(step, samples.take(samples.rows[:count]))


def _with_only(step: Step, samples: Samples) -> Step:
    return _Chosen(**{field.name: getattr(step, field.name) for field in fields(Step)}, chosen=samples)


def _position(sampler: Sampler, index: int, epoch: int) -> int:
    """The first place of a sample in an epoch's order."""
    order = sampler.orders[0]
    if not 0 <= index < order.size:
        raise IndexError(f"there is no sample {index}: the data set has {order.size:,}")
    for first in range(0, order.length, _POSITIONS_AT_ONCE):
        positions = np.arange(first, min(first + _POSITIONS_AT_ONCE, order.length))
        if len(found := positions[order.indices(np.full(len(positions), epoch), positions) == index]):
            return int(found[0])
    raise IndexError(f"the sampler does not draw sample {index} in epoch {epoch}")


def _batch_of(sampler: Sampler, position: int, epoch: int) -> tuple[Step, int]:
    """The whole batch, of whichever rank, that has a position."""
    if sampler.last_batch == "wrap":  # its steps count on from the start of the first epoch
        steps, place = divmod(epoch * sampler.length + position, sampler.span)
        row, rank = divmod(place, sampler.ranks)
        return replace(sampler, rank=rank).step(0, steps * sampler.span), row
    for rank in range(sampler.ranks):
        step = replace(sampler, rank=rank).step(epoch)
        while step.epoch == epoch:
            samples = step.samples()
            rows: Array = np.flatnonzero((samples.positions == position) & samples.valid)
            if len(rows):
                return step, int(rows[0])
            step = step.next
    raise IndexError(f"that sample is dropped from epoch {epoch}, with its incomplete batch")
