"""Transforms that change the type or the values of an image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import Context, DataNode, Matrix, Pointwise, emit
from pipeflow.types import Array
from pipeflow_operators.image.colour.base import LUMA
from pipeflow_operators.image.colour.edits import Edit
from pipeflow_operators.image.colour.jitter import Group, jitter_group
from pipeflow_operators.image.effects import by_chance
from pipeflow_operators.image.effects.random_erasing import random_erasing
from pipeflow_operators.image.filters import histogram, sharpness
from pipeflow_operators.random.apply import random_apply
from pipeflow_plugins.pytorch import torch
from pipeflow_plugins.transforms.known import converts, is_v2
from pipeflow_plugins.transforms.picture import Picture, Unknown

_FLOATS = {"torch.float32": np.float32, "torch.float16": np.float16}


@converts("nn.Identity", "Identity")
def identity(step: Any, picture: Picture) -> Picture:
    return picture


@converts("ToTensor")
def to_tensor(step: Any, picture: Picture) -> Picture:
    if picture.is_tensor and not is_v2(step):
        raise Unknown("on a tensor")
    return maybe_to_tensor(step, picture)


@converts("timm.MaybeToTensor")
def maybe_to_tensor(step: Any, picture: Picture) -> Picture:
    if picture.is_tensor:
        return picture
    if torch.get_default_dtype() != torch.float32:
        raise Unknown(f"to {torch.get_default_dtype()}")
    return replace(picture.scaled(1 / 255, 0, np.float32) if picture.dtype == np.uint8 else picture, kind="tensor")


@converts("PILToTensor", "timm.MaybePILToTensor")
def pil_to_tensor(step: Any, picture: Picture) -> Picture:
    picture.require()
    return picture if picture.is_tensor else replace(picture, kind="tensor")


@converts("ToImage")
def to_image(step: Any, picture: Picture) -> Picture:
    return replace(picture, kind="tv_tensors.Image")


@converts("ToPureTensor")
def to_pure_tensor(step: Any, picture: Picture) -> Picture:
    return replace(picture, kind="tensor") if picture.is_tensor else picture


@converts("ToPILImage")
def to_pil_image(step: Any, picture: Picture) -> Picture:
    if picture.dtype != np.uint8 or step.mode is not None:
        raise Unknown("with a mode" if step.mode else f"on {picture.dtype}")
    return replace(picture, kind="PIL image")


@converts("ToDtype", "ConvertImageDtype")
def to_dtype(step: Any, picture: Picture) -> Picture:
    picture.require(np.uint8, *_FLOATS.values(), tensor=True)
    if str(step.dtype) == f"torch.{picture.dtype}":
        return picture
    if str(step.dtype) not in _FLOATS:
        raise Unknown(f"to {step.dtype}")
    scales = getattr(step, "scale", True) and picture.dtype == np.uint8
    return picture.scaled(1 / 255 if scales else 1, 0, _FLOATS[str(step.dtype)])


@converts("Normalize")
def normalize(step: Any, picture: Picture) -> Picture:
    if not picture.is_tensor or picture.dtype.kind != "f":
        raise TypeError(f"it needs a float tensor, not a {picture.dtype} {picture.kind}. Put ToTensor() before it")
    picture.require(*_FLOATS.values())
    if any(size > 1 for given in (step.mean, step.std) for size in np.shape(given)[1:]):
        raise Unknown("with values for each pixel")
    mean, std = (np.array([float(value) for value in np.ravel(given)]) for given in (step.mean, step.std))
    if not std.all():
        raise ValueError(f"std must not be 0, but is {std.tolist()}")
    return picture.scaled(1 / std, -mean / std, picture.dtype)


@converts("ColorJitter")
def color_jitter(step: Any, picture: Picture, probability: float = 1.0) -> Picture:
    ranges = step.brightness or 0, step.contrast or 0, step.saturation or 0, step.hue or 0
    if step.hue and picture.dtype != np.uint8 and not picture.in_range:  # torchvision's has no clamp for them
        raise Unknown("with a hue, on values that may lie outside 0 to 1")
    turn = Edit.HUE if picture.is_tensor else Edit.PILLOW_HUE
    return picture.then("ColorJitter", jitter_group(probability, *ranges, turn))


@converts("RandomGrayscale")
def random_grayscale(step: Any, picture: Picture) -> Picture:
    if picture.dtype != np.uint8:  # an edit would clamp
        return _sometimes(step.p, lambda node: emit(Grey(3, keeps_channels=True), node), picture, np.float32)
    return picture.then("RandomGrayscale", Group.of(Edit.SATURATION, 0, step.p))


@converts("RandomInvert")
def random_invert(step: Any, picture: Picture) -> Picture:
    return picture.then("RandomInvert", Group.of(Edit.SOLARIZE, -1e30, step.p))


@converts("RandomSolarize")
def random_solarize(step: Any, picture: Picture) -> Picture:
    return picture.then("RandomSolarize", Group.of(Edit.SOLARIZE, step.threshold, step.p))


@converts("RandomPosterize")
def random_posterize(step: Any, picture: Picture) -> Picture:
    picture.require(np.uint8)
    return picture.then("RandomPosterize", Group.of(Edit.POSTERIZE, 2 ** max(8 - step.bits, 0), step.p))


@dataclass(frozen=True)
class Grey(Pointwise):
    outputs: int
    keeps_channels: bool = False
    affine: ClassVar[bool] = False

    def plan(self, ctx: Context, channels: Array) -> Matrix:
        grey = (channels == 1).all()
        return Matrix(np.tile(np.ones(1) if grey else LUMA, (1 if grey and self.keeps_channels else self.outputs, 1)))


@converts("Grayscale")
def grayscale(step: Any, picture: Picture) -> Picture:
    picture.require(np.uint8, np.float32)
    picture = picture.settled("")
    return replace(picture, node=emit(Grey(step.num_output_channels), picture.node))


@dataclass(frozen=True)
class Coloured(Pointwise):
    affine: ClassVar[bool] = False

    def plan(self, ctx: Context, channels: Array) -> Matrix:
        return Matrix(np.ones((3, 1)) if (channels == 1).all() else np.eye(3))


@converts("RGB")
def rgb(step: Any, picture: Picture) -> Picture:
    picture.require(np.uint8, np.float32)
    picture = picture.settled("")
    return replace(picture, node=emit(Coloured(), picture.node))


@converts("RandomAutocontrast")
def random_autocontrast(step: Any, picture: Picture) -> Picture:
    return _sometimes(step.p, histogram.autocontrast, picture)


@converts("RandomEqualize")
def random_equalize(step: Any, picture: Picture) -> Picture:
    return _sometimes(step.p, lambda node: histogram.equalize(node, method="pillow"), picture)


@converts("RandomAdjustSharpness")
def random_sharpness(step: Any, picture: Picture) -> Picture:
    return _sometimes(step.p, lambda node: sharpness.sharpness(node, factor=step.sharpness_factor), picture)


def _sometimes(p: float, change: Callable[[DataNode], DataNode], picture: Picture, dtype: Any = np.uint8) -> Picture:
    picture.require(dtype)
    picture = picture.settled()
    return replace(picture, node=random_apply(picture.node, function=change, probability=p))


@converts("GaussianBlur")
def gaussian_blur(step: Any, picture: Picture, probability: float = 1.0) -> Picture:
    picture.require(np.uint8, np.float32)
    picture, (width, height), (low, high) = picture.settled(), step.kernel_size, step.sigma
    return replace(picture, node=by_chance.random_blur(picture.node, probability, (low, high), (height, width)))


@converts("RandomErasing")
def erasing(step: Any, picture: Picture) -> Picture:
    value = "random" if step.value is None or isinstance(step.value, str) else step.value
    return _erased(picture, probability=step.p, scale=sorted(step.scale), ratio=sorted(step.ratio), value=value)


@converts("timm.RandomErasing")
def timm_erasing(step: Any, picture: Picture) -> Picture:
    value = "random" if step.per_pixel else "random_color" if step.rand_color else 0
    ranges = {"scale": (step.min_area, step.max_area), "ratio": np.exp(sorted(step.log_aspect_ratio)).tolist()}
    return _erased(picture, probability=step.probability, value=value, count=(step.min_count, step.max_count), **ranges)


def _erased(picture: Picture, **options: Any) -> Picture:
    picture.require(*_FLOATS.values(), *[] if isinstance(options["value"], str) else [np.uint8], tensor=True)
    picture = picture.settled("CHW")
    return replace(picture, node=random_erasing(picture.node, **options))
