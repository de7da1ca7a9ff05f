"""The largest or the smallest value of a rectangle, found along the rows and then along the columns."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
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
    operator,
)
from pipeflow.custom.kernels import converters, storage_type
from pipeflow.types import Array
from pipeflow_operators.image.filters.convolution import BORDERS, inside

u64 = np.uint64

_ROW = frame_row(**dict.fromkeys(("down", "first", "count", "border"), np.int64), sign=np.float32)
_BORDERS = {name: n for n, name in enumerate(BORDERS)}
_BORDERS |= {"reflect": _BORDERS["reflect_1001"], "replicate": _BORDERS["clamp"]}


@functools.cache
def _kernel(dtype: np.dtype[Any]) -> GridKernel:
    load, _ = converters(dtype)

    @grid_kernel(_ROW, storage_type(dtype), storage_type(dtype))
    def extreme_value(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        place, size, stride = (y, row.size_y, row.width) if row.down else (x // row.step, row.size_x, row.step)
        own = y * row.width + x
        best = source[u64(row.source + own)]
        for n in range(row.count):
            other = inside(place + row.first + n, size, row.border)
            if other >= 0:
                value = source[u64(row.source + own + (other - place) * stride)]
                best = value if row.sign * load(value) > row.sign * load(best) else best
        target[u64(row.target + own)] = best

    return extreme_value


@dataclass(frozen=True)
class Morphology(PixelOperator):
    sign: int  # 1 for the largest value, -1 for the smallest
    iterations: int
    border_mode: str
    rules: ClassVar[dict[str, Argument]] = {"mask_size": between(1, 1001, 2), "anchor": between(-1, 1000, 2)}

    def __post_init__(self) -> None:
        if self.border_mode not in _BORDERS:
            raise ValueError(f"border_mode must be one of {list(_BORDERS)}, not {self.border_mode!r}")
        if not (hasattr(self.iterations, "__index__") and 0 <= self.iterations <= 1000):
            raise ValueError(f"iterations must be an integer from 0 to 1000, not {self.iterations!r}")

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_kernel(dtype)]

    def apply(self, ctx: Context, frames: Frames, mask_size: Array, anchor: Array) -> Ragged:
        size = mask_size.astype(np.int64)
        anchor = np.where(anchor < 0, size // 2, anchor).astype(np.int64)
        frames.require(ctx, anchor < size, lambda i: f"the anchor {anchor[i]} lies outside a mask of {size[i]}")
        common = {"sign": self.sign, "border": _BORDERS[self.border_mode]}
        for down in (0, 1):
            first, count = -anchor[:, down] * self.iterations, (size[:, down] - 1) * self.iterations + 1
            passed = frames.map(ctx, _kernel(frames.dtype), down=down, first=first, count=count, **common)
            frames = replace(frames, batch=passed)
        return frames.batch


@operator(gpu=True)
def dilate(
    images: DataNode,
    /,
    *,
    mask_size: PerSample[Numbers] = (3, 3),
    anchor: PerSample[Numbers] = (-1, -1),
    iterations: int = 1,
    border_mode: str = "constant",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace each value by the largest of its channel in a rectangle around it.

    >>> fn.dilate(images, mask_size=(5, 3))

    Args:
        mask_size: The rectangle's width and height.
        anchor: The pixel's own x and y in the rectangle. -1 is the middle.
        iterations: How often to do it.
        border_mode: "constant" looks only inside the image. The others are "replicate", "reflect", "reflect_101" and
            "wrap".
    """
    primitive = Morphology(1, iterations, border_mode)
    return primitive.emit(images, mask_size=mask_size, anchor=anchor, device=device, name=name)


@operator(gpu=True)
def erode(
    images: DataNode,
    /,
    *,
    mask_size: PerSample[Numbers] = (3, 3),
    anchor: PerSample[Numbers] = (-1, -1),
    iterations: int = 1,
    border_mode: str = "constant",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace each value by the smallest of its channel in a rectangle around it. The arguments are `dilate`'s.

    >>> fn.erode(images, mask_size=(2, 4), iterations=2)
    """
    primitive = Morphology(-1, iterations, border_mode)
    return primitive.emit(images, mask_size=mask_size, anchor=anchor, device=device, name=name)
