"""Putting images on a canvas."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Numbers,
    PerSample,
    Ragged,
    Strided,
    between,
    emit,
    operator,
    pixel_layout,
    require_nodes,
)
from pipeflow.types import Array
from pipeflow_operators.image import regions
from pipeflow_operators.image.checks import refuse_per_frame

f32 = np.float32

LONGEST_SIDE = 65_535


@dataclass(frozen=True)
class Pasting(CopyOperator):
    layout: str

    @property
    def plane(self) -> slice:
        """The axes H and W."""
        return slice(self.layout.index("H"), self.layout.index("W") + 1)

    def within(self, others: Array, plane: Array) -> Array:
        """`others`, with other values along H and W."""
        result = others.copy()
        result[:, self.plane] = plane
        return result

    def canvas(self, ctx: Context, images: Ragged, size: Array) -> Ragged:
        ok = (size >= 0) & (size <= LONGEST_SIDE)
        ctx.require(ok, lambda i: f"the canvas's sides must be from 0 to {LONGEST_SIDE}, not {size[i].tolist()}")
        return ctx.allocate(self.within(images.shapes, size), images.data.dtype)


@dataclass(frozen=True)
class Paste(Pasting):
    channels: int | None
    rules: ClassVar[dict[str, Argument]] = {
        "ratio": between(1, LONGEST_SIDE),
        "min_canvas_size": between(0, LONGEST_SIDE),
        "paste_x": between(0, 1),
        "paste_y": between(0, 1),
        "fill_value": Argument(None),
    }

    def run_cpu(
        self,
        ctx: Context,
        images: Ragged,
        ratio: Array,
        min_canvas_size: Array,
        paste_x: Array,
        paste_y: Array,
        fill_value: Array,
    ) -> Ragged:
        regions.require_channels(ctx, images, self.layout, fill_value)
        if self.channels is not None:
            found = images.shapes[:, self.layout.index("C")] if "C" in self.layout else np.ones(ctx.size, np.int64)
            ctx.require(found == self.channels, lambda i: f"n_channels is {self.channels}, but there are {found[i]}")
        size, samples, origin = images.shapes[:, self.plane], np.arange(ctx.size), np.zeros_like(images.shapes)
        whole = np.maximum(size.astype(f32) * ratio.astype(f32)[:, None], min_canvas_size[:, None]).astype(np.int64)
        corner = (np.stack([paste_y, paste_x], axis=1).astype(f32) * (whole - size).astype(f32)).astype(np.int64)
        output = self.canvas(ctx, images, whole)
        (top, left), (bottom, right), (height, width) = corner.T, (corner + size).T, whole.T
        margins = [(0, 0, top, width), (bottom, 0, height, width), (top, 0, bottom, left), (top, right, bottom, width)]
        edges = np.concatenate([np.stack(np.broadcast_arrays(*margin), axis=1) for margin in margins])
        owners = np.tile(samples, len(margins))
        starts = self.within(origin[owners], edges[:, :2])
        extents = self.within(output.shapes[owners], edges[:, 2:] - edges[:, :2])
        regions.fill(ctx, output, self.layout, owners, starts, extents, fill_value)
        ctx.copy((Strided.of(images), Strided.of(output).window(self.within(origin, corner), images.shapes)))
        return output


@operator(gpu=True)
def paste(
    images: DataNode,
    /,
    *,
    ratio: PerSample[float],
    fill_value: PerSample[Numbers],
    paste_x: PerSample[float] = 0.5,
    paste_y: PerSample[float] = 0.5,
    min_canvas_size: PerSample[float] = 0.0,
    n_channels: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Put each image on a larger canvas. `bbox_paste` moves its boxes to match.

    >>> fn.paste(images, ratio=1.6, fill_value=(120, 110, 100), paste_x=0.2, paste_y=0.9, min_canvas_size=8)

    Args:
        ratio: The canvas's sides over the image's, at least 1. Sides are rounded down, and may be up to 65,535.
        fill_value: The canvas's colour: one value, or one for each channel.
        paste_x: Where the image goes, from 0 (left) to 1 (right).
        paste_y: From 0 (top) to 1 (bottom).
        min_canvas_size: The shortest that a side of the canvas may be.
        n_channels: If given, the number of channels that images must have.
    """
    require_nodes(images)
    primitive = Paste(pixel_layout(images.spec, volumes=True), n_channels)
    place = {"paste_x": paste_x, "paste_y": paste_y, "min_canvas_size": min_canvas_size}
    refuse_per_frame(images, ratio=ratio, fill_value=fill_value, **place)
    return emit(primitive, images, ratio=ratio, fill_value=fill_value, **place, device=device, name=name)
