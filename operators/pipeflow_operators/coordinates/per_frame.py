"""Small values that are given once for each sample or, if their layout starts with F, once for each frame."""

import math
from collections.abc import Sequence

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, starts
from pipeflow.types import Array


def is_per_frame(value: object) -> bool:
    return isinstance(value, DataNode) and value.spec.layout.startswith("F")


def frame_counts(ctx: Context, per_frame: Sequence[Ragged]) -> Array:
    """Each sample's frames, which is 1 if nothing is per frame. A value with one frame stands for all."""
    if not per_frame:
        return np.ones(ctx.size, np.int64)
    given = np.stack([batch.shapes[:, 0] for batch in per_frame], axis=1)
    counts = given.max(axis=1)
    ctx.require((given == counts[:, None]) | (given == 1), lambda i: f"the numbers of frames differ: {given[i]}")
    return np.asarray(counts)


def by_frame(ctx: Context, batch: Ragged, per_frame: bool, counts: Array) -> Array:
    """A float64 array whose first axis runs through all samples' frames."""
    shapes = batch.shapes[:, int(per_frame) :]
    ctx.require_alike(shapes)
    given = batch.shapes[:, 0] if per_frame else np.ones(ctx.size, np.int64)
    values = ctx.pack(batch).data.reshape(given.sum(), *shapes[0]).astype(np.float64)
    frames = np.arange(counts.sum()) - starts(counts).repeat(counts)
    return np.asarray(values[starts(given).repeat(counts) + frames * (given > 1).repeat(counts)])


def flattened(values: Array) -> Array:
    """`[N, k]`, even if N is 0."""
    return values.reshape(len(values), math.prod(values.shape[1:]))
