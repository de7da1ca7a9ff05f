"""The image families. A member only plans; `Fused` runs any chain of them in one pass, on either device."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import IMAGE_LAYOUTS, Spec
from pipeflow.families.image import copying, cpu
from pipeflow.families.image.filters import Filter
from pipeflow.families.image.steps import Change
from pipeflow.families.image.tables import dense_view
from pipeflow.families.image.warp import SAMPLING, Border, Map
from pipeflow.graph.operator import Operator
from pipeflow.native.tasks import Task
from pipeflow.runtime import copy_kernels
from pipeflow.runtime.context import Context


def image_layout(spec: Spec) -> str:
    """The layout of an image, a clip or a volume. Without one, two axes are taken as HW, three HWC, four DHWC."""
    layout = spec.layout or {2: "HW", 3: "HWC", 4: "DHWC"}.get(spec.ndim)
    if layout not in IMAGE_LAYOUTS:
        hint = ". Decode it first" if spec == Spec(np.dtype(np.uint8), 1) else ""
        raise ValueError(f"the input must be an image, a clip or a volume (such as HWC, FHWC, DHWC), not {spec}{hint}")
    return layout


@dataclass(frozen=True)
class ImageOperator(Operator):
    """It plans for images. Each frame of a clip and slice of a volume is one, with its sample's draws."""

    def infer(self, *inputs: Spec) -> Spec:
        image_layout(inputs[0])
        return inputs[0]

    def run_gpu(self, ctx: Context, *inputs: Any, **arguments: Any) -> Any:
        raise TypeError("an image operator only plans; the `Fused` stage that holds it runs on either device")

    run_cpu = run_gpu


@dataclass(frozen=True)
class Window:
    """Whole pixels, copied. Every array is `[N, 2]`, for y and x."""

    start: Array
    size: Array
    flipped: Array | None = None


@dataclass(frozen=True)
class Resampling:
    """The region from `start` to `end`, scaled to `size`. An end before the start flips. Arrays are `[N, 2]`."""

    size: Array
    start: Array
    end: Array
    filter: Array | Filter
    antialias: bool


@dataclass(frozen=True)
class Warping:
    """An output of `[N, 2]` pixels, and what a `Map` is to be called with."""

    size: Array
    parameters: Array
    fields: tuple[Any, ...] = ()  # up to two flat float32 arrays that the map may look values up in


@dataclass(frozen=True)
class Geometry(ImageOperator):
    """Moves pixels. A `depthwise` one moves a volume's slices instead: it sees each volume as `depth` x 1 pixels."""

    depthwise: bool = field(default=False, kw_only=True)

    @property
    def resamples(self) -> bool:
        """Whether `plan` returns something other than a `Window`."""
        return False

    @property
    def fill(self) -> tuple[float, ...] | None:
        """The value of pixels outside the image, for all channels or for each, if a `Window` may reach there."""
        return None

    def plan(self, ctx: Context, sizes: Array, /, *unnamed: Any, **arguments: Any) -> Window | Resampling | Warping:
        """Where the output comes from in inputs whose heights and widths are `sizes`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Warp(Geometry):
    """Takes each output pixel from where its `map` says. `plan` gets any further inputs, and returns a `Warping`."""

    map: ClassVar[Map]
    taps: int = 2  # 1 is the nearest pixel, 2 linear and 4 cubic
    border: Border = Border.CONSTANT
    fill_values: tuple[float, ...] = (0.0,)  # for all channels, or for each of up to four
    dtype: np.dtype[Any] | None = None

    @property
    def resamples(self) -> bool:
        return True

    def infer(self, *inputs: Spec) -> Spec:
        return super().infer(*inputs).computed(self.dtype)

    def sampling(self, ctx: Context, channels: Array) -> Array:
        if (count := len(self.fill_values)) > 1:
            ctx.require(channels == count, lambda i: f"{count} fill values for {channels[i]} channels")
        return np.array((self.taps, self.border, np.resize(self.fill_values, 4)), SAMPLING)


@dataclass(frozen=True)
class Pointwise(ImageOperator):
    """Changes each pixel by itself. Integer outputs are rounded and clamped."""

    affine: ClassVar[bool] = True  # False lets `plan` return a `Matrix` or a `Table`, which need a larger GPU kernel

    def plan(self, ctx: Context, channels: Array, /, *unnamed: Any, **arguments: Any) -> Change:
        """A gain and a bias that broadcast to `[N, channels]`, for images with these numbers of channels.

        A class that sets `affine = False` may return a `Matrix` or a `Table` instead.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Arrangement(ImageOperator):
    """Changes the order of the axes, and may add zero channels up to a power of two."""

    layout: str
    pad_channels: bool = False

    def infer(self, *inputs: Spec) -> Spec:
        axes = "".join(dict.fromkeys(image_layout(inputs[0]) + "C"))
        if sorted(self.layout) != sorted(axes):
            raise ValueError(f"the output layout must be an order of {axes}, not {self.layout!r}")
        return Spec(inputs[0].dtype, len(axes), self.layout)


