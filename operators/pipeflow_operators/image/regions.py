"""Copying and filling boxes of samples of any rank and type."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.core.ragged import strides_of
from pipeflow.custom import Context, Ragged, Row, grid_kernel, record, saturated, unrolled
from pipeflow.types import Array

_ROW = record(**dict.fromkeys(("height", "width", "source", "source_pitch", "target", "target_pitch"), np.int64))


@grid_kernel(_ROW, np.uint8, np.uint8)
def copy_bytes(row: Row, y: int, x: int, source: Array, target: Array) -> None:
    target[np.uint64(row.target + y * row.target_pitch + x)] = source[np.uint64(row.source + y * row.source_pitch + x)]


@dataclass(frozen=True)
class Corners:
    """Where boxes start in a flat array, and the `[boxes, ndim]` strides from there."""

    data: Any
    offsets: Array
    strides: Array

    @classmethod
    def of(cls, batch: Ragged, samples: Array, starts: Array | int = 0) -> "Corners":
        strides = strides_of(batch.shapes)[samples]
        return cls(batch.data, batch.offsets[samples] + (starts * strides).sum(axis=1), strides)


def copy(ctx: Context, source: Corners, target: Corners, extents: Array, layout: str) -> None:
    """Copy boxes, in any order. Where they overlap in the target, they must agree."""
    strides = np.stack([source.strides, target.strides]) * target.data.itemsize
    offsets = np.stack([source.offsets, target.offsets]) * target.data.itemsize
    extents = extents.copy()
    extents[:, -1] *= target.data.itemsize
    if _has_pixels(layout) and (strides[:, :, -2] == extents[:, -1]).all():  # whole pixels join up into lines
        extents[:, -2] *= extents[:, -1]
        extents, strides = extents[:, :-1], strides[:, :, :-1]
    if extents.shape[1] == 1:
        extents, strides = np.insert(extents, 0, 1, axis=1), np.insert(strides, 0, 0, axis=2)
    outer = extents[:, :-2]
    box, number = unrolled(outer.prod(axis=1) * extents.all(axis=1))
    position = number[:, None] // strides_of(outer)[box] % outer[box]
    rows = np.empty(len(box), _ROW)
    rows["height"], rows["width"] = extents[box, -2:].T
    rows["source"], rows["target"] = offsets[:, box] + (position * strides[:, box, :-2]).sum(axis=2)
    rows["source_pitch"], rows["target_pitch"] = strides[:, box, -2]
    copy_bytes.run(ctx, rows, source.data.view(np.uint8), target.data.view(np.uint8))


def duplicate(ctx: Context, batch: Ragged, layout: str) -> Ragged:
    output, samples = ctx.allocate(batch.shapes, batch.data.dtype), np.arange(len(batch))
    copy(ctx, Corners.of(batch, samples), Corners.of(output, samples), batch.shapes, layout)
    return output


def fill(
    ctx: Context, batch: Ragged, layout: str, samples: Array, starts: Array, extents: Array, values: Array
) -> None:
    """Set boxes to their sample's `values`: one for all channels, or one for each."""
    if not extents.all(axis=1).any():
        return
    values = saturated(np, values, batch.data.dtype)
    # The boxes are copied from a line of each value or, if channels are interleaved, a line of whole pixels.
    strides, first = np.zeros_like(extents), np.zeros_like(samples)
    if _has_pixels(layout):
        lines = np.tile(values, (1, extents[:, -2].max() * (1 if values.shape[1] > 1 else extents[:, -1].max())))
        strides[:, -2], first = batch.shapes[samples, -1] if values.shape[1] > 1 else extents[:, -1], starts[:, -1]
    elif layout == "C" and values.shape[1] > 1:
        lines, first = values, starts[:, 0]
    else:
        lines = np.repeat(values, length := extents[:, -1].max(), axis=1)
        if values.shape[1] > 1:
            strides[:, layout.index("C")], first = length, starts[:, layout.index("C")] * length
    source = Corners(lines.ravel(), samples * lines.shape[1] + first * (values.shape[1] > 1), strides)
    copy(ctx, source, Corners.of(batch, samples, starts), extents, layout)


def require_channels(ctx: Context, batch: Ragged, layout: str, values: Array) -> None:
    """Fail the samples that `values` cannot fill."""
    if (count := values.shape[1]) > 1:
        channels = batch.shapes[:, layout.index("C")] if "C" in layout else np.ones(len(batch), np.int64)
        ctx.require(channels == count, lambda i: f"fill_value has {count} values for {channels[i]} channels")


def _has_pixels(layout: str) -> bool:
    return len(layout) > 1 and layout[-1] == "C"
