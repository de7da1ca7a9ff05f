"""Indexing a node, as in `images[10:-10, ::-1, 0]`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import (
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Extents,
    Geometry,
    ImageOperator,
    Node,
    Ragged,
    Spec,
    Strided,
    Window,
    as_node,
    calling,
    emit,
    operator,
)
from pipeflow.graph.syntax import NewAxis, implements, newaxis
from pipeflow.types import Array
from pipeflow_operators.tensor.axes import Integers, integers, whole_rows, without
from pipeflow_operators.tensor.masking import boolean_mask
from pipeflow_operators.tensor.reshape import with_axes

_PARTS = ("start", "stop", "step")


@dataclass(frozen=True)
class Subscript(CopyOperator):
    """Axis n takes the argument `index{n}`, or any of `start{n}`, `stop{n}` and `step{n}`."""

    dropped: tuple[int, ...]

    def infer(self, *inputs: Spec) -> Spec:
        (spec,) = inputs
        return Spec(spec.dtype, spec.ndim - len(self.dropped), "".join(without(spec.layout, self.dropped)))

    def known_shape(self, node: Node, index: int) -> Extents:
        extents = list(node.inputs[0].extents)
        for axis, extent in enumerate(extents):
            at = node.arguments.get(f"index{axis}")
            parts: list[Any] = [node.arguments.get(f"{part}{axis}") for part in _PARTS]
            if extent is not None and isinstance(at, np.ndarray) and not -extent <= at < extent:
                raise ValueError(f"the index {at} is outside axis {axis}, whose length is {extent}")
            known = extent is not None and not any(isinstance(part, DataNode) for part in parts)
            extents[axis] = len(range(extent or 0)[slice(*parts)]) if known else None
        return without(extents, self.dropped)

    def run_cpu(self, ctx: Context, batch: Ragged, **parts: Array) -> Ragged:
        kept = without(range(batch.shapes.shape[1]), self.dropped)
        source = Strided.of(batch).window(*_ranges(ctx, batch.shapes, range(batch.shapes.shape[1]), parts))
        return ctx.gather(source.axes(kept))


@dataclass(frozen=True)
class SubscriptImage(Geometry):
    """The same for ranges of rows and columns, which then fuse into the stage that makes the image."""

    axes: tuple[int, int]

    def plan(self, ctx: Context, sizes: Array, **parts: Array) -> Window:
        start, size, step = _ranges(ctx, sizes, self.axes, parts)
        return Window(np.where(step < 0, start + 1 - size, start).clip(0), size, step < 0)


def _ranges(ctx: Context, shapes: Array, axes: Any, arguments: dict[str, Array]) -> tuple[Array, Array, Array]:
    """The first index, the count and the step along each axis, by Python's rules."""
    parts = {name: whole_rows(ctx, "a subscript", values, 1)[:, 0] for name, values in arguments.items()}
    starts, counts, steps = np.zeros_like(shapes), shapes.copy(), np.ones_like(shapes)
    for n, axis in enumerate(axes):
        if f"index{axis}" in parts:
            starts[:, n], counts[:, n] = _index(ctx, parts[f"index{axis}"], shapes[:, n], axis), 1
        elif any(f"{part}{axis}" in parts for part in _PARTS):
            starts[:, n], counts[:, n], steps[:, n] = _range(
                ctx, shapes[:, n], *(parts.get(f"{p}{axis}") for p in _PARTS)
            )
    return starts, counts, steps


def _index(ctx: Context, at: Array, length: Array, axis: int) -> Array:
    inside = (at >= -length) & (at < length)
    ctx.require(inside, lambda i: f"the index {at[i]} is outside axis {axis}, whose length is {length[i]}")
    return np.asarray(at % length)


