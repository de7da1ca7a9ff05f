"""Dealing out an epoch whose samples fill rows, or whole batches, up to a capacity."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numba import types

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import starts
from pipeflow.native.jit import array_of, compiled
from pipeflow.sampling.order import Packing
from pipeflow.sampling.sharding import Cut, GlobalOrder, Segment, Tabled, filled
from pipeflow.sampling.tables import narrowed, tabulated

_LEAST_ROWS_AT_ONCE = 128  # packed together; the last of them is half empty
_HALF = 32  # bits: a sort key, then a sample's place, so that a plain sort of integers is a stable argsort
_PLACE = (1 << _HALF) - 1


def lengths_of(order: GlobalOrder, epoch: int, positions: Array) -> Array:
    return order.measured(lambda ordering, indices: ordering._lengths(indices), epoch, positions)


@dataclass(frozen=True)
class Rows:
    """Positions, one row after another."""

    positions: Array
    bounds: Array

    def take(self, rows: Array) -> "Rows":
        counts = self.bounds[rows + 1] - self.bounds[rows]
        places = (self.bounds[rows] - starts(counts)).repeat(counts) + np.arange(counts.sum())
        return Rows(self.positions[places], np.append(0, counts.cumsum()))


class Packs(Tabled):
    """Rows are dealt out as samples are otherwise. `refit` makes the rows for another segment from those left."""

    def __init__(self, rows: Rows, cut: Cut, refit: Callable[[Rows, Segment], tuple[Rows, Segment]]) -> None:
        self._rows, self._cut, self._refit = rows, cut, refit
        self.steps = cut.steps
        taken = cut.taken(np.arange(1, cut.steps + 1))
        if cut.in_runs:
            rounds, runs = -(-taken // cut.segment.ranks), itertools.pairwise(cut.bounds)
            consumed = sum(rows.bounds[np.minimum(start + rounds, stop)] - rows.bounds[start] for start, stop in runs)
        else:
            consumed = rows.bounds[taken]
        self.ends = cut.segment.start + np.asarray(consumed)

    @classmethod
    def of(cls, order: GlobalOrder, epoch: int, segment: Segment, packing: Packing) -> "Packs":
        def refit(rows: Rows, segment: Segment, least: int = 0) -> tuple[Rows, Segment]:
            if packing.of_rows:
                return rows, segment
            bounds = _batches(_planned(order, epoch, rows.positions, packing), packing, segment)
            return Rows(rows.positions, _split(bounds, least, segment)), replace(segment, batch_size=1)

        positions = _in_turn(order, epoch)
        if packing.of_rows:
            rows = _packed(order, positions, _planned(order, epoch, positions, packing), int(packing.capacity))
        else:
            rows, segment = refit(Rows(positions, positions[:0]), segment, _usual_batches(order, packing, segment))
        return cls(rows, Cut(len(rows.bounds) - 1, segment, order.reach > 0), refit)

    def batch(self, rank: int, step: int) -> tuple[Array, Array, Array]:
        items, valid = filled(self._cut, rank, step, own_last=True, repeats_last=False)
        rows = self._rows.take(items)
        groups = np.arange(len(items)).repeat(np.diff(rows.bounds))
        return rows.positions.astype(np.int64), valid[groups], groups

    def samples_left(self, rank: int, step: int) -> int:
        items = self._cut.items(rank, step, self.steps)
        return int(np.diff(self._rows.bounds)[items.start : items.stop : items.step].sum())

    def resumed(self, segment: Segment) -> "Packs":
        steps = self.step_at(segment.start)
        left = self._cut.left(steps)(np.arange(self._cut.count - self._cut.taken(steps)))
        rows, segment = self._refit(self._rows.take(left), segment)
        return Packs(rows, Cut(len(rows.bounds) - 1, segment, self._cut.in_runs), self._refit)


def _in_turn(order: GlobalOrder, epoch: int) -> Array:
    """The positions as a single rank would take them."""
    length = order.length
    return tabulated(lambda at: narrowed(order.arranged(epoch, at, 0, length) if order.reach else at, length), length)


def _planned(order: GlobalOrder, epoch: int, positions: Array, packing: Packing) -> Array:
    """The room that each gets. A sample that is too long will fail, so it gets only enough for a stand-in."""
    lengths = tabulated(lambda at: lengths_of(order, epoch, positions[at]).astype(np.float64), len(positions))
    lengths[lengths > packing.capacity] = min(lengths.min(), packing.capacity)
    return lengths


def _packed(order: GlobalOrder, positions: Array, lengths: Array, capacity: int) -> Rows:
    """First fit, longest first. Over a whole epoch, the number of rows then does not depend on the shuffle."""
    keys = tabulated(lambda places: (capacity - lengths[places]).astype(np.int64) << _HALF | places, len(lengths))
    least = math.ceil(_LEAST_ROWS_AT_ONCE * capacity / max(lengths.mean(), 1))
    for part in np.array_split(keys, max(len(keys) // max(order.reach, least), 1) if order.reach else 1):
        total = int(lengths[part[0] & _PLACE :][: len(part)].sum())
        leaves = 1 << min(len(part), 2 * total // capacity).bit_length()  # at most one row is under half full
        part.sort()
        _first_fit(part, capacity, np.full(2 * leaves, capacity, np.int32), np.full(leaves, -1, np.int32))
        part.sort()
    begins = tabulated(lambda at: (at == 0) | (keys[at] >> _HALF != keys[at - 1] >> _HALF), len(keys))
    return Rows(tabulated(lambda at: positions[keys[at] & _PLACE], len(keys)), np.flatnonzero(np.append(begins, True)))


@compiled(array_of(np.int64, writable=True), types.int64, *[array_of(np.int32, writable=True)] * 2)
def _first_fit(keys: Array, capacity: int, room: Array, openers: Array) -> None:
    """Key each sample by the place of its row's longest. `room` is a tree of the most that any row below has left."""
    for i in range(len(keys)):
        length, place, node = capacity - (keys[i] >> _HALF), keys[i] & _PLACE, 1
        while node < len(openers):
            node = 2 * node + (room[2 * node] < length)
        row = node - len(openers)
        if openers[row] < 0:
            openers[row] = place
        keys[i] = np.int64(openers[row]) << _HALF | place
        room[node] -= length
        while node > 1:
            node >>= 1
            room[node] = max(room[2 * node], room[2 * node + 1])


