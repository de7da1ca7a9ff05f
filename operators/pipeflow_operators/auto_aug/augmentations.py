"""The members of the published policies, for uint8 images and clips."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, as_node, emit, image_layout
from pipeflow.types import Array, Constant
from pipeflow_operators.auto_aug.core import Augmentation, augmentation
from pipeflow_operators.image.colour import brightness as gains
from pipeflow_operators.image.colour import tables, twist
from pipeflow_operators.image.colour.base import LUMA, Colour
from pipeflow_operators.image.filters import histogram
from pipeflow_operators.image.filters import sharpness as sharpening
from pipeflow_operators.image.warps import projective
from pipeflow_operators.tensor import reductions

_GREY = 128
_IDENTITY = np.eye(2, 3, dtype=np.float32)


def _moved(data: DataNode, entry: tuple[int, int], amount: DataNode, fill_value: Any, interp_type: Any) -> DataNode:
    """Warp by the identity with one entry changed."""
    unit = np.zeros((2, 3), np.float32)
    unit[entry] = 1
    matrix = Constant(_IDENTITY) + Constant(unit) * amount
    return projective.warp_affine(
        data, matrix=matrix, inverse_map=False, fill_value=fill_value, interp_type=interp_type
    )


def _extent(shape: Any, axis: int) -> DataNode:
    return as_node(shape)[axis]


@augmentation(mag_range=(0, 0.3), randomly_negate=True)
def shear_x(data: DataNode, shear: DataNode, fill_value: Any = _GREY, interp_type: Any = None) -> DataNode:
    return _moved(data, (0, 1), shear, fill_value, interp_type)


@augmentation(mag_range=(0, 0.3), randomly_negate=True)
def shear_y(data: DataNode, shear: DataNode, fill_value: Any = _GREY, interp_type: Any = None) -> DataNode:
    return _moved(data, (1, 0), shear, fill_value, interp_type)


@augmentation(mag_range=(0.0, 1.0), randomly_negate=True)
def translate_x(
    data: DataNode, share: DataNode, shape: Any, fill_value: Any = _GREY, interp_type: Any = None
) -> DataNode:
    return _moved(data, (0, 2), share * _extent(shape, 1), fill_value, interp_type)


@augmentation(mag_range=(0.0, 1.0), randomly_negate=True)
def translate_y(
    data: DataNode, share: DataNode, shape: Any, fill_value: Any = _GREY, interp_type: Any = None
) -> DataNode:
    return _moved(data, (1, 2), share * _extent(shape, 0), fill_value, interp_type)


@augmentation(mag_range=(0, 250), randomly_negate=True, name="translate_x")
def translate_x_no_shape(
    data: DataNode, pixels: DataNode, fill_value: Any = _GREY, interp_type: Any = None
) -> DataNode:
    return _moved(data, (0, 2), pixels, fill_value, interp_type)


@augmentation(mag_range=(0, 250), randomly_negate=True, name="translate_y")
def translate_y_no_shape(
    data: DataNode, pixels: DataNode, fill_value: Any = _GREY, interp_type: Any = None
) -> DataNode:
    return _moved(data, (1, 2), pixels, fill_value, interp_type)


@augmentation(mag_range=(0, 30), randomly_negate=True)
def rotate(data: DataNode, angle: DataNode, fill_value: Any = _GREY, interp_type: Any = None) -> DataNode:
    return projective.rotate(data, angle=angle, keep_size=True, fill_value=fill_value, interp_type=interp_type)


def shift_enhance_range(magnitude: float) -> Any:
    """The factor whose distance from 1, which changes nothing, is the magnitude."""
    return np.float32(1 + magnitude)


_enhancement = augmentation(mag_range=(0, 0.9), randomly_negate=True, mag_to_param=shift_enhance_range)


@_enhancement
def brightness(data: DataNode, factor: DataNode) -> DataNode:
    return gains.brightness(data, brightness=factor)


@dataclass(frozen=True)
class _Contrast(Colour):
    """About the mean luma."""

    rules: ClassVar[dict[str, Argument]] = {"means": Argument(None), "factor": Argument()}

    def plan(self, ctx: Context, channels: Array, means: Array, factor: Array) -> Any:
        grey = means @ LUMA if means.shape[1] == 3 else means.mean(axis=1)
        return factor[:, None], (grey * (1 - factor))[:, None]


@_enhancement
def contrast(data: DataNode, factor: DataNode) -> DataNode:
    axes = [n for n, axis in enumerate(image_layout(data.spec)) if axis in "HW"]
    return emit(_Contrast(data.spec.dtype), data, means=reductions.mean(data, axes=axes).cpu(), factor=factor)


@_enhancement
def color(data: DataNode, factor: DataNode) -> DataNode:
    return twist.saturation(data, saturation=factor)


@augmentation(mag_range=(0, 0.9), randomly_negate=True)
def sharpness(data: DataNode, change: DataNode) -> DataNode:
    return sharpening.sharpness(data, factor=1 + change)


@augmentation(mag_range=(0, 4), mag_to_param=lambda bits: np.int32(max(np.round(bits), bits > 0)))
def posterize(data: DataNode, bits: DataNode) -> DataNode:
    return tables.posterize(data, bits=bits)


@augmentation(mag_range=(256, 0))
def solarize(data: DataNode, threshold: DataNode) -> DataNode:
    return tables.solarize(data, threshold=threshold)


@dataclass(frozen=True)
class _LiftShadows(tables.Tone):
    def curve(self, levels: Array, white: int, parameter: Array) -> Array:
        return np.asarray(np.minimum(levels + (levels < _GREY) * parameter, white))


@augmentation(mag_range=(0, 110), mag_to_param=np.int32)
def solarize_add(data: DataNode, shift: DataNode) -> DataNode:
    return emit(_LiftShadows(), data, shift=shift)


@augmentation
def invert(data: DataNode, _: None) -> DataNode:
    return gains.brightness(data, brightness=-1, brightness_shift=1)


@augmentation
def equalize(data: DataNode, _: None) -> DataNode:
    return histogram.equalize(data)


@augmentation
def auto_contrast(data: DataNode, _: None) -> DataNode:
    return histogram.autocontrast(data)


@augmentation
def identity(data: DataNode, _: None) -> DataNode:
    return data


def translations(use_shape: bool, pixels: Any, share: Any, default: tuple[float, float]) -> list[Augmentation]:
    """Along x and y, by up to a share of the shape or some pixels. Each limit is a number or (height, width)."""
    if (pixels if use_shape else share) is not None:
        raise ValueError("max_translate_rel goes with shape, and max_translate_abs without it")
    limit = share if use_shape else pixels
    height, width = np.broadcast_to(default[use_shape] if limit is None else limit, 2).tolist()
    along_x, along_y = (translate_x, translate_y) if use_shape else (translate_x_no_shape, translate_y_no_shape)
    return [along_x.augmentation(mag_range=(0, width)), along_y.augmentation(mag_range=(0, height))]


def unsigned(*enhancements: Augmentation) -> list[Augmentation]:
    """With factors that rise from 0.1 to 1.9, so that the middle bin changes nothing."""
    return [
        each.augmentation(
            mag_range=(-0.9, 0.9) if each is sharpness else (0.1, 1.9), randomly_negate=False, mag_to_param=np.float32
        )
        for each in enhancements
    ]


def without(suite: Sequence[Augmentation], excluded: Iterable[str] | None) -> list[Augmentation]:
    names, unwanted = (
        [member.name for member in suite],
        {excluded} if isinstance(excluded, str) else set(excluded or ()),
    )
    if unknown := unwanted.difference(names):
        raise ValueError(f"{min(unknown)!r} cannot be excluded: the augmentations are {', '.join(names)}")
    return [member for member in suite if member.name not in unwanted]


def options_of(shape: Any, fill_value: Any, interp_type: Any, members: Sequence[Augmentation]) -> dict[str, Any]:
    """Those of a policy's arguments that its members take."""
    given = {"fill_value": fill_value, "interp_type": interp_type} | ({} if shape is None else {"shape": shape})
    return {name: value for name, value in given.items() if any(member.takes(name) for member in members)}
