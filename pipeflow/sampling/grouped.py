"""Samplers that decide which samples share a step or a rank."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeflow.core.dtypes import Array
from pipeflow.sampling.fields import keep_array, keep_count, one_for_each
from pipeflow.sampling.order import Ordering

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset


@dataclass(frozen=True, eq=False)
class Buckets(Ordering):
    """Every sample once, in steps whose samples have similar keys on all ranks. Each bucket has its own last batch.

    Args:
        keys: A number for each sample, such as its length. By default, what the reader offers: aspect ratios or
            durations. Whole numbers may be ids, so if there are enough buckets, each gets its own.
        boundaries: Where buckets meet, in ascending order. A key on a boundary belongs to the bucket above.
        num_buckets: Instead of `boundaries`: how many buckets of about equal size to make. The default is 8, with a
            warning if that puts different whole numbers together.
    """

    deals: ClassVar = True

    keys: ArrayLike | None = None
    _: KW_ONLY
    boundaries: ArrayLike | None = None
    num_buckets: int | None = None

    def __post_init__(self) -> None:
        keep_count(self, "num_buckets")
        dtype: Any = np.float64
        if self.keys is not None:
            keys = keep_array(self, "keys", "biuf", None)
            if np.isnan(keys).any():
                raise ValueError("keys must not be NaN")
            if keys.dtype.kind != "f" and abs(floats := keys.astype(dtype)).max() >= 2**53:
                merges = len(np.unique(floats)) < len(np.unique(keys))
                dtype = keys.dtype if merges else dtype
            keep_array(self, "keys", "biuf", dtype)
        if self.boundaries is not None:
            if self.num_buckets is not None:
                raise ValueError("give boundaries or num_buckets, not both")
            whole = np.asarray(self.boundaries).dtype.kind in "iu"
            limits = keep_array(self, "boundaries", "iuf", dtype if whole else np.float64)
            if np.isnan(limits).any() or (limits[1:] < limits[:-1]).any():
                raise ValueError("boundaries must be in ascending order")

    def bound(self, dataset: "Dataset") -> Self:
        keys = one_for_each("keys", dataset.bucket_keys if self.keys is None else self.keys, dataset)
        if self.boundaries is not None:
            return replace(self, keys=keys)
        count = self.num_buckets or 8
        quantiles = np.sort(keys)[np.arange(count) * len(keys) // count]
        by_quantiles = replace(self, keys=keys, boundaries=quantiles, num_buckets=None)
        if self.keys is not None and (keys % 1 == 0).all():
            ids = np.unique(keys)
            if len(ids) > count and self.num_buckets is None:
                warnings.warn(
                    f"Buckets puts {len(ids):,} different keys into {count} ranges, so a batch may mix them. If they "
                    f"are ids, give num_buckets={len(ids)}. If they are sizes, num_buckets={count} silences this",
                    stacklevel=1,
                )
            # Quantiles that already tell them apart stay, because saved states name the boundaries.
            elif len(np.unique(quantiles.searchsorted(ids, "right"))) < len(ids) <= count:
                by_ids = replace(by_quantiles, boundaries=ids)
                object.__setattr__(by_ids, "_former", by_quantiles)
                return by_ids
        return by_quantiles

    def buckets(self, indices: Array) -> Array:
        return np.asarray(self.boundaries).searchsorted(np.asarray(self.keys)[indices], "right")


@dataclass(frozen=True, eq=False)
class ContiguousShards(Ordering):
    """Rank r of W keeps the samples from r*N//W up to (r+1)*N//W. A reader that shuffles does so within them."""

    deals: ClassVar = True

    def shard_keys(self, indices: Array) -> Array:
        return indices

    def scatters(self, shuffle: bool) -> bool:
        return shuffle
