"""Arrays that are made, not read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Extents,
    Node,
    Numbers,
    PerSample,
    Ragged,
    Spec,
    Strided,
    add_node,
    as_node,
    operator,
)
from pipeflow.families.expression import broadcast_extents
from pipeflow.types import Array, DataType
from pipeflow_operators.tensor.axes import Integers, checked_layout, integers, length_of, require_sensible, whole_rows
from pipeflow_operators.tensor.cast import cast


@dataclass(frozen=True)
class Broadcast(CopyOperator):
    """To the argument `shape`, or to a second input's. Both inputs may be on the host even if the node is not."""

    ndim: int
    layout: str

    def infer(self, *inputs: Spec) -> Spec:
        if inputs[0].ndim > self.ndim:
            raise ValueError(f"a fill value of {inputs[0].ndim} axes does not fit an array of {self.ndim}")
        return Spec(inputs[0].dtype, self.ndim, checked_layout(self.layout, self.ndim))

    def known_shape(self, node: Node, index: int) -> Extents | None:
        shape = node.arguments.get("shape")
        if isinstance(shape, DataNode):
            return None
        extents = node.inputs[1].extents if shape is None else tuple(shape.ravel().tolist())
        broadcast_extents([extents, node.inputs[0].extents])
        return extents

    def run_cpu(self, ctx: Context, value: Ragged, *like: Ragged, shape: Array | None = None) -> Ragged:
        shapes = like[0].shapes if shape is None else whole_rows(ctx, "shape", shape, self.ndim)
        require_sensible(ctx, shapes)
        if not value.shapes.size:  # one long run is the cheapest to plan
            filled = ctx.gather(Strided.of(value).broadcast(shapes.prod(axis=1, keepdims=True)))
            return Ragged(filled.data, shapes, filled.offsets)
        fits = (value.shapes == 1) | (value.shapes == shapes[:, self.ndim - value.shapes.shape[1] :])
        ctx.require(fits, lambda i: f"a fill value of shape {value.shapes[i]} does not fit {shapes[i]}")
        return ctx.gather(Strided.of(value).broadcast(shapes))


def _filled(
    primitive: Broadcast, value: DataNode, *like: DataNode, device: DeviceName | None, **options: Any
) -> DataNode:
    place = device or ("gpu" if any(node.device == "gpu" for node in (value, *like)) else "cpu")
    return add_node(primitive, (value.to(place), *like), place, **options)[0]


@operator(gpu=True)
def full(
    fill_value: PerSample[Numbers],
    /,
    *,
    shape: PerSample[Integers] | None = None,
    layout: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """An array in which a value, or a smaller array, is repeated. It has that value's type.

    >>> fn.full(labels, shape=(2, 3), layout="HW")

    Args:
        shape: Each sample's shape. By default the value's own.
    """
    value = as_node(fill_value)
    if shape is None:
        return _filled(Broadcast(value.spec.ndim, layout or ""), value, value, device=device, name=name)
    if not isinstance(shape, DataNode) and min(integers("shape", shape), default=0) < 0:
        raise ValueError(f"shape cannot be negative, as {shape} is")
    primitive = Broadcast(length_of("shape", shape, layout), layout or "")
    return _filled(primitive, value, shape=shape, device=device, name=name)


@operator(gpu=True)
def full_like(
    like: DataNode, fill_value: PerSample[Numbers], /, *, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """An array with another's shape, type and layout, in which a value or a smaller array is repeated.

    >>> fn.full_like(images, np.uint8([1, 2, 3]))
    """
    like = as_node(like)
    spec = like.spec
    if isinstance(fill_value, DataNode):
        value = fill_value if fill_value.spec.dtype == spec.dtype else cast(fill_value, dtype=spec.dtype)
    else:
        value = types.Constant(fill_value, dtype=spec.dtype)
    return _filled(Broadcast(spec.ndim, spec.layout), value, like, device=device, name=name)


def _like(number: int, like: DataNode, dtype: DataType | None, **options: Any) -> DataNode:
    spec = as_node(like).spec
    value = types.Constant(number, dtype=spec.dtype if dtype is None else dtype)
    return _filled(Broadcast(spec.ndim, spec.layout), value, as_node(like), **options)


@operator(gpu=True)
def zeros(
    *,
    shape: PerSample[Integers] | None = None,
    dtype: DataType = types.INT32,
    layout: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """An array of zeros, by default a scalar.

    >>> fn.zeros(shape=(2, 3), dtype=types.FLOAT, device=device)
    """
    return full(types.Constant(0, dtype=dtype), shape=shape, layout=layout, device=device, name=name)


@operator(gpu=True, forwards=[zeros])
def ones(*, dtype: DataType = types.INT32, **options: Any) -> DataNode:
    """An array of ones, by default a scalar.

    >>> fn.ones(shape=4, device=device)
    """
    return full(types.Constant(1, dtype=dtype), **options)


@operator(gpu=True)
def zeros_like(
    like: DataNode, /, *, dtype: DataType | None = None, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Zeros in another node's shape and layout, and by default its type.

    >>> fn.zeros_like(images)
    """
    return _like(0, like, dtype, device=device, name=name)


@operator(gpu=True)
def ones_like(
    like: DataNode, /, *, dtype: DataType | None = None, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Ones in another node's shape and layout, and by default its type.

    >>> fn.ones_like(images, dtype=types.FLOAT)
    """
    return _like(1, like, dtype, device=device, name=name)


@operator(gpu=True)
def constant(
    *,
    fdata: Numbers | None = None,
    idata: Integers | None = None,
    shape: Integers | None = None,
    dtype: DataType | None = None,
    layout: str = "",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """The same array for every sample. `types.Constant` takes any NumPy array.

    >>> fn.constant(fdata=(1, 2, 3, 4), shape=(2, 2), device=device)

    Args:
        fdata: The values as floats, or one for all. The default type is then float32.
        idata: The values as integers, instead. The default type is then int32.
        shape: By default one axis.
    """
    if (fdata is None) == (idata is None):
        raise ValueError("give either fdata or idata")
    values = np.array(fdata, np.float64).ravel() if idata is None else np.array(integers("idata", idata), np.int64)
    return types.Constant(values, dtype=dtype, shape=shape, layout=layout, device=device, name=name)
