"""The global order of several interleaved sources. Any position of any epoch is found without a table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.errors import DatasetError
from pipeflow.sampling import random
from pipeflow.sampling.order import USUAL, Measure, Order, Ordering
from pipeflow.sampling.tables import equal_runs

_ATTEMPTS_IN_OWN_SOURCE = 32


def quotas(orders: Sequence[Order], weights: Sequence[float] | None, num_samples: int | None) -> tuple[int, ...]:
    """An epoch in the weights' proportions. What rounding down leaves goes to the largest remainders."""
    _check_orderings([order.ordering or USUAL for order in orders])
    total, shares = num_samples or sum(order.length for order in orders), weights or [order.length for order in orders]
    exact = [Fraction(share) * total / sum(map(Fraction, shares)) for share in shares]
    rounded_up = sorted(range(len(exact)), key=lambda n: -(exact[n] % 1))[: total - sum(map(math.floor, exact))]
    counts = tuple(math.floor(share) + (n in rounded_up) for n, share in enumerate(exact))
    if starved := [n for n, count in enumerate(counts) if shares[n] and not count]:
        raise DatasetError(f"source {starved[0]} would get none of the epoch's {total} samples. Raise num_samples")
    return counts


def _check_orderings(orderings: list[Ordering]) -> None:
    """The sources share their steps, so their samplers must agree on what a step is."""
    shapes = set()
    for ordering in orderings:
        has_buckets = ordering._has_buckets
        if ordering.rounding or (ordering.deals and not (has_buckets or ordering._reach or ordering._packing)):
            raise DatasetError(f"{type(ordering).__name__} shards one data set, so it cannot order a source")
        shapes.add((ordering._packing, has_buckets and np.ravel(getattr(ordering, "boundaries", ())).tobytes()))
    if len(shapes) > 1:
        raise DatasetError(
            "if one source has Packed, Budget or Buckets, all must, with the same capacity, max_total or boundaries"
        )


@dataclass(frozen=True)
class _Weave:
    """Two sequences as one. It is cut into `few` even spans, and each has one of the shorter at a random place.

    A fixed place would fall in step with the ranks' turns: at 1:1, each of two ranks would get a single source.
    """

    few: int
    total: int
    key: int
    epoch: int

    def split(self, positions: Array) -> tuple[Array, Array]:
        """Whether each position holds one of the few, and how many of those come before it."""
        spans = _scaled(positions + 1, self.few, -1, self.total)
        places = self.of_few(spans)
        return positions == places, spans + (positions > places)

    def of_few(self, numbers: Array) -> Array:
        start, stop = (_scaled(numbers + n, self.total, 0, self.few) for n in (0, 1))
        return np.asarray(start + (random.uniform_at(self.key, self.epoch, numbers) * (stop - start)).astype(np.int64))

    def of_many(self, numbers: Array) -> Array:
        spans = _scaled(numbers + 1, self.few, -1, self.total - self.few)
        return np.asarray(numbers + spans + (numbers + spans >= self.of_few(spans)))


