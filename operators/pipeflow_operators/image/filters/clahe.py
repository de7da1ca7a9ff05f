"""Contrast-limited adaptive histogram equalisation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Frames,
    GridKernel,
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    between,
    frame_row,
    grid_kernel,
    helper,
    operator,
)
from pipeflow.custom.kernels import divided, nearest
from pipeflow.types import Array
from pipeflow_operators.image.checks import require_uint8
from pipeflow_operators.image.filters import lab
from pipeflow_operators.image.filters.histogram import LEVELS, count_tile, histograms

f32, i32, u32, u64 = np.float32, np.int32, np.uint32, np.uint64

_MOST_TILES = 256
_CURVES = frame_row(counts=np.int64, limit=np.int64, scale=f32)
_BLEND = frame_row(**dict.fromkeys(("curves", "quads", "tiles_y", "tiles_x", "work"), np.int64), per_y=f32, per_x=f32)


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


@grid_kernel(_BLEND, i32, u32)
def _gather_quads(row: Row, corner: int, entry: int, curves: Array, quads: Array) -> None:
    """For each corner between tiles, pack the four curves around it into one, so that a value needs one look-up."""
    y = i32(divided(f32(i32(corner)) + f32(0.5), f32(i32(row.tiles_x + 1))))  # `//` would stay in the inner loop
    x, size = corner - y * (row.tiles_x + 1), row.width
    above, below = max(y - 1, 0) * row.tiles_x * size, min(y, row.tiles_y - 1) * row.tiles_x * size
    left, right = row.curves + max(x - 1, 0) * size + entry, row.curves + min(x, row.tiles_x - 1) * size + entry
    upper = curves[u64(above + left)] | curves[u64(above + right)] << 8
    lower = curves[u64(below + left)] | curves[u64(below + right)] << 8
    quads[u64(row.quads + corner * size + entry)] = upper | lower << 16


@helper
def _down(row: Row, y: int) -> Any:
    """Where the quads for a line start, and the weight of their lower tiles."""
    place = f32(i32(y)) * row.per_y + f32(0.5)
    return row.quads + i32(place) * (row.tiles_x + 1) * row.step * LEVELS, place - f32(i32(place))


@helper
def _across(row: Row, x: int) -> Any:
    """Where among those the quads for a value start, and the weight of their right tiles."""
    place = f32(i32(x // row.step)) * row.per_x + f32(0.5)
    return (i32(place) * row.step + x % row.step) * LEVELS, place - f32(i32(place))


@helper
def _blended(quad: Any, down: np.float32, across: np.float32) -> Any:
    a, b, c, d = f32(np.uint8(quad)), f32(np.uint8(quad >> 8)), f32(np.uint8(quad >> 16)), f32(np.uint8(quad >> 24))
    upper, lower = a + across * (b - a), c + across * (d - c)
    return i32(nearest(upper + down * (lower - upper)))


@grid_kernel(_BLEND, u32, np.uint8, np.uint8)
def _blend_value(row: Row, y: int, x: int, quads: Array, source: Array, target: Array) -> None:
    (line, down), (column, across), at = _down(row, y), _across(row, x), y * row.width + x
    target[u64(row.target + at)] = _blended(quads[u64(line + column + source[u64(row.source + at)])], down, across)


@grid_kernel(_BLEND, u32, np.uint8, np.uint8, u32, f32)
def _blend_frame(
    row: Row, _y: int, _x: int, quads: Array, source: Array, target: Array, work: Array, weights: Array
) -> None:
    """For the CPU, where the arithmetic vectorises only in a loop without look-ups."""
    length = row.size_x * row.step
    columns, found, across = work[2 * row.work :], work[2 * row.work + length :], weights[row.work :]
    for x in range(length):
        columns[x], across[x] = _across(row, x)
    for y in range(row.size_y):
        line, down = _down(row, y)
        for x in range(length):
            found[u64(x)] = quads[u64(line + columns[u64(x)] + source[u64(row.source + y * length + x)])]
        for x in range(length):
            target[u64(row.target + y * length + x)] = _blended(found[u64(x)], down, across[u64(x)])


@dataclass(frozen=True)
class Clahe(PixelOperator):
    tiles: tuple[int, int]
    luma_only: bool
    rules: ClassVar[dict[str, Argument]] = {"clip_limit": between(0, np.inf)}
    whole_pixels: ClassVar[bool] = True

    def check_type(self, dtype: np.dtype[Any]) -> None:
        require_uint8(dtype)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        blend = _blend_value if device == "gpu" else _blend_frame
        return [count_tile, _make_curve, _gather_quads, blend, *[lab.to_lab, lab.from_lab] * self.luma_only]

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
            lab.from_lab.run(ctx, rows, colours.data, output.data)
        return output

    def _equalize(self, ctx: Context, frames: Frames, clip_limit: Array, output: Ragged) -> None:
        # OpenCV's rule: unless the tiles fit along both axes, they grow along both.
        size = frames.size // self.tiles + (frames.size % self.tiles).any(axis=1, keepdims=True)
        area = size.prod(axis=1)
        counts = histograms(ctx, frames, self.tiles, size, mirrors=True)
        limit = np.where(clip_limit > 0, (clip_limit * area / LEVELS).clip(1, area), area)
        fields = {"counts": counts.offsets, "limit": limit, "scale": f32(255) / area.astype(f32)}
        _make_curve.run(ctx, frames.table(_CURVES, height=1, width=counts.sizes // LEVELS, **fields), counts.data)
        corners, entries = (self.tiles[0] + 1) * (self.tiles[1] + 1), frames.step * LEVELS
        quads = ctx.allocate(corners * entries[:, None], u32)
        rows = frames.table(_BLEND, output, curves=counts.offsets, quads=quads.offsets, height=corners, width=entries)
        (rows["tiles_y"], rows["tiles_x"]), (rows["per_y"], rows["per_x"]) = self.tiles, 1 / size.T
        _gather_quads.run(ctx, rows, counts.data, quads.data)
        lengths, arrays = rows["size_x"] * rows["step"], (quads.data, frames.batch.data, output.data)
        if ctx.node.device == "gpu":
            rows["height"], rows["width"] = rows["size_y"], lengths
            _blend_value.run(ctx, rows, *arrays)
        else:
            work, weights = ctx.allocate(2 * lengths[:, None], u32), ctx.allocate(lengths[:, None], f32)
            rows["height"], rows["width"], rows["work"] = 1, 1, weights.offsets
            _blend_frame.run(ctx, rows, *arrays, work.data, weights.data)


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
    device: DeviceName | None = None,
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