def _range(ctx: Context, length: Array, start: Array | None, stop: Array | None, step: Array | None) -> tuple[Any, ...]:
    step = np.ones_like(length) if step is None else step.clip(-length - 1, length + 1)
    ctx.require(step != 0, lambda i: "a step cannot be 0")
    backwards = step < 0

    def placed(bound: Array) -> Any:
        return np.minimum(np.maximum(bound + length * (bound < 0), 0 - backwards), length - backwards)

    first = (length - 1) * backwards if start is None else placed(start)
    end = np.where(backwards, -1, length) if stop is None else placed(stop)
    return first, np.maximum(-((first - end) // step), 0), step


@implements("subscript")
def subscript(data: DataNode, key: Any, **options: Any) -> DataNode:
    with calling("subscript"):
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if isinstance(first, DataNode) and first.spec.dtype == np.bool_:
            data = boolean_mask(data, first, **options)
            return subscript(data, (slice(None), *rest)) if rest else data
        spec, items = data.spec, _spelled_out(key, data.spec.ndim)
        indexing = [item for item in items if not isinstance(item, NewAxis)]
        parts: dict[str, Any] = {}
        for axis, item in enumerate(indexing):
            given = {part: getattr(item, part) for part in _PARTS} if isinstance(item, slice) else {"index": item}
            parts |= {f"{part}{axis}": _checked(part, value) for part, value in given.items() if value is not None}
        if parts and _is_window(data, indexing):
            data = emit(SubscriptImage((spec.layout.index("H"), spec.layout.index("W"))), data, **parts, **options)
        elif parts:
            dropped = tuple(axis for axis, item in enumerate(indexing) if not isinstance(item, slice))
            data = emit(Subscript(dropped), data, **parts, **options)
        if len(indexing) == len(items):
            return data
        remaining = iter(range(data.spec.ndim))
        axes = [
            item if isinstance(item, NewAxis) else next(remaining)
            for item in items
            if isinstance(item, NewAxis | slice)
        ]
        layout = "".join(
            axis.name or "" if isinstance(axis, NewAxis) else data.spec.layout[axis : axis + 1] for axis in axes
        )
        sources = tuple(-1 if isinstance(axis, NewAxis) else axis for axis in axes)
        return with_axes(data, sources, layout if len(layout) == len(axes) else "")


def _spelled_out(key: Any, ndim: int) -> list[Any]:
    """An item for each axis, old and new."""
    items = [newaxis if item is None else item for item in (key if isinstance(key, tuple) else (key,))]
    gaps = [n for n, item in enumerate(items) if item is Ellipsis]
    missing = ndim - sum(not isinstance(item, NewAxis) for item in items) + len(gaps)
    if missing < 0 or len(gaps) > 1:
        raise ValueError(f"too many indices for {ndim} axes")
    gap = gaps[0] if gaps else len(items)
    return items[:gap] + [slice(None)] * missing + items[gap + 1 :]


def _checked(part: str, value: Any) -> Any:
    if isinstance(value, DataNode):
        if value.spec.dtype.kind not in "iu" or set(value.extents) - {1, None}:
            raise TypeError(f"an index must be one integer per sample, not {value.spec}")
    elif isinstance(value, str):
        raise TypeError(f"a node has no keys. For a field of JSON, use fn.decoders.json(node, {value!r})")
    elif not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"an index must be an integer, a node, a slice, ... or newaxis, not {value!r}")
    elif part == "step" and value == 0:
        raise ValueError("a step cannot be 0")
    return value


def _is_window(data: DataNode, items: list[Any]) -> bool:
    if not data.spec.is_image or not isinstance(data.node.operator, ImageOperator):
        return False
    return all(
        isinstance(item, slice)
        and not isinstance(item.step, DataNode)
        and item.step in (None, 1, -1)
        and (axis in "HW" or item.start is item.stop is item.step is None)
        for axis, item in zip(data.spec.layout, items, strict=True)
    )


@operator(gpu=True)
def element_extract(
    sequences: DataNode, /, *, element_map: Integers, device: DeviceName | None = None, name: str | None = None
) -> Any:
    """Take frames out of sequences. Gives a node for one frame, and a list for several.

    >>> fn.element_extract(clips, element_map=(1, 0))

    Args:
        element_map: The frames' indices along the first axis.
    """
    sequences, frames = as_sequences(sequences), integers("element_map", element_map)
    if not frames:
        raise ValueError("element_map is empty")
    outputs = [subscript(sequences, frame, device=device, name=None if n else name) for n, frame in enumerate(frames)]
    return outputs if len(outputs) > 1 else outputs[0]


def as_sequences(value: DataNode) -> DataNode:
    node = as_node(value)
    if not node.spec.ndim or node.spec.layout[:1] not in ("", "F"):
        raise ValueError(f"the input must be sequences, whose first axis is F, not {node.spec}")
    return node
