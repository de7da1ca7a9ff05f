"""The descriptors that tell the kernels what to do, and the arithmetic on values that both devices share."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.native.intrinsics import from_half, to_half
from pipeflow.native.jit import Row, helper, record
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array

# An image inside a flat array. Offsets and strides count elements.
VIEW = record(offset=np.int64, stride_y=np.int64, stride_x=np.int64, stride_c=np.int64, height=np.int32, width=np.int32)
# Output pixel j is a filtered sum of `taps` source pixels around `origin + j * step`; see filters.py.
AXIS = record(origin=np.int64, step=np.int64, radius=np.int64, filter=np.int32, taps=np.int32)
IMAGE = record(source=VIEW, target=VIEW, y=AXIS, x=AXIS, channels=np.int32)
# One pointwise step on one channel: round and clamp as the previous operator's type would (if low < high), then scale.
STEP = record(low=np.float32, high=np.float32, gain=np.float32, bias=np.float32)

_ALMOST_HALF = np.float32(0.49999997)  # adding 0.5 itself would round the float just below 0.5 up


@dataclass(frozen=True)
class View:
    """A batch of `VIEW`s while they are being planned."""

    offset: Array
    strides: Array  # [N, 2], for y and x
    stride_c: Array | int
    size: Array  # [N, 2]
    channels: Array

    @classmethod
    def of(cls, batch: Ragged, layout: str) -> "View":
        if layout == "CHW":
            size = batch.shapes[:, 1:]
            planar = dense_view(size, size[:, 0] * 0 + 1, size[:, 1])
            return cls(batch.offsets, planar.strides, size[:, 0] * size[:, 1], size, batch.shapes[:, 0])
        size = batch.shapes[:, :2]
        channels = batch.shapes[:, 2] if layout == "HWC" else size[:, 0] * 0 + 1
        return replace(dense_view(size, channels, size[:, 1] * channels), offset=batch.offsets)

    def cropped(self, start: Array, size: Array) -> "View":
        return replace(self, offset=self.offset + (start * self.strides).sum(axis=1), size=size)

    def flipped(self, where: Array) -> "View":
        last = self.cropped(where * (self.size - 1), self.size)
        return replace(last, strides=np.where(where, -self.strides, self.strides))

    def transposed(self, where: Array) -> "View":
        if not where.any():
            return self
        strides, size = (np.where(where[:, None], pair[:, ::-1], pair) for pair in (self.strides, self.size))
        return replace(self, strides=strides, size=size)

    def repeated(self, size: Array) -> "View":
        """The first pixel, everywhere."""
        return replace(self, strides=self.strides * 0, size=size)

    def table(self, source: "View") -> Array:
        """`IMAGE` rows that fill this view from another."""
        table = np.empty(len(self.offset), IMAGE)
        table["channels"] = self.channels
        for rows, view in ((table["source"], source), (table["target"], self)):
            rows["offset"], rows["stride_c"] = view.offset, view.stride_c
            rows["stride_y"], rows["stride_x"] = view.strides.T
            rows["height"], rows["width"] = view.size.T
        return table


def dense_view(size: Array, channels: Array, pitches: Array) -> View:
    """HWC images at offset 0, whose rows are `pitches` elements apart."""
    return View(pitches * 0, np.stack([pitches, channels], axis=1), 1, size, channels)


def storage_type(dtype: np.dtype[Any]) -> type[Any]:
    """The type that kernels see: Numba has no float16 arrays on the CPU."""
    return np.uint16 if dtype == np.float16 else dtype.type


def converters(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Helpers that turn a stored value into float32, and a float32 into the nearest stored value."""
    if dtype == np.float16:
        return from_half, to_half
    if dtype.kind == "f":
        return _as_float, _as_float
    if dtype.itemsize > 2:
        return _as_float, None  # float32 cannot reach every such value
    low, high = np.float32(np.iinfo(dtype).min), np.float32(np.iinfo(dtype).max)

    @helper
    def to_integer(value: np.float32) -> np.int32:
        return np.int32(rounded(value, low, high))

    return _as_float, to_integer


@helper
def _as_float(value: Any) -> np.float32:
    return np.float32(value)


@helper
def rounded(value: Any, low: Any, high: Any) -> Any:
    """Clamp, and round halves away from zero as DALI does. NaN gives `low`."""
    value = min(high, max(low, value))
    return np.float32(np.int32(value + math.copysign(_ALMOST_HALF, value)))


@helper
def stepped(value: Any, step: Row) -> Any:
    return (rounded(value, step.low, step.high) if step.low < step.high else value) * step.gain + step.bias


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
