"""Operators that an array library does well, written once for NumPy and CuPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.graph.operator import Operator
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged


@dataclass(frozen=True)
class ArrayOperator(Operator):
    def compute(self, xp: Any, ctx: Context, *inputs: Any, **arguments: Any) -> Ragged:
        """`xp` is NumPy or CuPy. The inputs are packed, and the result must come from `ctx.allocate`."""
        raise NotImplementedError

    def run_cpu(self, ctx: Context, *inputs: Ragged, **arguments: Any) -> Ragged:
        return self.compute(np, ctx, *map(ctx.pack, inputs), **arguments)

    def run_gpu(self, ctx: Context, *inputs: Ragged, **arguments: Any) -> Ragged:
        return self.compute(ctx.gpu.xp, ctx, *map(ctx.pack, inputs), **arguments)
