"""The one place that does epoch arithmetic: order, shards, the last batch and the position."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.sampling import random
from pipeflow.sampling.mix import Mix
from pipeflow.sampling.order import USUAL, Order, Ordering
from pipeflow.sampling.packing import Packs, lengths_of
from pipeflow.sampling.sharding import (
    Deal,
    GlobalOrder,
    Groups,
    LastBatch,
    Runs,
    Segment,
    bucket_of,
    by_bucket,
    has_buckets,
)
from pipeflow.sampling.tables import Recent, equal_runs

_CANDIDATES = 16  # for each attempt at a stand-in that must fit into a row


@dataclass(frozen=True)
class Samples:
    """The rows of a batch."""

    epochs: Array
    positions: Array  # in the global order; they key the random draws
    picks: Array  # the positions whose data is read, which differ for a replacement
    valid: Array  # False for padding
    rows: Array  # the rows of the streams' batches that are read, which differ for padding and replacements
    turn: int  # which of the streams' batches those are
    groups: Array | None = None  # the packed row that each is in; in ascending order

    def __len__(self) -> int:
        return len(self.epochs)

    def take(self, rows: Array) -> "Samples":
        columns = self.epochs[rows], self.positions[rows], self.picks[rows], self.valid[rows], self.rows[rows]
        return Samples(*columns, self.turn, None if self.groups is None else self.groups[rows])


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
    leaders: tuple[int, ...] = ()  # the first reader of each interleaved source
    quotas: tuple[int, ...] = ()  # the samples that each of those gives to an epoch
    _deals: Recent = field(default_factory=Recent, init=False, compare=False, repr=False)
    _buckets: Recent = field(default_factory=Recent, init=False, compare=False, repr=False)

    @property
    def span(self) -> int:
        """The positions that one full step covers, over all ranks."""
        return self.batch_size * self.ranks

    @cached_property
    def order(self) -> GlobalOrder:
        return Mix(tuple(self.orders[n] for n in self.leaders), self.quotas) if self.quotas else self.orders[0]

    @property
    def ordering(self) -> Ordering:
        """The one that shapes the steps. If it does that at all, all readers that are side by side have it."""
        return (self.order.ordering if self.orders else None) or USUAL

    @cached_property
    def steps(self) -> int:
        """The steps of the first epoch."""
        return self.step_at(0, 0).steps_left

    def steps_in(self, epoch: int) -> int:
        """Packed epochs, and interleaved ones in buckets, can differ in their number of steps."""
        return self.step_at(epoch, 0).steps_left if epoch and self.ordering.deals else self.steps

    def emptiness(self, epoch: int) -> str:
        """Why an epoch has no steps."""
        if not self.ordering.deals:
            return f"dropping leaves nothing: a step takes {self.span} of {self.length} samples"
        return (
            f"dropping leaves nothing of epoch {epoch}: its {self.length} samples fill no whole step on all ranks. "
            "Use smaller batches, or keep the last one"
        )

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

    def deal(self, epoch: int, segments: tuple[Segment, ...]) -> Deal:
        """That of the last segment, given those before it."""
        return self._deals.get_or_make(
            (epoch, segments), lambda: reduce(_resumed, segments[1:], self._first_deal(epoch, segments[0]))
        )

    def sources(self, samples: Samples) -> Array | None:
        """Which of the interleaved sources each sample is from."""
        return (
            self.order.locate(samples.epochs, samples.picks)[0] if self.quotas and isinstance(self.order, Mix) else None
        )

    def lengths(self, samples: Samples) -> Array:
        """Those that a sampler that packs was given."""
        return lengths_of(self.order, int(samples.epochs[0]), samples.picks)

    def indices(self, samples: Samples, reader: int) -> Array:
        """The samples' indices in a reader's data set. If sources are interleaved, they must be of its source."""
        order, epochs = self.orders[reader], samples.epochs
        if isinstance(self.order, Mix):
            return order.indices(*np.divmod(self.order.locate(epochs, samples.picks)[1], order.length))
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

    def stand_ins(self, samples: Samples, attempt: int | Array, room: Array | None = None) -> Samples:
        """The same rows with other data. If `room` is given, a row keeps its data unless something fits."""
        attempts = np.zeros(len(samples), np.int64) + attempt
        if room is None:
            return replace(samples, picks=self._others(samples, attempts))
        rows, tries = np.divmod(np.arange(len(samples) * _CANDIDATES), _CANDIDATES)
        picks = self._others(samples.take(rows), attempts[rows], tries)
        fits = (lengths_of(self.order, int(samples.epochs[0]), picks) <= room[rows]).reshape(len(samples), -1)
        best = picks.reshape(fits.shape)[np.arange(len(samples)), fits.argmax(axis=1)]
        return replace(samples, picks=np.where(fits.any(axis=1), best, samples.picks))

    def _others(self, samples: Samples, attempts: Array, tries: Array | None = None) -> Array:
        """Where they may be any samples, successive attempts go through a permutation, so none is tried twice."""
        key, epoch = random.derive_key("replace", self.seed), int(samples.epochs[0])
        streams = samples.epochs * self.length + samples.positions
        numbers = attempts if tries is None else attempts * _CANDIDATES + tries
        picks = random.permute(key, streams, numbers, self.length)
        if self.ordering.deals and has_buckets(self.order):
            alike = self._by_bucket(epoch)[bucket_of(self.order, epoch, samples.picks[:1]).item()]
            return np.where(numbers < len(alike), alike[random.permute(key, streams, numbers, len(alike))], picks)
        if self.quotas or self.ordering.shards_at_once:
            chances = random.uniform(key, streams, numbers, np.ones(len(samples), np.int64))
            for epoch, run in equal_runs(samples.epochs):
                picks[run] = self.order.near(epoch, samples.picks[run], attempts[run], chances[run])
        return picks

    def _first_deal(self, epoch: int, segment: Segment) -> Deal:
        if packing := self.ordering._packing:
            return Packs.of(self.order, epoch, segment, packing)
        if self.order.reach and not has_buckets(self.order):
            return Runs.of(self.order, epoch, segment, self.repeats_last)
        return Groups(self.order, epoch, list(self._by_bucket(epoch).values()), segment, self.repeats_last)

    def _by_bucket(self, epoch: int) -> dict[float, Array]:
        make = partial(by_bucket, self.order, epoch)
        return self._buckets.get_or_make(epoch, make) if has_buckets(self.order) else make()


def _resumed(deal: Deal, segment: Segment) -> Deal:
    return deal.resumed(segment)


@dataclass(frozen=True)
class Step:
    """One batch on every rank. `position` samples of the epoch are consumed, so it means the same to any rank count."""

    sampler: Sampler
    epoch: int
    position: int
    segments: tuple[Segment, ...] = ()  # if the epoch is dealt out; the last is this step's
    turn: int = field(default=0, compare=False)  # the executor sets it, for streams

    @property
    def steps_left(self) -> int:
        """In the epoch, with this one."""
        if self.segments:
            return self._deal.steps - self._deal.step_at(self.position)
        left, span = max(self._stop - self.position, 0), self.sampler.span
        return left // span if self.sampler.last_batch == "drop" else -(-left // span)

    @property
    def is_empty(self) -> bool:
        """Whether "drop" leaves nothing of the epoch. If epochs differ in their steps, that can befall a later one."""
        return bool(self.segments) and not self._deal.steps

    @property
    def iteration(self) -> int:
        """How many steps of the epoch come before it."""
        return self.sampler.steps_in(self.epoch) - self.steps_left

    @property
    def samples_before(self) -> int:
        """How many samples of the epoch this rank has had, if the epoch is not dealt out."""
        return self._first // self.sampler.ranks

    @property
    def end(self) -> int:
        if self.segments:
            return self._deal.end(self._deal.step_at(self.position))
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
        if self.is_empty:
            return self.sampler.step(self.epoch + 1)
        return self.sampler.step(self.epoch, self.end, self.segments)

    @property
    def run(self) -> range | None:
        """This rank's positions, if it takes turns with the others and has no padding."""
        if self.segments or (end := self.end) > min(self._stop, self.sampler.length):
            return None
        return range(self._first, end, self.sampler.ranks)

    def samples(self) -> Samples:
        sampler = self.sampler
        if self.is_empty:
            raise ValueError(sampler.emptiness(self.epoch))
        if self.segments:
            positions, valid, groups = self._deal.batch(sampler.rank, self._deal.step_at(self.position))
            return replace(self._rows(np.full(len(valid), self.epoch), positions, valid), groups=groups)
        positions = np.arange(self._first, self.end, sampler.ranks)
        epochs = np.full(len(positions), self.epoch)
        if sampler.last_batch == "wrap":
            epochs, positions = epochs + positions // sampler.length, positions % sampler.length
        return self._rows(epochs, positions, positions < min(self._stop, sampler.length))

    def samples_left(self) -> int:
        """How many this rank has yet to take in the epoch, without padding."""
        sampler = self.sampler
        if self.segments:
            return self._deal.samples_left(sampler.rank, self._deal.step_at(self.position))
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
    def _deal(self) -> Deal:
        return self.sampler.deal(self.epoch, self.segments)

    def _rows(self, epochs: Array, positions: Array, valid: Array) -> Samples:
        return Samples(epochs, positions, positions % self.sampler.length, valid, np.arange(len(valid)), self.turn)
