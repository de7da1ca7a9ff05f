"""The descriptors that tell the kernels what to do, and the arithmetic on values that both devices share."""

import math
from typing import Any, NamedTuple

import numpy as np

from pipeflow.native.intrinsics import from_half, to_half
from pipeflow.native.jit import Row, helper, record
from pipeflow.runtime.ragged import Ragged, columns
from pipeflow.types import Array

# An image inside a flat array. Offsets and strides count elements.
VIEW = record(offset=np.int64, stride_y=np.int64, stride_x=np.int64, stride_c=np.int64, height=np.int32, width=np.int32)
# Output pixel j is a filtered sum of `taps` source pixels around `origin + j * step`; see filters.py.
AXIS = record(origin=np.int64, step=np.int64, radius=np.int64, filter=np.int32, taps=np.int32)
# Of the `channels` that are read and worked on, the first `stored` are written.
IMAGE = record(source=VIEW, target=VIEW, y=AXIS, x=AXIS, channels=np.int32, stored=np.int32)

_ALMOST_HALF = np.float32(0.49999997)  # adding 0.5 itself would round the float just below 0.5 up


class View(NamedTuple):
    """A batch of `VIEW`s while they are being planned."""

    offset: Array
    strides: Array  # [N, 2], for y and x
    stride_c: Array | int
    size: Array  # [N, 2]
    channels: Array

    @classmethod
    def of(cls, batch: Ragged, layout: str, **indices: Array) -> "View":
        """One image of each sample: the one at these indices along its other axes."""
        extents, strides, stride = dict(zip(layout, batch.shapes.T, strict=True)), {}, np.ones(len(batch), np.int64)
        channels = extents.get("C", stride)
        for axis in reversed(layout):
            strides[axis], stride = stride, stride * extents[axis]
        offset = batch.offsets + sum(index * strides[axis] for axis, index in indices.items() if axis in layout)
        size, steps = (columns(values["H"], values["W"]) for values in (extents, strides))
        return cls(offset, steps, strides.get("C", 1), size, channels)

    def cropped(self, start: Array, size: Array) -> "View":
        return self._replace(offset=self.offset + (start * self.strides).sum(axis=1), size=size)

    def flipped(self, where: Array) -> "View":
        last = self.cropped(where * (self.size - 1), self.size)
        return last._replace(strides=np.where(where, -self.strides, self.strides))

    def transposed(self, where: Array) -> "View":
        if not where.any():
            return self
        strides, size = (np.where(where[:, None], pair[:, ::-1], pair) for pair in (self.strides, self.size))
        return self._replace(strides=strides, size=size)

    def repeated(self, size: Array) -> "View":
        """The first pixel, everywhere."""
        return self._replace(strides=self.strides * 0, size=size)

    def table(self, source: "View") -> Array:
        """`IMAGE` rows that fill this view from another."""
        table = np.empty(len(self.offset), IMAGE)
        table["channels"] = table["stored"] = self.channels
        for rows, view in ((table["source"], source), (table["target"], self)):
            rows["offset"], rows["stride_c"] = view.offset, view.stride_c
            rows["stride_y"], rows["stride_x"] = view.strides.T
            rows["height"], rows["width"] = view.size.T
        return table


def dense_view(size: Array, channels: Array, pitches: Array) -> View:
    """HWC images at offset 0, whose rows are `pitches` elements apart."""
    return View(pitches * 0, columns(pitches, channels), 1, size, channels)


def storage_type(dtype: np.dtype[Any]) -> type[Any]:
    """The type that kernels see: Numba has no float16 arrays on the CPU."""
    return np.uint16 if dtype == np.float16 else dtype.type


def converters(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Helpers that turn a stored value into float32, and a float32 into the nearest stored value.

    Integers pass through them unchanged only up to 2**24.
    """
    if dtype == np.float16:
        return from_half, to_half
    if dtype.kind == "f":
        return _as_float, _as_float
    if dtype.kind == "b":
        return _as_float, _as_bool
    low, high = np.float32(max(np.iinfo(dtype).min, -(2**31))), np.float32(min(np.iinfo(dtype).max, 2**31 - 128))

    @helper
    def to_integer(value: np.float32) -> np.int32:
        value = min(high, max(low, value))
        return np.int32(value + (_ALMOST_HALF if low == 0 else math.copysign(_ALMOST_HALF, value)))

    return _as_float, to_integer


@helper
def _as_float(value: Any) -> np.float32:
    return np.float32(value)


@helper
def _as_bool(value: np.float32) -> Any:
    return value >= np.float32(0.5)


@helper
def rounded(value: Any, low: Any, high: Any) -> Any:
    """Clamp, and round halves away from zero as DALI does. NaN gives `low`."""
    value = min(high, max(low, value))
    return np.float32(np.int32(value + math.copysign(_ALMOST_HALF, value)))


@helper
def rounded_unsigned(value: Any, high: Any) -> Any:
    """`rounded` for a `low` of 0, in fewer instructions."""
    return np.trunc(min(high, max(np.float32(0), value)) + _ALMOST_HALF)


@helper
def span(view: Row, channels: int) -> Any:
    """How many elements there are up to a view's last."""
    reach = max(view.stride_y, 0) * (view.height - 1) + max(view.stride_x, 0) * (view.width - 1)
    return view.offset + reach + view.stride_c * (channels - 1) + 1


def saturated(xp: Any, values: Any, dtype: np.dtype[Any]) -> Any:
    """An array in another type, rounded and clamped like `rounded`, for any pair of types. `xp` is NumPy or CuPy."""
    if dtype.kind == "f" or values.dtype.kind == "b":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    if values.dtype.kind != "f":
        if dtype.kind == "b":
            return values != 0
        have, want = np.iinfo(values.dtype), np.iinfo(dtype)
        low, high = max(have.min, want.min), min(have.max, want.max)
        return xp.clip(values, values.dtype.type(low), values.dtype.type(high)).astype(dtype)
    values = values.astype(np.float64)
    values = xp.trunc(values + xp.copysign(np.nextafter(0.5, 0), values))
    if dtype.kind == "b":
        return values != 0
    limits = np.iinfo(dtype)
    # The largest 64-bit integers are no float64, so they are put in afterwards.
    over = values >= float(limits.max)
    result = xp.where(over, 0.0, xp.fmax(values, float(limits.min))).astype(dtype)
    return xp.where(over, dtype.type(limits.max), result)
