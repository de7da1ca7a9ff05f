"""The shape of a random output: constant, given sample by sample, or another node's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Node, Operator, Ragged, add_node, require_nodes
from pipeflow.types import Array

Shape: TypeAlias = int | Sequence[int] | Array | DataNode

MAX_VALUES = 1 << 31  # per sample; beyond it a shape is surely a mistake


@dataclass(frozen=True, kw_only=True)
class Drawn(Operator):
    """Takes the argument `shape`, or else a last input of which only the shapes are read."""

    ndim: int = 0

    def known_shape(self, node: Node, index: int) -> tuple[int, ...] | None:
        shape = node.arguments.get("shape")
        if shape is None:
            return node.inputs[-1].known_shape
        return None if isinstance(shape, DataNode) else tuple(shape.tolist())

    def shapes(self, ctx: Context, like: Sequence[Ragged], shape: Array | None) -> Array:
        if shape is None:
            return like[0].shapes
        shapes = np.array(shape.reshape(ctx.size, -1), np.int64)
        if isinstance(ctx.node.arguments["shape"], DataNode):
            ok = (shapes >= 0).all(axis=1) & (shapes.prod(axis=1, dtype=np.float64) <= MAX_VALUES)
            ctx.require(ok & (shapes.shape[1] == self.ndim), lambda i: f"{shapes[i]} is no shape of {self.ndim} axes")
        return shapes


def emit_drawn(
    primitive: Drawn,
    like: DataNode | None,
    shape: Shape | None,
    ndim: int | None,
    device: DeviceName | None,
    *inputs: DataNode,
    **options: Any,
) -> DataNode:
    """Draw on the host, then move the values to `device`, by default that of `like`."""
    if like is not None:
        require_nodes(like)
        if shape is not None:
            raise ValueError("give an input to take the shape from, or shape, but not both")
        inputs, rank = (*inputs, like), like.spec.ndim
    elif isinstance(shape, DataNode):
        rank = _length(shape, ndim)
    else:
        extents = np.array(() if shape is None else shape).ravel()
        if extents.size and (extents.dtype.kind not in "iu" or extents.min() < 0):
            raise ValueError(f"shape must be integers, none negative, or one node, not {shape!r}")
        shape, rank = extents.astype(np.int64), extents.size
    if ndim not in (None, rank):
        raise ValueError(f"ndim is {ndim}, but the shape has {rank} axes")
    place = device or ("cpu" if like is None else like.device)
    return add_node(replace(primitive, ndim=rank), inputs, "cpu", shape=shape, **options)[0].to(place)


def _length(shape: DataNode, ndim: int | None) -> int:
    if shape.spec.dtype.kind not in "iu" or shape.spec.ndim > 1:
        raise ValueError(f"shape must be a list of integers, not {shape.spec}")
    if (known := shape.known_shape) is not None:
        return math.prod(known)
    if not isinstance(ndim, int) or ndim < 0:
        raise ValueError("the length of shape is not known while tracing. Give it as ndim")
    return ndim
