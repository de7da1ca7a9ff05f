"""What is known of a sample without reading its values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.families.image import Decoder
from pipeflow.graph.builtin import SourceNames
from pipeflow.graph.node import DataNode, Extents, Node, Spec
from pipeflow.graph.operator import Operator
from pipeflow.graph.registry import operator
from pipeflow.graph.syntax import implements
from pipeflow.graph.trace import Device, add_node, as_node, constant, resolve_device, transfer
from pipeflow.kernels.tables import saturated
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import DataType, as_dtype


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
    data: DataNode, /, *, dtype: DataType | None = types.INT64, device: Device | None = None, name: str | None = None
) -> DataNode:
    """Each sample's shape. `data.shape()` is the same, but stays on the host wherever the data is.

    >>> fn.shapes(images, dtype=types.INT32)
    """
    data, wanted = as_node(data), as_dtype(types.INT64 if dtype is None else dtype)
    if isinstance(decoder := data.node.operator, Decoder) and not data.node.arguments:
        (result,) = add_node(DecodedShapes(wanted, decoder), data.node.inputs, "cpu", name=name)
    else:
        (result,) = add_node(Shapes(wanted), (data,), "cpu", name=name)
    return transfer(result, resolve_device(device or data.device))


@implements("property")
@operator(gpu=True)
def get_property(data: DataNode, /, *, key: str, device: Device | None = None, name: str | None = None) -> DataNode:
    """A text about each sample, as UTF-8 bytes.

    >>> fn.get_property(images, key="source_info")

    Args:
        key: "source_info" for the name that the sample has in `loader.info` and in errors, or "layout".
    """
    data = as_node(data)
    place = resolve_device(device or data.device)
    if key == "layout":
        return constant(np.frombuffer(data.spec.layout.encode(), np.uint8), device=place, name=name)
    if key != "source_info":
        raise ValueError(f'key must be "source_info" or "layout", not {key!r}')
    while data.node.inputs and (origin := data.node.inputs[0]).node.guard is data.node.guard:
        data = origin  # a second use of the data itself would keep its stages from fusing
    return transfer(add_node(SourceNames(), (data,), "cpu", name=name)[0], place)