def _scaled(values: Array, factor: int, offset: int, divisor: int) -> Array:
    exact = values if factor * divisor < 1 << 62 else values.astype(object)
    return np.asarray((exact * factor + offset) // divisor, np.int64)


@dataclass(frozen=True)
class Mix:
    """An epoch takes the next `quotas[s]` samples of source s, which goes through epochs of its own.

    The sources are halved again and again, and each pair of halves is woven together.
    """

    orders: tuple[Order, ...]  # one per source
    quotas: tuple[int, ...]

    @property
    def length(self) -> int:
        return sum(self.quotas)

    @cached_property
    def ordering(self) -> Ordering:
        """One that shapes the steps, if any does."""
        orderings = [order.ordering or USUAL for order in self.orders]
        return max(orderings, key=lambda ordering: ordering.deals)

    @property
    def reach(self) -> int:
        pairs = zip(self.orders, self.quotas, strict=True)
        return min((order.reach * self.length // quota for order, quota in pairs if order.reach and quota), default=0)

    def locate(self, epochs: Array, positions: Array) -> tuple[Array, Array]:
        """Each position's source, and how many samples that has given before it since the first epoch."""
        sources, counts = np.empty((2, len(positions)), np.int64)
        for epoch, run in equal_runs(epochs):
            for source, rows, numbers in self._parts(epoch, positions[run]):
                sources[run][rows], counts[run][rows] = source, epoch * self.quotas[source] + numbers
        return sources, counts

    def measured(self, measure: Measure, epoch: int, positions: Array) -> Array:
        values = np.empty(len(positions))
        for source, rows, numbers in self._parts(epoch, positions):
            order = self.orders[source]
            indices = order.indices(*np.divmod(epoch * self.quotas[source] + numbers, order.length))
            values[rows] = measure(order.ordering or USUAL, indices)
        return values

    def arranged(self, epoch: int, places: Array, start: int, stop: int) -> Array:
        positions = places.copy()
        for source, rows, numbers in self._parts(epoch, places):
            if (order := self.orders[source]).reach:
                bounds = self._given_before(epoch, source, np.array([start, stop]))
                for own_epoch, run, shift in self._own_epochs(epoch, source, numbers):
                    own_start, own_stop = (bounds + shift).clip(0, order.length).tolist()
                    numbers[run] = order.arranged(own_epoch, numbers[run] + shift, own_start, own_stop) - shift
                positions[rows] = self._positions(epoch, source, numbers)
        return positions

    def near(self, epoch: int, positions: Array, attempts: Array, chances: Array) -> Array:
        """Stand-ins are from the same source, until that seems to have none."""
        picks = np.where(attempts < _ATTEMPTS_IN_OWN_SOURCE, positions, positions + attempts) % self.length
        for source, rows, numbers in list(self._parts(epoch, picks)):
            chosen = (chances[rows] * self.quotas[source]).astype(np.int64)
            for own_epoch, run, shift in self._own_epochs(epoch, source, numbers):
                near = self.orders[source].near(
                    own_epoch, numbers[run] + shift, attempts[rows][run], chances[rows][run]
                )
                if near is not None:
                    chosen[run] = (near - shift).clip(0, self.quotas[source] - 1)
            picks[rows] = self._positions(epoch, source, chosen)
        return picks

    def _own_epochs(self, epoch: int, source: int, numbers: Array) -> Iterator[tuple[int, slice, int]]:
        """The source's epochs in which these samples lie, and what turns their numbers into positions there."""
        before, length = epoch * self.quotas[source], self.orders[source].length
        for own_epoch, run in equal_runs((before + numbers) // length):
            yield own_epoch, run, before - own_epoch * length

    def _parts(self, epoch: int, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each source, the rows of `positions` that are its, and their numbers among its samples of this epoch."""
        pending = [(self._drawn, np.arange(len(positions)), positions.astype(np.int64))]
        while pending:
            sources, rows, numbers = pending.pop()
            if len(rows) and len(sources) == 1:
                yield sources[0], rows, numbers
            elif len(rows):
                few, many, weave = self._halves(epoch, sources)
                is_few, before = weave.split(numbers)
                pending += [(few, rows[is_few], before[is_few]), (many, rows[~is_few], (numbers - before)[~is_few])]

    def _positions(self, epoch: int, source: int, numbers: Array) -> Array:
        for weave, is_few in reversed(list(self._path(epoch, source))):
            numbers = weave.of_few(numbers) if is_few else weave.of_many(numbers)
        return numbers

    def _given_before(self, epoch: int, source: int, positions: Array) -> Array:
        for weave, is_few in self._path(epoch, source):
            before = weave.split(positions)[1]
            positions = before if is_few else positions - before
        return positions

    def _path(self, epoch: int, source: int) -> Iterator[tuple[_Weave, bool]]:
        sources = self._drawn
        while len(sources) > 1:
            few, many, weave = self._halves(epoch, sources)
            yield weave, source in few
            sources = few if source in few else many

    def _halves(self, epoch: int, sources: list[int]) -> tuple[list[int], list[int], _Weave]:
        few, many = sorted((sources[: len(sources) // 2], sources[len(sources) // 2 :]), key=self._total)
        key = random.derive_key("mix", self.orders[0].seed, sources[0], sources[-1])
        return few, many, _Weave(self._total(few), self._total(sources), key, epoch)

    def _total(self, sources: list[int]) -> int:
        return sum(self.quotas[source] for source in sources)

    @cached_property
    def _drawn(self) -> list[int]:
        return [source for source, quota in enumerate(self.quotas) if quota]
