"""Hiding parts of the input."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.families.grid import GridKernel, GridOperator, grid_kernel
from pipeflow.families.pixels import Frames, MovingOperator, bits_of, frame_row, padded, unrolled
from pipeflow.graph.node import DataNode, Node, Spec
from pipeflow.graph.operator import Argument
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, Numbers, PerSample, emit, require_nodes
from pipeflow.native.jit import Row
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array
from pipeflow_operators.effects import boxes

u32, u64 = np.uint32, np.uint64


@dataclass(frozen=True)
class Erase(GridOperator):
    layout: str
    axes: tuple[int, ...]
    normalized_anchor: bool
    normalized_shape: bool
    centered: bool
    rules: ClassVar[dict[str, Argument]] = {"fill_value": Argument(None, lambda v: np.ones(v.shape, bool))}
    ragged_arguments: ClassVar[tuple[str, ...]] = ("anchor", "shape")

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [boxes.copy_bytes]

    def complaint(self, anchors: int, shapes: int) -> str:
        return f"anchor and shape must each have {len(self.axes)} values for every region, not {anchors} and {shapes}"

    def compute(self, ctx: Context, data: Ragged, anchor: Ragged, shape: Ragged, fill_value: Array) -> Ragged:
        rank, axes = len(self.axes), list(self.axes)
        ok = (anchor.sizes == shape.sizes) & (anchor.sizes % rank == 0)
        ctx.require(ok, lambda i: self.complaint(anchor.sizes[i], shape.sizes[i]))
        boxes.require_channels(ctx, data, self.layout, fill_value)
        anchors, shapes = (padded(Ragged(v.data, v.sizes[:, None], v.offsets)) for v in (anchor, shape))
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
        output = boxes.duplicate(ctx, data, self.layout)
        boxes.fill(ctx, output, self.layout, samples, starts, extents, fill_value)
        return output


def _chosen_axes(spec: Spec, layout: str, axes: Sequence[int] | int | None, names: str | None) -> tuple[int, ...]:
    if names is not None:
        if not set(names) <= set(layout):
            raise ValueError(f"axis_names is {names!r}, but the input is {spec}")
        axes = [layout.index(name) for name in names]
    elif axes is None:
        axes = [n for n in range(spec.ndim) if layout[n : n + 1] != "C"]
    given = np.ravel(axes).tolist()
    chosen = tuple(axis % spec.ndim for axis in given if -spec.ndim <= axis < spec.ndim)
    if not chosen or len(set(chosen)) != len(given):
        raise ValueError(f"the axes must be one or more different axes of the input, {spec}, not {given}")
    return chosen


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
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Fill boxes with a value, in samples of any rank and type. Edges are rounded down, and what is outside is dropped.

    >>> fn.erase(images, anchor=(0.1, 0.2, 0.6, 0), shape=(9, 12, 4, 30), normalized_anchor=True, fill_value=(1, 2, 3))

    Args:
        anchor: The start of each box along the chosen axes, box after box. Samples may have different numbers of boxes.
        shape: Their sizes, in the same order.
        fill_value: One value, or one for each channel.
        axes: The axes that `anchor` and `shape` refer to; along the others, boxes are whole. By default all but "C",
            or "HW" for clips.
        axis_names: The same as letters of the layout. It overrides `axes`.
        normalized: Both of the next two.
        normalized_anchor: `anchor` is in fractions of the input's size.
        normalized_shape: `shape` is.
        centered_anchor: `anchor` is the centre of the box.
    """
    require_nodes(data)
    layout = data.spec.layout or ("HWC" if data.spec.ndim == 3 and axes is None else "")
    if axes is None and axis_names is None and layout in ("FHWC", "FCHW", "FHW"):
        axis_names = "HW"
    chosen = _chosen_axes(data.spec, layout, axes, axis_names)
    relative = bool(normalized or normalized_anchor), bool(normalized or normalized_shape)
    primitive = Erase(layout, chosen, *relative, bool(centered_anchor))
    counts = [np.size(value) for value in (anchor, shape) if not isinstance(value, DataNode)]
    if len(counts) == 2 and (counts[0] != counts[1] or counts[0] % len(chosen)):
        raise ValueError(primitive.complaint(*counts))
    return emit(primitive, data, anchor=anchor, shape=shape, fill_value=fill_value, device=device, name=name)


# Places in the grid are in 2**-32 of a tile, so that integers wrap around as the pattern does, alike on all devices.
_GRID = frame_row(channels=np.int64, **dict.fromkeys(("u", "u_x", "u_y", "v", "v_x", "v_y", "half_side"), u32))


@functools.cache
def _masker(dtype: np.dtype[Any]) -> GridKernel:
    bits = bits_of(dtype)

    @grid_kernel(_GRID, bits, bits)
    def mask_pixel(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        u, v = u32(row.u + u32(x) * row.u_x + u32(y) * row.u_y), u32(row.v + u32(x) * row.v_x + u32(y) * row.v_y)
        hidden = u32(max(u, v) >> 1) < row.half_side
        at = (y * row.width + x) * row.channels
        for c in range(row.channels):
            value = source[u64(row.source + at + c)]
            target[u64(row.target + at + c)] = bits(0) if hidden else value

    return mask_pixel


@dataclass(frozen=True)
class GridMask(MovingOperator):
    rules: ClassVar[dict[str, Argument]] = {
        "tile": Argument(1, lambda v: np.isfinite(v) & (v > 0), "positive"),
        **dict.fromkeys(("ratio", "angle", "shift_x", "shift_y"), Argument()),
    }

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_masker(dtype)]

    def apply(
        self, ctx: Context, frames: Frames, tile: Array, ratio: Array, angle: Array, shift_x: Array, shift_y: Array
    ) -> Ragged:
        cos, sin = np.cos(angle), np.sin(angle)
        # The nudge outweighs the rounding of the steps, so a pixel on an edge is always after it.
        nudge = np.minimum(tile * 2.0**-16, 0.01)
        pixels = {"u": nudge - shift_x, "u_x": cos, "u_y": -sin, "v": nudge - shift_y, "v_x": sin, "v_y": cos}
        fields = {key: np.rint(value / tile % 1 * 2**32).astype(np.int64) for key, value in pixels.items()}
        return frames.map(ctx, _masker(frames.dtype), half_side=ratio.clip(0, 1) * 2**31, **fields)


@operator(gpu=True)
def grid_mask(
    images: DataNode,
    /,
    *,
    tile: PerSample[int] = 100,
    ratio: PerSample[float] = 0.5,
    angle: PerSample[float] = 0.0,
    shift_x: PerSample[float] = 0.0,
    shift_y: PerSample[float] = 0.0,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Set a regular grid of squares to zero (GridMask).

    >>> fn.grid_mask(images, tile=9, ratio=0.4, angle=0.3, shift_x=2, shift_y=-1)

    Args:
        tile: The distance from one square to the next, in pixels.
        ratio: A square's side, as a fraction of `tile`.
        angle: The grid's rotation about the top left corner, in radians, counter-clockwise.
        shift_x: How far the grid is then moved along its own x axis, in pixels.
        shift_y: The same along its y axis.
    """
    shifts = {"shift_x": shift_x, "shift_y": shift_y}
    return GridMask().emit(images, tile=tile, ratio=ratio, angle=angle, **shifts, device=device, name=name)
