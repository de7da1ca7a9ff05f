"""Random Erasing (Zhong et al., 2020)."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Frames,
    GridKernel,
    Node,
    Numbers,
    Overwriting,
    PerSample,
    Ragged,
    Row,
    between,
    frame_row,
    grid_kernel,
    operator,
)
from pipeflow.custom.kernels import converters, normal, storage_type
from pipeflow.types import Array
from pipeflow_operators.arguments import one_of, whole

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

f32, u64 = np.float32, np.uint64

_ATTEMPTS = 10
_NOISES = ("random", "random_color")
# One channel of a box. Its values are `colour`, or if `noisy` the normal draws from number `first` on.
_BOX = frame_row(colour=f32, noisy=np.bool_, stream=u64, first=np.int64)


@functools.cache
def _eraser(dtype: np.dtype[Any]) -> GridKernel:
    store = converters(dtype)[1]

    @grid_kernel(_BOX, storage_type(dtype))
    def erase(row: Row, y: int, x: int, target: Array) -> None:
        value = normal(row.stream, row.first + y * row.width + x) if row.noisy else row.colour
        target[u64(row.target + (y * row.size_x + x) * row.step)] = store(value)

    return erase


@dataclass(frozen=True)
class RandomErasing(Overwriting):
    area: tuple[float, float]
    ratio: tuple[float, float]
    count: tuple[int, int]
    noise: str | None
    whole_pixels: ClassVar[bool] = True
    rules: ClassVar[dict[str, Argument]] = {"probability": between(0, 1), "value": Argument(None)}

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_eraser(dtype)]

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        CopyOperator().prepare(node, device)
        super().prepare(node, device)

    def apply(self, ctx: Context, frames: Frames, probability: Array, value: Array) -> Ragged:
        (fewest, most), channels, given = self.count, frames.extent("C"), value.shape[1]
        ok = (channels == given) | (given == 1)
        frames.require(ctx, ok, lambda i: f"value has {given} numbers for {channels[i]} channels")
        each = 2 + 2 * _ATTEMPTS
        draws = ctx.uniform(2 + most * (each + 2 * channels.max()))[frames.sample]
        counts = (fewest + (draws[:, 1] * (most - fewest + 1)).astype(np.int64)) * (draws[:, 0] < probability)
        output = self.canvas(ctx, frames)
        whole_frames = frames.table(_BOX, output, stream=ctx.streams()[frames.sample], noisy=self.noise == "random")
        plane = np.ones_like(channels) if frames.layout.endswith("C") else frames.area
        for n in range(counts.max()):  # one after another, since boxes may overlap
            start, size = self._boxes(frames.size, np.maximum(counts, 1), draws[:, 2 + n * each :][:, :each])
            frame, channel = np.nonzero(np.arange(channels.max()) < (channels * (n < counts))[:, None])
            rows = whole_frames[frame]
            rows["target"] += (start[frame, 0] * rows["size_x"] + start[frame, 1]) * rows["step"]
            rows["target"] += channel * plane[frame]
            rows["height"], rows["width"] = size[frame].T
            rows["first"] = (channel * most + n) * frames.area[frame]
            rows["colour"] = value[frame, channel % given]
            if self.noise == "random_color":  # Box and Muller
                radius, angle = (draws[frame, 2 + most * each + 2 * (channel * most + n) + k] for k in range(2))
                rows["colour"] = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
            _eraser(frames.dtype).run(ctx, rows[size[frame].all(axis=1)], output.data)
        return output

    def _boxes(self, sizes: Array, counts: Array, draws: Array) -> tuple[Array, Array]:
        """The first attempt that is smaller than the image along both axes, or else an empty box."""
        (least, most), (flattest, tallest) = self.area, self.ratio
        area = (sizes.prod(axis=1) / counts)[:, None] * (least + draws[:, 2::2] * (most - least))
        ratio = flattest * (tallest / flattest) ** draws[:, 3::2]
        tried = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=2))).astype(np.int64)
        fits = (tried < sizes[:, None]).all(axis=2)
        size = tried[np.arange(len(tried)), fits.argmax(axis=1)] * fits.any(axis=1, keepdims=True)
        return (draws[:, :2] * (sizes - size + 1)).astype(np.int64), size


def _range(name: str, given: Numbers, least: float, most: float) -> tuple[float, float]:
    ends = np.array(() if isinstance(given, DataNode) else given, np.float64).ravel()
    if len(ends) not in (1, 2) or not least <= ends[0] <= ends[-1] <= most:
        raise ValueError(f"{name} must be a constant range (low, high) from {least:g} to {most:g}, not {given!r}")
    return float(ends[0]), float(ends[-1])


@operator(gpu=True)
def random_erasing(
    images: DataNode,
    /,
    *,
    probability: PerSample[float] = 0.5,
    scale: Numbers = (0.02, 0.33),
    ratio: Numbers = (0.3, 3.3),
    value: Numbers | str = 0.0,
    count: Numbers = 1,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Fill a random box of each image, as torchvision's and timm's `RandomErasing` do. Use it after normalising.

    >>> fn.random_erasing(images, probability=0.9, value=(124, 116, 104))
    >>> fn.random_erasing(fn.crop_mirror_normalize(images, std=64), probability=1, value="random", count=(1, 3))
    >>> fn.random_erasing(fn.cast(clips, dtype=types.FLOAT), value="random_color")

    Args:
        probability: The chance that a sample is changed. A clip has the same box in every frame.
        scale: The range of the box's share of the image, drawn uniformly.
        ratio: The range of its height over its width, drawn uniformly in the logarithm. Ten draws are tried, and if
            none is smaller than the image along both axes, nothing is erased.
        value: The fill, for all channels or for each. "random" draws every value from the standard normal
            distribution, and "random_color" draws one colour for each box from it.
        count: The number of boxes, or its range. Each box's share is divided by it.
    """
    noise = one_of("value", value, _NOISES) if isinstance(value, str) else None
    _range("count", count, 1, 1000)
    counts = whole("count", np.ravel(count)[0]), whole("count", np.ravel(count)[-1])
    primitive = RandomErasing(_range("scale", scale, 0, 1), _range("ratio", ratio, 1e-6, 1e6), counts, noise)
    fill = 0 if noise else value
    return primitive.emit(images, probability=probability, value=fill, seed=seed, device=device, name=name)
