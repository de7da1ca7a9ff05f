"""Data types and enumerations. Users find them in `pipeflow.types`."""

import contextlib
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

# Not npt.NDArray: from NumPy 2.5 that is an opaque alias, which would turn off the checks of arguments' kinds.
Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]


class DALIDataType(IntEnum):
    UINT8 = 0
    UINT16 = 1
    UINT32 = 2
    UINT64 = 3
    INT8 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    FLOAT16 = 8
    FLOAT = 9
    FLOAT64 = 10
    BOOL = 11
    BFLOAT16 = 12


class DALIInterpType(IntEnum):
    INTERP_NN = 0
    INTERP_LINEAR = 1
    INTERP_CUBIC = 2
    INTERP_LANCZOS3 = 3
    INTERP_TRIANGULAR = 4
    INTERP_GAUSSIAN = 5


class DALIImageType(IntEnum):
    RGB = 0
    BGR = 1
    GRAY = 2
    YCbCr = 3
    ANY_DATA = 4


CPU_ONLY_DEVICE_ID = -99999

DataType: TypeAlias = DALIDataType | npt.DTypeLike

_NUMPY_TYPES = [*map(np.dtype, ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "?"))]


def bfloat16() -> np.dtype[Any]:
    """Its `kind` is not "f"; see graph/bfloat.py. The library that defines it can take a second to import."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def names_bfloat16(dtype: object) -> bool:
    """Whether a `dtype` argument is one of the spellings of bfloat16."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return dtype is DALIDataType.BFLOAT16 or name in ("bfloat16", "torch.bfloat16")


def as_dtype(dtype: DataType) -> np.dtype[Any]:
    """The NumPy dtype for one of the constants above, for a dtype of torch, or for anything that NumPy accepts."""
    if isinstance(dtype, np.dtype) and dtype in _NUMPY_TYPES:  # `str` of one is slow
        return dtype
    if names_bfloat16(dtype):
        return bfloat16()
    with contextlib.suppress(TypeError):
        named: Any = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        result = _NUMPY_TYPES[dtype] if isinstance(dtype, DALIDataType) else np.dtype(named)
        if dtype is not None and result in _NUMPY_TYPES:
            return result
    raise TypeError(f"{dtype!r} is not a supported data type; use one such as types.FLOAT16 or numpy.float16")


def to_numpy_type(dtype: DALIDataType) -> type[Any]:
    """The NumPy scalar type for a data type."""
    scalar_type: type[Any] = as_dtype(dtype).type
    return scalar_type


def to_dali_type(dtype: DataType) -> DALIDataType:
    """The data type for a NumPy dtype."""
    dtype = as_dtype(dtype)
    return DALIDataType.BFLOAT16 if is_bfloat16(dtype) else DALIDataType(_NUMPY_TYPES.index(dtype))


def fits_float32(dtype: np.dtype[Any]) -> bool:
    """Whether the kernels, which compute in float32, hold every value of a type exactly."""
    return dtype.kind in "iuf" and np.can_cast(dtype, np.float32)


def saturated(xp: Any, values: Any, dtype: np.dtype[Any]) -> Any:
    """An array in another type, clamped, and with halves rounded away from zero. `xp` is NumPy or CuPy."""
    if is_bfloat16(values.dtype):
        values = values.astype(np.float32)
    if dtype.kind == "f" or is_bfloat16(dtype) or values.dtype.kind == "b":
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
