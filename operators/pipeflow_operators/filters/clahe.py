"""Contrast-limited adaptive histogram equalisation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.families.grid import GridKernel, grid_kernel
from pipeflow.families.pixels import Frames, PixelOperator, frame_row, require_uint8
from pipeflow.graph.node import DataNode
from pipeflow.graph.operator import Argument, between
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, PerSample
from pipeflow.kernels.maths import nearest
from pipeflow.native.jit import Row, helper
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array
from pipeflow_operators.filters import lab
from pipeflow_operators.filters.histogram import LEVELS, count_tile, histograms

f32, i32, u64 = np.float32, np.int32, np.uint64

_MOST_TILES = 256
_CURVES = frame_row(counts=np.int64, limit=np.int64, scale=f32)
_BLEND = frame_row(channels=np.int64, curves=np.int64, tiles_y=i32, tiles_x=i32, per_y=f32, per_x=f32)


@grid_kernel(_CURVES, np.int32, block=(1, 32))
def _make_curve(row: Row, _y: int, histogram: int, counts: Array) -> None:
    """Share out what lies above the limit, and replace each count by the level that its own becomes."""
    own, excess = row.counts + histogram * LEVELS, 0
    for level in range(LEVELS):
        excess += max(counts[u64(own + level)] - row.limit, 0)
    rest = excess % LEVELS  # one each, to levels that are evenly spaced
    spacing, lucky, below = LEVELS // max(rest, 1), 0, 0
    for level in range(LEVELS):
        below += min(counts[u64(own + level)], row.limit) + excess // LEVELS
        if level == lucky and rest:
            below, rest, lucky = below + 1, rest - 1, lucky + spacing
        counts[u64(own + level)] = i32(nearest(min(f32(255), f32(below) * row.scale)))


@helper
def _neighbours(position: int, per_pixel: np.float32, tiles: int) -> Any:
    """The tiles whose centres lie before and after a pixel, and the second one's weight."""
    place = f32(i32(position)) * per_pixel + f32(0.5)
    after = i32(place)
    return max(after - 1, 0), min(after, tiles - 1), place - f32(after)


@helper
def _between(curves: Array, first: int, second: int, weight: np.float32) -> np.float32:
    start = f32(curves[u64(first)])
    return start + weight * (f32(curves[u64(second)]) - start)


@grid_kernel(_BLEND, np.int32, np.uint8, np.uint8)
def _blend_curves(row: Row, y: int, x: int, curves: Array, source: Array, target: Array) -> None:
    top, bottom, down = _neighbours(y, row.per_y, row.tiles_y)
    left, right, across = _neighbours(x, row.per_x, row.tiles_x)
    at, size = (y * row.width + x) * row.channels, row.channels * LEVELS
    above, below = row.curves + top * row.tiles_x * size, row.curves + bottom * row.tiles_x * size
    for c in range(row.channels):
        entry = c * LEVELS + source[u64(row.source + at + c)]
        upper = _between(curves, above + left * size + entry, above + right * size + entry, across)
        lower = _between(curves, below + left * size + entry, below + right * size + entry, across)
        target[u64(row.target + at + c)] = i32(nearest(upper + down * (lower - upper)))


@dataclass(frozen=True)
class Clahe(PixelOperator):
    tiles: tuple[int, int]
    luma_only: bool
    rules: ClassVar[dict[str, Argument]] = {"clip_limit": between(0, np.inf)}
    whole_pixels: ClassVar[bool] = True

    def check_type(self, dtype: np.dtype[Any]) -> None:
        require_uint8(dtype)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [count_tile, _make_curve, _blend_curves, *[lab.to_lab, lab.from_lab] * self.luma_only]

    def apply(self, ctx: Context, frames: Frames, clip_limit: Array) -> Ragged:
        output = ctx.allocate(frames.batch.shapes, np.uint8)
        coloured = (frames.extent("C") == 3) & self.luma_only
        if not coloured.all():
            planes, owners = frames.take(~coloured).planes()
            self._equalize(ctx, planes, clip_limit[~coloured][owners], output)
        if coloured.any():
            frames = frames.take(coloured)
            colours = ctx.allocate(np.insert(frames.size, 0, 3, axis=1), np.uint8)
            rows = frames.table(lab.ROW, output, colour_stride=frames.area, planes=colours.offsets)
            lab.to_lab.run(ctx, rows, lab.TABLES, frames.batch.data, colours.data)
            lightness = Ragged(colours.data, frames.size, colours.offsets)
            self._equalize(ctx, Frames.of(lightness, "HW"), clip_limit[coloured], lightness)
            lab.from_lab.run(ctx, rows, lab.TABLES, colours.data, output.data)
        return output

    def _equalize(self, ctx: Context, frames: Frames, clip_limit: Array, output: Ragged) -> None:
        # OpenCV's rule: unless the tiles fit along both axes, they grow along both.
        size = frames.size // self.tiles + (frames.size % self.tiles).any(axis=1, keepdims=True)
        area = size.prod(axis=1)
        counts = histograms(ctx, frames, self.tiles, size, mirrors=True)
        limit = np.where(clip_limit > 0, (clip_limit * area / LEVELS).clip(1, area), area)
        fields = {"counts": counts.offsets, "limit": limit, "scale": f32(255) / area.astype(f32)}
        _make_curve.run(ctx, frames.table(_CURVES, height=1, width=counts.sizes // LEVELS, **fields), counts.data)
        rows = frames.table(_BLEND, output, curves=counts.offsets, tiles_y=self.tiles[0], tiles_x=self.tiles[1])
        rows["per_y"], rows["per_x"] = 1 / size.T
        _blend_curves.run(ctx, rows, counts.data, frames.batch.data, output.data)


@operator(gpu=True)
def clahe(
    images: DataNode,
    /,
    *,
    tiles_x: int,
    tiles_y: int,
    clip_limit: PerSample[float],
    luma_only: bool = True,
    bins: int = LEVELS,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Equalise each tile of a uint8 image with a limit on the contrast, and blend between tiles, as OpenCV does.

    >>> fn.clahe(images, tiles_x=3, tiles_y=2, clip_limit=2.5, luma_only=False)
    >>> fn.clahe(images, tiles_x=2, tiles_y=2, clip_limit=4)

    Args:
        tiles_x: Tiles across, up to 256.
        tiles_y: Tiles down, up to 256.
        clip_limit: The highest that a bin of the histogram may be, in multiples of their mean. 0 is no limit.
        luma_only: Treat three channels as RGB, and change only their CIE lightness. Otherwise, and with any other
            number of channels, each is equalised by itself.
        bins: Must be 256.
    """
    if not all(isinstance(tiles, int | np.integer) and 1 <= tiles <= _MOST_TILES for tiles in (tiles_x, tiles_y)):
        raise ValueError(f"tiles_x and tiles_y must be integers from 1 to {_MOST_TILES}, not {tiles_x} and {tiles_y}")
    if bins != LEVELS:
        raise ValueError(f"bins must be {LEVELS}, not {bins}")
    return Clahe((tiles_y, tiles_x), bool(luma_only)).emit(images, clip_limit=clip_limit, device=device, name=name)
