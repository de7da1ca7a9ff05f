"""A batch as operators see it."""

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's binary interface puts an array's pointer right after the object's header


@dataclass(frozen=True, eq=False)
class Ragged:
    """Samples of any shapes in one flat array. Shapes and offsets are on the host even when the data is not."""

    data: Any  # 1-d, NumPy or CuPy
    shapes: Array  # [N, ndim], int64
    offsets: Array  # [N], int64, in elements

    @classmethod
    def packed(cls, data: Any, shapes: Array) -> "Ragged":
        """Samples that follow each other without gaps."""
        return cls(data, shapes, starts(sizes_of(shapes)))

    @classmethod
    def dense(cls, array: Any) -> "Ragged":
        """The rows of an `[N, ...]` array."""
        return _Dense.of(array.ravel(), array.shape)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Any:
        shape, start = self.shapes[index].tolist(), int(self.offsets[index])
        return self.data[start : start + math.prod(shape)].reshape(shape)

    @property
    def sizes(self) -> Array:
        return sizes_of(self.shapes)

    @property
    def addresses(self) -> Array:
        """Where each sample starts, for kernels."""
        return np.asarray(address(self.data) + self.offsets * self.data.itemsize)

    @property
    def is_uniform(self) -> bool:
        return self.shapes.tobytes() == self.shapes[:1].tobytes() * len(self)

    @property
    def is_packed(self) -> bool:
        if not len(sizes := self.sizes):
            return not self.data.size
        ends = sizes.cumsum()
        return bool(self.data.size == ends[-1] and self.offsets.tobytes() == (ends - sizes).tobytes())

    def as_dense(self) -> Any:
        """The `[N, ...]` array of a uniform, packed batch, without a copy."""
        return self.data.reshape(len(self), *self.shapes[0].tolist())

    def padded(self) -> Array:
        """Small host values as one float64 array, with zeros after each sample's end along every axis."""
        result = np.zeros((len(self), *self.shapes.max(axis=0, initial=0).tolist()))
        sample, number = unrolled(self.sizes)
        position = number[:, None] // strides_of(self.shapes)[sample] % self.shapes[sample]
        result[sample, *position.T] = self.data[self.offsets[sample] + number]
        return result

    def take(self, rows: Array) -> "Ragged":
        """Some of the samples, without a copy."""
        return Ragged(self.data, self.shapes[rows], self.offsets[rows])

    def with_data(self, data: Any) -> "Ragged":
        return Ragged(data, self.shapes, self.offsets)


class _Dense(Ragged):
    """Stays a plain array until something asks for its shapes or offsets. A table's columns seldom need them."""

    _shape: tuple[int, ...]
    _plain = False  # an operator that has the shapes or offsets may change them

    @classmethod
    def of(cls, data: Any, shape: tuple[int, ...]) -> "_Dense":
        batch = object.__new__(cls)
        vars(batch).update(data=data, _shape=shape, _plain=True)
        return batch

    @cached_property
    def shapes(self) -> Array:
        vars(self)["_plain"] = False
        return np.array([self._shape[1:]], np.int64).repeat(self._shape[0], axis=0)

    @cached_property
    def offsets(self) -> Array:
        vars(self)["_plain"] = False
        return np.arange(self._shape[0]) * math.prod(self._shape[1:])

    def __len__(self) -> int:
        return self._shape[0] if self._plain else len(self.offsets)

    @property
    def is_uniform(self) -> bool:
        return self._plain or super().is_uniform

    @property
    def is_packed(self) -> bool:
        return self._plain or super().is_packed

    def as_dense(self) -> Any:
        return self.data.reshape(self._shape) if self._plain else super().as_dense()

    def with_data(self, data: Any) -> Ragged:
        return self.of(data, self._shape) if self._plain and data.size == self.data.size else super().with_data(data)


def sizes_of(shapes: Array) -> Array:
    """`shapes.prod(axis=1)`, which is slow to set up and slow along so short an axis."""
    if not shapes.shape[1]:
        return np.ones(len(shapes), np.int64)
    sizes = shapes[:, 0].astype(np.int64)
    for axis in range(1, shapes.shape[1]):
        sizes *= shapes[:, axis]
    return sizes


def starts(sizes: Array) -> Array:
    """Where each piece begins when pieces of these sizes are laid end to end."""
    return np.asarray(sizes.cumsum() - sizes)


def columns(*values: Array) -> Array:
    """`np.stack(values, axis=1)`, in a fraction of its time."""
    return np.array(values).T.copy()


def address(array: Any) -> int:
    """The address of a NumPy or CuPy array's first element."""
    if isinstance(array, np.ndarray):
        return _pointer_at(id(array) + _DATA_FIELD).value  # `array.ctypes.data` takes ten times as long
    return int(array.data.ptr)


def unrolled(counts: Array) -> tuple[Array, Array]:
    """For groups of these sizes laid end to end: each member's group, and its number within that."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - starts(counts)[groups]


def strides_of(shapes: Array) -> Array:
    """The strides, in elements, of contiguous arrays of these shapes."""
    strides = np.empty_like(shapes)
    strides[:, -1:] = 1
    for axis in range(shapes.shape[1] - 1, 0, -1):  # quicker than `cumprod`, for so few axes
        np.multiply(strides[:, axis], shapes[:, axis], out=strides[:, axis - 1])
    return strides
