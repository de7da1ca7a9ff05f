"""From a stage's operators and one batch's shapes and arguments to the tables that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array, saturated
from pipeflow.core.ragged import Ragged, columns
from pipeflow.core.spec import Spec
from pipeflow.families.image import warp
from pipeflow.families.image.base import (
    Arrangement,
    Decoder,
    Geometry,
    Pointwise,
    Resampling,
    Warp,
    Warping,
    Window,
    image_layout,
)
from pipeflow.families.image.mapping import FAR, MAX_OUTPUT_PIXELS, Mapping
from pipeflow.families.image.stacks import ImageStack, extent
from pipeflow.families.image.steps import Change, Matrix, Steps
from pipeflow.families.image.tables import View
from pipeflow.families.image.unlabelled import warn_if_channels_first
from pipeflow.graph.node import Node
from pipeflow.runtime.context import Context

# By EXIF orientation: whether the stored image is mirrored along the upright y and x. From 5 on it is transposed too.
_MIRRORED = np.array([(0, 0), (0, 0), (0, 1), (1, 1), (1, 0), (0, 0), (0, 1), (1, 1), (1, 0)], bool)


@dataclass
class _Chain:
    """What the members so far do to each image."""

    mapping: Mapping  # from the source, or from the warp's output if there is one
    canvas: Array  # the size so far
    channels: Array
    dtype: np.dtype[Any]
    before_warp: Mapping | None = None
    warp: "warp.Work | None" = None
    changes: list[tuple[np.dtype[Any] | None, Change]] = field(default_factory=list)
    unrounded: bool = False  # whether values have been computed since they last had `dtype`
    affine: bool = True
    fill: Array | None = None
    padded_channels: Array | None = None

    def add(self, ctx: Context, inputs: Sequence[Ragged], arguments: dict[str, Array]) -> None:
        operator = ctx.node.operator
        if isinstance(operator, Geometry):
            if not operator.depthwise:
                self._move(ctx, operator, operator.plan(ctx, self.canvas, *inputs, **arguments))
            if operator.fill is not None:
                self.fill = _fill_values(ctx, operator.fill, self.channels)
        elif isinstance(operator, Pointwise):
            change = operator.plan(ctx, self.channels, **arguments)
            assert isinstance(change, tuple) or not operator.affine, "set affine = False to plan a Matrix or a Table"
            self.affine &= operator.affine
            self._change(ctx, change)
        elif isinstance(operator, Arrangement) and operator.pad_channels:
            self.padded_channels = 1 << np.ceil(np.log2(np.maximum(self.channels, 1))).astype(np.int64)
            self.fill = _fill_values(ctx, (0,), self.channels) if self.fill is None else self.fill
        self.dtype = ctx.node.specs[0].dtype

    def _move(self, ctx: Context, operator: Geometry, change: Window | Resampling | Warping) -> None:
        self.unrounded |= operator.resamples
        if isinstance(change, Warping):
            assert isinstance(operator, Warp)
            _check(ctx, change, self.canvas, may_pad=False)
            first, second, *_ = *change.fields, warp.NO_FIELD, warp.NO_FIELD
            self.warp = warp.Work(
                operator.map, change.parameters, (first, second), operator.sampling(ctx, self.channels)
            )
            self.before_warp, self.mapping = self.mapping, Mapping(change.size)
        else:
            _apply(ctx, self.mapping, change, self.canvas, may_pad=operator.fill is not None)
        self.canvas = self.mapping["canvas"].copy()

    def _change(self, ctx: Context, change: Change) -> None:
        self.changes.append((self.dtype if self.unrounded else None, change))
        self.unrounded = True
        if isinstance(change, Matrix):
            (made, taken), channels = change.matrix.shape[-2:], self.channels
            ctx.require(channels == taken, lambda i: f"the image must have {taken} channels, not {channels[i]}")
            self.channels = np.full(ctx.size, made)


@dataclass(frozen=True)
class Plan:
    """A stage's work on one batch, by image. Axes are the source's as stored, so that it is read along its rows."""

    mapping: Mapping
    region: Window  # of the source; nothing else is read
    transposed: Array  # whether the output's axes are the other way round
    source_channels: Array
    channels: Array  # that are worked on: a colour matrix takes a grey source as three
    stored: Array  # how many of those are written
    steps: Steps
    warp: "warp.Work | None"
    before_warp: Mapping | None
    fill: Array | None  # [images, channels], to cover the output with first
    frames: ImageStack | None
    shapes: Array  # of the output, by sample
    spec: Spec
    computes: bool  # as in `Fused`
    affine: bool
    decoder_arguments: dict[str, Array]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    def is_copy_of(self, regions: Array) -> bool:
        """Whether the output would be these values, which are the regions as HWC images, end to end."""
        if self.computes or self.warp or self.fill is not None or not image_layout(self.spec).endswith("HWC"):
            return False
        is_upright = not self.transposed.any() and self.mapping["step"].min() > 0
        return bool(is_upright and self.shapes.prod(axis=1).sum() == regions.size)

    def view_of(self, source: Ragged, spec: Spec, start: Array) -> View:
        """The region, which begins at `start` in the images of a batch."""
        layout, frames = image_layout(spec), self.frames
        view = frames.view(source, layout, frames.source_depth) if frames else View.of(source, layout)
        return view.cropped(start, self.region.size)

    def render_table(self, source: View, output: Ragged) -> Array:
        table = self._table(source, self._target(output).transposed(self.transposed))
        self.mapping.write_axes(table, self.region)
        return table

    def warp_table(self, source: View, output: Ragged) -> Array:
        assert self.before_warp is not None
        upright = source.flipped(self.before_warp["step"] < 0).transposed(self.transposed)
        table = self._table(upright, self._target(output))
        for n, axis in enumerate((table["y"], table["x"])):
            axis["origin"], axis["step"] = self.mapping["origin"][:, n], self.mapping["step"][:, n]
        return table

    def copy_table(self, source: View, output: Ragged) -> Array:
        return self._table(source.flipped(self.mapping["step"] < 0), self._target(output).transposed(self.transposed))

    def fill_table(self, output: Ragged) -> Array:
        assert self.fill is not None
        target = self._target(output)
        table = target.table(View.of(Ragged.dense(self.fill[:, None, None]), "HWC").repeated(target.size))
        table["target"]["height"] *= self.frames.real if self.frames else 1
        return table

    def _target(self, output: Ragged) -> View:
        layout, frames = image_layout(self.spec), self.frames
        return frames.view(output, layout, frames.depth) if frames else View.of(output, layout)

    def _table(self, source: View, target: View) -> Array:
        if self.channels is not self.source_channels:
            source = source._replace(stride_c=source.stride_c * (self.source_channels > 1))
        table = target.cropped(self.mapping["inset"], self.mapping["size"]).table(source)
        table["channels"], table["stored"] = self.channels, self.stored
        if self.frames:
            table["target"]["height"] *= self.frames.present
        return table


def source_dtype(members: Sequence[Node]) -> np.dtype[Any]:
    first = members[0]
    return first.specs[0].dtype if isinstance(first.operator, Decoder) else first.inputs[0].spec.dtype


def plan_stage(
    ctx: Context,
    members: Sequence[Node],
    inputs: Sequence[Ragged],
    arguments: dict[str, Any],
    *,
    may_reduce: bool = True,
) -> Plan:
    """Ask each member for its part. `arguments` are named as `fuse_nodes` names them."""
    given = [{name: arguments[f"{n}.{name}"] for name in member.arguments} for n, member in enumerate(members)]
    decoder = members[0].operator if isinstance(members[0].operator, Decoder) else None
    layout, frames = image_layout(members[0].specs[0] if decoder else members[0].inputs[0].spec), None
    if not decoder:
        warn_if_channels_first(members[0], inputs[0])
    if "F" in layout or "D" in layout:
        frames = ImageStack.of(extent(inputs[0], layout, "F"), _plan_depths(ctx, members, given, inputs[0], layout))
        given = [
            {name: frames.argument(ctx.at(member), name, values) for name, values in its.items()}
            for member, its in zip(members, given, strict=True)
        ]
        ctx, inputs = ctx.repeated(frames.owners), [batch.take(frames.owners) for batch in inputs]
    contexts = [ctx.at(member) for member in members]
    checked = [member.checked(its) for member, its in zip(contexts, given, strict=True)]
    if decoder:
        shapes, orientations = decoder.inspect(contexts[0], *inputs, **checked[0])
        stored, source_channels = shapes[:, :2], shapes[:, 2]
    else:
        view = View.of(inputs[0], layout)
        stored, source_channels, orientations = view.size, view.channels, np.ones(1, np.int64)
    is_turned, transposed = orientations.max() > 1, orientations >= 5
    upright = np.where(transposed[:, None], stored[:, ::-1], stored) if is_turned else stored

    chain = _Chain(Mapping(upright), upright, source_channels, source_dtype(members))
    for member, its_arguments in zip(contexts, checked, strict=True):
        chain.add(member, inputs[1:] if member is contexts[0] else (), its_arguments)

    spec, fill = members[-1].specs[0], chain.fill
    output_channels = chain.channels if chain.padded_channels is None else chain.padded_channels
    extents = {"H": chain.canvas[:, 0], "W": chain.canvas[:, 1], "C": output_channels}
    if frames:
        canvas = chain.canvas
        contexts[-1].require(canvas == canvas[frames.firsts[frames.owners]], lambda i: "its frames differ in size")
        extents = {axis: values[frames.firsts] for axis, values in extents.items()} | frames.counts
    if fill is not None:
        fill = saturated(np, np.pad(fill, [(0, 0), (0, output_channels.max() - fill.shape[1])]), chain.dtype)
    reading = chain.before_warp or chain.mapping
    if is_turned:
        reading.mirror_source(_MIRRORED[orientations], upright)
        reading.transpose(transposed)
    if (
        decoder
        and may_reduce
        and (largest := decoder.largest_reduction(contexts[0], *inputs, **checked[0])) is not None
    ):
        shrinking = np.maximum(abs(reading["step"]).min(axis=1) >> 32, 1)
        checked[0]["reduction"] = np.minimum(1 << np.log2(shrinking).astype(np.int64), largest)
        reading.reduce_source(checked[0]["reduction"])
    channels = source_channels if chain.channels is source_channels else np.full(ctx.size, 3)
    return Plan(
        mapping=chain.mapping if chain.warp else reading,
        region=reading.source_region(),
        transposed=transposed,
        source_channels=source_channels,
        channels=channels,
        stored=chain.channels,
        steps=Steps.of(chain.changes, ctx.size, channels.max()),
        warp=chain.warp,
        before_warp=reading if chain.warp else None,
        fill=fill,
        frames=frames,
        shapes=columns(*(extents[axis] for axis in image_layout(spec))),
        spec=spec,
        computes=chain.unrounded,
        affine=chain.affine,
        decoder_arguments=checked[0],
    )


def _plan_depths(ctx: Context, members: Sequence[Node], given: Sequence[Any], batch: Ragged, layout: str) -> Mapping:
    depths = Mapping(columns(extent(batch, layout, "D"), np.ones(ctx.size, np.int64)))
    for member, arguments in zip(map(ctx.at, members), given, strict=True):
        if isinstance(operator := member.node.operator, Geometry) and operator.depthwise:
            window = operator.plan(member, sizes := depths["canvas"].copy(), **member.checked(arguments))
            assert isinstance(window, Window)
            _apply(member, depths, window, sizes, may_pad=operator.fill is not None, shown="depth {}")
    return depths


def _apply(
    ctx: Context, mapping: Mapping, change: Window | Resampling, sizes: Array, *, may_pad: bool, shown: str = "{}x{}"
) -> None:
    if not mapping.apply(change, may_pad=may_pad):
        _check(ctx, change, sizes, may_pad=may_pad, shown=shown)
        raise ValueError("a resampling's filter must be a `Filter`")


def _check(
    ctx: Context, change: Window | Resampling | Warping, sizes: Array, *, may_pad: bool, shown: str = "{}x{}"
) -> None:
    """Fail the samples whose change would take the kernels outside their buffers, and say why."""

    def sized(array: Array, index: int) -> str:
        return shown.format(*array[index])

    size = change.size
    height, width = size.T.astype(np.float64)
    sensible = (np.minimum(height, width) >= 0) & (height * width <= MAX_OUTPUT_PIXELS)
    ctx.require(sensible, lambda i: f"cannot make an image of {sized(size, i)} pixels")
    if not isinstance(change, Window):
        ctx.require((sizes > 0) & (size > 0), lambda i: f"cannot resize {sized(sizes, i)} pixels to {sized(size, i)}")
    if isinstance(change, Resampling):
        near = np.maximum(abs(change.start), abs(change.end)) < FAR
        ctx.require(near, lambda i: f"the region from {change.start[i]} to {change.end[i]} is far outside the image")
    elif isinstance(change, Window) and not may_pad:
        ctx.require(
            (change.start >= 0) & (change.start + size <= sizes),
            lambda i: f"a window of {sized(size, i)} at {change.start[i]} does not fit in a {sized(sizes, i)} image",
        )


def _fill_values(ctx: Context, values: tuple[float, ...], channels: Array) -> Array:
    """`[N, most channels]`, with zeros beyond each image's own channels."""
    if len(values) > 1:
        ctx.require(channels == len(values), lambda i: f"{len(values)} fill values for {channels[i]} channels")
    return np.where(np.arange(channels.max()) < channels[:, None], np.array(values, np.float64), 0)
