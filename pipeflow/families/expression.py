"""Elementwise expressions with broadcasting. A tree of them fuses into one pass, on either device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Extents, Spec
from pipeflow.families.functions import BOOL, FLOAT, call, cast, computed
from pipeflow.families.grid import GridKernel, grid_kernel
from pipeflow.graph.bfloat import through_float32
from pipeflow.graph.builtin import Constant
from pipeflow.graph.extents import SMALL_SAMPLE, broadcast_extents, is_bulky
from pipeflow.graph.node import DataNode, DeviceName, Graph, Node, Origin
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import Numbers, PerSample, add_node, as_node, place_for, transfer
from pipeflow.native.jit import Row, record
from pipeflow.native.lowering import Call, Operand
from pipeflow.native.terms import Kind, evaluator
from pipeflow.native.values import storage_type
from pipeflow.runtime import strided
from pipeflow.runtime.context import Context
from pipeflow.runtime.strided import Strided

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

__all__ = [
    "BOOL",
    "FLOAT",
    "Call",
    "Convertible",
    "Expression",
    "Operand",
    "broadcast_extents",
    "call",
    "cast",
    "expression",
]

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

    def prepare(self, node: Node, device: "Gpu | None") -> None:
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

    def _kinds(self, node: Node) -> tuple[Kind, ...]:
        """On the CPU, an operand that does not vary along a long last axis is a column: one value for each line."""
        has_columns = node.device == "cpu" and self.layout[-1:] not in ("", "C")

        def kind(extents: Extents, device: str) -> Kind:
            if not extents:
                return "scalar" if device == "cpu" else "array"
            return "column" if has_columns and extents[-1] == 1 else "array"

        operands = self.operands(node.inputs)
        return tuple(kind(o.extents, o.device) if isinstance(o, DataNode) else kind(o.shape, "cpu") for o in operands)

    def _kernel(self, node: Node) -> GridKernel:
        dtypes = tuple(o.spec.dtype if isinstance(o, DataNode) else o.dtype for o in self.operands(node.inputs))
        return _kernel(self.term, dtypes, self._kinds(node))

    def _run_kernel(self, ctx: Context, batches: Sequence[Ragged], output: Ragged) -> None:
        """Each sample is cut into lines of `width`. An array either runs alongside, or has one line that repeats."""
        kernel, kinds, sizes, shapes = self._kernel(ctx.node), self._kinds(ctx.node), output.sizes, output.shapes
        broadcast = [n for n, kind in enumerate(kinds) if kind == "array" and (batches[n].sizes != sizes).any()]
        wanted = dict.fromkeys(broadcast, shapes)  # the shapes that operands are first broadcast to
        repeating, width = [], sizes
        if "column" in kinds:
            column, width = np.column_stack([shapes[:, :-1], np.ones_like(sizes)]), shapes[:, -1]
            wanted |= {
                n: column for n, k in enumerate(kinds) if k == "column" and (batches[n].sizes != sizes // width).any()
            }
        elif repeating := [n for n in broadcast if _leading(batches[n], output).any(axis=1).all()]:
            line = np.where(np.logical_and.reduce([_leading(batches[n], output) for n in repeating]), 1, shapes)
            period = line.prod(axis=1)
            times = np.minimum(-(-np.maximum(_LINE, sizes // _MOST_LINES) // period), sizes // period)
            wanted, width = wanted | dict.fromkeys(repeating, np.column_stack([times, line])), times * period
        height, rest = np.divmod(sizes, width)
        rows = np.zeros((2, len(sizes)), kernel.row)  # the whole lines, and what is left after them
        rows["height"][0], rows["height"][1], rows["width"] = height, 1, (width, rest)
        rows["target"], arrays = (output.offsets, output.offsets + height * width), [output.data]
        for n, (batch, kind) in enumerate(zip(batches, kinds, strict=True)):
            if kind == "scalar":
                rows[f"value{n}"] = batch.data[batch.offsets].view(kernel.row[f"value{n}"])
                continue
            batch = strided.gathered(ctx, Strided.of(batch).broadcast(wanted[n])) if n in wanted else batch
            stride = 1 if kind == "column" else width * (n not in repeating)
            rows[f"stride{n}"], rows[f"offset{n}"] = stride, (batch.offsets, batch.offsets + height * stride)
            arrays.append(batch.data)
        kernel.run(ctx, rows.ravel() if rest.any() else rows[0], *arrays)


@through_float32
def expression(
    build: Callable[..., Call], *values: PerSample[Numbers], device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """The node for `build(*terms)`, with one term for each value."""
    nodes = [as_node(value) for value in values]
    constants = tuple(n.node.operator.value if isinstance(n.node.operator, Constant) else None for n in nodes)
    layout = max((node.spec.layout for node in nodes), key=len)
    if not all(layout.endswith(node.spec.layout) for node in nodes):
        raise ValueError(f"the layouts {' and '.join(repr(node.spec.layout) for node in nodes)} do not end alike")
    term = build(*(Operand(n, node.spec.dtype) for n, node in enumerate(nodes)))
    primitive = Expression(term, constants, layout if len(layout) == max(node.spec.ndim for node in nodes) else "")
    place = place_for(primitive, nodes, device)
    # Scalars travel in the kernel's table.
    inputs = (transfer(n, place) if n.spec.ndim else n for n, c in zip(nodes, constants, strict=True) if c is None)
    return add_node(primitive, tuple(inputs), place, name=name)[0]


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
def _kernel(term: Call, dtypes: tuple[np.dtype[Any], ...], kinds: tuple[Kind, ...]) -> GridKernel:
    fields: dict[str, Any] = dict.fromkeys(("height", "width", "target"), np.int64)
    arrays = [term.dtype]
    for n, (dtype, kind) in enumerate(zip(dtypes, kinds, strict=True)):
        if kind == "scalar":
            fields[f"value{n}"] = storage_type(dtype)
        else:
            fields |= {f"offset{n}": np.int64, f"stride{n}": np.int64}
            arrays.append(dtype)
    evaluate = evaluator(term, kinds)

    @grid_kernel(record(**fields), *[storage_type(dtype) for dtype in arrays], block=(1, 256))
    def expression(row: Row, y: int, x: int, *arrays: Array) -> None:
        evaluate(row, y, x, arrays)

    return expression