def _batches(lengths: Array, packing: Packing, segment: Segment) -> Array:
    begins = np.zeros(len(lengths) + 1, np.bool_)
    _next_fit(lengths, float(packing.capacity), segment.batch_size, begins)
    begins[-1] = True
    return np.flatnonzero(begins)


@compiled(array_of(np.float64), types.float64, types.int64, array_of(np.bool_, writable=True))
def _next_fit(lengths: Array, capacity: float, most: int, begins: Array) -> None:
    total, count = 0.0, most
    for i in range(len(lengths)):
        if count == most or total + lengths[i] > capacity:
            begins[i], total, count = True, 0.0, 0
        total, count = total + lengths[i], count + 1


def _usual_batches(order: GlobalOrder, packing: Packing, segment: Segment) -> int:
    """A number of batches that hardly any shuffle needs more than, so that all epochs can be given as many."""
    first, second = (_planned(order, epoch, np.arange(min(order.length, 1000)), packing) for epoch in (0, 1))
    if np.array_equal(first, second):
        return 0
    lengths = _planned(order, 0, _in_turn(order, 0), packing)
    count = len(_batches(lengths, packing, segment)) - 1
    # What a batch leaves unused varies by about half a sample's length, so this is some four standard deviations.
    return count + math.ceil(2 * math.sqrt(count) * float(lengths.mean() + lengths.std()) / packing.capacity)


def _split(bounds: Array, least: int, segment: Segment) -> Array:
    """Halve the last batches until there are at least `least`, and as many for each rank."""
    wanted = max(least, len(bounds) - 1)
    wanted += 0 if segment.last_batch == "drop" else -wanted % segment.ranks
    while (missing := wanted + 1 - len(bounds)) and len(wide := np.flatnonzero(np.diff(bounds) > 1)[-missing:]):
        bounds = np.insert(bounds, wide + 1, (bounds[wide] + bounds[wide + 1]) // 2)
    return bounds
