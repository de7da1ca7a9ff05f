"""Changing the data type."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Extents,
    GridKernel,
    GridOperator,
    ImageOperator,
    Node,
    Pointwise,
    Ragged,
    Row,
    Spec,
    as_node,
    emit,
    fits_float32,
    grid_kernel,
    operator,
    record,
)
from pipeflow.custom.kernels import converters, storage_type
from pipeflow.families.expression import FLOAT, Convertible, Expression, Operand, expression
from pipeflow.families.expression import cast as cast_term
from pipeflow.graph.syntax import implements
from pipeflow.types import Array, DataType, as_dtype

_RUN = record(source=np.uint64, target=np.uint64, height=np.int64, width=np.int64)


@dataclass(frozen=True)
class StoreImage(Pointwise):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def plan(self, ctx: Context, channels: Array) -> tuple[float, float]:
        return 1, 0


@dataclass(frozen=True)
class CastImage(StoreImage, Convertible):
    def as_expression(self, node: Node) -> Expression:
        term = cast_term(Operand(0, node.inputs[0].spec.dtype), self.dtype)
        return Expression(term, (None,), node.specs[0].layout)


@dataclass(frozen=True)
class CastBfloat(GridOperator):
    """From float32 to bfloat16, or back. Expressions do not know that type."""

    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def known_shape(self, node: Node, index: int) -> Extents:
        return node.inputs[0].extents

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_converter(node.inputs[0].spec.dtype, self.dtype)]

    def compute(self, ctx: Context, /, *inputs: Ragged, **arguments: Any) -> Ragged:
        (batch,), rows = inputs, np.ones(ctx.size, _RUN)
        output = ctx.allocate(batch.shapes, self.dtype)
        rows["source"], rows["target"], rows["width"] = batch.offsets, output.offsets, batch.sizes
        _converter(batch.data.dtype, self.dtype).run(ctx, rows[batch.sizes > 0], batch.data, output.data)
        return output


@functools.cache
def _converter(source_type: np.dtype[Any], target_type: np.dtype[Any]) -> GridKernel:
    load, store = converters(source_type)[0], converters(target_type)[1]

    @grid_kernel(_RUN, storage_type(source_type), storage_type(target_type), block=(1, 256))
    def convert(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        target[row.target + np.uint64(x)] = store(load(source[row.source + np.uint64(x)]))

    return convert


@implements("cast")
@operator(gpu=True)
def cast(data: DataNode, /, *, dtype: DataType, device: DeviceName | None = None, name: str | None = None) -> DataNode:
    """Convert to another type. For integers, values are rounded (halves away from zero) and clamped, never wrapped.

    >>> fn.cast(images, dtype=types.INT8)
    >>> fn.cast(labels, dtype=types.INT64)
    """
    data, target = as_node(data), as_dtype(dtype)
    if data.spec.dtype.name == "bfloat16":
        if target == FLOAT:
            return emit(CastBfloat(FLOAT), data, device=device, name=name)
        data, device = cast(data, dtype=FLOAT, device=device), None
    if target.name == "bfloat16":
        if isinstance(data.node.operator, ImageOperator) and fits_float32(data.spec.dtype) and data.spec.is_image:
            return emit(StoreImage(target), data, device=device, name=name)  # which joins the stage before it
        wide = data if data.spec.dtype == FLOAT else cast(data, dtype=FLOAT, device=device)
        return emit(CastBfloat(target), wide, device=device, name=name)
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
