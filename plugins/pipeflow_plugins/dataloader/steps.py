"""Steps whose samples a torch sampler chooses, or that ranks share as Accelerate expects, and any step's samples."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.runtime.streams import Ended
from pipeflow.sampling.order import Order
from pipeflow.sampling.sampler import Sampler, Samples, Step
from pipeflow.sampling.sharding import Segment

_POSITIONS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class InBlocks(Sampler):
    """Ranks take runs of a step instead of turns, so that gathering their results restores the order."""

    @classmethod
    def like(cls, sampler: Sampler, **changes: Any) -> Sampler:
        return cls(**{own.name: getattr(sampler, own.name) for own in fields(sampler) if own.init} | changes)

    def step_at(self, epoch: int, position: int, earlier: tuple[Segment, ...] = ()) -> Step:
        return super().step_at(epoch, position, earlier) if self.ordering.deals else _Block(self, epoch, position)


@dataclass(frozen=True)
class _Block(Step):
    @property
    def run(self) -> None:
        return None

    def samples(self) -> Samples:
        sampler = self.sampler
        positions = np.array_split(np.arange(self.position, self.end), sampler.ranks)[sampler.rank]
        return self._rows(np.full(len(positions), self.epoch), positions, positions < min(self._stop, sampler.length))


@dataclass(frozen=True)
class _Chosen(Order):
    """One batch's indices, then its neighbours'. Stand-ins come from these: other samples may be held out."""

    chosen: Array = field(kw_only=True, compare=False)

    def indices(self, epochs: Array, positions: Array) -> Array:
        return np.asarray(self.chosen[positions])


class _Rest:
    """The steps after one. The executor and the loop each walk along them."""

    def __init__(self, make: Callable[["_Rest"], "SampledStep"]) -> None:
        self._make = make
        self._first: SampledStep | None = None

    def first(self) -> "SampledStep":
        self._first = self._first or self._make(_Rest(self._make))
        return self._first


@dataclass(frozen=True, kw_only=True)
class SampledStep(Step):
    """A batch of a torch sampler. Its `position` counts batches. A key that is no index has the index `~row`."""

    keys: list[Any] = field(compare=False)
    indices: Array = field(compare=False)
    positions: range = field(compare=False)
    rest: _Rest | None = None

    def samples(self) -> Samples:
        if not (count := len(self.positions)):
            raise Ended
        rows, positions = np.arange(count), np.array(self.positions)
        return Samples(np.full(count, self.epoch), positions, rows, np.ones(count, bool), rows, self.turn)

    @property
    def next(self) -> "SampledStep":
        return self.rest.first() if self.rest else self


def sampled(batches: Iterator[Any], model: Sampler, epoch: int, *, any_keys: bool) -> SampledStep:
    """An epoch's first step. Batches are drawn as they are needed, for a sampler may be endless."""
    lists = filter(None, map(list, batches))
    pairs, ranks = enumerate(itertools.pairwise(itertools.chain(lists, [[]]))), model.ranks
    position, before = model.rank, list[Any]()

    def step(rest: _Rest) -> SampledStep:
        nonlocal position, before
        number, (own, after) = next(pairs, (0, ([], [])))
        if not own:  # the next epoch's batches are not drawn yet, so a step without samples stands for them
            return SampledStep(model, epoch + 1, 0, keys=[], indices=np.arange(0), positions=range(0))
        keys, before = own + after + before, [] if len(own) > 16 else own
        chosen = _indices(keys, model.length, any_keys)
        order = _Chosen(len(keys), False, 0, chosen=chosen)
        sampler = Sampler(len(keys), len(own), model.rank, ranks, "partial", model.seed, (order,))
        positions = range(position, position := position + len(own) * ranks, ranks)
        return SampledStep(
            sampler, epoch, number, keys=keys, indices=chosen[: len(own)], positions=positions, rest=rest
        )

    return _Rest(step).first()


class Rows(NamedTuple):
    """A step's samples."""

    indices: Array
    positions: Sequence[int]
    valid: int


class RowFinder:
    """Looks up many steps' indices at once, since doing it for each costs more than reading cheap items does."""

    def __init__(self) -> None:
        self._known: tuple[Sampler | None, int, range, Array] = None, 0, range(0), np.arange(0)

    def rows(self, step: Step) -> Rows:
        if isinstance(step, SampledStep):
            return Rows(step.indices, step.positions, len(step.positions))
        if not (run := step.run):
            samples = step.samples()
            return Rows(step.sampler.indices(samples, 0), samples.positions.tolist(), int(samples.valid.sum()))
        sampler, epoch, ahead, indices = self._known
        if not (sampler is step.sampler and epoch == step.epoch and run[0] in ahead and run[-1] in ahead):
            sampler, epoch = step.sampler, step.epoch
            ahead = range(run.start, sampler.length, run.step)[: max(_POSITIONS_AT_ONCE, len(run))]
            positions = np.arange(ahead.start, ahead.stop, ahead.step)
            indices = sampler.orders[0].indices(np.full(len(ahead), epoch), positions)
            self._known = sampler, epoch, ahead, indices
        first = ahead.index(run.start)
        return Rows(indices[first : first + len(run)].copy(), run, len(run))


def _indices(keys: list[Any], size: int, any_keys: bool) -> Array:
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64, len(keys))
        if not any_keys and -size <= indices.min() and indices.max() < size:
            return indices % size
        if any_keys and indices.min() >= 0 and not getattr(keys[0], "ndim", 0):
            return indices
    except (TypeError, OverflowError):
        pass
    if not any_keys:
        raise IndexError(f"the sampler must give indices below {size}, the data set's length, not {keys!r:.200}")
    return ~np.arange(len(keys))
