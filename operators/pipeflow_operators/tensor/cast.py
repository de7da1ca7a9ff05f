"""Changing the data type."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.families.array import ArrayOperator
from pipeflow.families.image import LAYOUTS, Pointwise, fits_float32
from pipeflow.graph.node import DataNode, Spec
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, emit, require_nodes
from pipeflow.kernels.tables import saturated
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array, DataType, as_dtype


@dataclass(frozen=True)
class CastImage(Pointwise):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def plan(self, ctx: Context, channels: Array) -> tuple[float, float]:
        return 1, 0


@dataclass(frozen=True)
class Cast(ArrayOperator):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def compute(self, xp: Any, ctx: Context, batch: Ragged) -> Ragged:
        output = ctx.allocate(batch.shapes, self.dtype)
        output.data[...] = saturated(xp, batch.data, self.dtype)
        return output


@operator(gpu=True)
def cast(data: DataNode, /, *, dtype: DataType, device: Device | None = None, name: str | None = None) -> DataNode:
    """Convert to another type. For integers, values are rounded (halves away from zero) and clamped, never wrapped.

    >>> fn.cast(images, dtype=types.INT8)
    >>> fn.cast(labels, dtype=types.INT64)
    """
    require_nodes(data)
    target = as_dtype(dtype)
    fusible = data.spec.layout in LAYOUTS and fits_float32(data.spec.dtype) and fits_float32(target)
    return emit(CastImage(target) if fusible else Cast(target), data, device=device, name=name)
