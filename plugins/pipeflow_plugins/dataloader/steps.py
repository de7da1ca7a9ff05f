"""Steps whose samples a torch sampler chooses, or that ranks share as Accelerate expects."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.runtime.streams import Ended
from pipeflow.sampling.order import Order
from pipeflow.sampling.sampler import Sampler, Samples, Step
from pipeflow.sampling.sharding import Segment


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

    def __init__(self, steps: Iterator["SampledStep"]) -> None:
        self._steps = steps

    @cached_property
    def first(self) -> "SampledStep | None":
        step = next(self._steps, None)
        return step and replace(step, rest=_Rest(self._steps))


@dataclass(frozen=True, kw_only=True)
class SampledStep(Step):
    """A batch of a torch sampler. Its `position` counts batches. A key that is no index has the index `~row`."""

    keys: list[Any] = field(compare=False)
    positions: Array = field(compare=False)
    rest: _Rest | None = None

    @property
    def indices(self) -> Array:
        samples = self.samples()
        return self.sampler.orders[0].indices(samples.epochs, samples.picks)

    def samples(self) -> Samples:
        if not (count := len(self.positions)):
            raise Ended
        rows = np.arange(count)
        return Samples(np.full(count, self.epoch), self.positions, rows, np.ones(count, bool), rows, self.turn)

    @property
    def next(self) -> "SampledStep":
        """The next epoch's batches are not drawn yet, so a step without samples stands for them."""
        following = self.rest and self.rest.first
        return following or (self if self.rest is None else ended(self.sampler, self.epoch))


def ended(sampler: Sampler, epoch: int) -> SampledStep:
    return SampledStep(sampler, epoch + 1, 0, keys=[], positions=np.arange(0))


def sampled(batches: Iterator[Any], model: Sampler, epoch: int, *, any_keys: bool) -> SampledStep:
    """An epoch's first step. Batches are drawn as they are needed, for a sampler may be endless."""

    def steps() -> Iterator[SampledStep]:
        taken, before = 0, list[Any]()
        lists = filter(None, map(list, batches))
        for number, (own, after) in enumerate(itertools.pairwise(itertools.chain(lists, [[]]))):
            keys = own + after + before
            order = _Chosen(len(keys), False, 0, chosen=_indices(keys, model.length, any_keys))
            positions = np.arange(taken, taken := taken + len(own)) * model.ranks + model.rank
            sampler = replace(model, length=len(keys), batch_size=len(own), orders=(order,))
            yield SampledStep(sampler, epoch, number, keys=keys, positions=positions)
            before = [] if len(own) > 16 else own

    return _Rest(steps()).first or ended(model, epoch)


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
