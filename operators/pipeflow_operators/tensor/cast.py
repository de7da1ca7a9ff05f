"""Changing the data type."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Node, Pointwise, Spec, as_node, emit, fits_float32, operator
from pipeflow.families.expression import Convertible, Expression, Operand, expression
from pipeflow.families.expression import cast as cast_term
from pipeflow.types import Array, DataType, as_dtype


@dataclass(frozen=True)
class CastImage(Pointwise, Convertible):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def plan(self, ctx: Context, channels: Array) -> tuple[float, float]:
        return 1, 0

    def as_expression(self, node: Node) -> Expression:
        term = cast_term(Operand(0, node.inputs[0].spec.dtype), self.dtype)
        return Expression(term, (None,), node.specs[0].layout)


@operator(gpu=True)
def cast(data: DataNode, /, *, dtype: DataType, device: DeviceName | None = None, name: str | None = None) -> DataNode:
    """Convert to another type. For integers, values are rounded (halves away from zero) and clamped, never wrapped.

    >>> fn.cast(images, dtype=types.INT8)
    >>> fn.cast(labels, dtype=types.INT64)
    """
    data, target = as_node(data), as_dtype(dtype)
    if data.spec.is_image and fits_float32(data.spec.dtype) and fits_float32(target):
        return emit(CastImage(target), data, device=device, name=name)
    return expression(lambda term: cast_term(term, target), data, device=device, name=name)


@operator(gpu=True)
def cast_like(
    data: DataNode, like: DataNode, /, *, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Convert to the type of another node, as `cast` does. That node is not computed for this.

    >>> fn.cast_like(labels, audio)
    """
    return cast(data, dtype=as_node(like).spec.dtype, device=device, name=name)
