"""The random window of Inception-style training."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numba import types as numba_types

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Geometry,
    Node,
    Numbers,
    PerSample,
    Resampling,
    Window,
    between,
    emit,
    operator,
)
from pipeflow.custom.kernels import array_of, compiled
from pipeflow.types import Array, DALIInterpType, DataType, as_dtype
from pipeflow_operators.image.geometry.class_ids import interpolation
from pipeflow_operators.image.geometry.resampling import RESAMPLING_HINTS, Resample
from pipeflow_operators.image.geometry.sizing import FAR, FILTER_RULES, filter_arguments

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_RANGE = numba_types.UniTuple(numba_types.float64, 2)


@dataclass(frozen=True)
class RandomCrop(Geometry):
    area: tuple[float, float]
    aspect_ratio: tuple[float, float]
    attempts: int
    logarithmic: bool = True  # how the aspect ratio is drawn
    rules = dict.fromkeys(("crop_pos_y", "crop_pos_x"), between(0, 1))

    @classmethod
    def of(cls, area: Numbers, aspect_ratio: Numbers, attempts: int) -> Self:
        if not isinstance(attempts, int | np.integer) or attempts < 1:
            raise ValueError(f"num_attempts must be an integer of at least 1, not {attempts!r}")
        return cls(_range("random_area", area), _range("random_aspect_ratio", aspect_ratio), attempts)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        _choose_windows.load()

    def plan(self, ctx: Context, sizes: Array, **position: Array) -> Window:
        windows, draws = np.empty((ctx.size, 4), np.int64), ctx.uniform(2 + 2 * self.attempts)
        for name, values in position.items():
            draws[:, int(name == "crop_pos_x")] = np.minimum(values, 1 - 2**-53)
        low, high = self.aspect_ratio
        if not self.logarithmic and low < high:
            draws[:, 3::2] = np.log1p(draws[:, 3::2] * (high / low - 1)) / np.log(high / low)
        _choose_windows(sizes, draws, self.area, self.aspect_ratio, windows)
        return Window(windows[:, :2], windows[:, 2:])


@dataclass(frozen=True)
class RandomResizedCrop(Resample):
    window: RandomCrop
    rules = FILTER_RULES | {"size": between(1, FAR, width=2)}

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        self.window.prepare(node, device)

    def plan(self, ctx: Context, sizes: Array, size: Array, min_filter: Array, mag_filter: Array) -> Resampling:
        window = self.window.plan(ctx, sizes)
        return self.resampling(size.astype(np.int64), window.start, window.start + window.size, min_filter, mag_filter)


@operator(gpu=True, hints=RESAMPLING_HINTS)
def random_resized_crop(
    images: DataNode,
    /,
    *,
    size: PerSample[Numbers],
    random_area: Numbers = (0.08, 1.0),
    random_aspect_ratio: Numbers = (3 / 4, 4 / 3),
    num_attempts: int = 10,
    interp_type: PerSample[DALIInterpType] | None = None,
    min_filter: PerSample[DALIInterpType] | None = None,
    mag_filter: PerSample[DALIInterpType] | None = None,
    antialias: bool = True,
    dtype: DataType | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Scale a window of random size and place to a fixed size. See `resize` for the filters.

    >>> fn.random_resized_crop(images, size=(17, 20))

    Args:
        size: The output's (height, width).
        random_area: The range of the window's share of the image, drawn uniformly.
        random_aspect_ratio: The range of its width over its height, drawn uniformly in the logarithm.
        num_attempts: Draws to try. If none fits, the window is the largest central one of an allowed aspect ratio.
        seed: Operators with the same seed draw the same windows, as an image and its mask need.
    """
    window = RandomCrop.of(random_area, random_aspect_ratio, num_attempts)
    primitive = RandomResizedCrop(antialias, None if dtype is None else as_dtype(dtype), window)
    filters = filter_arguments(interpolation(interp_type, images), min_filter, mag_filter)
    return emit(primitive, images, size=size, device=device, name=name, seed=seed, **filters)


@operator(gpu=True)
def random_crop(
    images: DataNode,
    /,
    *,
    crop_area_factor: Numbers = (0.08, 1.0),
    crop_aspect_ratio: Numbers = (3 / 4, 4 / 3),
    crop_pos_y: PerSample[float] | None = None,
    crop_pos_x: PerSample[float] | None = None,
    num_attempts: int = 20,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Cut out a window of random size and place, as in rocAL. See `random_resized_crop`.

    >>> fn.random_crop(images, crop_area_factor=(0.2, 0.5), crop_pos_y=1)

    Args:
        crop_area_factor: The range of the window's share of the image, drawn uniformly.
        crop_aspect_ratio: The range of its width over its height, drawn uniformly.
        crop_pos_y: Where it lies, from 0 (at the top) to 1 (at the bottom). By default anywhere.
        crop_pos_x: Likewise, from left to right.
    """
    area, ratio = _range("crop_area_factor", crop_area_factor), _range("crop_aspect_ratio", crop_aspect_ratio)
    window = replace(RandomCrop.of(area, ratio, num_attempts), logarithmic=False)
    return emit(window, images, crop_pos_y=crop_pos_y, crop_pos_x=crop_pos_x, device=device, name=name, seed=seed)


def _range(name: str, value: Numbers) -> tuple[float, float]:
    values = np.array(value, np.float64).ravel()
    if len(values) not in (1, 2) or not 0 < values[0] <= values[-1] < 1e6:
        raise ValueError(f"{name} must be a positive range (low, high), not {value!r}")
    return float(values[0]), float(values[-1])


@compiled(array_of(np.int64, 2), array_of(np.float64, 2), _RANGE, _RANGE, array_of(np.int64, 2, writable=True))
def _choose_windows(
    sizes: Array, draws: Array, area: tuple[float, float], ratio: tuple[float, float], windows: Array
) -> None:
    for i in range(len(sizes)):
        image_height, image_width = sizes[i, 0], sizes[i, 1]
        for n in range(2, draws.shape[1], 2):
            pixels = image_height * image_width * (area[0] + draws[i, n] * (area[1] - area[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[i, n + 1]
            height, width = int(math.sqrt(pixels / aspect) + 0.5), int(math.sqrt(pixels * aspect) + 0.5)
            if 0 < height <= image_height and 0 < width <= image_width:
                top, left = int(draws[i, 0] * (image_height - height + 1)), int(draws[i, 1] * (image_width - width + 1))
                break
        else:
            height = min(image_height, max(1, int(image_width / ratio[0] + 0.5)))
            width = min(image_width, max(1, int(image_height * ratio[1] + 0.5)))
            top, left = (image_height - height) // 2, (image_width - width) // 2
        windows[i, 0], windows[i, 1], windows[i, 2], windows[i, 3] = top, left, height, width
