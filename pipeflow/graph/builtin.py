"""The operators that the graph itself needs: constants, moves between host and GPU, branches and samples' names."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.dtypes import Array, as_dtype
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Extents, Spec
from pipeflow.graph.node import Node
from pipeflow.graph.operator import Operator

if TYPE_CHECKING:
    from pipeflow.runtime.context import Context


@dataclass(frozen=True, eq=False)
class Constant(Operator):
    value: Array
    layout: str
    is_constant = True

    def infer(self, *inputs: Spec) -> Spec:
        if self.layout and len(self.layout) != self.value.ndim:
            raise ValueError(f"layout {self.layout!r} does not fit a value of shape {self.value.shape}")
        return Spec(as_dtype(self.value.dtype), self.value.ndim, self.layout)

    def known_shape(self, node: Node, index: int) -> Extents:
        return self.value.shape

    def run_cpu(self, ctx: "Context") -> Ragged:
        # A copy each time: frameworks ignore the read-only flag, so a shared array could be overwritten.
        return Ragged.dense(np.repeat(self.value[None], ctx.size, axis=0))


@dataclass(frozen=True)
class Transfer(Operator):
    phase = "transfer"

    def known_shape(self, node: Node, index: int) -> Extents:
        return node.inputs[0].extents

    def run_cpu(self, ctx: "Context", batch: Ragged) -> Ragged:
        batch = ctx.pack(batch)
        return batch.with_data(ctx.gpu.download(batch.data))

    def run_gpu(self, ctx: "Context", batch: Ragged) -> Ragged:
        batch = ctx.pack(batch)
        return batch.with_data(ctx.gpu.upload(batch.data))


@dataclass(frozen=True)
class Split(Operator):
    """Has an output for each branch, whose value is the rows of the samples that take it."""

    count: int | None  # of the branches that an index selects from; None for true and false

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if self.count and inputs[0].dtype.kind == "f":
            raise TypeError(f"the index must be an integer, not {inputs[0].dtype}")
        return (Spec(np.dtype(np.bool_), 0),) * (self.count or 2)

    def known_shape(self, node: Node, index: int) -> Extents:
        if set(node.inputs[0].extents) - {None, 1}:
            raise ValueError(f"each sample must have one value to choose by, not the shape {node.inputs[0].extents}")
        return ()

    def run_cpu(self, ctx: "Context", selector: Ragged) -> tuple[Array, ...]:
        sizes, count = selector.sizes, self.count or 2
        ctx.require(sizes == 1, lambda i: f"a sample must have one value to choose by, not {sizes[i]}")
        values = selector.data[selector.offsets]
        chosen = values if self.count else values == 0
        ctx.require((chosen >= 0) & (chosen < count), lambda i: f"there is no branch {values[i]} among {count}")
        return tuple(np.flatnonzero(chosen == n) for n in range(count))


@dataclass(frozen=True)
class Merge(Operator):
    """Its inputs are each branch's result, then each branch's guard."""

    def infer(self, *inputs: Spec) -> Spec:
        results = inputs[: len(inputs) // 2]
        merged = replace(results[0], layout=max(result.layout for result in results))
        if any(result not in (merged, replace(merged, layout="")) for result in results):
            listed = " and ".join(dict.fromkeys(map(str, results)))
            raise ValueError(f"the branches' results must agree in type, rank and layout, but are {listed}")
        return merged

    def known_shape(self, node: Node, index: int) -> Extents:
        axes = zip(*(value.extents for value in node.inputs[: len(node.inputs) // 2]), strict=True)
        return tuple(extents[0] if len(set(extents)) == 1 else None for extents in axes)

    def run_cpu(self, ctx: "Context", *parts: tuple[Array, Ragged]) -> Any:
        """Takes the rows and the result of each branch that any sample took."""
        return ctx.merge(parts)

    run_gpu = run_cpu


@dataclass(frozen=True)
class SourceNames(Operator):
    """What the input's reader calls each sample, as UTF-8."""

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.uint8), 1)

    def run_cpu(self, ctx: "Context", *names: str) -> Ragged:
        encoded = [name.encode(errors="surrogateescape") for name in names]
        return Ragged.packed(np.frombuffer(bytearray().join(encoded), np.uint8), np.array([[len(e)] for e in encoded]))
