"""Correlation with the user's weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Frames,
    Numbers,
    PerSample,
    Ragged,
    is_per_frame,
    operator,
    require_nodes,
)
from pipeflow.types import Array, DataType
from pipeflow_operators.image.filters.convolution import BORDERS, Stencil, correlate
from pipeflow_operators.image.filters.linear import Linear, optional_type, spatial_layout


@dataclass(frozen=True)
class Filter(Linear):
    border: int
    valid: bool
    per_frame: bool  # whether the weights are

    @property
    def rules(self) -> dict[str, Argument]:  # type: ignore[override]
        anchor = Argument(self.rank, lambda v: (v >= -1) & (v < 2**31) & (v == np.floor(v)), "-1 or an index")
        return {"anchor": anchor, "fill_value": Argument(1, lambda v: np.ones(v.shape, bool))}

    @property
    def ragged_arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*super().ragged_arguments, "filter")

    def apply(self, ctx: Context, frames: Frames, filter: Ragged, anchor: Array, fill_value: Array) -> Ragged:
        weights = frames.spread(ctx, "filter", filter, per_frame=self.per_frame)
        size, anchor, shapes = self.in_3d(weights.shapes, 1), self.in_3d(anchor, 0), frames.batch.shapes.copy()
        frames.require(ctx, size > 0, lambda i: "the filter is empty")
        anchor = np.where(anchor < 0, size // 2, anchor) * (not self.valid)
        frames.require(ctx, anchor < size, lambda i: f"anchor is outside the filter of shape {weights.shapes[i]}")
        if self.valid:
            spatial = [self.axes.index(axis) for axis in "DHW"[-self.rank :]]
            room = shapes[frames.sample][:, spatial] - weights.shapes + 1
            frames.require(ctx, room > 0, lambda i: f"the filter of shape {weights.shapes[i]} is larger than the input")
            shapes[frames.sample[:, None], spatial] = room
            kept = frames.index("D") <= frames.extent("D") - size[:, 0]
            frames = frames.take(kept)
            weights, size, anchor, fill_value = weights.take(kept), size[kept], anchor[kept], fill_value[kept]
        output = ctx.allocate(shapes, ctx.node.specs[0].dtype)
        return correlate(ctx, frames, _line_by_line(weights.padded(), size, anchor), output, self.border, fill_value)


def _line_by_line(weights: Array, size: Array, anchor: Array) -> Stencil:
    """A term for each line of the weights. A frame with fewer lines than the others gets terms without taps."""
    depth, height, width = size.max(axis=0)
    lines = np.indices((depth, height, 1)).reshape(3, -1).T
    factors = np.ones((len(size), len(lines), 3, width), np.float32)
    factors[:, :, 2] = weights.reshape(len(size), -1, width)
    counts = np.where(np.arange(3) == 2, size[:, None], 1) * (lines < size[:, None]).all(axis=2, keepdims=True)
    return Stencil(factors, counts, lines - anchor[:, None], size[:, 1] if depth == 1 else None)


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, DataNode) else value


@operator(gpu=True)
def filter(
    images: DataNode,
    filter: DataNode | Array,
    fill_value: PerSample[float] = 0,
    /,
    *,
    anchor: PerSample[Numbers] = -1,
    border: str = "reflect_101",
    mode: str = "same",
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Correlate each channel with a filter: a convolution whose weights are not flipped.

    >>> fn.filter(images, np.float32([[0, -1, 0.5], [-1, 2, 0.25]]), anchor=(0, 1), border="wrap", dtype=types.FLOAT)

    Args:
        filter: The weights, with an axis for each of the input's spatial ones. For clips, one more axis in front gives
            each frame its own. Their shape may differ between samples.
        fill_value: What lies outside the input when `border` is "constant".
        anchor: The weight that lies over the output's position, for each axis. -1 is the middle one, `size // 2`.
        border: How `abcd` goes on: "reflect_101" (`cb|abcd|cb`), "reflect_1001" (`ba|abcd|dc`), "wrap" (`cd|abcd|ab`),
            "clamp" (`aa|abcd|dd`) or "constant".
        mode: "same" keeps the input's size. "valid" keeps only the positions where the filter is wholly inside.
        dtype: The input's type (the default) or `types.FLOAT`. Integers are rounded and clamped.
    """
    require_nodes(images)
    if border not in BORDERS:
        raise ValueError(f"border must be one of {', '.join(BORDERS)}, not {border!r}")
    if mode not in ("same", "valid"):
        raise ValueError(f'mode must be "same" or "valid", not {mode!r}')
    ndim = filter.spec.ndim if isinstance(filter, DataNode) else np.ndim(filter)
    layout = "HWC" if (images.spec.layout, images.spec.ndim, ndim) == ("", 3, 2) else spatial_layout(images.spec)
    rank = sum(axis in "DHW" for axis in layout)
    per_frame = is_per_frame("filter", filter, images) or ("F" in layout and ndim == rank + 1)
    if ndim != rank + per_frame:
        raise ValueError(f"the filter must have {rank + per_frame} axes for an input of {images.spec}, not {ndim}")
    primitive = Filter(layout, optional_type(dtype), BORDERS.index(border), mode == "valid", per_frame)
    inputs = {"filter": _on_host(filter), "fill_value": _on_host(fill_value)}
    return primitive.emit(images, **inputs, anchor=anchor, device=device, name=name)
