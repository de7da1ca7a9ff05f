"""The two operators that the graph itself needs: constants, and moves between host and GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.graph.node import Spec
from pipeflow.graph.operator import Operator
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array, as_dtype

if TYPE_CHECKING:
    from pipeflow.runtime.context import Context


@dataclass(frozen=True, eq=False)
class Constant(Operator):
    value: Array
    layout: str

    def infer(self, *inputs: Spec) -> Spec:
        if self.layout and len(self.layout) != self.value.ndim:
            raise ValueError(f"layout {self.layout!r} does not fit a value of shape {self.value.shape}")
        return Spec(as_dtype(self.value.dtype), self.value.ndim, self.layout)

    def run_cpu(self, ctx: "Context") -> Ragged:
        # A copy each time: frameworks ignore the read-only flag, so a shared array could be overwritten.
        return Ragged.dense(np.repeat(self.value[None], ctx.size, axis=0))


@dataclass(frozen=True)
class Transfer(Operator):
    def run_cpu(self, ctx: "Context", batch: Ragged) -> Ragged:
        return batch.with_data(ctx.gpu.download(batch.data))

    def run_gpu(self, ctx: "Context", batch: Ragged) -> Ragged:
        return batch.with_data(ctx.gpu.upload(batch.data))
