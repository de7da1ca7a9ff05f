"""From a stage's operators and one batch's shapes and arguments to the tables that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.families.image import Arrangement, Decoder, Geometry, Pointwise, Resampling, Window, image_layout
from pipeflow.families.mapping import Mapping
from pipeflow.graph.node import Node, Spec
from pipeflow.kernels.filters import ONE
from pipeflow.kernels.tables import STEP, View, saturated
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array

MAX_OUTPUT_PIXELS = 1 << 30  # per image; beyond it a size is surely a mistake

# By EXIF orientation: whether the stored image is mirrored along the upright y and x. From 5 on it is transposed too.
_MIRRORED = np.array([(0, 0), (0, 0), (0, 1), (1, 1), (1, 0), (0, 0), (0, 1), (1, 1), (1, 0)], bool)


@dataclass(frozen=True)
class Plan:
    """A stage's work on one batch. Axes are the source's as stored, so that it is always read along its rows."""

    mapping: Mapping
    region: Window  # of the source; nothing else is read
    transposed: Array  # whether the output's axes are the other way round
    channels: Array
    steps: Array  # [N, steps, channels] of STEP
    fill: Array | None  # [N, channels], to cover the output with first
    shapes: Array  # of the output
    spec: Spec
    source_dtype: np.dtype[Any]
    decoder_arguments: dict[str, Array]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    def view_of(self, source: Ragged, spec: Spec, start: Array) -> View:
        """The region, which begins at `start` in the images of a batch."""
        return View.of(source, image_layout(spec)).cropped(start, self.region.size)

    def render_table(self, source: View, output: Ragged) -> Array:
        mapping, table = self.mapping, self._table(source, output)
        origin, taps = mapping.origin - self.region.start * ONE, np.minimum(mapping.taps, source.size)
        for n, axis in enumerate((table["y"], table["x"])):
            axis["origin"], axis["step"], axis["radius"] = origin[:, n], mapping.step[:, n], mapping.radius[:, n]
            axis["filter"], axis["taps"] = mapping.filter[:, n], taps[:, n]
        return table

    def copy_table(self, source: View, output: Ragged) -> Array:
        return self._table(source.flipped(self.mapping.step < 0), output)

    def fill_table(self, output: Ragged) -> Array:
        assert self.fill is not None
        target = View.of(output, image_layout(self.spec))
        return target.table(View.of(Ragged.dense(self.fill[:, None, None]), "HWC").repeated(target.size))

    def _table(self, source: View, output: Ragged) -> Array:
        target = View.of(output, image_layout(self.spec)).transposed(self.transposed)
        table = target.cropped(self.mapping.inset, self.mapping.size).table(source)
        table["channels"] = self.channels
        return table


def source_dtype(members: Sequence[Node]) -> np.dtype[Any]:
    first = members[0]
    return first.specs[0].dtype if isinstance(first.operator, Decoder) else first.inputs[0].spec.dtype


def plan_stage(ctx: Context, members: Sequence[Node], inputs: Sequence[Ragged], arguments: dict[str, Array]) -> Plan:
    """Ask each member for its part. `arguments` are named as `fuse_nodes` names them."""
    contexts = [ctx.at(member) for member in members]
    checked = [c.checked({name: arguments[f"{n}.{name}"] for name in c.node.arguments}) for n, c in enumerate(contexts)]
    if isinstance(decoder := members[0].operator, Decoder):
        shapes, orientations = decoder.inspect(contexts[0], *inputs, **checked[0])
        stored, channels = shapes[:, :2], shapes[:, 2]
    else:
        view = View.of(inputs[0], image_layout(members[0].inputs[0].spec))
        stored, channels, orientations = view.size, view.channels, np.full(ctx.size, 1)
    transposed = orientations >= 5
    upright = np.where(transposed[:, None], stored[:, ::-1], stored)

    mapping, steps, fill = Mapping.identity(upright), [], None
    dtype, output_channels = source_dtype(members), channels
    unrounded = False  # whether values have been computed since they last had `dtype`
    for member, its_arguments in zip(contexts, checked, strict=True):
        operator = member.node.operator
        if isinstance(operator, Geometry):
            change = operator.plan(member, mapping.canvas, **its_arguments)
            _check(member, change, mapping.canvas, may_pad=operator.fill is not None)
            mapping, unrounded = mapping.then(change), unrounded or operator.resamples
            fill = fill if operator.fill is None else _fill_values(member, operator.fill, channels)
        elif isinstance(operator, Pointwise):
            gain, bias = operator.plan(member, channels, **its_arguments)
            steps.append((dtype if unrounded else None, gain, bias))
            unrounded = True
        elif isinstance(operator, Arrangement) and operator.pad_channels:
            output_channels = 1 << np.ceil(np.log2(np.maximum(channels, 1))).astype(np.int64)
            fill = _fill_values(member, (0,), channels) if fill is None else fill
        dtype = member.node.specs[0].dtype

    spec = members[-1].specs[0]
    extents = {"H": mapping.canvas[:, 0], "W": mapping.canvas[:, 1], "C": output_channels}
    shapes = np.stack([extents[axis] for axis in image_layout(spec)], axis=1)
    if fill is not None:
        fill = saturated(np, np.pad(fill, [(0, 0), (0, output_channels.max() - fill.shape[1])]), dtype)
    if (orientations > 1).any():
        mapping = mapping.mirrored_source(_MIRRORED[orientations], upright).transposed(transposed)
    region, table = mapping.source_region(), _step_table(steps, channels)
    return Plan(mapping, region, transposed, channels, table, fill, shapes, spec, source_dtype(members), checked[0])


def _check(ctx: Context, change: Window | Resampling, sizes: Array, *, may_pad: bool) -> None:
    """What keeps the kernels inside their buffers, whatever an operator plans."""

    def sized(array: Array, index: int) -> str:
        return "{}x{}".format(*array[index])

    size = change.size
    sensible = (size.min(axis=1) >= 0) & (size.prod(axis=1, dtype=np.float64) <= MAX_OUTPUT_PIXELS)
    ctx.require(sensible, lambda i: f"cannot make an image of {sized(size, i)} pixels")
    if isinstance(change, Resampling):
        ctx.require((sizes > 0) & (size > 0), lambda i: f"cannot resize {sized(sizes, i)} pixels to {sized(size, i)}")
        near = np.maximum(abs(change.start), abs(change.end)) < 1 << 26
        ctx.require(near, lambda i: f"the region from {change.start[i]} to {change.end[i]} is far outside the image")
    elif not may_pad:
        ctx.require(
            (change.start >= 0) & (change.start + size <= sizes),
            lambda i: f"a window of {sized(size, i)} at {change.start[i]} does not fit in a {sized(sizes, i)} image",
        )


def _fill_values(ctx: Context, values: tuple[float, ...], channels: Array) -> Array:
    """`[N, most channels]`, with zeros beyond each image's own channels."""
    if len(values) > 1:
        ctx.require(channels == len(values), lambda i: f"{len(values)} fill values for {channels[i]} channels")
    return np.where(np.arange(channels.max()) < channels[:, None], np.array(values, np.float64), 0)


def _step_table(steps: Sequence[tuple[np.dtype[Any] | None, Any, Any]], channels: Array) -> Array:
    table = np.empty((len(channels), len(steps), channels.max()), STEP)
    for n, (rounded_to, gain, bias) in enumerate(steps):
        step = table[:, n]
        limits = np.iinfo(rounded_to) if rounded_to is not None and rounded_to.kind in "iu" else None
        step["low"], step["high"] = (limits.min, limits.max) if limits else (0, 0)
        step["gain"], step["bias"] = gain, bias
    return table
