"""Enumerations and constants, under DALI's names and with its values."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from pipeflow.core.callbacks import BatchInfo as BatchInfo
from pipeflow.core.callbacks import SampleInfo as SampleInfo
from pipeflow.core.dtypes import CPU_ONLY_DEVICE_ID as CPU_ONLY_DEVICE_ID
from pipeflow.core.dtypes import Array as Array
from pipeflow.core.dtypes import DALIDataType as DALIDataType
from pipeflow.core.dtypes import DALIImageType as DALIImageType
from pipeflow.core.dtypes import DALIInterpType as DALIInterpType
from pipeflow.core.dtypes import DataType as DataType
from pipeflow.core.dtypes import as_dtype as as_dtype
from pipeflow.core.dtypes import to_dali_type as to_dali_type
from pipeflow.core.dtypes import to_numpy_type as to_numpy_type
from pipeflow.graph.node import DataNode
from pipeflow.graph.scalar import ScalarConstant as ScalarConstant
from pipeflow.graph.trace import constant

UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FLOAT16, FLOAT, FLOAT64, BOOL, BFLOAT16 = DALIDataType
INTERP_NN, INTERP_LINEAR, INTERP_CUBIC, INTERP_LANCZOS3, INTERP_TRIANGULAR, INTERP_GAUSSIAN = DALIInterpType
RGB, BGR, GRAY, YCbCr, ANY_DATA = DALIImageType

NCHW, NHWC, NFCHW, NFHWC, SAME = "CHW", "HWC", "FCHW", "FHWC", ""


def Constant(
    value: npt.ArrayLike | bytearray,
    dtype: DataType | None = None,
    shape: int | Sequence[int] | None = None,
    layout: str | None = None,
    device: str | None = None,
    name: str | None = None,
) -> DataNode:
    """A node whose every sample is `value`. A plain number gives a `ScalarConstant`, and bytes or text give uint8.

    Without a `dtype`, floats become float32, Python's integers int32, and 64-bit arrays 32-bit ones if they fit.
    """
    if (
        np.isscalar(value)
        and not isinstance(value, str | bytes)
        and not (shape is not None or layout or device or name)
    ):
        return ScalarConstant(value, dtype)
    return constant(value, dtype=dtype, shape=shape, layout=layout, device=device, name=name)
