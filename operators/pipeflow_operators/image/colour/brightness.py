"""A gain and an offset."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, DeviceName, PerSample, between, emit, operator
from pipeflow.types import Array, DataType
from pipeflow_operators.image.checks import white
from pipeflow_operators.image.colour.base import Colour, mid_grey, output_dtype


@dataclass(frozen=True)
class BrightnessContrast(Colour):
    shift_unit: float
    rules: ClassVar[dict[str, Argument]] = dict.fromkeys(
        ("brightness", "brightness_shift", "contrast", "contrast_center"), Argument()
    )

    def plan(self, ctx: Context, channels: Array, brightness: Array, brightness_shift: Array, **given: Array) -> Any:
        contrast, centre = given.get("contrast", 1), given.get("contrast_center", 0)
        bias = brightness_shift * self.shift_unit + brightness * centre * (1 - contrast)
        return (brightness * contrast)[:, None], bias[:, None]


@dataclass(frozen=True)
class Exposure(Colour):
    rules: ClassVar[dict[str, Argument]] = {"exposure": between(-64, 64)}

    def plan(self, ctx: Context, channels: Array, exposure: Array) -> Any:
        return 2 ** exposure[:, None], 0


@dataclass(frozen=True)
class Temperature(Colour):
    rules: ClassVar[dict[str, Argument]] = {"adjustment_value": Argument()}

    def plan(self, ctx: Context, channels: Array, adjustment_value: Array) -> Any:
        ctx.require(channels == 3, lambda i: f"the image must have 3 channels, not {channels[i]}")
        return 1, adjustment_value[:, None] * np.array([1, 0, -1])


@operator(gpu=True)
def brightness_contrast(
    images: DataNode,
    /,
    *,
    brightness: PerSample[float] = 1.0,
    brightness_shift: PerSample[float] = 0.0,
    contrast: PerSample[float] = 1.0,
    contrast_center: PerSample[float] | None = None,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Compute `brightness * (center + contrast * (x - center)) + brightness_shift * white`.

    >>> fn.brightness_contrast(images, brightness=1.2, brightness_shift=-0.1, contrast=0.7, contrast_center=100)
    >>> fn.brightness_contrast(clips, brightness=0.5)

    Args:
        brightness: The factor for all values.
        brightness_shift: An offset, as a fraction of white in the output's type: 255 for uint8, 1 for floats.
        contrast: The factor for distances from the centre. 0 gives a flat image.
        contrast_center: The value that `contrast` keeps. By default mid-grey: 128 for uint8, 0.5 for floats.
        dtype: The output's type. By default the input's. Values are not rescaled for it.
    """
    target = output_dtype(images, dtype)
    return emit(
        BrightnessContrast(target, white(target)),
        images,
        brightness=brightness,
        brightness_shift=brightness_shift,
        contrast=contrast,
        contrast_center=mid_grey(images.spec.dtype) if contrast_center is None else contrast_center,
        device=device,
        name=name,
    )


@operator(gpu=True)
def brightness(
    images: DataNode,
    /,
    *,
    brightness: PerSample[float] = 1.0,
    brightness_shift: PerSample[float] = 0.0,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Compute `brightness * x + brightness_shift * white`. See `brightness_contrast`.

    >>> fn.brightness(images, brightness=1.3, brightness_shift=0.05)
    """
    return brightness_contrast(
        images, brightness=brightness, brightness_shift=brightness_shift, dtype=dtype, device=device, name=name
    )


@operator(gpu=True)
def contrast(
    images: DataNode,
    /,
    *,
    contrast: PerSample[float] = 1.0,
    contrast_center: PerSample[float] | None = None,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Compute `center + contrast * (x - center)`. See `brightness_contrast`.

    >>> fn.contrast(images, contrast=1.6)
    """
    return brightness_contrast(
        images, contrast=contrast, contrast_center=contrast_center, dtype=dtype, device=device, name=name
    )


@operator(gpu=True)
def brightness_fixed(
    images: DataNode,
    /,
    *,
    brightness: PerSample[float] = 1.0,
    brightness_shift: PerSample[float] = 0.0,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Compute `brightness * x + brightness_shift`, with the shift in the pixels' own units as in rocAL.

    >>> fn.brightness_fixed(images, brightness=0.8, brightness_shift=20)
    """
    primitive = BrightnessContrast(output_dtype(images, dtype), 1)
    return emit(primitive, images, brightness=brightness, brightness_shift=brightness_shift, device=device, name=name)


@operator(gpu=True)
def exposure(
    images: DataNode,
    /,
    *,
    exposure: PerSample[float] = 0.5,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Multiply by `2 ** exposure`.

    >>> fn.exposure(images, exposure=-0.75)
    """
    return emit(Exposure(output_dtype(images, dtype)), images, exposure=exposure, device=device, name=name)


@operator(gpu=True)
def color_temp(
    images: DataNode,
    /,
    *,
    adjustment_value: PerSample[float] = 50,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Warm RGB images, by adding `adjustment_value` to red and taking it from blue. A negative one cools them.

    >>> fn.color_temp(images, adjustment_value=-30)
    """
    primitive = Temperature(output_dtype(images, dtype))
    return emit(primitive, images, adjustment_value=adjustment_value, device=device, name=name)
