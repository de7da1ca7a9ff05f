"""Tone curves made from each channel's histogram."""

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
    Numbers,
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    between,
    frame_row,
    grid_kernel,
    helper,
    operator,
    record,
)
from pipeflow.custom.kernels import divided, nearest
from pipeflow.types import Array
from pipeflow_operators.image.checks import require_uint8
from pipeflow_operators.image.filters.convolution import REFLECT_101, inside

f32, u64 = np.float32, np.uint64

LEVELS = 256
_GPU_TILES = 16  # along each axis. Each has its own thread and counters, since grid kernels have no atomics
_OPENCV, _PILLOW, _STRETCH = range(3)

_TILES = frame_row(channels=np.int64, tile_y=np.int64, tile_x=np.int64, counts=np.int64, mirrors=np.bool_)
_CURVE = record(**dict.fromkeys(("height", "width", "counts", "tiles", "total", "rule", "darkest", "brightest"), "i8"))
_LOOK_UP = frame_row(channels=np.int64, curves=np.int64)


@grid_kernel(_TILES, np.uint8, np.int32)
def count_tile(row: Row, y: int, x: int, source: Array, counts: Array) -> None:
    own = row.counts + (y * row.width + x) * row.channels * LEVELS
    for n in range(row.channels * LEVELS):
        counts[u64(own + n)] = 0
    left, right, bottom = x * row.tile_x, (x + 1) * row.tile_x, (y + 1) * row.tile_y
    for j in range(y * row.tile_y, bottom if row.mirrors else min(bottom, row.size_y)):
        line = row.source + inside(j, row.size_y, REFLECT_101) * row.size_x * row.channels
        for i in range(left, min(right, row.size_x)):
            for c in range(row.channels):
                counts[u64(own + c * LEVELS + source[u64(line + i * row.channels + c)])] += 1
        for i in range(max(left, row.size_x), right if row.mirrors else 0):
            pixel = line + inside(i, row.size_x, REFLECT_101) * row.channels
            for c in range(row.channels):
                counts[u64(own + c * LEVELS + source[u64(pixel + c)])] += 1


def histograms(ctx: Context, frames: Frames, tiles: tuple[int, int], size: Array, *, mirrors: bool) -> Ragged:
    """For each frame, `[tile, channel, level]` counts. Past the frame's end, tiles are mirrored or else cut short."""
    counts = ctx.allocate(frames.step[:, None] * (tiles[0] * tiles[1] * LEVELS), np.int32)
    fields = {"height": tiles[0], "width": tiles[1], "tile_y": size[:, 0], "tile_x": size[:, 1], "mirrors": mirrors}
    count_tile.run(ctx, frames.table(_TILES, counts=counts.offsets, **fields), frames.batch.data, counts.data)
    return counts


@grid_kernel(_CURVE, np.int32)
def _merge_tiles(row: Row, channel: int, level: int, counts: Array) -> None:
    first = row.counts + channel * LEVELS + level
    for tile in range(1, row.tiles):
        counts[u64(first)] += counts[u64(first + tile * row.height * LEVELS)]


@helper
def _level_after(counts: Array, own: int, skipped: int, level: int, direction: int) -> int:
    """The first level, in a direction, that has a value left once `skipped` values are gone."""
    while 0 <= level + direction < LEVELS and skipped >= counts[u64(own + level)]:
        skipped -= counts[u64(own + level)]
        level += direction
    return level


@grid_kernel(_CURVE, np.int32, block=(1, 32))
def _make_curve(row: Row, _y: int, channel: int, counts: Array) -> None:
    """Replace each count by the level that its own becomes."""
    own = row.counts + channel * LEVELS
    low, high = _level_after(counts, own, row.darkest, 0, 1), _level_after(counts, own, row.brightest, LEVELS - 1, -1)
    darkest, share = counts[u64(own + low)], (row.total - counts[u64(own + high)]) // 255
    below = 0
    for level in range(LEVELS):
        count = counts[u64(own + level)]
        if high <= low or (row.rule == _PILLOW and share == 0):
            mapped = level
        elif row.rule == _OPENCV:
            scaled = f32(below + count - darkest) * divided(f32(255), f32(row.total - darkest))
            mapped = int(nearest(min(f32(255), scaled)))
        elif row.rule == _PILLOW:
            mapped = (below + share // 2) // share
        else:
            mapped = (level - low) * 255 // (high - low)
        counts[u64(own + level)] = min(max(mapped, 0), 255)
        below += count


@grid_kernel(_LOOK_UP, np.int32, np.uint8, np.uint8)
def _look_up(row: Row, y: int, x: int, curves: Array, source: Array, target: Array) -> None:
    at = (y * row.width + x) * row.channels
    for c in range(row.channels):
        target[u64(row.target + at + c)] = curves[u64(row.curves + c * LEVELS + source[u64(row.source + at + c)])]


@dataclass(frozen=True)
class ToneCurve(PixelOperator):
    rule: int
    rules: ClassVar[dict[str, Argument]] = {"cutoff": between(0, 100, width=2)}

    def check_type(self, dtype: np.dtype[Any]) -> None:
        require_uint8(dtype)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [count_tile, _make_curve, _look_up, *[_merge_tiles] * (device == "gpu")]

    def apply(self, ctx: Context, frames: Frames, cutoff: Array | None = None) -> Ragged:
        tiles = _GPU_TILES if ctx.node.device == "gpu" else 1
        counts = histograms(ctx, frames, (tiles, tiles), -(-frames.size // tiles), mirrors=False)
        rows = np.zeros(len(frames), _CURVE)
        rows["counts"], rows["tiles"], rows["total"], rows["rule"] = counts.offsets, tiles**2, frames.area, self.rule
        if cutoff is not None:
            rows["darkest"], rows["brightest"] = frames.area * cutoff.T // 100
        if tiles > 1:
            rows["height"], rows["width"] = frames.step, LEVELS
            _merge_tiles.run(ctx, rows, counts.data)
        rows["height"], rows["width"] = 1, frames.step
        _make_curve.run(ctx, rows, counts.data)
        return frames.map(ctx, _look_up, counts.data, curves=counts.offsets)


@operator(gpu=True)
def equalize(
    images: DataNode, /, *, method: str = "opencv", device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Flatten the histogram of each channel of each uint8 image or frame.

    >>> fn.equalize(images)
    >>> fn.equalize(images, method="pillow")

    Args:
        method: Whose result to give: "opencv" (`equalizeHist`, which is also DALI's) or "pillow"
            (`ImageOps.equalize`, which AutoAugment is defined by).
    """
    if method not in ("opencv", "pillow"):
        raise ValueError(f'method must be "opencv" or "pillow", not {method!r}')
    return ToneCurve(_OPENCV if method == "opencv" else _PILLOW).emit(images, device=device, name=name)


@operator(gpu=True)
def autocontrast(
    images: DataNode, /, *, cutoff: PerSample[Numbers] = 0, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Stretch each channel of each uint8 image or frame to 0..255, as Pillow's `ImageOps.autocontrast` does.

    >>> fn.autocontrast(images, cutoff=(10, 5))

    Args:
        cutoff: The percentage of values to disregard at each end, or at the dark and at the bright end.
    """
    return ToneCurve(_STRETCH).emit(images, cutoff=cutoff, device=device, name=name)
