"""Operators on arrays of any shape, written once for both devices."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.ragged import Ragged
from pipeflow.graph.node import DataNode, Node
from pipeflow.graph.operator import Operator
from pipeflow.runtime.context import Context
from pipeflow.runtime.strided import packed, prepare

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu


@dataclass(frozen=True)
class ArrayOperator(Operator):
    """Its work is done by NumPy or CuPy."""

    def compute(self, xp: Any, ctx: Context, *inputs: Any, **arguments: Any) -> Ragged:
        """`xp` is NumPy or CuPy. The inputs are packed, and the result must come from `ctx.allocate`."""
        raise NotImplementedError

    def run_cpu(self, ctx: Context, *inputs: Ragged, **arguments: Any) -> Ragged:
        return self.compute(np, ctx, *(packed(ctx, batch) for batch in inputs), **arguments)

    def run_gpu(self, ctx: Context, *inputs: Ragged, **arguments: Any) -> Ragged:
        return self.compute(ctx.gpu.xp, ctx, *(packed(ctx, batch) for batch in inputs), **arguments)


@dataclass(frozen=True)
class ViewOperator(Operator):
    """Its output is its input's memory under other shapes, so `run_cpu` serves both devices."""

    def run_gpu(self, ctx: Context, *inputs: Any, **arguments: Any) -> Any:
        return self.run_cpu(ctx, *inputs, **arguments)


@dataclass(frozen=True)
class CopyOperator(ViewOperator):
    """It moves values with `strided.copy`, which serves both devices."""

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        prepare(DataNode(node), device)
