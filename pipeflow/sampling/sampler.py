"""The one place that does epoch arithmetic: order, shards, the last batch and the position."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.sampling import random
from pipeflow.sampling.order import Order, Ordering, Recent
from pipeflow.sampling.sharding import Assignment, LastBatch, Segment, assign_epoch

_USUAL = Ordering()


@dataclass(frozen=True)
class Samples:
    """The rows of a batch."""

    epochs: Array
    positions: Array  # in the global order; they key the random draws
    picks: Array  # the positions whose data is read, which differ for a replacement
    valid: Array  # False for padding
    rows: Array  # the rows of the streams' batches that are read, which differ for padding and replacements
    turn: int  # which of the streams' batches those are

    def __len__(self) -> int:
        return len(self.epochs)

    def take(self, rows: Array) -> "Samples":
        return Samples(
            self.epochs[rows], self.positions[rows], self.picks[rows], self.valid[rows], self.rows[rows], self.turn
        )


@dataclass(frozen=True)
class Sampler:
    """Everything that decides what a rank's batches hold."""

    length: int
    batch_size: int
    rank: int
    ranks: int
    last_batch: LastBatch
    seed: int
    orders: tuple[Order, ...]  # one per reader
    like_dali: bool = False  # under `run` and DALI's iterators, where `length` need not be that of every order
    repeats_last: bool = False  # whether padding is a rank's last sample, and not the epoch's first ones
    _assignments: Recent = field(default_factory=Recent, init=False, compare=False, repr=False)

    @property
    def span(self) -> int:
        """The positions that one full step covers, over all ranks."""
        return self.batch_size * self.ranks

    @property
    def ordering(self) -> Ordering:
        """The one that shapes the steps. If it does that at all, every reader has it."""
        return (self.orders[0].ordering if self.orders else None) or _USUAL

    @cached_property
    def steps(self) -> int:
        """The steps of a whole epoch."""
        return self.step_at(0, 0).steps_left

    def step(self, epoch: int, position: int = 0, earlier: tuple[Segment, ...] = ()) -> "Step":
        """The step that starts at `position`, or the next epoch's first if nothing is left there."""
        step = self.step_at(epoch, position, earlier)
        return step if not position or self.last_batch == "wrap" or step.steps_left > 0 else self.step_at(epoch + 1, 0)

    def step_at(self, epoch: int, position: int, earlier: tuple[Segment, ...] = ()) -> "Step":
        """`earlier` are the segments in which such an epoch was consumed up to `position`."""
        if not self.ordering.deals:
            return Step(self, epoch, position)
        own = Segment(position, self.batch_size, self.ranks, self.last_batch)
        unchanged = earlier and replace(earlier[-1], start=position) == own
        return Step(self, epoch, position, earlier if unchanged else (*earlier, own))

    def assignment(self, epoch: int, segments: tuple[Segment, ...]) -> Assignment:
        return self._assignments.get_or_make(
            (epoch, segments), lambda: assign_epoch(self.ordering, self.orders[0].table(epoch), segments)
        )

    def indices(self, samples: Samples, reader: int) -> Array:
        """The samples' indices in a reader's data set."""
        order, epochs = self.orders[reader], samples.epochs
        if order.length == self.length and (not self.repeats_last or self.ordering.rounding):
            return order.indices(epochs, samples.picks)
        replaced = samples.picks != samples.positions % self.length
        places = np.where(replaced, samples.picks, samples.positions)  # those of padding lie past the end
        if order.length != self.length:  # it goes through epochs of its own
            taken = self.steps * self.span if self.last_batch in ("pad", "drop") else self.length
            padding = -order.length % self.span if self.repeats_last else 0
            epochs, places = np.divmod(epochs * taken + places, order.length + padding)
        last = max(range(self.rank, order.length, self.ranks)[-1:], default=order.length - 1)
        return order.indices(epochs, np.where(places < order.length, places, last))

    def stand_ins(self, samples: Samples, attempt: int) -> Samples:
        """The same rows with other data. Successive attempts go through a permutation, so none is tried twice."""
        key = random.derive_key("replace", self.seed)
        streams, attempts = samples.epochs * self.length + samples.positions, np.full(len(samples), attempt)
        buckets = self.ordering.buckets(self.orders[0].table(int(samples.epochs[0]))) if self.ordering.deals else None
        if buckets is not None and attempt < len(alike := np.flatnonzero(buckets == buckets[samples.picks[0]])):
            return replace(samples, picks=alike[random.permute(key, streams, attempts, len(alike))])
        return replace(samples, picks=random.permute(key, streams, attempts, self.length))


