"""The operators that decide which samples, or rows of them, the others work on."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged, starts, unrolled
from pipeflow.core.spec import Extents, Spec
from pipeflow.graph.builtin import Merge, Split
from pipeflow.graph.node import Node
from pipeflow.graph.operator import Operator

if TYPE_CHECKING:
    from pipeflow.runtime.context import Context


@dataclass(frozen=True, eq=False)
class Interleave(Merge):
    """A `Merge` whose guards are a reader of each source. The nodes of one call share this object."""

    weights: tuple[float, ...] | None
    num_samples: int | None


@dataclass(frozen=True)
class Keep(Split):
    """Its second branch is dropped. Inputs after the condition only say whose samples these are."""

    def run_cpu(self, ctx: "Context", selector: Ragged, *anchors: Ragged) -> tuple[Array, ...]:
        return super().run_cpu(ctx, selector)


@dataclass(frozen=True)
class Pack(Operator):
    """Its outputs, and all that is made from them, have an item for each row, not for each sample."""

    fill_value: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not inputs[0].ndim:
            raise ValueError("the input must have an axis to join samples along, but is a scalar")
        return inputs[0], *[Spec(np.dtype(np.int32), 1)] * 2

    def known_shape(self, node: Node, index: int) -> Extents:
        return (None,) if index else (None, *node.inputs[0].extents[1:])

    def run_cpu(self, ctx: "Context", tokens: Ragged, stated: Array, capacity: int) -> tuple[Ragged, ...]:
        lengths, kinds = tokens.shapes[:, 0], tokens.shapes[:, 1:]
        ctx.require(lengths == stated, lambda i: f"its length is {lengths[i]}, but the sampler has {stated[i]:.0f}")
        usual = np.sort(kinds, axis=0)[ctx.size // 2]
        ctx.require(kinds == usual, lambda i: f"its items have the shape {kinds[i]}, and most others' {usual}")
        assert ctx.samples.groups is not None
        _, firsts, rows = np.unique(ctx.samples.groups, return_index=True, return_inverse=True)
        offsets, (samples, positions) = starts(lengths), unrolled(lengths)
        places = (rows * capacity + offsets - offsets[firsts][rows])[samples] + positions
        values = ctx.pack(tokens).data.reshape(len(places), *usual)
        segments = (np.arange(ctx.size) - firsts[rows] + 1)[samples]
        outputs = []
        for spec, items, fill in zip(
            ctx.node.specs, (values, segments, positions), (self.fill_value, 0, 0), strict=True
        ):
            shapes = np.tile([capacity, *items.shape[1:]], (len(firsts), 1))
            outputs.append(output := replace(ctx, resources=ctx.resources.unlimited).allocate(shapes, spec.dtype))
            output.data[:] = fill
            output.data.reshape(len(firsts) * capacity, *items.shape[1:])[places] = items
        return tuple(outputs)
