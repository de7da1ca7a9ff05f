"""Changing the data type."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.families import functions
from pipeflow.families.elementwise import Convertible, Expression
from pipeflow.families.image import LAYOUTS, Pointwise, fits_float32
from pipeflow.graph.node import DataNode, Node, Spec
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, as_node, emit
from pipeflow.native.lowering import Operand
from pipeflow.runtime.context import Context
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.tensor.arithmetic import expression


@dataclass(frozen=True)
class CastImage(Pointwise, Convertible):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def plan(self, ctx: Context, channels: Array) -> tuple[float, float]:
        return 1, 0

    def as_expression(self, node: Node) -> Expression:
        term = functions.cast(Operand(0, node.inputs[0].spec.dtype), self.dtype)
        return Expression(term, (None,), node.specs[0].layout)


@operator(gpu=True)
def cast(data: DataNode, /, *, dtype: DataType, device: Device | None = None, name: str | None = None) -> DataNode:
    """Convert to another type. For integers, values are rounded (halves away from zero) and clamped, never wrapped.

    >>> fn.cast(images, dtype=types.INT8)
    >>> fn.cast(labels, dtype=types.INT64)
    """
    data, target = as_node(data), as_dtype(dtype)
    if data.spec.layout in LAYOUTS and fits_float32(data.spec.dtype) and fits_float32(target):
        return emit(CastImage(target), data, device=device, name=name)
    return expression(lambda term: functions.cast(term, target), data, device=device, name=name)


@operator(gpu=True)
def cast_like(data: DataNode, like: DataNode, /, *, device: Device | None = None, name: str | None = None) -> DataNode:
    """Convert to the type of another node, as `cast` does. That node is not computed for this.

    >>> fn.cast_like(labels, audio)
    """
    return cast(data, dtype=as_node(like).spec.dtype, device=device, name=name)
