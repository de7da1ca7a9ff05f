"""Operators with grid kernels of their own, over images, clips or volumes in any layout.

A batch is cut into `Frames`: 2-d images whose channels are interleaved. Each frame of a clip, each slice of a volume
and each plane of a channel-first image is one, so a kernel knows a single layout.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeflow.core.dtypes import Array, fits_float32
from pipeflow.core.ragged import Ragged, strides_of, unrolled
from pipeflow.core.spec import Spec
from pipeflow.families.grid import GridKernel, GridOperator
from pipeflow.families.image.fused import Fused
from pipeflow.families.image.unlabelled import warn_if_channels_first
from pipeflow.graph.node import DataNode, Graph, Node
from pipeflow.graph.trace import emit
from pipeflow.native.jit import Row, helper, record
from pipeflow.runtime.context import Context, Rejected

_PER_FRAME = "_per_frame"  # ends the name of an argument that has a value for each frame


def frame_row(**fields: Any) -> np.dtype[Any]:
    """A table row for one frame of `size_y` by `size_x` pixels of `step` values, which starts at `source` and `target`.

    The grid has a cell for each value or, if there is a field named `channels`, for each pixel.
    """
    common = ("source", "target", "height", "width", "size_y", "size_x", "step")
    return record(**dict.fromkeys(common, np.int64), **fields)


def pixel_layout(spec: Spec, *, volumes: bool = False) -> str:
    """The layout of images, clips or volumes. Without one, samples are taken as HW, HWC or FHWC."""
    layout = spec.layout or {2: "HW", 3: "HWC", 4: "FHWC"}.get(spec.ndim, "")
    spatial = "D?HW" if volumes else "HW"
    if not re.fullmatch(f"F?(C{spatial}|{spatial}C?)", layout):
        kinds = "images, clips or volumes" if volumes else "images or clips"
        hint = ". Decode it first" if spec == Spec(np.dtype(np.uint8), 1) else ""
        raise ValueError(f"the input must be {kinds} (such as HW, HWC, CHW or FHWC), not {spec}{hint}")
    return layout


@dataclass(frozen=True)
class Frames:
    """The frames of a batch that are not empty. Every array, here and from the methods, has a row for each."""

    batch: Ragged
    layout: str
    sample: Array
    position: Array  # of its first value, along each axis

    @classmethod
    def of(cls, batch: Ragged, layout: str, *, whole_pixels: bool = False) -> "Frames":
        """With `whole_pixels`, the planes of a channel-first image stay together; see `colour_at`."""
        within = [axis in "HW" or (axis == "C" and (whole_pixels or layout.endswith("C"))) for axis in layout]
        counts = np.where(np.array(within, bool), 1, batch.shapes)
        sample, number = unrolled(counts.prod(axis=1) * (batch.sizes > 0))
        return cls(batch, layout, sample, number[:, None] // strides_of(counts)[sample] % counts[sample])

    def __len__(self) -> int:
        return len(self.sample)

    def take(self, rows: Array) -> "Frames":
        return Frames(self.batch, self.layout, self.sample[rows], self.position[rows])

    def planes(self) -> tuple["Frames", Array]:
        """Frames of whole pixels with their planes apart again, and the frame that each comes from."""
        owners, plane = unrolled(self.extent("C") // self.step)
        planes = self.take(owners)
        planes.position[:, self.layout.find("C")] += plane
        return planes, owners

    def extent(self, axis: str) -> Array:
        """The sample's length along an axis, or 1 if there is no such axis."""
        if axis not in self.layout:
            return np.ones(len(self), np.int64)
        return np.asarray(self.batch.shapes[self.sample, self.layout.index(axis)])

    def index(self, axis: str) -> Array:
        """The frame's place along an axis, or 0."""
        return self.position[:, self.layout.index(axis)] if axis in self.layout else np.zeros(len(self), np.int64)

    @property
    def step(self) -> Array:
        """The values from one pixel to the next."""
        return self.extent("C") if self.layout.endswith("C") else np.ones(len(self), np.int64)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.batch.data.dtype
        return dtype

    @property
    def size(self) -> Array:
        """The height and the width."""
        return np.stack([self.extent("H"), self.extent("W")], axis=1)

    @property
    def area(self) -> Array:
        return np.asarray(self.extent("H") * self.extent("W"))

    def offsets_in(self, batch: Ragged) -> Array:
        """Where the frames start in a batch that differs from this one at most in height and width."""
        return np.asarray(batch.offsets[self.sample] + (self.position * strides_of(batch.shapes)[self.sample]).sum(1))

    def colour_stride(self, ctx: Context) -> Array:
        """The `colour_stride` field that `colour_at` needs. Samples that are neither RGB nor grey fail."""
        channels = self.extent("C")
        self.require(ctx, np.isin(channels, (1, 3)), lambda i: f"expected 1 or 3 channels, not {channels[i]}")
        return np.asarray(self.area * (channels == 3))

    def table(self, row: np.dtype[Any], output: Ragged | None = None, /, **fields: Any) -> Array:
        """Rows of a `frame_row` type. `fields` fill the rest, and may replace the common ones."""
        rows = np.zeros(len(self), row)
        rows["source"], rows["step"] = self.offsets_in(self.batch), self.step
        rows["height"] = rows["size_y"] = self.extent("H")
        rows["width"] = rows["size_x"] = self.extent("W")
        if output is not None:
            rows["target"] = self.offsets_in(output)
        if "channels" in (row.names or ()):
            rows["channels"] = rows["step"]
        else:
            rows["width"] *= rows["step"]
        for name, values in fields.items():
            rows[name] = values
        return rows

    def map(self, ctx: Context, kernel: GridKernel, *arrays: Any, **fields: Any) -> Ragged:
        """A batch like this one, filled by a kernel that takes `arrays`, then the source and the target."""
        output = ctx.allocate(self.batch.shapes, self.dtype)
        kernel.run(ctx, self.table(kernel.row, output, **fields), *arrays, self.batch.data, output.data)
        return output

    def require(self, ctx: Context, ok: Array, complaint: Callable[[int], str]) -> None:
        """`Context.require`, with a row of `ok` and a complaint for each frame."""
        if not ok.all():
            for frame in np.flatnonzero(~ok.reshape(len(self), -1).all(axis=1)).tolist():
                ctx.fail(int(self.sample[frame]), ValueError(complaint(frame)))
            ctx.stop_at_failures()

    def spread(self, ctx: Context, name: str, values: Ragged, *, per_frame: bool) -> Ragged:
        """An argument's value for each frame: its sample's or, if `per_frame`, one along the value's first axis."""
        values = values.take(self.sample)
        if not per_frame:
            return values
        given, frames, shapes = values.shapes[:, 0], self.extent("F"), values.shapes[:, 1:]
        ok = (given == frames) | (given == 1)
        self.require(ctx, ok, lambda i: f"{name} has {given[i]} values for {frames[i]} frames")
        return Ragged(values.data, shapes, values.offsets + self.index("F") % given * shapes.prod(axis=1))


