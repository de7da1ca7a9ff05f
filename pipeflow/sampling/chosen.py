"""Samplers that choose an epoch's samples: from a list, by weight or by class."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import starts
from pipeflow.errors import DatasetError
from pipeflow.sampling.fields import keep_array, keep_count, one_for_each
from pipeflow.sampling.order import Draws, Listing, Ordering
from pipeflow.sampling.tables import equal_runs, narrowed, stable_order, tabulated

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset

_POSITIONS_AT_ONCE = 1 << 12


@dataclass(frozen=True, eq=False)
class Indices(Ordering):
    """The listed samples, in this order unless the reader shuffles. An index may appear more than once."""

    indices: ArrayLike

    def __post_init__(self) -> None:
        keep_array(self, "indices", "iu", np.int64)

    def bound(self, dataset: "Dataset") -> Self:
        indices = np.asarray(self.indices)
        if len(outside := indices[(indices < 0) | (indices >= len(dataset))]):
            raise DatasetError(f"the sampler names sample {outside[0]}, but the data set has 0 to {len(dataset) - 1}")
        return self

    def length(self, size: int) -> int:
        return np.size(self.indices)

    def _listing(self, size: int, draws: Draws) -> Listing:
        return Listing(lambda positions: np.asarray(self.indices)[draws.usual_order_at(positions, self.length(size))])


@dataclass(frozen=True, eq=False)
class Weighted(Ordering):
    """Samples drawn in proportion to their weights, anew each epoch.

    Args:
        weights: One for each sample. They need not sum to 1.
        num_samples: The epoch's length over all ranks. By default, that of the data set.
        replacement: Whether a sample may be drawn more than once in an epoch.
    """

    weights: ArrayLike
    num_samples: int | None = None
    replacement: bool = True

    def __post_init__(self) -> None:
        weights = keep_array(self, "weights", "biuf", np.float64)
        keep_count(self, "num_samples")
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
            raise ValueError("weights must be finite and not negative, and one must be positive")
        if not self.replacement and (wanted := self.length(len(weights))) > np.count_nonzero(weights):
            raise ValueError(f"{wanted} samples cannot be drawn from {np.count_nonzero(weights)} without replacement")

    def bound(self, dataset: "Dataset") -> Self:
        one_for_each("weights", self.weights, dataset)
        return self

    def length(self, size: int) -> int:
        return self.num_samples or size

    def _listing(self, size: int, draws: Draws) -> Listing:
        weights = np.asarray(self.weights)
        if self.replacement:
            totals = self._totals
            return Listing(lambda positions: totals.searchsorted(draws.uniform_at(positions) * totals[-1], "right"))
        # The order in which exponential clocks with these rates ring is that of drawing one by one.
        with np.errstate(divide="ignore"):
            times = tabulated(lambda at: np.log(-np.log1p(-draws.uniform_at(at))) - np.log(weights[at]), size)
        return Listing(narrowed(stable_order(times)[: self.length(size)], size).take)

    @cached_property
    def _totals(self) -> Array:
        shares = np.asarray(self.weights) / np.max(self.weights)
        return np.asarray(shares.cumsum(out=shares))


@dataclass(frozen=True, eq=False)
class ClassBalanced(Ordering):
    """Every class equally often. A class repeats a sample only once it has used all of its others.

    Args:
        labels: Each sample's class, as a number or a string. By default, the reader's labels.
        num_samples: The epoch's length over all ranks. By default, that of the data set.
    """

    labels: ArrayLike | None = None
    num_samples: int | None = None

    def __post_init__(self) -> None:
        if self.labels is not None:
            labels = keep_array(self, "labels", "biufSU", None)
            object.__setattr__(self, "labels", _numbered(labels))
        keep_count(self, "num_samples")

    def bound(self, dataset: "Dataset") -> Self:
        labels = dataset.labels if self.labels is None else self.labels
        labels = one_for_each("labels", labels, dataset)
        return replace(self, labels=labels) if self.labels is None else self

    def length(self, size: int) -> int:
        return self.num_samples or size

    def _listing(self, size: int, draws: Draws) -> Listing:
        counts = np.bincount(labels := np.asarray(self.labels))
        labels, classes, firsts = narrowed(labels, len(counts)), len(counts), starts(counts)
        shuffled = tabulated(lambda positions: narrowed(draws.permutation_at(positions, size), size), size)
        members = shuffled[labels[shuffled].argsort(kind="stable")]

        @lru_cache(2)
        def turns(first: int, last: int) -> Array:
            """The order of the classes in these rounds, in each of which every class has one turn."""
            chances = draws.uniform_at(np.arange(first * classes, (last + 1) * classes))
            return chances.reshape(-1, classes).argsort(kind="stable")

        def indices(positions: Array) -> Array:
            (rounds, places), chosen = np.divmod(positions, classes), np.empty_like(positions)
            for _, run in equal_runs(rounds * classes // _POSITIONS_AT_ONCE):
                first = rounds[run].min()
                chosen[run] = turns(first, rounds[run].max())[rounds[run] - first, places[run]]
            return np.asarray(members[firsts[chosen] + rounds % counts[chosen]], np.int64)

        return Listing(indices)


def _numbered(labels: Array) -> Array:
    """Each label's place among the different ones, in ascending order."""
    if labels.dtype.kind == "i" and 0 <= labels.min() <= labels.max() <= len(labels):  # which need no sorting
        return np.asarray(((np.bincount(labels) > 0).cumsum() - 1)[labels])
    return np.unique(labels).searchsorted(labels)
