"""Enumerations and constants, under DALI's names and with its values."""

import contextlib
import importlib
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from pipeflow.callbacks import BatchInfo as BatchInfo
from pipeflow.callbacks import SampleInfo as SampleInfo

if TYPE_CHECKING:
    from pipeflow.graph.node import DataNode
    from pipeflow.graph.scalar import ScalarConstant as ScalarConstant

Array: TypeAlias = npt.NDArray[Any]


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


UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FLOAT16, FLOAT, FLOAT64, BOOL = DALIDataType
INTERP_NN, INTERP_LINEAR, INTERP_CUBIC, INTERP_LANCZOS3, INTERP_TRIANGULAR, INTERP_GAUSSIAN = DALIInterpType
RGB, BGR, GRAY, YCbCr, ANY_DATA = DALIImageType

NCHW, NHWC, NFCHW, NFHWC, SAME = "CHW", "HWC", "FCHW", "FHWC", ""
CPU_ONLY_DEVICE_ID = -99999

DataType: TypeAlias = DALIDataType | npt.DTypeLike

_NUMPY_TYPES = [np.dtype(code) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "?")]


def as_dtype(dtype: DataType) -> np.dtype[Any]:
    """The NumPy dtype for one of the constants above, or for anything that NumPy accepts as a dtype."""
    with contextlib.suppress(TypeError):
        result = _NUMPY_TYPES[dtype] if isinstance(dtype, DALIDataType) else np.dtype(dtype)
        if dtype is not None and result in _NUMPY_TYPES:
            return result
    raise TypeError(f"{dtype!r} is not a supported data type; use one such as types.FLOAT16 or numpy.float16")


def to_numpy_type(dtype: DALIDataType) -> type[Any]:
    """The NumPy scalar type for a data type."""
    scalar_type: type[Any] = as_dtype(dtype).type
    return scalar_type


def to_dali_type(dtype: DataType) -> DALIDataType:
    """The data type for a NumPy dtype."""
    return DALIDataType(_NUMPY_TYPES.index(as_dtype(dtype)))


def Constant(
    value: npt.ArrayLike,
    dtype: DataType | None = None,
    shape: int | tuple[int, ...] | list[int] | None = None,
    layout: str | None = None,
    device: str | None = None,
    name: str | None = None,
) -> "DataNode":
    """A node whose every sample is `value`. A plain number gives a `ScalarConstant`.

    Without a `dtype`, floats become float32, Python's integers int32, and 64-bit arrays 32-bit ones if they fit.
    """
    from pipeflow.graph.scalar import ScalarConstant  # the graph is built on this module
    from pipeflow.graph.trace import constant

    if np.isscalar(value) and not (shape is not None or layout or device or name):
        return ScalarConstant(value, dtype)
    return constant(value, dtype=dtype, shape=shape, layout=layout, device=device, name=name)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "ScalarConstant":
            raise AttributeError(f"module 'pipeflow.types' has no attribute {name!r}")
        return importlib.import_module("pipeflow.graph.scalar").ScalarConstant
