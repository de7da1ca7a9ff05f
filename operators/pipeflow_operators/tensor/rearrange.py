"""The same values in another order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Arrangement,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Extents,
    ImageOperator,
    Node,
    PerSample,
    Ragged,
    Spec,
    Strided,
    ViewOperator,
    as_node,
    emit,
    operator,
)
from pipeflow.types import Array
from pipeflow_operators.tensor.axes import Integers, checked_layout, numbered, whole_rows
from pipeflow_operators.tensor.subscript import as_sequences


@dataclass(frozen=True)
class Transpose(CopyOperator):
    order: tuple[int, ...]
    layout: str

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], layout=checked_layout(self.layout, inputs[0].ndim))

    def known_shape(self, node: Node, index: int) -> Extents:
        return tuple(node.inputs[0].extents[axis] for axis in self.order)

    def run_cpu(self, ctx: Context, batch: Ragged) -> Ragged:
        if self.order == tuple(sorted(self.order)):
            return ctx.gather(batch)
        return ctx.gather(Strided.of(batch).axes(self.order))


@dataclass(frozen=True)
class RearrangeFrames(CopyOperator):
    ragged_arguments: ClassVar[tuple[str, ...]] = ("new_order",)

    def run_cpu(self, ctx: Context, batch: Ragged, new_order: Ragged) -> Ragged:
        counts, lengths = new_order.sizes, batch.shapes[:, 0]
        frames = new_order.data[Strided.flat(new_order).positions()].astype(np.int64)
        owners = np.arange(ctx.size).repeat(counts)
        wrong = np.bincount(owners[(frames < 0) | (frames >= lengths[owners])], minlength=ctx.size)
        ctx.require(wrong == 0, lambda i: f"new_order is {new_order[i]}, but the sequence has {lengths[i]} frames")
        output = ctx.allocate(np.column_stack([counts, batch.shapes[:, 1:]]), batch.data.dtype)
        sizes = batch.shapes[owners, 1:].prod(axis=1, keepdims=True)
        source = Ragged(batch.data, sizes, batch.offsets[owners] + frames * sizes[:, 0])
        ctx.copy((Strided.of(source), Strided.of(Ragged.packed(output.data, sizes))))
        return output


@dataclass(frozen=True)
class PermuteBatch(ViewOperator):
    def known_shape(self, node: Node, index: int) -> Extents:
        return node.inputs[0].extents

    def run_cpu(self, ctx: Context, batch: Ragged, indices: Array) -> Ragged:
        wanted = f"indices must name one of the batch's {ctx.size} samples"
        if isinstance(ctx.node.arguments["indices"], DataNode):
            rows = whole_rows(ctx, "indices", indices, 1)[:, 0]
            # Not `require`: starting again without the samples at fault would change what the other indices name.
            wrong = (rows < 0) | (rows >= ctx.size)
            ctx.fail_all({i: ValueError(f"{wanted}, not {rows[i]}") for i in np.flatnonzero(wrong).tolist()})
            return batch.take(np.where(wrong, 0, rows))
        rows = indices if indices.ndim == 1 else indices[0, : ctx.size]
        if len(rows) < ctx.size or rows.min() < 0 or rows.max() >= ctx.size:
            raise ValueError(f"{wanted} for each, not {rows.tolist()}")
        return batch.take(rows)


def _whole(name: str, value: PerSample[Integers]) -> None:
    if (spec := as_node(value).spec).dtype.kind not in "iu" or spec.ndim > 1:
        raise TypeError(f"{name} must be a list of integers, not {spec}")


@operator(gpu=True)
def transpose(
    data: DataNode,
    /,
    *,
    perm: Sequence[int] | None = None,
    transpose_layout: bool = True,
    output_layout: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Change the order of the axes.

    >>> fn.transpose(clips, perm=(3, 0, 1, 2))

    Args:
        perm: The input axis that each output axis is. By default they are reversed.
        transpose_layout: Whether the layout's letters move with their axes.
        output_layout: The output's layout, instead.
    """
    data = as_node(data)
    spec = data.spec
    order = tuple(range(spec.ndim))[::-1] if perm is None else numbered(perm, spec.ndim, "perm")
    if len(order) != spec.ndim:
        raise ValueError(f"perm must name each of the {spec.ndim} axes once, not {perm}")
    moved = "".join(spec.layout[axis : axis + 1] for axis in order)
    layout = output_layout or (moved if transpose_layout else spec.layout)
    fuses = isinstance(data.node.operator, ImageOperator) and layout == moved and data.spec.is_image and "C" in layout
    return emit(Arrangement(layout) if fuses else Transpose(order, layout), data, device=device, name=name)


@operator(gpu=True)
def copy(data: DataNode, /, *, device: DeviceName | None = None, name: str | None = None) -> DataNode:
    """The same values in memory of their own.

    >>> fn.copy(images)
    """
    spec = as_node(data).spec
    return emit(Transpose(tuple(range(spec.ndim)), spec.layout), data, device=device, name=name)


@operator(gpu=True)
def sequence_rearrange(
    sequences: DataNode, /, *, new_order: PerSample[Integers], device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Reorder, repeat or drop frames.

    >>> fn.sequence_rearrange(clips, new_order=(1, 0, 1))

    Args:
        new_order: The input frame that each output frame is. A node may give each sample another number of them.
    """
    _whole("new_order", new_order)
    return emit(RearrangeFrames(), as_sequences(sequences), new_order=new_order, device=device, name=name)


@operator(gpu=True, mixes=True)
def permute_batch(
    data: DataNode, /, *, indices: PerSample[Integers], device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Give each sample the value of another in its batch, without a copy.

    >>> fn.permute_batch(images, indices=fn.batch_permutation())

    Args:
        indices: Which: a node with one index per sample, or a list for the whole batch. Only `batch_permutation`
            adapts to a batch that is short, has lost a sample, or is divided by `fn.cond`.
    """
    _whole("indices", indices)
    return emit(PermuteBatch(), data, indices=indices, device=device, name=name)
