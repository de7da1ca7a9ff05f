"""Several nodes as one."""

from dataclasses import dataclass, replace

import numpy as np

from pipeflow.custom import (
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Extents,
    Node,
    Ragged,
    Spec,
    Strided,
    as_node,
    emit,
    operator,
)
from pipeflow_operators.tensor.axes import chosen_axes, numbered


@dataclass(frozen=True)
class Join(CopyOperator):
    spec: Spec
    axis: int

    def infer(self, *inputs: Spec) -> Spec:
        return self.spec

    def known_shape(self, node: Node, index: int) -> Extents:
        shapes = [list(value.extents) for value in node.inputs]
        lengths = [shape.pop(self.axis) if len(shape) == self.spec.ndim else 1 for shape in shapes]
        others = [set(extents) - {None} for extents in zip(*shapes, strict=True)]
        if any(len(extents) > 1 for extents in others):
            raise ValueError(f"cannot join the shapes {' and '.join(str(value.extents) for value in node.inputs)}")
        joined = [next(iter(extents), None) for extents in others]
        joined.insert(self.axis, None if None in lengths else sum(filter(None, lengths)))
        return tuple(joined)

    def run_cpu(self, ctx: Context, *batches: Ragged) -> Ragged:
        if ctx.node.device == "cpu" and not batches[0].shapes.size:  # scalars, which make a size or a point
            return Ragged.dense(np.stack([batch.data[batch.offsets] for batch in batches], axis=1))
        parts = np.stack([batch.shapes for batch in batches])
        parts = parts if parts.shape[2] == self.spec.ndim else np.insert(parts, self.axis, 1, axis=2)
        along = np.arange(self.spec.ndim) == self.axis
        fit = ((parts == parts[0]) | along).all(axis=0)
        ctx.require(fit, lambda i: f"cannot join the shapes {' and '.join(str(b.shapes[i]) for b in batches)}")
        output = ctx.allocate(np.where(along, parts.sum(axis=0), parts[0]), self.spec.dtype)
        whole, corners = Strided.of(output), (parts.cumsum(axis=0) - parts) * along
        sources = (Strided.of(replace(batch, shapes=shapes)) for batch, shapes in zip(batches, parts, strict=True))
        ctx.copy(*((s, whole.window(corner, s.shapes)) for s, corner in zip(sources, corners, strict=True)))
        return output


def _common(inputs: tuple[DataNode, ...]) -> tuple[list[DataNode], Spec]:
    nodes = [as_node(value) for value in inputs]
    spec = replace(nodes[0].spec, layout=max(node.spec.layout for node in nodes))
    if any(node.spec not in (spec, replace(spec, layout="")) for node in nodes):
        listed = " and ".join(dict.fromkeys(str(node.spec) for node in nodes))
        raise ValueError(f"the inputs must agree in type, rank and layout, but are {listed}")
    return nodes, spec


@operator(gpu=True)
def cat(
    first: DataNode,
    /,
    *others: DataNode,
    axis: int | None = None,
    axis_name: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Join the inputs along an axis that they have, by default the first. Their other extents must agree.

    >>> fn.cat(images, images, axis_name="W")
    """
    nodes, spec = _common((first, *others))
    if axis_name is not None and len(axis_name) != 1:
        raise ValueError(f"axis_name must be one letter, not {axis_name!r}")
    (chosen,) = chosen_axes(spec, axis if axis_name else axis or 0, axis_name)
    return emit(Join(spec, chosen), *nodes, device=device, name=name)


@operator(gpu=True)
def stack(
    first: DataNode,
    /,
    *others: DataNode,
    axis: int = 0,
    axis_name: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Join inputs of one shape along a new axis.

    >>> fn.stack(masks, masks, axis=-1, axis_name="C")

    Args:
        axis: Its place in the output.
        axis_name: Its letter. Without one the output has no layout.
    """
    nodes, spec = _common((first, *others))
    (axis,) = numbered(axis, spec.ndim + 1, "axis")
    if axis_name is not None and (len(axis_name) != 1 or len(spec.layout) != spec.ndim):
        raise ValueError("axis_name must be one letter, and needs inputs that have a layout")
    layout = spec.layout[:axis] + axis_name + spec.layout[axis:] if axis_name else ""
    return emit(Join(Spec(spec.dtype, spec.ndim + 1, layout), axis), *nodes, device=device, name=name)
