"""The image families. A member only plans; `Fused` runs any chain of them in one pass, on either device."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.graph.node import Spec
from pipeflow.graph.operator import Operator
from pipeflow.kernels import cpu
from pipeflow.kernels.filters import Filter
from pipeflow.kernels.tables import View, dense_view
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged, address
from pipeflow.runtime.tasks import Task
from pipeflow.types import Array

LAYOUTS = ("HWC", "CHW", "HW")


def image_layout(spec: Spec) -> str:
    """The layout of an image. Without one, three axes are taken as HWC and two as HW."""
    layout = spec.layout or {2: "HW", 3: "HWC"}.get(spec.ndim)
    if layout not in LAYOUTS:
        hint = ". Decode it first" if spec == Spec(np.dtype(np.uint8), 1) else ""
        raise ValueError(f"the input must be an image ({', '.join(LAYOUTS)}), not {spec}{hint}")
    return layout


def fits_float32(dtype: np.dtype[Any]) -> bool:
    """Whether the kernels, which compute in float32, hold every value of a type exactly."""
    return dtype.kind != "b" and np.can_cast(dtype, np.float32)


@dataclass(frozen=True)
class ImageOperator(Operator):
    def infer(self, *inputs: Spec) -> Spec:
        image_layout(inputs[0])
        return inputs[0]

    @property
    def has_gpu_form(self) -> bool:
        return True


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
class Geometry(ImageOperator):
    """Moves pixels."""

    @property
    def resamples(self) -> bool:
        """Whether `plan` returns a `Resampling`."""
        return False

    @property
    def fill(self) -> tuple[float, ...] | None:
        """The value of pixels outside the image, for all channels or for each, if a `Window` may reach there."""
        return None

    def plan(self, ctx: Context, sizes: Array, /, *unnamed: Any, **arguments: Any) -> Window | Resampling:
        """Where the output comes from in inputs whose heights and widths are `sizes`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pointwise(ImageOperator):
    """Changes each value by itself. Integer outputs are rounded and clamped."""

    def plan(self, ctx: Context, channels: Array, /, *unnamed: Any, **arguments: Any) -> tuple[Any, Any]:
        """The `gain` and `bias` of `x * gain + bias`. Each broadcasts to `[N, most channels]`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Arrangement(ImageOperator):
    """Changes the order of the axes, and may add zero channels up to a power of two."""

    layout: str
    pad_channels: bool = False

    def infer(self, *inputs: Spec) -> Spec:
        image_layout(inputs[0])
        if self.layout not in ("HWC", "CHW"):
            raise ValueError(f'the output layout must be "HWC" or "CHW", not {self.layout!r}')
        return Spec(inputs[0].dtype, 3, self.layout)


@dataclass(frozen=True)
class HostPixels:
    """Where the requested regions will be, in HWC order, once `tasks` have run."""

    addresses: Array  # of each region's first pixel
    in_scratch: Array  # whether that address counts from the start of the worker's scratch memory
    pitches: Array  # elements from one row to the next
    tasks: tuple[Task, ...]
    scratch: int  # bytes that the tasks use
    owner: object  # keeps the addresses valid

    @staticmethod
    def prepare(dtype: np.dtype[Any]) -> None:
        """Compile what `upload` needs."""
        cpu.kernels(dtype, dtype, renders=False, copies=True)[0].load()

    def upload(self, ctx: Context, target: Ragged, wanted: Array) -> None:
        """Decode some samples into pinned memory, and copy them to their places in a packed batch on the GPU."""
        dtype = target.data.dtype
        staged = ctx.allocate(target.shapes * wanted[:, None], dtype, on_gpu=False)
        view = View.of(staged, "HWC")
        table = view.table(dense_view(view.size, view.channels, self.pitches))
        source = cpu.Memory(self.addresses, self.in_scratch, dtype)
        copy = cpu.copy(table, source, cpu.Memory(address(staged.data), False, dtype))
        ctx.run(*self.tasks, copy, scratch=self.scratch)
        # One copy for each run of consecutive samples.
        first, end = np.diff(wanted, prepend=False, append=False).nonzero()[0].reshape(-1, 2).T
        sizes = (staged.offsets + staged.sizes)[end - 1] - staged.offsets[first]
        for to, at, size in zip(
            target.offsets[first].tolist(), staged.offsets[first].tolist(), sizes.tolist(), strict=True
        ):
            ctx.gpu.upload_into(target.data[to : to + size], staged.data[at : at + size])


@dataclass(frozen=True)
class Decoder(ImageOperator):
    """Makes HWC images out of something else, and can make only a region of each."""

    def inspect(self, ctx: Context, /, *inputs: Any, **arguments: Any) -> tuple[Array, Array]:
        """The images' `[N, 3]` shapes as stored, and their EXIF orientations."""
        raise NotImplementedError

    def decode_cpu(self, ctx: Context, region: Window, /, *inputs: Any, **arguments: Any) -> HostPixels:
        raise NotImplementedError

    def decode_gpu(self, ctx: Context, region: Window, /, *inputs: Any, **arguments: Any) -> tuple[Ragged, Array]:
        """HWC images on the GPU that contain the regions, and the `[N, 2]` position of each region in its image."""
        raise NotImplementedError
