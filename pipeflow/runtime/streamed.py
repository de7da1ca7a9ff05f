"""The node of a stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Spec
from pipeflow.graph.operator import Operator
from pipeflow.runtime.context import Context
from pipeflow.runtime.inputs import gather, placed
from pipeflow.runtime.streams import Stream


@dataclass(frozen=True, eq=False)
class Unattached(Operator):
    """Stands for a stream that was traced outside any pipeline. `open` takes the settings of the one that it joins."""

    open: Callable[[Any], Stream]
    specs: tuple[Spec, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.specs


@dataclass(frozen=True)
class Streamed(Operator):
    stream: Stream
    specs: tuple[Spec, ...]
    phase = "read"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.specs

    def run_cpu(self, ctx: Context) -> tuple[Ragged, ...]:
        fetched, rows = self.stream.at(ctx.samples.turn, ctx.resources.cancelled), ctx.samples.rows
        ctx.fail_all({n: fetched.failures[row] for n, row in enumerate(rows.tolist()) if row in fetched.failures})
        outputs = []
        for output, (batch, spec) in enumerate(zip(fetched.outputs, self.specs, strict=True)):
            if isinstance(batch, np.ndarray) and (batch.dtype, batch.ndim - 1) == (spec.dtype, spec.ndim):
                outputs.append(placed(ctx, Ragged.dense(batch).take(rows)))
                continue
            if ctx.node.device == "gpu":
                ctx.gpu.hold(batch)
            outputs.append(gather(ctx, [batch[row] for row in rows.tolist()], output))
        return tuple(outputs)

    run_gpu = run_cpu
