"""Elementwise expressions with broadcasting. A tree of them fuses into one pass, on either device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.families.functions import computed
from pipeflow.families.grid import GridKernel, grid_kernel
from pipeflow.graph.extents import SMALL_SAMPLE, broadcast_extents, is_bulky
from pipeflow.graph.node import DataNode, Extents, Graph, Node, Origin, Spec
from pipeflow.graph.operator import Operator
from pipeflow.kernels.tables import storage_type
from pipeflow.native.jit import Row, record
from pipeflow.native.terms import Call, Operand, evaluator
from pipeflow.runtime import strided
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.strided import Strided
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.cuda.device import Device

_LINE = 1024  # elements that a short repeating operand is tiled to, so that loops over it are long
_MOST_LINES = 32_768  # a GPU's grid is limited along y
_MOST_TERMS = 96  # in one fused expression


class Convertible:
    """An operator of another family that an expression next to it may absorb."""

    def as_expression(self, node: Node) -> "Expression":
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Expression(Operator, Convertible):
    """Inputs may be on the host even if the node is not."""

    term: Call
    constants: tuple[Array | None, ...]  # for each operand; None stands for the next input
    layout: str = ""
    origins: tuple[Origin, ...] = ()  # of all that was fused into it

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.term.dtype, max(operand.ndim for operand in self.operands(inputs)), self.layout)

    def known_shape(self, node: Node, index: int) -> Extents:
        return broadcast_extents(o.extents if isinstance(o, DataNode) else o.shape for o in self.operands(node.inputs))

    def operands(self, inputs: Sequence[Any]) -> list[Any]:
        remaining = iter(inputs)
        return [next(remaining) if constant is None else constant for constant in self.constants]

    def as_expression(self, node: Node) -> "Expression":
        return self

    def prepare(self, node: Node, device: "Device | None") -> None:
        if node.device == "gpu" or is_bulky(DataNode(node)):
            self._kernel(node).prepare(node, device)
            for operand in node.inputs:
                if 0 < operand.spec.ndim < node.specs[0].ndim or (operand.spec.ndim == 0 and operand.device == "gpu"):
                    strided.prepare(DataNode(node), device, operand.spec.dtype)

    def run_cpu(self, ctx: Context, *inputs: Ragged) -> Ragged:
        batches = [o if isinstance(o, Ragged) else strided.constant_batch(o, ctx.size) for o in self.operands(inputs)]
        shapes = _broadcast_shapes(ctx, batches, ctx.node.specs[0].ndim)
        sizes = shapes.prod(axis=1)
        # Decided for each sample alone, since the two ways may differ in the last bit of a sine.
        small = (sizes <= SMALL_SAMPLE) & (ctx.node.device == "cpu")
        if small.all():
            return Ragged.packed(self._from_numpy(batches, shapes), shapes)
        output = ctx.allocate(shapes, self.term.dtype)
        if small.any():
            values = self._from_numpy([batch.take(small) for batch in batches], shapes[small])
            output.data[Strided.flat(output.take(small)).positions()] = values
        if (large := ~small & (sizes > 0)).any():
            self._run_kernel(ctx, [batch.take(large) for batch in batches], output.take(large))
        return output

    run_gpu = run_cpu

    def _from_numpy(self, batches: Sequence[Ragged], shapes: Array) -> Array:
        values = [b.data[Strided.of(b).broadcast(shapes).positions() if shapes.size else b.offsets] for b in batches]
        with np.errstate(all="ignore"):
            return computed(self.term, values)

    def _kernel(self, node: Node) -> GridKernel:
        operands = self.operands(node.inputs)
        dtypes = tuple(o.spec.dtype if isinstance(o, DataNode) else o.dtype for o in operands)
        scalars = tuple(
            (o.spec.ndim, o.device) == (0, "cpu") if isinstance(o, DataNode) else not o.ndim for o in operands
        )
        return _kernel(self.term, dtypes, scalars)

    def _run_kernel(self, ctx: Context, batches: Sequence[Ragged], output: Ragged) -> None:
        """Each sample is cut into lines of `width`. An operand either runs alongside, or has one line that repeats."""
        kernel, sizes = self._kernel(ctx.node), output.sizes
        rows = np.zeros((2, len(sizes)), kernel.row)  # the whole lines, and what is left after them
        arrays = {n: batch for n, batch in enumerate(batches) if f"offset{n}" in (kernel.row.names or ())}
        # The leading axes along which each operand that is broadcast only repeats.
        leading = {n: _leading(batch, output) for n, batch in arrays.items() if (batch.sizes != sizes).any()}
        repeating = [n for n, axes in leading.items() if axes.any(axis=1).all()]
        line, width = output.shapes, sizes
        if repeating:
            line = np.where(np.logical_and.reduce([leading[n] for n in repeating]), 1, output.shapes)
            period = line.prod(axis=1)
            times = np.minimum(-(-np.maximum(_LINE, sizes // _MOST_LINES) // period), sizes // period)
            line, width = np.column_stack([times, line]), times * period
        height, rest = np.divmod(sizes, width)
        rows["height"][0], rows["height"][1], rows["width"] = height, 1, (width, rest)
        rows["target"] = output.offsets, output.offsets + height * width
        for n, batch in enumerate(batches):
            if n not in arrays:
                rows[f"value{n}"] = batch.data[batch.offsets].view(kernel.row[f"value{n}"])
                continue
            if n in leading:
                arrays[n] = strided.gathered(
                    ctx, Strided.of(batch).broadcast(line if n in repeating else output.shapes)
                )
            stride = width * (n not in repeating)
            rows[f"stride{n}"], rows[f"offset{n}"] = stride, (arrays[n].offsets, arrays[n].offsets + height * stride)
        kernel.run(ctx, rows.ravel() if rest.any() else rows[0], output.data, *(b.data for b in arrays.values()))


def fuse_expressions(graph: Graph) -> Graph:
    """Merge an expression into the only one that reads it. Every step keeps its type, so no value changes."""

    def fuse(original: Node, node: Node) -> Node:
        for was, value in zip(original.inputs, node.inputs, strict=True):
            private = graph.uses[was.slot] == sum(other.slot == was.slot for other in original.inputs)
            if private and any(other is value for other in node.inputs) and _absorbs(node, value):
                node = _merged(node, value)
        return node

    return graph.rewrite(fuse)


def _absorbs(node: Node, value: DataNode) -> bool:
    operators = node.operator, value.node.operator
    if not all(isinstance(o, Convertible) for o in operators) or not any(isinstance(o, Expression) for o in operators):
        return False
    # An operand that is broadcast would be computed anew for each element that it reaches.
    whole = DataNode(node).extents
    as_large = len(value.extents) == len(whole) and all(
        a != 1 or b == 1 for a, b in zip(value.extents, whole, strict=True)
    )
    terms = sum(_size(o.term) for o in operators if isinstance(o, Expression))
    return as_large and value.device == node.device and terms < _MOST_TERMS


def _merged(node: Node, value: DataNode) -> Node:
    assert isinstance(node.operator, Convertible) and isinstance(value.node.operator, Convertible)
    outer, inner = node.operator.as_expression(node), value.node.operator.as_expression(value.node)
    operands: dict[Any, Any] = {}

    def rebuilt(term: Any, its_operands: Sequence[Any]) -> Any:
        if isinstance(term, Call):
            return term._replace(terms=tuple(rebuilt(part, its_operands) for part in term.terms))
        operand = its_operands[term.number]
        if isinstance(operand, DataNode) and operand.node is value.node:
            return rebuilt(inner.term, inner.operands(value.node.inputs))
        operands.setdefault(key := operand.slot if isinstance(operand, DataNode) else id(operand), operand)
        return Operand(list(operands).index(key), term.dtype)

    term = rebuilt(outer.term, outer.operands(node.inputs))
    constants = tuple(None if isinstance(operand, DataNode) else operand for operand in operands.values())
    origins = (inner.origins or (value.node.origin,)) + (outer.origins or (node.origin,))
    inputs = tuple(operand for operand in operands.values() if isinstance(operand, DataNode))
    return replace(node, operator=Expression(term, constants, outer.layout, origins), inputs=inputs)


def _size(term: Operand | Call) -> int:
    return 1 + sum(map(_size, term.terms)) if isinstance(term, Call) else 1


def _broadcast_shapes(ctx: Context, batches: Sequence[Ragged], ndim: int) -> Array:
    shapes, fit = np.ones((ctx.size, ndim), np.int64), np.ones((ctx.size, ndim), bool)
    for own in (batch.shapes for batch in batches if batch.shapes.size):
        common = shapes[:, -own.shape[1] :]
        np.copyto(common, own, where=common == 1)
        fit[:, -own.shape[1] :] &= (own == common) | (own == 1)
    ctx.require(fit, lambda i: f"cannot broadcast {' with '.join(str(tuple(b.shapes[i].tolist())) for b in batches)}")
    return shapes


def _leading(batch: Ragged, output: Ragged) -> Array:
    single = np.ones(output.shapes.shape, bool)
    single[:, output.shapes.shape[1] - batch.shapes.shape[1] :] = batch.shapes == 1
    return np.logical_and.accumulate(single, axis=1)


@functools.cache
def _kernel(term: Call, dtypes: tuple[np.dtype[Any], ...], scalars: tuple[bool, ...]) -> GridKernel:
    fields: dict[str, Any] = dict.fromkeys(("height", "width", "target"), np.int64)
    for n, (dtype, scalar) in enumerate(zip(dtypes, scalars, strict=True)):
        fields |= {f"value{n}": storage_type(dtype)} if scalar else {f"offset{n}": np.int64, f"stride{n}": np.int64}
    arrays = [term.dtype, *(dtype for dtype, scalar in zip(dtypes, scalars, strict=True) if not scalar)]
    evaluate = evaluator(term, scalars)

    @grid_kernel(record(**fields), *[storage_type(dtype) for dtype in arrays], block=(1, 256))
    def expression(row: Row, y: int, x: int, *arrays: Array) -> None:
        evaluate(row, y, x, arrays)

    return expression
