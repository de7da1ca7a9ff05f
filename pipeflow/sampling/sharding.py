"""Dealing an epoch out among steps and ranks, for the orderings under which ranks do not simply take turns.

The result depends on the batch size and the number of ranks. So after resuming with others, the samples that are left
are dealt anew. They keep their positions in the global order, and with them their random draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import starts
from pipeflow.sampling.mix import Mix
from pipeflow.sampling.order import Order
from pipeflow.sampling.tables import equal_runs, narrowed, tabulated

# "wrap" is `Pipeline.run`'s endless stream, in which a batch may span two epochs.
LastBatch: TypeAlias = Literal["partial", "drop", "pad", "wrap"]
GlobalOrder: TypeAlias = Order | Mix


@dataclass(frozen=True)
class Segment:
    """The steps of an epoch from `start` on, for as long as they have this shape."""

    start: int
    batch_size: int
    ranks: int
    last_batch: LastBatch


@dataclass(frozen=True)
class Cut:
    """How `count` items, in a row, are shared among steps and ranks."""

    count: int
    segment: Segment
    in_runs: bool  # whether each rank has a run of them, or the ranks take turns

    @property
    def span(self) -> int:
        return self.segment.batch_size * self.segment.ranks

    @property
    def steps(self) -> int:
        return self.count // self.span if self.segment.last_batch == "drop" else -(-self.count // self.span)

    @cached_property
    def bounds(self) -> Array:
        """Of the ranks' runs."""
        return np.arange(self.segment.ranks + 1) * self.count // self.segment.ranks

    def taken(self, steps: Any) -> Any:
        """How many items so many steps take."""
        segment, (full, tail) = self.segment, divmod(self.count, self.span)
        # The last full step leaves some, so that the last step has an item for every rank.
        leaves = segment.last_batch == "partial" and full > 0 and 0 < tail < segment.ranks and segment.batch_size > 1
        return np.minimum(steps * self.span, self.count) - (steps == full) * leaves * segment.ranks

    def items(self, rank: int, first: int, last: int) -> range:
        """A rank's items in the steps from `first` up to `last`."""
        start, stop, ranks = int(self.taken(first)), int(self.taken(last)), self.segment.ranks
        if not self.in_runs:
            return range(start + rank, stop, ranks)
        return range(*self.bounds[rank : rank + 2])[-(-start // ranks) : -(-stop // ranks)]

    def of_step(self, rank: int, step: int) -> Array:
        items = self.items(rank, step, step + 1)
        return np.arange(items.start, items.stop, items.step)

    def padding(self, rank: int, step: int, *, own_last: bool) -> Array:
        """For a rank that a step leaves out: the last item of its own run, or else the items of the others."""
        if own_last and self.in_runs and self.bounds[rank] < self.bounds[rank + 1]:
            return self.bounds[rank + 1 : rank + 2] - 1
        return np.concatenate([self.of_step(other, step) for other in range(self.segment.ranks)])

    def left(self, steps: int) -> Callable[[Array], Array]:
        """Which item each is, of those that so many steps leave."""
        taken = int(self.taken(steps))
        if not self.in_runs or taken == self.count:
            return lambda numbers: numbers + taken
        rounds = taken // self.segment.ranks
        firsts = starts(np.diff(self.bounds) - rounds)
        return lambda numbers: numbers + rounds * firsts.searchsorted(numbers, "right")


class Deal(ABC):
    """The rest of an epoch, from one segment's start."""

    steps: int

    @abstractmethod
    def end(self, step: int) -> int:
        """How much of the epoch is consumed after a step."""

    @abstractmethod
    def step_at(self, consumed: int) -> int:
        """The step that starts when so much is consumed."""

    @abstractmethod
    def batch(self, rank: int, step: int) -> tuple[Array, Array, Array | None]:
        """The positions of a rank's batch, which of them are not padding, and the row of each if they are packed."""

    @abstractmethod
    def samples_left(self, rank: int, step: int) -> int: ...

    @abstractmethod
    def resumed(self, segment: Segment) -> "Deal": ...


class Tabled(Deal):
    ends: Array

    def end(self, step: int) -> int:
        return int(self.ends[step])

    def step_at(self, consumed: int) -> int:
        return int(self.ends.searchsorted(consumed, "right"))


def filled(cut: Cut, rank: int, step: int, *, own_last: bool, repeats_last: bool) -> tuple[Array, Array]:
    """A rank's items in a step, with any padding, and which of them are not padding."""
    own, segment = cut.of_step(rank, step), cut.segment
    slots = np.arange(segment.batch_size if segment.last_batch == "pad" else max(len(own), 1))
    given = own if len(own) else cut.padding(rank, step, own_last=own_last)
    return given.take(slots, mode="clip" if repeats_last else "wrap"), slots < len(own)


class Runs(Deal):
    """Each rank has a run of the positions that are left. It needs no table."""

    def __init__(self, cut: Cut, positions: Callable[[Array], Array], repeats_last: bool) -> None:
        self._cut, self._positions, self._repeats_last = cut, positions, repeats_last
        self.steps = cut.steps

    @classmethod
    def of(cls, order: GlobalOrder, epoch: int, segment: Segment, repeats_last: bool) -> "Runs":
        cut = Cut(order.length, segment, True)

        def positions(places: Array) -> Array:
            runs = equal_runs(cut.bounds.searchsorted(places, "right") - 1)
            return np.concatenate([order.arranged(epoch, places[run], *cut.bounds[r : r + 2]) for r, run in runs])

        return cls(cut, positions, repeats_last)

    def end(self, step: int) -> int:
        return self._cut.segment.start + int(self._cut.taken(step + 1))

    def step_at(self, consumed: int) -> int:
        return -((self._cut.segment.start - consumed) // self._cut.span)

    def batch(self, rank: int, step: int) -> tuple[Array, Array, None]:
        items, valid = filled(self._cut, rank, step, own_last=True, repeats_last=self._repeats_last)
        return self._positions(items), valid, None

    def samples_left(self, rank: int, step: int) -> int:
        return len(self._cut.items(rank, step, self.steps))

    def resumed(self, segment: Segment) -> "Runs":
        left, count = self._cut.left(self.step_at(segment.start)), self._cut.segment.start + self._cut.count
        cut = Cut(count - segment.start, segment, True)
        return Runs(cut, lambda numbers: self._positions(left(numbers)), self._repeats_last)


class Groups(Tabled):
    """Each step is from one group of positions. Within a group, ranks take turns, or ranges of `shard_keys`."""

    def __init__(self, order: GlobalOrder, epoch: int, groups: list[Array], segment: Segment, repeats_last: bool):
        self._order, self._epoch, self._repeats_last = order, epoch, repeats_last
        self._cuts: list[Cut] = []
        self._members: list[Array] = []
        places, sizes = [], []
        for members in groups:
            keys = _shard_keys(order, epoch, members)
            self._cuts.append(cut := Cut(len(members), segment, keys is not None))
            self._members.append(members if keys is None else members[_owners(keys, cut).argsort(kind="stable")])
            taken = cut.taken(np.arange(cut.steps + 1))
            sizes.append(np.diff(taken))
            # A step takes its place where its middle sample stands in the global order, which interleaves the groups.
            places.append(members[taken[1:] - 1 - sizes[-1] // 2])
        self._turns = np.concatenate(places).argsort()  # the steps, as numbered group after group
        self._firsts = starts(np.array([cut.steps for cut in self._cuts]))
        self.ends = segment.start + np.concatenate(sizes)[self._turns].cumsum()
        self.steps = len(self.ends)

    def batch(self, rank: int, step: int) -> tuple[Array, Array, None]:
        group = int(self._firsts.searchsorted(turn := self._turns[step], "right")) - 1
        own_last, own_step = not has_buckets(self._order), int(turn - self._firsts[group])
        items, valid = filled(self._cuts[group], rank, own_step, own_last=own_last, repeats_last=self._repeats_last)
        return self._members[group][items].astype(np.int64), valid, None

    def samples_left(self, rank: int, step: int) -> int:
        return sum(len(cut.items(rank, n, cut.steps)) for cut, n in zip(self._cuts, self._taken(step), strict=True))

    def resumed(self, segment: Segment) -> "Groups":
        groups = []
        for members, cut, steps in zip(
            self._members, self._cuts, self._taken(self.step_at(segment.start)), strict=True
        ):
            if count := cut.count - int(cut.taken(steps)):
                groups.append(np.sort(members[tabulated(cut.left(steps), count)]))
        return Groups(self._order, self._epoch, groups, segment, self._repeats_last)

    def _taken(self, step: int) -> Array:
        """How many steps of each group come before a step."""
        return np.bincount(self._firsts.searchsorted(self._turns[:step], "right") - 1, minlength=len(self._cuts))


def has_buckets(order: GlobalOrder) -> bool:
    return order.ordering is not None and order.ordering._has_buckets


def bucket_of(order: GlobalOrder, epoch: int, positions: Array) -> Array:
    buckets = order.measured(lambda ordering, indices: ordering.buckets(indices), epoch, positions)
    small = buckets.astype(np.uint16)
    return small if (small == buckets).all() else buckets


def by_bucket(order: GlobalOrder, epoch: int) -> dict[float, Array]:
    """The positions of each bucket, in ascending order."""
    if not has_buckets(order):
        return {0: tabulated(lambda positions: narrowed(positions, order.length), order.length)}
    buckets = tabulated(lambda positions: bucket_of(order, epoch, positions), order.length)
    positions = narrowed(buckets.argsort(kind="stable"), order.length)
    return {bucket: positions[run] for bucket, run in equal_runs(np.sort(buckets, kind="stable"))}


def _shard_keys(order: GlobalOrder, epoch: int, members: Array) -> Array | None:
    if isinstance(order, Mix) or order.ordering is None or order.ordering.shard_keys(np.arange(0)) is None:
        return None
    indices = tabulated(lambda at: order.indices(np.full(len(at), epoch), members[at]), len(members))
    return order.ordering.shard_keys(indices)


def _owners(keys: Array, cut: Cut) -> Array:
    """The rank of each key, if each rank takes its run of them in sorted order."""
    ranks, inner = cut.segment.ranks, cut.bounds[1:-1]
    lasts, firsts = np.sort(keys)[[inner - 1, inner]]
    if (lasts < firsts).all():
        return tabulated(lambda at: narrowed(firsts.searchsorted(keys[at], "right"), ranks), len(keys))
    owners = narrowed(np.arange(ranks), ranks).repeat(np.diff(cut.bounds))
    owners[keys.argsort(kind="stable")] = owners.copy()
    return owners
