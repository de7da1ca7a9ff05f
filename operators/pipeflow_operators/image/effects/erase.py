"""Filling boxes of the input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Numbers,
    PerSample,
    Ragged,
    emit,
    operator,
    require_nodes,
    unrolled,
)
from pipeflow.types import Array
from pipeflow_operators.image import regions
from pipeflow_operators.image.checks import refuse_per_frame
from pipeflow_operators.tensor.axes import chosen_axes


@dataclass(frozen=True)
class Erase(CopyOperator):
    layout: str
    axes: tuple[int, ...]
    normalized_anchor: bool
    normalized_shape: bool
    centered: bool
    rules: ClassVar[dict[str, Argument]] = {"fill_value": Argument(None, lambda v: np.ones(v.shape, bool))}
    ragged_arguments: ClassVar[tuple[str, ...]] = ("anchor", "shape")

    def complaint(self, anchors: int, shapes: int) -> str:
        return f"anchor and shape must each have {len(self.axes)} values for every region, not {anchors} and {shapes}"

    def run_cpu(self, ctx: Context, data: Ragged, anchor: Ragged, shape: Ragged, fill_value: Array) -> Ragged:
        rank, axes = len(self.axes), list(self.axes)
        ok = (anchor.sizes == shape.sizes) & (anchor.sizes % rank == 0)
        ctx.require(ok, lambda i: self.complaint(anchor.sizes[i], shape.sizes[i]))
        regions.require_channels(ctx, data, self.layout, fill_value)
        anchors, shapes = (Ragged(v.data, v.sizes[:, None], v.offsets).padded() for v in (anchor, shape))
        ctx.require(np.isfinite(anchors) & np.isfinite(shapes), lambda i: "anchor and shape must be finite")
        samples, region = unrolled(anchor.sizes // rank)
        chosen = samples[:, None], region[:, None] * rank + np.arange(rank)
        limits = data.shapes[samples][:, axes]
        # In float32, so that 0.7 of 10 is 7.
        start = anchors[chosen].astype(np.float32) * (limits if self.normalized_anchor else np.ones(1)).astype("f4")
        size = shapes[chosen].astype(np.float32) * (limits if self.normalized_shape else np.ones(1)).astype("f4")
        start -= size / 2 * self.centered
        first, end = (edge.clip(0, limits).astype(np.int64) for edge in (start, start + size))
        starts, extents = np.zeros_like(data.shapes[samples]), data.shapes[samples]
        starts[:, axes], extents[:, axes] = first, (end - first).clip(0)
        output = ctx.gather(data)
        regions.fill(ctx, output, self.layout, samples, starts, extents, fill_value)
        return output


@operator(gpu=True)
def erase(
    data: DataNode,
    /,
    *,
    anchor: PerSample[Numbers] = (),
    shape: PerSample[Numbers] = (),
    fill_value: PerSample[Numbers] = 0,
    axes: Sequence[int] | int | None = None,
    axis_names: str | None = None,
    normalized: bool = False,
    normalized_anchor: bool = False,
    normalized_shape: bool = False,
    centered_anchor: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Fill boxes with a value, in samples of any rank and type. Edges are rounded down, and what is outside is dropped.

    >>> fn.erase(images, anchor=(0.1, 0.2, 0.6, 0), shape=(9, 12, 4, 30), normalized_anchor=True, fill_value=(1, 2, 3))

    Args:
        anchor: The start of each box along the chosen axes, box after box. Samples may have different numbers of boxes.
        shape: Their sizes, in the same order.
        fill_value: One value, or one for each channel.
        axes: The axes that `anchor` and `shape` refer to; along the others, boxes are whole. By default all but "C".
        axis_names: The same as letters of the layout. It overrides `axes`.
        normalized: Both of the next two.
        normalized_anchor: `anchor` is in fractions of the input's size.
        normalized_shape: `shape` is.
        centered_anchor: `anchor` is the centre of the box.
    """
    require_nodes(data)
    refuse_per_frame(data, anchor=anchor, shape=shape, fill_value=fill_value)
    layout = data.spec.layout or ("HWC" if data.spec.ndim == 3 and axes is None else "")
    if axes is None and not axis_names:
        axes = [n for n in range(data.spec.ndim) if layout[n : n + 1] != "C"]
    if not (chosen := chosen_axes(replace(data.spec, layout=layout), None if axis_names else axes, axis_names)):
        raise ValueError(f"there is no axis to erase along in {data.spec}")
    relative = bool(normalized or normalized_anchor), bool(normalized or normalized_shape)
    primitive = Erase(layout, chosen, *relative, bool(centered_anchor))
    counts = [np.size(value) for value in (anchor, shape) if not isinstance(value, DataNode)]
    if len(counts) == 2 and (counts[0] != counts[1] or counts[0] % len(chosen)):
        raise ValueError(primitive.complaint(*counts))
    return emit(primitive, data, anchor=anchor, shape=shape, fill_value=fill_value, device=device, name=name)
