"""Windows that reach beyond an array."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    PerSample,
    Ragged,
    Strided,
    as_node,
    between,
    emit,
    operator,
    saturated,
    starts,
)
from pipeflow.types import Array
from pipeflow_operators.tensor.axes import MAX_ELEMENTS, Integers, chosen_axes, require_sensible


def filled_window(ctx: Context, batch: Ragged, start: Array, shapes: Array, fill: Strided) -> Ragged:
    """A window whose part outside the array comes from `fill`, which has its shape. No element is written twice."""
    output = ctx.allocate(shapes, batch.data.dtype)
    whole, low = Strided.of(output), np.clip(-start, 0, shapes)
    high = np.clip(batch.shapes - start, low, shapes)
    pairs = [(Strided.of(batch).window(start + low, high - low), whole.window(low, high - low))]
    first, end = np.zeros_like(shapes), shapes
    for axis in np.eye(shapes.shape[1], dtype=bool):  # peel off the slabs before and after, one axis at a time
        for corner, far in ((first, np.where(axis, low, end)), (np.where(axis, high, first), end)):
            if (far > corner).all(axis=1).any():
                pairs.append((fill.window(corner, far - corner), whole.window(corner, far - corner)))
        first, end = np.where(axis, low, first), np.where(axis, high, end)
    ctx.copy(*pairs)
    return output


def extended(ctx: Context, batch: Ragged, axis: int, start: Array, length: Array, border: str) -> Ragged:
    """A window along one axis, where the array's own values go on beyond its ends: one box for each repeat."""
    along, extent = np.arange(batch.shapes.shape[1]) == axis, batch.shapes[:, axis]
    output = ctx.allocate(np.where(along, length[:, None], batch.shapes), batch.data.dtype)
    period = np.maximum(extent - (border == "reflect_101"), 1)
    counts = (start + length - 1) // period - start // period + 1
    owners = np.arange(ctx.size).repeat(counts)
    start, length, period, extent = start[owners], length[owners], period[owners], extent[owners]
    repeat = start // period + np.arange(len(owners)) - starts(counts)[owners]
    first, end = np.maximum(repeat * period, start), np.minimum((repeat + 1) * period, start + length)
    at, step = first - repeat * period, np.ones_like(first)
    if border == "clamp":
        at, step = first.clip(0, extent - 1), step * (repeat == 0)
    elif border != "wrap":
        at, step = np.where(repeat % 2, (extent - 1 - at, -step), (at, step))
    shapes = np.where(along, (end - first)[:, None], batch.shapes[owners])
    source = Strided.of(batch).take(owners).window(along * at[:, None], shapes, np.where(along, step[:, None], 1))
    ctx.copy((source, Strided.of(output).take(owners).window(along * (first - start)[:, None], shapes)))
    return output


@dataclass(frozen=True)
class Pad(CopyOperator):
    axes: tuple[int, ...]
    rules: ClassVar[dict[str, Argument]] = {
        "shape": between(-1, MAX_ELEMENTS, width=None),
        "align": between(1, MAX_ELEMENTS, width=None),
        "fill_value": Argument(1, np.isreal, "a number"),
    }

    def run_cpu(self, ctx: Context, batch: Ragged, fill_value: Array, shape: Array, align: Array) -> Ragged:
        for name, values in (("shape", shape), ("align", align)):
            _check_count(name, values.shape[1], self.axes)
        extents, shapes, multiple = batch.shapes[:, self.axes], batch.shapes.copy(), align.astype(np.int64)
        wanted = np.where(shape > 0, np.maximum(shape.astype(np.int64), extents), extents.max(axis=0))
        shapes[:, self.axes] = -(-wanted // multiple) * multiple
        require_sensible(ctx, shapes)
        if (shapes == batch.shapes).all():
            return batch
        dtype = batch.data.dtype
        whole = saturated(np, np.trunc(fill_value), np.dtype(np.int64))  # it then wraps, so that -1 is 255 in uint8
        fill = Ragged.dense(whole.astype(dtype) if dtype.kind in "iub" else saturated(np, fill_value, dtype))
        return filled_window(ctx, batch, np.zeros_like(shapes), shapes, Strided.of(fill).broadcast(shapes))


def _check_count(name: str, count: int, axes: tuple[int, ...]) -> None:
    if count not in (1, len(axes)):
        raise ValueError(f"{name} has {count} values for {len(axes)} axes")


@operator(gpu=True, mixes=True)
def pad(
    data: DataNode,
    /,
    *,
    fill_value: PerSample[float] = 0.0,
    axes: Integers | None = None,
    axis_names: str | None = None,
    shape: PerSample[Integers] | None = None,
    align: PerSample[Integers] | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Extend samples at their ends, by default to the largest extents in the batch.

    >>> fn.pad(images, fill_value=7, axis_names="HW", align=8)
    >>> fn.pad(boxes, fill_value=-1, axes=0, shape=5)

    Args:
        fill_value: For integers it wraps around, so -1 is 255 in uint8.
        axes: The axes to extend, by default all.
        shape: The least extent for all of those axes, or for each. -1 is the largest in the batch.
        align: Round the extents up to multiples of this, for all of those axes or for each.
    """
    data = as_node(data)
    chosen = chosen_axes(data.spec, axes, axis_names) or tuple(range(data.spec.ndim))
    sizes = {"shape": -1 if shape is None else shape, "align": 1 if align is None else align}
    for key, value in sizes.items():
        if not isinstance(value, DataNode):
            _check_count(key, np.size(value), chosen)
    return emit(Pad(chosen), data, fill_value=fill_value, device=device, name=name, **sizes)
