"""Putting images on a canvas."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeflow.families.grid import GridKernel, GridOperator
from pipeflow.families.pixels import Frames, is_per_frame, padded, pixel_layout
from pipeflow.graph.node import DataNode, Node, Spec
from pipeflow.graph.operator import Argument, between
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, Numbers, PerSample, emit, require_nodes
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array, DataType
from pipeflow_operators.effects import boxes
from pipeflow_operators.effects.boxes import Corners
from pipeflow_operators.tensor.cast import cast

f32 = np.float32

_LONGEST_SIDE = 65_535
_REGIONS = tuple(key + unit for key in ("in_anchors", "shapes", "out_anchors") for unit in ("", "_rel"))


@dataclass(frozen=True)
class Pasting(GridOperator):
    layout: str

    @property
    def plane(self) -> slice:
        """The axes H and W."""
        return slice(self.layout.index("H"), self.layout.index("W") + 1)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [boxes.copy_bytes]

    def within(self, others: Array, plane: Array) -> Array:
        """`others`, with other values along H and W."""
        result = others.copy()
        result[:, self.plane] = plane
        return result

    def canvas(self, ctx: Context, images: Ragged, size: Array) -> Ragged:
        ok = (size >= 0) & (size <= _LONGEST_SIDE)
        ctx.require(ok, lambda i: f"the canvas's sides must be from 0 to {_LONGEST_SIDE}, not {size[i].tolist()}")
        return ctx.allocate(self.within(images.shapes, size), images.data.dtype)


@dataclass(frozen=True)
class Paste(Pasting):
    channels: int | None
    rules: ClassVar[dict[str, Argument]] = {
        "ratio": between(1, _LONGEST_SIDE),
        "min_canvas_size": between(0, _LONGEST_SIDE),
        "paste_x": between(0, 1),
        "paste_y": between(0, 1),
        "fill_value": Argument(None),
    }

    def compute(
        self,
        ctx: Context,
        images: Ragged,
        ratio: Array,
        min_canvas_size: Array,
        paste_x: Array,
        paste_y: Array,
        fill_value: Array,
    ) -> Ragged:
        boxes.require_channels(ctx, images, self.layout, fill_value)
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
        boxes.fill(ctx, output, self.layout, owners, starts, extents, fill_value)
        target = Corners.of(output, samples, self.within(origin, corner))
        boxes.copy(ctx, Corners.of(images, samples), target, images.shapes, self.layout)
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
    device: Device | None = None,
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
    return emit(primitive, images, ratio=ratio, fill_value=fill_value, **place, device=device, name=name)


@dataclass(frozen=True)
class MultiPaste(Pasting):
    per_frame: frozenset[str]
    rules: ClassVar[dict[str, Argument]] = {"output_size": between(0, _LONGEST_SIDE, width=2)}
    ragged_arguments: ClassVar[tuple[str, ...]] = ("in_ids", *_REGIONS)

    def infer(self, *inputs: Spec) -> Spec:
        for other in inputs[1:]:
            if (other.dtype, pixel_layout(other)) != (inputs[0].dtype, self.layout):
                raise ValueError(f"the inputs must have one type and layout, not {inputs[0]} and {other}")
        return inputs[0]

    def compute(
        self,
        ctx: Context,
        *inputs: Ragged,
        in_ids: Ragged | None = None,
        output_size: Array | None = None,
        **regions: Ragged,
    ) -> Ragged:
        if output_size is None:
            output_size = inputs[0].shapes[:, self.plane]
            if any((batch.shapes[:, self.plane] != output_size[0]).any() for batch in inputs):
                raise ValueError("output_size is needed, because the inputs differ in size")
        output = self.canvas(ctx, inputs[0], output_size.astype(np.int64))
        frames = Frames.of(output, self.layout, whole_pixels=True)
        if in_ids is None:
            ids, counts = np.tile(np.arange(ctx.size)[:, None], len(inputs)), np.full(ctx.size, len(inputs))
        else:
            ids, counts = padded(replace(in_ids, shapes=in_ids.sizes[:, None])), in_ids.sizes
            ctx.require((ids >= 0) & (ids < 2**31), lambda i: f"in_ids must be indices, not {in_ids[i].tolist()}")
            ids = ids.astype(np.int64) % ctx.size
        ids, counts = ids[frames.sample], counts[frames.sample]
        given = {key: self._pairs(ctx, frames, key, values, counts) for key, values in regions.items()}
        pastes, covered = [], np.zeros(len(frames), bool)
        for n in range(counts.max(initial=0)):
            used, batch = counts > n, inputs[n % len(inputs)]
            region = {key: pairs[used, n] for key, pairs in given.items()}
            pastes.append(self._plan(ctx, frames.take(used), batch, ids[used, n], n, region))
            covered[used] |= (pastes[-1][2][:, self.plane] == frames.size[used]).all(axis=1)
        bare, zeros = frames.take(~covered), np.zeros((ctx.size, 1))
        boxes.fill(ctx, output, self.layout, bare.sample, bare.position, self._extents(bare, bare.size), zeros)
        for source, target, extents in pastes:
            boxes.copy(ctx, source, target, extents, self.layout)
        return output

    def _pairs(self, ctx: Context, frames: Frames, key: str, values: Ragged, counts: Array) -> Array:
        """An argument as `[frame, region, 2]`."""
        values = frames.spread(ctx, key, values, per_frame=key in self.per_frame)
        sizes = values.sizes
        frames.require(ctx, sizes == 2 * counts, lambda i: f"{key} has {sizes[i]} values for {counts[i]} regions")
        return padded(replace(values, shapes=np.stack([counts, np.full_like(counts, 2)], axis=1)))

    def _extents(self, frames: Frames, size: Array) -> Array:
        return np.where([axis == "F" for axis in self.layout], 1, self.within(frames.batch.shapes[frames.sample], size))

    def _plan(
        self, ctx: Context, frames: Frames, batch: Ragged, ids: Array, number: int, region: dict[str, Array]
    ) -> tuple[Corners, Corners, Array]:
        """The source, target and extents of one region of each frame."""
        theirs, ours = batch.shapes[ids], frames.batch.shapes[frames.sample]
        size = theirs[:, self.plane]
        ok = self.within(ours, size) == theirs
        frames.require(ctx, ok, lambda i: f"cannot paste from shape {theirs[i].tolist()} into {ours[i].tolist()}")

        def pixels(key: str, unit: Array, rounding: np.ufunc, default: Array) -> Array:
            if f"{key}_rel" in region:
                return np.asarray(rounding(region[f"{key}_rel"].astype(f32) * unit.astype(f32)), np.float64)
            return np.floor(region.get(key, default))

        start = pixels("in_anchors", size, np.floor, size * 0)
        shape = pixels("shapes", size, np.ceil, size - start)
        place = pixels("out_anchors", frames.size, np.floor, size * 0)
        for side, corner, limit in (("source", start, size), ("canvas", place, frames.size)):
            ok = (corner >= 0) & (shape >= 0) & (corner + shape <= limit)
            text = f"region {number}, of size {{}} at {{}}, is outside its {side} of size {{}}".format
            frames.require(ctx, ok, lambda i: text(shape[i].tolist(), corner[i].tolist(), limit[i].tolist()))  # noqa: B023
        source = Corners.of(batch, ids, self.within(frames.position, start))
        target = Corners.of(frames.batch, frames.sample, self.within(frames.position, place))
        return source, target, self._extents(frames, shape)


@operator(gpu=True, mixes=True)
def multi_paste(
    *images: DataNode,
    in_ids: PerSample[Numbers] | None = None,
    in_anchors: PerSample[Numbers] | None = None,
    in_anchors_rel: PerSample[Numbers] | None = None,
    shapes: PerSample[Numbers] | None = None,
    shapes_rel: PerSample[Numbers] | None = None,
    out_anchors: PerSample[Numbers] | None = None,
    out_anchors_rel: PerSample[Numbers] | None = None,
    output_size: PerSample[Numbers] | None = None,
    dtype: DataType | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Paste regions of several images on a black canvas, each over those before it.

    There is a region from each input or, with `in_ids`, from each of some samples of a single input. Anchors and shapes
    are `[regions, 2]`, for y and x, and may be per frame. A region must lie inside its source and its canvas.

    >>> fn.multi_paste(squares, in_ids=(0, 2), shapes=[[9, 9], [5, 16]], out_anchors=[[1, 2], [7, 3]], output_size=20)

    Args:
        in_ids: The samples of the batch to take the regions from. They wrap around at its end, since the last batch,
            or one that lost a bad sample, is short.
        in_anchors: Each region's top left corner in its source. By default 0.
        in_anchors_rel: The same in fractions of the source's size, rounded down.
        shapes: Each region's size. By default it reaches the end of the source.
        shapes_rel: The same in fractions of the source's size, rounded up.
        out_anchors: Each region's top left corner on the canvas. By default 0.
        out_anchors_rel: The same in fractions of the canvas's size, rounded down.
        output_size: The canvas's height and width, up to 65,535. By default the inputs', which must then all be equal.
        dtype: The output's type, by default the inputs'.
    """
    if not images or (in_ids is not None and len(images) > 1):
        raise ValueError(f"give one input with in_ids, or at least one without, not {len(images)}")
    require_nodes(*images)
    values = in_anchors, in_anchors_rel, shapes, shapes_rel, out_anchors, out_anchors_rel
    regions = {key: value for key, value in zip(_REGIONS, values, strict=True) if value is not None}
    for key in regions:
        if f"{key}_rel" in regions:
            raise ValueError(f"give {key} or {key}_rel, not both")
    per_frame = frozenset(key for key, value in regions.items() if is_per_frame(key, value, images[0]))
    primitive = MultiPaste(pixel_layout(images[0].spec), per_frame)
    pasted = emit(primitive, *images, in_ids=in_ids, output_size=output_size, **regions, device=device, name=name)
    return pasted if dtype is None else cast(pasted, dtype=dtype)
