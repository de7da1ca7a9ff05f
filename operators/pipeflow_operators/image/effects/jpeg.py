"""The damage that saving as a 4:2:0 JPEG does, without the lossless steps. Rounding and edges follow libjpeg."""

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
    frame_row,
    grid_kernel,
    helper,
    operator,
)
from pipeflow.custom.kernels import colour_at
from pipeflow.types import Array
from pipeflow_operators.image.checks import require_uint8
from pipeflow_operators.image.effects import dct

i32, u64 = np.int32, np.uint64

# A frame's work area has Y, Cb and Cr, each of `lines` by `pitch`, and then Cb above Cr at half the resolution.
_PLANES = dict.fromkeys(("planes", "lines", "pitch"), np.int64)
_PIXEL_ROW = frame_row(channels=np.int64, colour_stride=np.int64, **_PLANES)
_PLANE_ROW = frame_row(**_PLANES)
_HALF = 1 << 15  # colours are weighted in units of 2**-16


@helper
def _full(row: Row, plane: int, y: int) -> Any:
    """Where a line starts, in the order that `dct` wants."""
    return row.planes + (plane * row.lines + (y & 7) * (row.lines >> 3) + (y >> 3)) * row.pitch


@helper
def _half(row: Row, plane: int, y: int) -> Any:
    stacked = y + (plane - 1) * (row.lines >> 1)
    return _full(row, 3, 0) + ((stacked & 7) * (row.lines >> 3) + (stacked >> 3)) * (row.pitch >> 1)


@grid_kernel(_PIXEL_ROW, np.uint8, np.uint8)
def _separate(row: Row, y: int, x: int, source: Array, work: Array) -> None:
    pixel = min(y, row.size_y - 1) * row.size_x + x
    r = i32(source[u64(row.source + colour_at(row, pixel, 0))])
    g = i32(source[u64(row.source + colour_at(row, pixel, 1))])
    b = i32(source[u64(row.source + colour_at(row, pixel, 2))])
    work[u64(_full(row, 0, y) + x)] = i32(19595 * r + 38470 * g + 7471 * b + _HALF) >> 16
    work[u64(_full(row, 1, y) + x)] = i32(-11059 * r - 21709 * g + _HALF * b + 257 * _HALF - 1) >> 16
    work[u64(_full(row, 2, y) + x)] = i32(_HALF * r - 27439 * g - 5329 * b + 257 * _HALF - 1) >> 16


@grid_kernel(_PLANE_ROW, np.uint8)
def _extend_lines(row: Row, line: int, x: int, work: Array) -> None:
    last = row.planes + line * row.pitch + row.size_x - 1
    work[u64(last + 1 + x)] = work[u64(last)]


@grid_kernel(_PLANE_ROW, np.uint8)
def _shrink_chroma(row: Row, line: int, x: int, work: Array) -> None:
    plane, y = 1 + (line & 1), line >> 1
    top = 2 * min(y, (row.size_y - 1) >> 1)
    upper, lower = _full(row, plane, top) + 2 * x, _full(row, plane, top + 1) + 2 * x
    total = i32(work[u64(upper)]) + i32(work[u64(upper + 1)]) + i32(work[u64(lower)]) + i32(work[u64(lower + 1)])
    work[u64(_half(row, plane, y) + x)] = np.uint16(total + 1 + (x & 1)) >> 2


@helper
def _column(work: Array, near: int, far: int) -> Any:
    return np.uint16(3 * i32(work[u64(near)]) + i32(work[u64(far)]))


