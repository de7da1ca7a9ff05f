"""Colour from a sensor that sees one of red, green and blue at each pixel."""

import functools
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
    Spec,
    frame_row,
    grid_kernel,
    operator,
    pixel_layout,
)
from pipeflow.types import Array

u64 = np.uint64

_ALGORITHMS = ("bilinear_ocv", "edgeaware_ocv", "gray_ocv")
_ROW = frame_row(**dict.fromkeys(("blue_y", "blue_x", "follows_edges", "grey"), np.int64))


@functools.cache
def _kernel(dtype: np.dtype[Any]) -> GridKernel:
    @grid_kernel(_ROW, dtype, dtype)
    def debayer_pixel(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        # The outermost pixels repeat their neighbours.
        inner_y, inner_x = min(max(y, 1), row.size_y - 2), min(max(x, 1), row.size_x - 2)
        at, line = row.source + inner_y * row.size_x + inner_x, row.size_x
        own, left, right = np.int64(source[u64(at)]), np.int64(source[u64(at - 1)]), np.int64(source[u64(at + 1)])
        up, down = np.int64(source[u64(at - line)]), np.int64(source[u64(at + line)])
        across, along = (left + right + 1) // 2, (up + down + 1) // 2
        blue_line, blue_column = inner_y % 2 != row.blue_y, inner_x % 2 != row.blue_x
        if blue_line != blue_column:
            of_line, green, other = across, own, along
        else:
            corners = np.int64(source[u64(at - line - 1)]) + np.int64(source[u64(at - line + 1)])
            corners += np.int64(source[u64(at + line - 1)]) + np.int64(source[u64(at + line + 1)])
            of_line, green, other = own, (left + right + up + down + 2) // 4, (corners + 2) // 4
            if row.follows_edges:
                green = along if abs(left - right) > abs(up - down) else across
        red, blue = (other, of_line) if blue_line else (of_line, other)
        if row.grey:
            target[u64(row.target + y * line + x)] = (299 * red + 587 * green + 114 * blue + 500) // 1000
        else:
            first = row.target + 3 * (y * line + x)
            target[u64(first)], target[u64(first + 1)], target[u64(first + 2)] = red, green, blue

    return debayer_pixel


@dataclass(frozen=True)
class Debayer(PixelOperator):
    algorithm: str
    rules: ClassVar[dict[str, Argument]] = {"blue_position": Argument(2, lambda v: np.isin(v, (0, 1)), "0 or 1")}

    def infer(self, *inputs: Spec) -> Spec:
        layout = pixel_layout(inputs[0]).removesuffix("C")
        if inputs[0].dtype not in (np.uint8, np.uint16) or "C" in layout:
            raise ValueError(f"the input must be uint8 or uint16, with any channel axis last, not {inputs[0]}")
        return Spec(inputs[0].dtype, len(layout) + 1, f"{layout}C")

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_kernel(dtype)]

    def apply(self, ctx: Context, frames: Frames, blue_position: Array) -> Ragged:
        frames.require(ctx, frames.step == 1, lambda i: f"expected 1 channel, not {frames.step[i]}")
        frames.require(ctx, frames.size >= 3, lambda i: f"an image must be at least 3 by 3, not {frames.size[i]}")
        channels = 1 if self.algorithm == "gray_ocv" else 3
        planes = frames.batch.shapes[:, : ctx.node.specs[0].ndim - 1]
        output = ctx.allocate(np.column_stack([planes, np.full(len(planes), channels)]), frames.dtype)
        target = output.offsets[frames.sample] + frames.index("F") * frames.area * channels
        kind = {"grey": channels == 1, "follows_edges": self.algorithm == "edgeaware_ocv"}
        rows = frames.table(_ROW, target=target, blue_y=blue_position[:, 0], blue_x=blue_position[:, 1], **kind)
        _kernel(frames.dtype).run(ctx, rows, frames.batch.data, output.data)
        return output


@operator(gpu=True)
def debayer(
    images: DataNode,
    /,
    *,
    blue_position: PerSample[Numbers],
    algorithm: str | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make RGB from the single channel of a sensor with a Bayer filter.

    >>> fn.debayer(squares[:, :, 0], blue_position=(0, 1))

    Args:
        blue_position: The row and column of blue in the 2 by 2 tile that starts at pixel (1, 1), as OpenCV counts. So
            (0, 0) is a sensor whose first pixel is red.
        algorithm: "bilinear_ocv" (the default) averages neighbours, "edgeaware_ocv" takes green along edges, and
            "gray_ocv" gives one channel of brightness.
    """
    if algorithm not in (None, *_ALGORITHMS):
        raise ValueError(f"algorithm must be one of {_ALGORITHMS}, not {algorithm!r}")
    return Debayer(algorithm or _ALGORITHMS[0]).emit(images, blue_position=blue_position, device=device, name=name)
