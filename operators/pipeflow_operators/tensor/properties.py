"""What is known of a sample without reading its values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Context,
    DataNode,
    Decoder,
    DeviceName,
    Extents,
    Node,
    Operator,
    Ragged,
    Spec,
    add_node,
    as_node,
    operator,
    saturated,
    source_names,
)
from pipeflow.graph.syntax import implements
from pipeflow.types import Constant, DataType, as_dtype


@dataclass(frozen=True)
class Shapes(Operator):
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.dtype, 1)

    def known_shape(self, node: Node, index: int) -> Extents:
        return (node.inputs[0].spec.ndim,)

    def run_cpu(self, ctx: Context, batch: Ragged) -> Ragged:
        return Ragged.dense(saturated(np, batch.shapes, self.dtype))


@dataclass(frozen=True)
class DecodedShapes(Shapes):
    """Takes a decoder's inputs. A second use of its images would keep it from fusing, and have it decode them whole."""

    decoder: Decoder

    def known_shape(self, node: Node, index: int) -> Extents:
        return (3,)

    def run_cpu(self, ctx: Context, *inputs: Ragged) -> Ragged:
        stored, orientations = self.decoder.inspect(ctx, *inputs)
        upright = np.where(orientations[:, None] >= 5, stored[:, [1, 0, 2]], stored)
        return Ragged.dense(saturated(np, upright, self.dtype))


@implements("shape")
@operator(gpu=True)
def shapes(
    data: DataNode,
    /,
    *,
    dtype: DataType | None = types.INT64,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Each sample's shape. `data.shape()` is the same, but stays on the host wherever the data is.

    >>> fn.shapes(images, dtype=types.INT32)
    """
    data, wanted = as_node(data), as_dtype(types.INT64 if dtype is None else dtype)
    if isinstance(decoder := data.node.operator, Decoder) and not data.node.arguments:
        (result,) = add_node(DecodedShapes(wanted, decoder), data.node.inputs, "cpu", name=name)
    else:
        (result,) = add_node(Shapes(wanted), (data,), "cpu", name=name)
    return result.to(device or data.device)


@implements("property")
@operator(gpu=True)
def get_property(data: DataNode, /, *, key: str, device: DeviceName | None = None, name: str | None = None) -> DataNode:
    """A text about each sample, as UTF-8 bytes.

    >>> fn.get_property(images, key="source_info")

    Args:
        key: "source_info" for the name that the sample has in `loader.info` and in errors, or "layout".
    """
    data = as_node(data)
    place = device or data.device
    if key == "layout":
        return Constant(np.frombuffer(data.spec.layout.encode(), np.uint8), device=place, name=name)
    if key != "source_info":
        raise ValueError(f'key must be "source_info" or "layout", not {key!r}')
    return source_names(data, name).to(place)