@grid_kernel(_PLANE_ROW, np.uint8, np.uint8)
def _grow_chroma(row: Row, line: int, x: int, work: Array, target: Array) -> None:
    """Linear, except in images of up to four pixels across. `target` is `work`, named apart so that it vectorises."""
    plane, y, smooth = 1 + (line & 1), line >> 1, row.width > 2
    other = min(max((y >> 1) + 2 * (y & 1) - 1, 0), (row.size_y - 1) >> 1) if smooth else y >> 1
    near, far = _half(row, plane, y >> 1) + x, _half(row, plane, other) + x
    before, own, after = _column(work, near - 1, far - 1), _column(work, near, far), _column(work, near + 1, far + 1)
    before, after = before if smooth & (i32(x) > 0) else own, after if smooth & (i32(x + 1) < i32(row.width)) else own
    at = _full(row, plane, y) + 2 * x
    target[u64(at)] = np.uint16(3 * own + before + 8) >> 4
    target[u64(at + 1)] = np.uint16(3 * own + after + 7) >> 4


@helper
def _level(luma: Any, change: Any) -> Any:
    return min(max(i32(luma + (i32(change + _HALF) >> 16)), i32(0)), i32(255))


@grid_kernel(_PIXEL_ROW, np.uint8, np.uint8)
def _combine(row: Row, y: int, x: int, work: Array, target: Array) -> None:
    luma, pixel = i32(work[u64(_full(row, 0, y) + x)]), y * row.size_x + x
    cb, cr = i32(work[u64(_full(row, 1, y) + x)]) - 128, i32(work[u64(_full(row, 2, y) + x)]) - 128
    target[u64(row.target + colour_at(row, pixel, 0))] = _level(luma, 91881 * cr)
    target[u64(row.target + colour_at(row, pixel, 1))] = _level(luma, -22554 * cb - 46802 * cr)
    target[u64(row.target + colour_at(row, pixel, 2))] = _level(luma, 116130 * cb)


@dataclass(frozen=True)
class JpegDistortion(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"quality": Argument()}
    whole_pixels: ClassVar[bool] = True

    def check_type(self, dtype: np.dtype[Any]) -> None:
        require_uint8(dtype)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return _separate, _extend_lines, _shrink_chroma, *dct.KERNELS, _grow_chroma, _combine

    def apply(self, ctx: Context, frames: Frames, quality: Array) -> Ragged:
        colour_stride, (height, width) = frames.colour_stride(ctx), frames.size.T
        lines, pitch = -(-frames.size.T // 16) * 16
        area = lines * pitch
        work = ctx.allocate((area * 7 // 2 + 64)[:, None], np.uint8)  # `_grow_chroma` reads one value past the end
        output = ctx.allocate(frames.batch.shapes, np.uint8)
        planes = {"planes": work.offsets, "lines": lines, "pitch": pitch}
        pixels, rows = (
            frames.table(_PIXEL_ROW, output, colour_stride=colour_stride, **planes),
            frames.table(_PLANE_ROW, **planes),
        )

        def run(kernel: GridKernel, table: Array, height: Array, width: Array, *arrays: Any) -> None:
            table["height"], table["width"] = height, width
            kernel.run(ctx, table, *arrays)

        run(_separate, pixels, lines, width, frames.batch.data, work.data)
        run(_extend_lines, rows, 3 * lines, pitch - width, work.data)
        run(_shrink_chroma, rows, lines, pitch // 2, work.data)
        offsets, blocks = work.offsets[:, None] + area[:, None] * (0, 3), area[:, None] // (64, 128)
        dct.quantise(ctx, work.data, offsets, blocks, quality.clip(1, 100).astype(np.int64))
        run(_grow_chroma, rows, 2 * height, (width + 1) // 2, work.data, work.data)
        run(_combine, pixels, height, width, work.data, output.data)
        return output


@operator(gpu=True)
def jpeg_compression_distortion(
    images: DataNode, /, *, quality: PerSample[int] = 50, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Give uint8 RGB or grey images the pixels that they would have after libjpeg saved (4:2:0) and loaded them.

    >>> fn.jpeg_compression_distortion(images, quality=20)

    Args:
        quality: From 1 (worst) to 100. Other values are clamped.
    """
    return JpegDistortion().emit(images, quality=quality, device=device, name=name)
