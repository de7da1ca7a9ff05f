"""How one set of samples goes through a built graph."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeflow.errors import SampleError
from pipeflow.graph.node import DataNode, Slot
from pipeflow.runtime.context import Cancelled, Context, Rejected, Resources
from pipeflow.runtime.program import Program
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.sampler import Sampler, Samples
from pipeflow.types import Array


@dataclass
class Result:
    """The outputs for the samples that survived."""

    rows: Array  # which of the requested rows they are
    outputs: list[Ragged] = field(default_factory=list)
    failures: dict[int, SampleError] = field(default_factory=dict)  # by requested row


def evaluate(program: Program, sampler: Sampler, samples: Samples, resources: Resources) -> Result:
    """Run every node. A sample that fails is taken out of all values at once, so no operator sees it again."""
    result = Result(np.arange(len(samples)))
    values: dict[Slot, Ragged] = {}
    uses_left = Counter(program.graph.uses)
    for node in program.graph.nodes:
        outputs = None
        while outputs is None:
            ctx = Context(resources, node, samples, sampler.seed)
            outputs = _run_node(program, ctx, sampler, values)
            values.update({(node, n): batch for n, batch in enumerate(outputs or ()) if uses_left[node, n]})
            if ctx.failures:
                result.failures |= {int(result.rows[i]): _error(program, ctx, sampler, i) for i in ctx.failures}
                kept = np.delete(np.arange(len(samples)), list(ctx.failures))
                ctx.failures.clear()  # their tracebacks refer to `ctx`, and the cycle would hold buffers
                result.rows, samples = result.rows[kept], samples.take(kept)
                values = {slot: batch.take(kept) for slot, batch in values.items()}
                if not len(kept):
                    return result
        for value in node.dependencies:
            uses_left[value.slot] -= 1
            if not uses_left[value.slot]:
                del values[value.slot]
    result.outputs = [values[output.slot] for output in program.graph.outputs]
    return result


def _run_node(
    program: Program, ctx: Context, sampler: Sampler, values: dict[Slot, Ragged]
) -> tuple[Ragged, ...] | None:
    node = ctx.node
    try:
        arguments = {name: _per_sample(ctx, name, value, values) for name, value in node.arguments.items()}
        if node in program.sources:
            outputs = program.fetch(ctx, sampler, **ctx.checked(arguments))
        else:
            run = node.operator.run_gpu if node.device == "gpu" else node.operator.run_cpu
            outputs = run(ctx, *(values[value.slot] for value in node.inputs), **ctx.checked(arguments))
        return outputs if isinstance(outputs, tuple) else (outputs,)
    except Rejected:
        return None
    except Cancelled:
        raise
    except Exception as error:
        error.add_note(f"in {node.origin}")
        raise


def _error(program: Program, ctx: Context, sampler: Sampler, row: int) -> SampleError:
    culprit, cause = ctx.failures[row]
    reader = program.reader_of(ctx.node)
    index = int(program.indices(sampler, ctx.samples.take(np.array([row])), reader)[0])
    source, epoch, origin = program.source_name(index, reader), int(ctx.samples.epochs[row]), culprit.origin
    error = SampleError(source, index, epoch, origin.operator, origin.location, str(cause) or repr(cause))
    error.__cause__ = cause
    return error


def _per_sample(ctx: Context, name: str, value: DataNode | Array, values: dict[Slot, Ragged]) -> Any:
    if not isinstance(value, DataNode):
        repeated = np.broadcast_to(value, (ctx.size, *value.shape))
        return Ragged.dense(repeated) if name in ctx.node.operator.ragged_arguments else repeated
    batch = values[value.slot]
    if name in ctx.node.operator.ragged_arguments:
        return batch
    if not batch.is_uniform:
        raise ValueError(f"{name} must have the same shape for every sample of a batch")
    return np.asarray(ctx.pack(batch).as_dense())
