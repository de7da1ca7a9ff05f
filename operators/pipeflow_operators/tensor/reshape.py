"""Other shapes and layouts for the same memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Extents,
    Node,
    Numbers,
    PerSample,
    Ragged,
    Spec,
    ViewOperator,
    as_node,
    emit,
    operator,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.tensor.axes import (
    Integers,
    checked_layout,
    chosen_axes,
    integers,
    length_of,
    numbered,
    require_sensible,
    whole_rows,
    without,
)


@dataclass(frozen=True)
class Reshape(ViewOperator):
    spec: Spec
    sources: tuple[int, ...]  # the input axis that each extent is taken from or relative to; -1 stands for 1

    def infer(self, *inputs: Spec) -> Spec:
        checked_layout(self.spec.layout, self.spec.ndim)
        return self.spec

    def known_shape(self, node: Node, index: int) -> Extents | None:
        if isinstance(shape := node.arguments.get("shape"), np.ndarray):
            return tuple(None if extent < 0 else int(extent) for extent in shape.ravel())
        if node.arguments or node.inputs[0].spec.dtype.itemsize != self.spec.dtype.itemsize:
            return None
        return tuple((*node.inputs[0].extents, 1)[axis] for axis in self.sources)

    def run_cpu(
        self, ctx: Context, batch: Ragged, shape: Array | None = None, rel_shape: Array | None = None
    ) -> Ragged:
        old, new = batch.data.itemsize, self.spec.dtype.itemsize
        if shape is not None:
            shapes = whole_rows(ctx, "shape", shape, self.spec.ndim)
        else:
            shapes = np.column_stack([batch.shapes, np.ones(ctx.size, np.int64)])[:, self.sources]
        if rel_shape is not None:
            factors = rel_shape.reshape(ctx.size, -1)
            shapes = whole_rows(
                ctx, "rel_shape", np.where(factors < 0, -1, np.floor(factors * shapes + 0.5)), self.spec.ndim
            )
        elif shape is None and old != new and self.spec.ndim:
            shapes[:, -1] = shapes[:, -1] * old // new
        sizes, free = batch.sizes * old, shapes < 0
        if free.any():
            ctx.require(
                free.sum(axis=1) < 2, lambda i: f"only one extent can be left open, but the shape is {shapes[i]}"
            )
            rest = np.where(free, 1, shapes).prod(axis=1) * new
            shapes = np.where(free, (sizes // np.maximum(rest, 1))[:, None], shapes)
        require_sensible(ctx, shapes)
        ctx.require(
            shapes.prod(axis=1) * new == sizes,
            lambda i: f"{batch.shapes[i]} of {batch.data.dtype} cannot become {shapes[i]} of {self.spec.dtype}",
        )
        if old == new:
            return Ragged(batch.data.view(self.spec.dtype), shapes, batch.offsets)
        return Ragged.packed(ctx.pack(batch).data.view(self.spec.dtype), shapes)


def with_axes(data: DataNode, sources: tuple[int, ...], layout: str, **options: Any) -> DataNode:
    """Add axes of length 1, where `sources` has -1, and drop others that it lacks."""
    return emit(Reshape(Spec(data.spec.dtype, len(sources), layout), sources), data, **options)


@operator(gpu=True)
def reinterpret(
    data: DataNode,
    shape_input: PerSample[Integers] | None = None,
    /,
    *,
    dtype: DataType | None = None,
    shape: PerSample[Integers] | None = None,
    rel_shape: PerSample[Numbers] | None = None,
    src_dims: Integers | None = None,
    layout: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Read the same bytes as another type, without a copy. Unless a shape is given, the last extent adapts.

    >>> fn.reinterpret(audio, dtype=types.UINT8, shape=(-1, 4))

    Args:
        shape_input: The same as `shape`.
        shape: The new shape. One extent may be -1, for whatever is left.
        rel_shape: The new extents as multiples of the old, instead. One may be -1.
        src_dims: The input axis that each extent is taken from, or relative to; -1 adds an axis. No value moves.
        layout: The new layout. By default the input's, if the rank stays the same.
    """
    data = as_node(data)
    spec = data.spec
    if sum(value is not None for value in (shape_input, shape, rel_shape if src_dims is None else src_dims)) > 1:
        raise ValueError("give one shape: as an input, as shape, or as rel_shape and src_dims")
    shape = shape_input if shape is None else shape
    sources = tuple(range(spec.ndim)) if src_dims is None else integers("src_dims", src_dims)
    if not all(-1 <= axis < spec.ndim for axis in sources):
        raise ValueError(f"src_dims must be from -1 to {spec.ndim - 1}, not {src_dims}")
    ndim = len(sources) if shape is None else length_of("shape", shape, layout)
    if rel_shape is not None:
        ndim = length_of("rel_shape", rel_shape, layout)
        if src_dims is not None and ndim != len(sources):
            raise ValueError("rel_shape and src_dims must have the same length")
        sources = (sources + (-1,) * ndim)[:ndim]
    layout = spec.layout * (ndim == spec.ndim) if layout is None else layout
    primitive = Reshape(Spec(spec.dtype if dtype is None else as_dtype(dtype), ndim, layout), sources)
    return emit(primitive, data, shape=shape, rel_shape=rel_shape, device=device, name=name)


