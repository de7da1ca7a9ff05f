"""Hue and saturation, as a rotation and a scaling of the chroma plane of YIQ."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import Argument, Context, DataNode, DeviceName, Matrix, PerSample, emit, operator
from pipeflow.types import Array, DALIImageType, DataType
from pipeflow_operators.image.colour.base import LUMA, Colour, output_dtype

_TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
# The twist is a sum of these: the luma, the chroma, and the chroma turned by a right angle.
_PARTS = np.array([np.diag([1, 0, 0]), np.diag([0, 1, 1]), [[0, 0, 0], [0, 0, 1], [0, -1, 0]]])
_RGB_PARTS = np.linalg.inv(_TO_YIQ) @ _PARTS @ _TO_YIQ


@dataclass(frozen=True)
class Twist(Colour):
    centre: float
    bgr: bool
    affine: ClassVar[bool] = False
    rules: ClassVar[dict[str, Argument]] = dict.fromkeys(("hue", "saturation", "brightness", "contrast"), Argument())

    def plan(
        self, ctx: Context, channels: Array, hue: Array, saturation: Array, brightness: Array, contrast: Array
    ) -> Matrix:
        angle = np.radians(hue)
        shares = np.stack([np.ones(ctx.size), saturation * np.cos(angle), saturation * np.sin(angle)], axis=1)
        parts = _RGB_PARTS[:, ::-1, ::-1] if self.bgr else _RGB_PARTS
        matrix = np.einsum("nk,kij->nij", shares * (brightness * contrast)[:, None], parts)
        return Matrix(matrix, (brightness * self.centre * (1 - contrast))[:, None])


@operator(gpu=True)
def color_twist(
    images: DataNode,
    /,
    *,
    hue: PerSample[float] = 0.0,
    saturation: PerSample[float] = 1.0,
    brightness: PerSample[float] = 1.0,
    contrast: PerSample[float] = 1.0,
    image_type: DALIImageType = types.RGB,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Change hue, saturation, contrast and brightness with one colour matrix.

    >>> fn.color_twist(images, hue=40, saturation=1.4, brightness=0.9, contrast=1.2)
    >>> fn.color_twist(clips, hue=-100)

    Args:
        hue: The turn of the hue, in degrees.
        saturation: The factor for the chroma. 0 gives grey.
        brightness: The factor for all values.
        contrast: The factor for distances from 128, or from 0.5 in float images.
        image_type: RGB or BGR.
        dtype: The output's type. By default the input's. Values are not rescaled for it.
    """
    if image_type not in (types.RGB, types.BGR):
        raise ValueError(f"image_type must be RGB or BGR, not {image_type!r}")
    target = output_dtype(images, dtype)
    primitive = Twist(target, 0.5 if images.spec.dtype.kind == "f" else 128, image_type == types.BGR)
    arguments = {"hue": hue, "saturation": saturation, "brightness": brightness, "contrast": contrast}
    return emit(primitive, images, device=device, name=name, **arguments)


@operator(gpu=True)
def hue(
    images: DataNode,
    /,
    *,
    hue: PerSample[float] = 0.0,
    image_type: DALIImageType = types.RGB,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Turn the hue by some degrees. See `color_twist`.

    >>> fn.hue(images, hue=120)
    """
    return color_twist(images, hue=hue, image_type=image_type, dtype=dtype, device=device, name=name)


@operator(gpu=True)
def saturation(
    images: DataNode,
    /,
    *,
    saturation: PerSample[float] = 1.0,
    image_type: DALIImageType = types.RGB,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Scale the chroma. See `color_twist`.

    >>> fn.saturation(images, saturation=0.3)
    """
    return color_twist(images, saturation=saturation, image_type=image_type, dtype=dtype, device=device, name=name)


@operator(gpu=True, passes={"value": "brightness"})
def hsv(
    images: DataNode,
    /,
    *,
    hue: PerSample[float] = 0.0,
    saturation: PerSample[float] = 1.0,
    value: PerSample[float] = 1.0,
    dtype: DataType = types.UINT8,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Turn the hue by some degrees, and scale saturation and value, in the linear approximation of `color_twist`.

    >>> fn.hsv(images, hue=-25, saturation=1.5, value=0.8)
    """
    return color_twist(images, hue=hue, saturation=saturation, brightness=value, dtype=dtype, device=device, name=name)
