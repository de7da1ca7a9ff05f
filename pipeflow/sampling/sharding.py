"""Sharing an epoch out among steps and ranks, for the orderings under which ranks do not simply take turns.

The result depends on the batch size and the number of ranks. So after resuming with others, the samples that are left
are assigned anew. They keep their positions in the global order, and with them their random draws.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.sampling.order import Ordering

# "wrap" is `Pipeline.run`'s endless stream, in which a batch may span two epochs.
LastBatch: TypeAlias = Literal["partial", "drop", "pad", "wrap"]


@dataclass(frozen=True)
class Segment:
    """The steps of an epoch from `start` on, for as long as they have this shape."""

    start: int
    batch_size: int
    ranks: int
    last_batch: LastBatch

    def step_sizes(self, count: int) -> Array:
        """How `count` samples are cut into steps."""
        span = self.batch_size * self.ranks
        sizes, tail = np.full(count // span, span), count % span
        if not tail or self.last_batch == "drop":
            return sizes
        if self.last_batch == "partial" and len(sizes) and tail < self.ranks and self.batch_size > 1:
            sizes[-1] -= self.ranks  # so that the last step has a sample for every rank
            tail += self.ranks
        return np.append(sizes, tail)


@dataclass(frozen=True)
class Assignment:
    """The rest of an epoch in the order in which it is consumed. What is dropped comes last."""

    start: int
    positions: Array
    owners: Array  # the rank of each
    ends: Array  # how much of the epoch is consumed after each step

    def steps_from(self, consumed: int) -> int:
        return len(self.ends) - int(self.ends.searchsorted(consumed, "right"))


def assign_epoch(ordering: Ordering, table: Array, segments: tuple[Segment, ...]) -> Assignment:
    """The assignment of the last segment, given those before it."""
    assignment = _assign(ordering, table, np.arange(len(table)), segments[0])
    for segment in segments[1:]:
        assignment = _assign(
            ordering, table, np.sort(assignment.positions[segment.start - assignment.start :]), segment
        )
    return assignment


def _assign(ordering: Ordering, table: Array, left: Array, segment: Segment) -> Assignment:
    buckets, parts = ordering.buckets(table[left]), []
    for members in [left] if buckets is None else [left[buckets == bucket] for bucket in np.unique(buckets)]:
        sizes = segment.step_sizes(len(members))
        # A step takes its place where its middle sample stands in the global order, which interleaves the buckets.
        places = np.append(members[sizes.cumsum() - 1 - sizes // 2], len(table))
        turns, owners = _turns(ordering.shard_keys(table[members]), len(members), segment.ranks)
        parts.append((members[turns], owners, places.repeat(np.append(sizes, len(members) - sizes.sum()))))
    positions, owners, places = map(np.concatenate, zip(*parts, strict=True))
    consumed = places.argsort(kind="stable")
    _, sizes = np.unique(places[places < len(table)], return_counts=True)
    return Assignment(segment.start, positions[consumed], owners[consumed], segment.start + sizes.cumsum())


def _turns(keys: Array | None, count: int, ranks: int) -> tuple[Array, Array]:
    """An arrangement of `count` samples in rounds of one for each rank, and the rank that each place goes to."""
    if keys is None:
        return np.arange(count), np.arange(count) % ranks
    bounds = np.arange(ranks + 1) * count // ranks
    shards = np.arange(ranks).repeat(np.diff(bounds))
    owners, rounds = np.empty((2, count), np.int64)
    owners[keys.argsort(kind="stable")] = shards
    rounds[owners.argsort(kind="stable")] = np.arange(count) - bounds[shards]
    turns = (rounds * ranks + owners).argsort()
    return turns, owners[turns]
