"""Reading and storing values of any type in kernels, which compute in float32."""

import math
from typing import Any

import numpy as np

from pipeflow.core.dtypes import is_bfloat16
from pipeflow.native.intrinsics import from_half, to_half
from pipeflow.native.jit import helper
from pipeflow.native.maths import _bits, _from_bits, shifted

_ALMOST_HALF = np.float32(0.49999997)  # adding 0.5 itself would round the float just below 0.5 up


def storage_type(dtype: np.dtype[Any]) -> type[Any]:
    """The type that kernels see: Numba has no arrays of 16-bit floats on the CPU."""
    return np.uint16 if dtype == np.float16 or is_bfloat16(dtype) else dtype.type


def converters(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Helpers that turn a stored value into float32, and a float32 into the nearest stored value.

    Integers pass through them unchanged only up to 2**24.
    """
    if dtype == np.float16:
        return from_half, to_half
    if is_bfloat16(dtype):
        return _from_bfloat, _to_bfloat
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
def _from_bfloat(bits: np.uint16) -> Any:
    return _from_bits(np.int32(np.int32(bits) << 16))


@helper
def _to_bfloat(value: np.float32) -> np.uint16:
    """The upper half of the bits, rounded to even. A NaN could round to infinity or to zero."""
    bits = _bits(np.float32(value))
    return np.uint16(shifted(np.int32(bits + 0x7FFF + (shifted(bits, 16) & 1)), 16) if value == value else 0x7FC0)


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