@dataclass(frozen=True)
class Step:
    """One batch on every rank. `position` samples of the epoch are consumed, so it means the same to any rank count."""

    sampler: Sampler
    epoch: int
    position: int
    segments: tuple[Segment, ...] = ()  # if the epoch is assigned by a table; the last is this step's
    turn: int = field(default=0, compare=False)  # the executor sets it, for streams

    @property
    def steps_left(self) -> int:
        """In the epoch, with this one."""
        if self.segments:
            return self._assignment.steps_from(self.position)
        left, span = max(self._stop - self.position, 0), self.sampler.span
        return left // span if self.sampler.last_batch == "drop" else -(-left // span)

    @property
    def iteration(self) -> int:
        """How many steps of the epoch come before it."""
        return self.sampler.steps - self.steps_left

    @property
    def samples_before(self) -> int:
        """How many samples of the epoch this rank has had, if the epoch is not assigned by a table."""
        return self._first // self.sampler.ranks

    @property
    def end(self) -> int:
        if self.segments:
            return int(self._assignment.ends[-self.steps_left])
        sampler, stop = self.sampler, self._stop
        end = self.position + sampler.span
        if sampler.last_batch != "partial":
            return end
        if 0 < stop - end < sampler.ranks and sampler.batch_size > 1:
            return end - sampler.ranks  # give some up, so that the last step has a sample for every rank
        # If there are still too few, run past the end: those positions are padding.
        return max(min(end, stop), self.position + sampler.ranks)

    @property
    def next(self) -> "Step":
        return self.sampler.step(self.epoch, self.end, self.segments)

    def samples(self) -> Samples:
        if self.segments:
            return self._assigned_samples()
        sampler = self.sampler
        positions = np.arange(self._first, self.end, sampler.ranks)
        epochs = np.full(len(positions), self.epoch)
        if sampler.last_batch == "wrap":
            epochs, positions = epochs + positions // sampler.length, positions % sampler.length
        return self._rows(epochs, positions, positions < min(self._stop, sampler.length))

    def samples_left(self) -> int:
        """How many this rank has yet to take in the epoch, without padding."""
        sampler = self.sampler
        if self.segments:
            assignment = self._assignment
            return int(
                (
                    assignment.owners[self.position - assignment.start : assignment.ends[-1] - assignment.start]
                    == sampler.rank
                ).sum()
            )
        stop = min(self._stop, sampler.length, self.position + self.steps_left * sampler.span)
        return len(range(self._first, stop, sampler.ranks))

    @property
    def _first(self) -> int:
        return self.position + (self.sampler.rank - self.position) % self.sampler.ranks

    @property
    def _stop(self) -> int:
        """Where the epoch ends."""
        sampler = self.sampler
        left, rounding = sampler.length - self.position, sampler.ordering.rounding
        if rounding == "up":
            return sampler.length + -left % sampler.ranks
        return sampler.length - left % sampler.ranks if rounding else sampler.length

    @property
    def _assignment(self) -> Assignment:
        return self.sampler.assignment(self.epoch, self.segments)

    def _assigned_samples(self) -> Samples:
        sampler, assignment = self.sampler, self._assignment
        step = slice(self.position - assignment.start, self.end - assignment.start)
        own = assignment.positions[step][assignment.owners[step] == sampler.rank]
        count = sampler.batch_size if sampler.last_batch == "pad" else max(len(own), 1)
        given = own if len(own) else self._padding(step)
        positions = given.take(np.arange(count), mode="clip" if sampler.repeats_last else "wrap")
        return self._rows(np.full(count, self.epoch), positions, np.arange(count) < len(own))

    def _padding(self, step: slice) -> Array:
        """For a rank that a step leaves out: samples of the same bucket, or else the last of its own shard."""
        assignment = self._assignment
        shard = assignment.positions[assignment.owners == self.sampler.rank]
        has_buckets = self.sampler.ordering.buckets(shard[:0]) is not None
        return np.asarray(assignment.positions[step] if has_buckets or not len(shard) else shard[-1:])

    def _rows(self, epochs: Array, positions: Array, valid: Array) -> Samples:
        return Samples(epochs, positions, positions % self.sampler.length, valid, np.arange(len(valid)), self.turn)