@helper
def colour_at(row: Row, pixel: int, colour: int) -> Any:
    """Where red (0), green or blue is in a frame of whole pixels. A grey frame has all three in one place."""
    return pixel * row.channels + colour * (1 if row.channels == 3 else row.colour_stride)


def require_arithmetic(dtype: np.dtype[Any]) -> None:
    if not fits_float32(dtype):
        raise ValueError(f"the input must be float32, float16 or integers of up to 16 bits, not {dtype}. Cast it first")


@dataclass(frozen=True)
class PixelOperator(GridOperator):
    """A member gives `apply`, which sees each argument that has a rule as an array with a row for each frame."""

    volumes: ClassVar[bool] = False
    whole_pixels: ClassVar[bool] = False

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        """Those that `apply` will run on an input of this type."""
        raise NotImplementedError

    def apply(self, ctx: Context, frames: Frames, /, *inputs: Any, **arguments: Any) -> Ragged:
        raise NotImplementedError

    def layout(self, spec: Spec) -> str:
        return pixel_layout(spec, volumes=self.volumes)

    def check_type(self, dtype: np.dtype[Any]) -> None:
        require_arithmetic(dtype)

    def infer(self, *inputs: Spec) -> Spec:
        self.layout(inputs[0])
        self.check_type(inputs[0].dtype)
        return inputs[0]

    def emit(self, images: DataNode, /, *inputs: DataNode, **options: Any) -> DataNode:
        """Add the node. An argument whose layout starts with "F" has a value for each frame."""
        for name, value in list(options.items()):
            if name in self.rules and is_per_frame(name, value, images):
                options[name + _PER_FRAME] = options.pop(name)
        return emit(self, images, *inputs, **options)

    @property
    def ragged_arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name + _PER_FRAME for name in self.rules)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return self.kernels_for(node.inputs[0].spec.dtype, node.device)

    def compute(self, ctx: Context, /, *inputs: Any, **arguments: Any) -> Ragged:
        warn_if_channels_first(ctx.node, inputs[0])
        frames = Frames.of(inputs[0], self.layout(ctx.node.inputs[0].spec), whole_pixels=self.whole_pixels)
        if not len(frames):
            return ctx.allocate(inputs[0].shapes, ctx.node.specs[0].dtype)
        spread = {}
        for key, values in arguments.items():
            name = key.removesuffix(_PER_FRAME)
            if name != key:
                ctx.require_alike(values.shapes[:, 1:])
                spread[name] = self._checked(ctx, frames, name, frames.spread(ctx, name, values, per_frame=True))
            else:
                spread[name] = values[frames.sample] if name in self.rules else values
        return self.apply(ctx, frames, *inputs[1:], **spread)

    def _checked(self, ctx: Context, frames: Frames, name: str, values: Ragged) -> Array:
        rule, dense = self.rules[name], values.padded()
        try:
            shaped = rule.shaped(name, dense)
        except ValueError as error:
            ctx.fail_all(dict.fromkeys(frames.sample.tolist(), error))
            raise Rejected from None
        frames.require(ctx, rule.accepts(shaped), lambda i: rule.complaint(name, dense[i]))
        return shaped


