"""Clips and volumes as stacks of images, so that the image families need not know of them."""

from dataclasses import dataclass

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged, starts
from pipeflow.families.image.mapping import Mapping
from pipeflow.families.image.tables import View
from pipeflow.runtime.context import Context


def extent(batch: Ragged, layout: str, axis: str) -> Array:
    """Each sample's extent along an axis, which is 1 if the layout lacks it."""
    return batch.shapes[:, layout.index(axis)] if axis in layout else np.ones(len(batch), np.int64)


@dataclass(frozen=True)
class ImageStack:
    """One row for each image that a stage makes. A sample without any has one too, from which its shape is planned."""

    counts: dict[str, Array]  # the output's F and D, by sample
    firsts: Array  # each sample's first row
    owners: Array
    frame: Array
    depth: Array
    source_depth: Array
    present: Array  # False for padding along the depth
    real: Array  # False for the row of a sample without images

    @classmethod
    def of(cls, frames: Array, depths: Mapping) -> "ImageStack":
        """`depths` has the depth in the place of the height."""
        slices = depths["canvas"][:, 0]
        rows = np.maximum(frames * slices, 1)
        owners = np.repeat(np.arange(len(rows)), rows)
        frame, depth = np.divmod(np.arange(len(owners)) - starts(rows)[owners], np.maximum(slices, 1)[owners])
        origin, step, inset, size = (
            a[owners, 0] for a in (depths["origin"], depths["step"], depths["inset"], depths["size"])
        )
        real = (frames * slices > 0)[owners]
        present = real & (depth >= inset) & (depth < inset + size)
        source_depth = present * ((origin + (depth - inset) * step) >> 32)
        return cls({"F": frames, "D": slices}, starts(rows), owners, frame, depth, source_depth, present, real)

    def view(self, batch: Ragged, layout: str, depth: Array) -> View:
        return View.of(batch.take(self.owners), layout, F=self.frame, D=depth)

    def argument(self, ctx: Context, name: str, values: Array | Ragged) -> Array:
        """An argument by row. A `Ragged` has a value for each frame, or one for all."""
        if not isinstance(values, Ragged):
            return np.asarray(values[self.owners])
        given, wanted, shapes = values.shapes[:, 0], self.counts["F"], values.shapes[:, 1:]
        fits = (given == 1) | ((given == wanted) & (given > 0))
        ctx.require(fits, lambda i: f"{name} has {given[i]} values for {wanted[i]} frames")
        ctx.require_alike(shapes)
        width = int(shapes[0].prod())
        firsts = values.offsets[self.owners] + np.minimum(self.frame, given[self.owners] - 1) * width
        return np.asarray(values.data[firsts[:, None] + np.arange(width)].reshape(-1, *shapes[0]))
