"""Affine warps as Pillow samples them, which is how the published augmentation policies are defined.

A pixel is the fill or else wholly from the image, whose edge is repeated, and the cubic is sharper than OpenCV's.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, Frames, GridKernel, PixelOperator, Ragged, Row, frame_row, grid_kernel, helper
from pipeflow.types import Array

f32, i32, u64 = np.float32, np.int32, np.uint64

_FRAME = frame_row(channels=np.int64, matrix=(f32, 6), fill=(f32, 3), taps=np.int64, rounding=f32)


@helper
def _weights(t: Any, taps: int) -> Any:
    """Of the pixels at -1, 0, 1 and 2, for a place that is t past 0."""
    rest = f32(1) - t
    if taps == 2:
        return f32(0), rest, t, f32(0)
    return -t * rest * rest, f32(1) + t * t * (t - f32(2)), f32(1) + rest * rest * (rest - f32(2)), -t * t * rest


@helper
def _taps(place: Any, extent: int, stride: int) -> Any:
    """The offsets of the four pixels around a place, and how far it is past the second."""
    after: Any = np.int64(i32(place + f32(0.5)))
    last = extent - 1
    offsets = max(after - 2, 0), max(after - 1, 0), min(after, last), min(after + 1, last)
    fraction = place + f32(0.5) - f32(i32(after))
    return (offsets[0] * stride, offsets[1] * stride, offsets[2] * stride, offsets[3] * stride), fraction


@helper
def _sum(source: Array, at: int, offsets: Any, weights: Any) -> Any:
    near = weights[1] * f32(source[u64(at + offsets[1])]) + weights[2] * f32(source[u64(at + offsets[2])])
    return near + weights[0] * f32(source[u64(at + offsets[0])]) + weights[3] * f32(source[u64(at + offsets[3])])


@functools.cache
def _warper(dtype: np.dtype[Any]) -> GridKernel:
    whole = dtype.kind == "u"

    @grid_kernel(_FRAME, dtype, dtype)
    def warp(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        m, across, down = row.matrix, f32(i32(x)) + f32(0.5), f32(i32(y)) + f32(0.5)
        across, down = m[0] * across + (m[1] * down + m[2]), m[3] * across + (m[4] * down + m[5])
        to, pitch = row.target + (y * row.width + x) * row.channels, row.size_x * row.channels
        if not (f32(0) <= across < f32(row.size_x) and f32(0) <= down < f32(row.size_y)):
            for c in range(row.channels):
                target[u64(to + c)] = row.fill[c]
            return
        if row.taps == 1:
            for c in range(row.channels):
                target[u64(to + c)] = source[u64(row.source + i32(down) * pitch + i32(across) * row.channels + c)]
            return
        (columns, right), (lines, below) = _taps(across, row.size_x, row.channels), _taps(down, row.size_y, pitch)
        by_column, by_line = _weights(right, row.taps), _weights(below, row.taps)
        for c in range(row.channels):
            at = row.source + c
            if below == f32(0):  # shears and shifts stay on whole pixels along one axis
                value = _sum(source, at + lines[1], columns, by_column)
            elif right == f32(0):
                value = _sum(source, at + columns[1], lines, by_line)
            else:
                value = by_line[1] * _sum(source, at + lines[1], columns, by_column)
                value += by_line[2] * _sum(source, at + lines[2], columns, by_column)
                if row.taps == 4:
                    value += by_line[0] * _sum(source, at + lines[0], columns, by_column)
                    value += by_line[3] * _sum(source, at + lines[3], columns, by_column)
            target[u64(to + c)] = i32(min(f32(255), max(f32(0), value + row.rounding))) if whole else value

    return warp


@dataclass(frozen=True)
class Affine(PixelOperator):
    """A member says where each sample's pixels come from. Images are HWC, and uint8 or float32."""

    fill: tuple[float, ...]  # for all channels or for each
    taps: tuple[int, ...]  # 1 is the nearest pixel, 2 linear and 4 cubic. Each sample draws one of them
    rounds: bool  # to the nearest level, as torch does. Pillow rounds down

    def maps(
        self, ctx: Context, frames: Frames, draws: Array, /, *unnamed: Any, **arguments: Any
    ) -> tuple[Array, Array]:
        """The outputs' heights and widths, and `[N, 2, 3]` matrices from their (x, y, 1) to the inputs'.

        The first pixel's centre is at 0.5. There are eight `draws` for each frame.
        """
        raise NotImplementedError

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_warper(dtype)]

    def apply(self, ctx: Context, frames: Frames, **arguments: Any) -> Ragged:
        channels, draws = frames.step, ctx.uniform(9)[frames.sample]
        frames.require(ctx, channels <= 3, lambda i: f"expected at most 3 channels, not {channels[i]}")
        sizes, matrices = self.maps(ctx, frames, draws[:, 1:], **arguments)
        shapes, first = frames.batch.shapes.copy(), frames.layout.index("H")
        shapes[frames.sample, first : first + 2] = sizes
        output = ctx.allocate(shapes, frames.dtype)
        rows = frames.table(_FRAME, output, height=sizes[:, 0], width=sizes[:, 1], matrix=matrices.reshape(-1, 6))
        rows["taps"] = np.array(self.taps)[(draws[:, 0] * len(self.taps)).astype(np.int64)]
        # A flat area must not lose a level to float32's error.
        rows["fill"], rows["rounding"] = np.resize(self.fill, 3), 0.5 if self.rounds else 1e-3
        _warper(frames.dtype).run(ctx, rows, frames.batch.data, output.data)
        return output


def turning(degrees: Array) -> Array:
    """`[N, 2, 2]`: where an image that is turned counter-clockwise takes its pixels from. Right angles are exact."""
    cos, sin = (np.round(f(np.radians(degrees)), 15) for f in (np.cos, np.sin))
    return np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)


def about(linear: Array, source: Array, target: Array) -> Array:
    """`[N, 2, 3]` matrices with these linear parts, that lead from the (x, y) `target` to the point `source`."""
    return np.concatenate([linear, source[..., None] - linear @ target[..., None]], axis=2)
