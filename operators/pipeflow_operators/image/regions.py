"""Boxes within samples of any rank and type, and filling them."""

import numpy as np

from pipeflow.custom import Context, Ragged, Strided, saturated
from pipeflow.types import Array


def boxes(batch: Ragged, samples: Array, starts: Array, extents: Array) -> Strided:
    return Strided.of(batch).take(samples).window(starts, extents)


def fill(
    ctx: Context, batch: Ragged, layout: str, samples: Array, starts: Array, extents: Array, values: Array
) -> None:
    """Set boxes to their sample's `values`: one for all channels, or one for each."""
    if not extents.all(axis=1).any():
        return
    values = saturated(np, values, batch.data.dtype)
    strides, first = np.zeros_like(extents), np.zeros_like(samples)
    if (channels := values.shape[1]) > 1:
        axis = layout.index("C")
        strides[:, axis], first = 1, starts[:, axis]
        if 0 < axis == len(layout) - 1:  # a line of whole pixels is copied in one piece
            strides[:, -2], values = channels, np.tile(values, (1, extents[:, -2].max()))
    source = Strided(values.ravel(), samples * values.shape[1] + first, extents, strides)
    ctx.copy((source, boxes(batch, samples, starts, extents)))


def require_channels(ctx: Context, batch: Ragged, layout: str, values: Array) -> None:
    """Fail the samples that `values` cannot fill."""
    if (count := values.shape[1]) > 1:
        channels = batch.shapes[:, layout.index("C")] if "C" in layout else np.ones(len(batch), np.int64)
        ctx.require(channels == count, lambda i: f"fill_value has {count} values for {channels[i]} channels")
