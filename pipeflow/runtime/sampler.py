"""The one place that does epoch arithmetic: order, shards, the last batch and the position."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from pipeflow.runtime import random
from pipeflow.types import Array

# "wrap" is `Pipeline.run`'s endless stream, in which a batch may span two epochs.
LastBatch: TypeAlias = Literal["partial", "drop", "pad", "wrap"]


@dataclass(frozen=True)
class Order:
    """The global order of one reader's samples."""

    shuffle: bool
    seed: int

    def indices(self, epochs: Array, positions: Array, length: int) -> Array:
        if not self.shuffle:
            return positions % length
        return random.permute(random.derive_key("order", self.seed), epochs, positions, length)


@dataclass(frozen=True)
class Samples:
    """The rows of a batch."""

    epochs: Array
    positions: Array  # in the global order; they key the random draws
    picks: Array  # the positions whose data is read, which differ for a replacement
    valid: Array  # False for padding

    def __len__(self) -> int:
        return len(self.epochs)

    def take(self, rows: Array) -> "Samples":
        return Samples(self.epochs[rows], self.positions[rows], self.picks[rows], self.valid[rows])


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

    @property
    def span(self) -> int:
        """The positions that one full step covers, over all ranks."""
        return self.batch_size * self.ranks

    def steps_from(self, position: int) -> int:
        left = self.length - position
        return left // self.span if self.last_batch == "drop" else -(-left // self.span)

    def step(self, epoch: int, position: int = 0) -> "Step":
        """The step that starts at `position`, or the next epoch's first if nothing is left there."""
        if self.last_batch != "wrap" and self.steps_from(position) <= 0:
            return Step(self, epoch + 1, 0)
        return Step(self, epoch, position)

    def stand_ins(self, samples: Samples, attempt: int) -> Samples:
        """The same rows with other data. Successive attempts go through a permutation, so none is tried twice."""
        key = random.derive_key("replace", self.seed)
        streams = samples.epochs * self.length + samples.positions
        return replace(samples, picks=random.permute(key, streams, np.full(len(samples), attempt), self.length))


@dataclass(frozen=True)
class Step:
    """One batch on every rank. All positions before `position` are consumed, so it means the same to any rank count."""

    sampler: Sampler
    epoch: int
    position: int

    @property
    def end(self) -> int:
        sampler = self.sampler
        end = self.position + sampler.span
        if sampler.last_batch != "partial":
            return end
        if 0 < sampler.length - end < sampler.ranks and sampler.batch_size > 1:
            return end - sampler.ranks  # give some up, so that the last step has a sample for every rank
        # If there are still too few, run past the end: those positions are padding.
        return max(min(end, sampler.length), self.position + sampler.ranks)

    @property
    def next(self) -> "Step":
        return self.sampler.step(self.epoch, self.end)

    def samples(self) -> Samples:
        sampler = self.sampler
        first = self.position + (sampler.rank - self.position) % sampler.ranks
        positions = np.arange(first, self.end, sampler.ranks)
        epochs = np.full(len(positions), self.epoch)
        if sampler.last_batch == "wrap":
            epochs, positions = epochs + positions // sampler.length, positions % sampler.length
        return Samples(epochs, positions, positions % sampler.length, positions < sampler.length)