@dataclass(frozen=True, kw_only=True)
class Overwriting(PixelOperator):
    """Changes only a part of each sample, which it does in place if nothing else reads its input."""

    owns_input: bool = False

    def canvas(self, ctx: Context, frames: Frames) -> Ragged:
        """The input's values, to write to. No sample may be rejected after that."""
        return frames.batch if self.owns_input else ctx.gather(frames.batch)


def write_in_place(graph: Graph) -> Graph:
    """A pass. The output of an image stage is new memory, which no other node's output shares."""

    def rewrite(original: Node, node: Node) -> Node:
        if not isinstance(node.operator, Overwriting) or graph.uses[original.inputs[0].slot] > 1:
            return node
        return replace(
            node, operator=replace(node.operator, owns_input=isinstance(node.inputs[0].node.operator, Fused))
        )

    return graph.rewrite(rewrite)


@dataclass(frozen=True)
class MovingOperator(PixelOperator):
    """Only moves or replaces values, so it takes any type, and its kernels see `bits_of` that."""

    volumes: ClassVar[bool] = True

    def check_type(self, dtype: np.dtype[Any]) -> None:
        pass


def is_per_frame(name: str, value: Any, images: DataNode) -> bool:
    """Whether an argument has a value for each frame. The input must then have frames."""
    if not (isinstance(value, DataNode) and value.spec.layout.startswith("F") and isinstance(images, DataNode)):
        return False
    if "F" not in images.spec.layout:
        raise ValueError(f'{name} has a value for each frame, but the input, {images.spec}, has no axis "F"')
    return True