@operator(gpu=True)
def reshape(
    data: DataNode,
    shape_input: PerSample[Integers] | None = None,
    /,
    *,
    shape: PerSample[Integers] | None = None,
    rel_shape: PerSample[Numbers] | None = None,
    src_dims: Integers | None = None,
    layout: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give the same values another shape or layout, without a copy. See `reinterpret` for the arguments.

    >>> fn.reshape(images, shape=(-1, 3), layout="PC")
    >>> fn.reshape(images, rel_shape=(1, -1))
    """
    return reinterpret(
        data, shape_input, shape=shape, rel_shape=rel_shape, src_dims=src_dims, layout=layout, device=device, name=name
    )


@operator(gpu=True)
def squeeze(
    data: DataNode,
    /,
    *,
    axes: Integers | None = None,
    axis_names: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Drop the given axes, whose length must be 1.

    >>> fn.squeeze(labels, axes=0)
    """
    data = as_node(data)
    if axes is None and not axis_names:
        raise ValueError("give axes or axis_names")
    dropped = chosen_axes(data.spec, axes, axis_names)
    layout = "".join(without(data.spec.layout, dropped))
    return with_axes(data, without(range(data.spec.ndim), dropped), layout, device=device, name=name)


@operator(gpu=True)
def expand_dims(
    data: DataNode,
    /,
    *,
    axes: Integers,
    new_axis_names: str = "",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Add axes of length 1.

    >>> fn.expand_dims(images, axes=0, new_axis_names="F")

    Args:
        axes: Their places in the output.
        new_axis_names: Their letters. Without them the output has no layout.
    """
    data = as_node(data)
    added = numbered(axes, data.spec.ndim + np.size(axes))
    if new_axis_names and (len(new_axis_names) != len(added) or len(data.spec.layout) != data.spec.ndim):
        raise ValueError("new_axis_names needs a letter for each new axis, and an input that has a layout")
    sources, letters = list(range(data.spec.ndim)), list(data.spec.layout)
    for axis, letter in sorted(zip(added, new_axis_names.ljust(len(added)), strict=True)):
        sources.insert(axis, -1)
        letters.insert(axis, letter)
    layout = "".join(letters) if new_axis_names or not added else ""
    return with_axes(data, tuple(sources), layout, device=device, name=name)


@operator(gpu=True)
def per_frame(
    data: DataNode, /, *, replace: bool = False, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Mark the first axis as frames, so that as an argument the node gives each frame of a clip its own value.

    >>> fn.per_frame(points)

    Args:
        replace: Rename the first axis even if the input has a layout that does not start with F.
    """
    data = as_node(data)
    spec = data.spec
    if not spec.ndim or (spec.layout[:1] not in ("", "F") and not replace):
        raise ValueError(f"the first axis of {spec} cannot be frames. If it has another name, give replace=True")
    layout = ("F" + spec.layout[1:]).ljust(spec.ndim, "*")
    return with_axes(data, tuple(range(spec.ndim)), layout, device=device, name=name)


@operator(gpu=True)
def nop(data: DataNode, /, *, device: DeviceName | None = None, name: str | None = None) -> DataNode:
    """The input as it is, at no cost.

    >>> fn.nop(images)
    """
    return as_node(data) if device is None and name is None else reinterpret(data, device=device, name=name)