@dataclass(frozen=True)
class HostPixels:
    """Where the requested regions will be, in HWC order, once `tasks` have run."""

    addresses: Array  # of each region's first pixel
    in_scratch: Array  # whether that address counts from the start of the worker's scratch memory
    pitches: Array  # elements from one row to the next
    tasks: tuple[Task, ...]
    scratch: int  # bytes that the tasks use
    owner: object  # keeps the addresses valid
    finished: Array | None = None  # the regions end to end, if they are in memory from `ctx.allocate` already

    @staticmethod
    def prepare(dtype: np.dtype[Any]) -> None:
        """Compile what `write` and `upload` need."""
        copy_kernels.on_cpu(dtype.itemsize).load()

    def write(self, ctx: Context, addresses: Array, shapes: Array, dtype: np.dtype[Any]) -> None:
        """Decode the regions to these addresses, as dense images."""
        size, channels = shapes[:, :2], shapes[:, 2]
        table = dense_view(size, channels, size[:, 1] * channels).table(dense_view(size, channels, self.pitches))
        source, target = cpu.Memory(self.addresses, self.in_scratch, dtype), cpu.Memory(addresses, False, dtype)
        ctx.run(*self.tasks, copying.task(table, source, target), scratch=self.scratch)

    def upload(self, ctx: Context, target: Ragged, wanted: Array) -> None:
        """Decode some samples into pinned memory, and copy them to their places in a packed batch on the GPU."""
        staged = ctx.allocate(target.shapes * wanted[:, None], target.data.dtype, on_gpu=False)
        self.write(ctx, staged.addresses, staged.shapes, target.data.dtype)
        # One copy for each run of consecutive samples.
        first, end = np.diff(wanted, prepend=False, append=False).nonzero()[0].reshape(-1, 2).T
        sizes = (staged.offsets + staged.sizes)[end - 1] - staged.offsets[first]
        for to, at, size in zip(
            target.offsets[first].tolist(), staged.offsets[first].tolist(), sizes.tolist(), strict=True
        ):
            ctx.gpu.upload_into(target.data[to : to + size], staged.data[at : at + size])


@dataclass(frozen=True)
class Decoder(ImageOperator):
    """Makes HWC images out of something else, and can make only a region of each.

    One that makes FHWC clips takes first an input with one value for each frame.
    """

    phase: ClassVar[str] = "decode"

    def inspect(self, ctx: Context, /, *inputs: Any, **arguments: Any) -> tuple[Array, Array]:
        """The images' `[N, 3]` shapes as stored, and their EXIF orientations."""
        raise NotImplementedError

    def largest_reduction(self, ctx: Context, /, *inputs: Any, **arguments: Any) -> Array | None:
        """By what power of two each image may be shrunk while decoding. The one chosen is passed as `reduction`."""
        return None

    def decode_cpu(self, ctx: Context, region: Window, /, *inputs: Any, **arguments: Any) -> HostPixels:
        raise NotImplementedError

    def decode_gpu(self, ctx: Context, region: Window, /, *inputs: Any, **arguments: Any) -> tuple[Ragged, Array]:
        """HWC images on the GPU that contain the regions, and the `[N, 2]` position of each region in its image."""
        raise NotImplementedError
