"""Checking a sampler's arguments, and keeping them in the form that its fingerprint has."""

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pipeflow.core.dtypes import Array
from pipeflow.errors import DatasetError
from pipeflow.sampling.order import Ordering

if TYPE_CHECKING:
    from pipeflow.runtime.source import Dataset


def keep_array(sampler: Ordering, name: str, kinds: str, dtype: Any) -> Array:
    """Make a field an array of its own, so that what the caller changes later cannot change the order."""
    array = np.asarray(getattr(sampler, name))
    array = np.asarray(array.tolist()) if array.dtype == object else array  # as a table's column of strings is
    array = array[:, 0] if array.shape[1:] == (1,) else array  # as `scan` gives shapes and labels
    if array.ndim != 1 or not array.size or array.dtype.kind not in kinds:
        what = "numbers" if "f" in kinds else "integers"
        hint = ". For a mask, give np.flatnonzero(mask)" if name == "indices" else ""
        given = f"{array.dtype} of shape {array.shape}"
        raise ValueError(f"{name} must be a flat list of one or more {what}, not {given}{hint}")
    object.__setattr__(sampler, name, array := np.array(array, dtype))
    return array


def keep_count(sampler: Ordering, name: str, *, required: bool = False) -> None:
    if (value := getattr(sampler, name)) is not None or required:
        if not hasattr(value, "__index__") or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
        object.__setattr__(sampler, name, operator.index(value))


def one_for_each(name: str, values: ArrayLike | None, dataset: "Dataset") -> Array:
    if values is None:
        raise DatasetError(f"this reader does not know its samples' {name}: give the sampler {name}=")
    if np.size(values) != len(dataset):
        raise DatasetError(f"the sampler has {np.size(values)} {name}, but the data set has {len(dataset)} samples")
    return np.ravel(values)
