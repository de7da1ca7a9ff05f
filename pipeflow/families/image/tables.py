"""The descriptors that tell the kernels what to do."""

from typing import Any, NamedTuple

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged, columns
from pipeflow.native.jit import Row, helper, record

# An image inside a flat array. Offsets and strides count elements.
VIEW = record(offset=np.int64, stride_y=np.int64, stride_x=np.int64, stride_c=np.int64, height=np.int32, width=np.int32)
# Output pixel j is a filtered sum of `taps` source pixels around `origin + j * step`; see filters.py.
AXIS = record(origin=np.int64, step=np.int64, radius=np.int64, filter=np.int32, taps=np.int32)
# Of the `channels` that are read and worked on, the first `stored` are written.
IMAGE = record(source=VIEW, target=VIEW, y=AXIS, x=AXIS, channels=np.int32, stored=np.int32)


class View(NamedTuple):
    """A batch of `VIEW`s while they are being planned."""

    offset: Array
    strides: Array  # [N, 2], for y and x
    stride_c: Array | int
    size: Array  # [N, 2]
    channels: Array

    @classmethod
    def of(cls, batch: Ragged, layout: str, **indices: Array) -> "View":
        """One image of each sample: the one at these indices along its other axes."""
        extents, strides, stride = dict(zip(layout, batch.shapes.T, strict=True)), {}, np.ones(len(batch), np.int64)
        channels = extents.get("C", stride)
        for axis in reversed(layout):
            strides[axis], stride = stride, stride * extents[axis]
        offset = sum((index * strides[axis] for axis, index in indices.items() if axis in layout), batch.offsets)
        size, steps = (columns(values["H"], values["W"]) for values in (extents, strides))
        return cls(offset, steps, strides.get("C", 1), size, channels)

    def cropped(self, start: Array, size: Array) -> "View":
        y, x = (start * self.strides).T
        return View(self.offset + y + x, self.strides, self.stride_c, size, self.channels)

    def flipped(self, where: Array) -> "View":
        last = self.cropped(where * (self.size - 1), self.size)
        return last._replace(strides=np.where(where, -self.strides, self.strides))

    def transposed(self, where: Array) -> "View":
        if not where.any():
            return self
        strides, size = (np.where(where[:, None], pair[:, ::-1], pair) for pair in (self.strides, self.size))
        return self._replace(strides=strides, size=size)

    def repeated(self, size: Array) -> "View":
        """The first pixel, everywhere."""
        return self._replace(strides=self.strides * 0, size=size)

    def table(self, source: "View") -> Array:
        """`IMAGE` rows that fill this view from another."""
        table = np.empty(len(self.offset), IMAGE)
        table["channels"] = table["stored"] = self.channels
        for rows, view in ((table["source"], source), (table["target"], self)):
            rows["offset"], rows["stride_c"] = view.offset, view.stride_c
            rows["stride_y"], rows["stride_x"] = view.strides.T
            rows["height"], rows["width"] = view.size.T
        return table


def dense_view(size: Array, channels: Array, pitches: Array) -> View:
    """HWC images at offset 0, whose rows are `pitches` elements apart."""
    return View(pitches * 0, columns(pitches, channels), 1, size, channels)


@helper
def span(view: Row, channels: int) -> Any:
    """How many elements there are up to a view's last."""
    reach = max(view.stride_y, 0) * (view.height - 1) + max(view.stride_x, 0) * (view.width - 1)
    return view.offset + reach + view.stride_c * (channels - 1) + 1
