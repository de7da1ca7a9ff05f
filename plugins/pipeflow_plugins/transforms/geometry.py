"""Transforms that move pixels. Sizes and corners round as torchvision's do."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import Border, Context, Filter, Frames, Geometry, Resampling, Warp, Warping, Window, emit
from pipeflow.types import Array
from pipeflow_operators.image.effects.affine import Affine, about, turning
from pipeflow_operators.image.effects.by_chance import RandomFlip
from pipeflow_operators.image.geometry.random_crop import RandomCrop
from pipeflow_operators.image.geometry.resampling import Resample
from pipeflow_operators.image.warps.projective import Project
from pipeflow_plugins.transforms.known import converts, is_v2
from pipeflow_plugins.transforms.picture import Picture, Unknown

_PILLOW_MODES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's number
_FILTERS = {"bilinear": Filter.TRIANGLE_INSIDE, "bicubic": Filter.CUBIC_INSIDE, "lanczos": Filter.LANCZOS_INSIDE}
_FILTERS |= dict.fromkeys(("nearest", "nearest-exact"), Filter.NEAREST)
_BORDERS = {"edge": Border.REPLICATE, "reflect": Border.REFLECT_101, "symmetric": Border.REFLECT}
_TAPS = {"nearest": 1, "nearest-exact": 1, "bilinear": 2, "bicubic": 4}


def modes(interpolation: Any) -> list[str]:
    """The names of one mode, or of those that timm draws from."""
    given = interpolation if isinstance(interpolation, tuple | list) else [interpolation]
    return [_PILLOW_MODES[mode] if isinstance(mode, int) else str(getattr(mode, "value", mode)) for mode in given]


def taps(interpolation: Any, picture: Picture) -> tuple[int, ...]:
    names = modes(interpolation)
    if not set(names) <= _TAPS.keys() - ({"bicubic"} if picture.is_tensor else set()):
        raise Unknown(f"with {names[0]} interpolation")
    return tuple(_TAPS[name] for name in names)


def fill_of(fill: Any, picture: Picture) -> tuple[float, ...]:
    if isinstance(fill, dict):
        raise Unknown("with a fill for each type")
    values = np.array(0 if fill is None else fill, np.float64).ravel()
    return tuple((np.trunc(values) if picture.dtype == np.uint8 else values).tolist())


def _pair(size: Any) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return int(height), int(width)


@dataclass(frozen=True)
class Scale(Resample):
    """To a height and a width."""

    filters: tuple[Filter, ...]  # each sample draws one
    from_corners: bool  # torch's "nearest" takes the pixel under a corner, not under the centre
    size: tuple[int, int]

    def sizes(self, given: Array) -> Array:
        return np.asarray(given * 0 + self.size)

    def plan(self, ctx: Context, sizes: Array) -> Resampling:
        size, kinds = self.sizes(sizes), np.array(self.filters)
        if len(kinds) > 1:
            kinds = kinds[(ctx.uniform(1) * len(kinds)).astype(np.int64)]
        start = (1e-6 - sizes / np.maximum(size, 1) / 2) * self.from_corners
        return Resampling(size, start, start + sizes, kinds, self.antialias)


@dataclass(frozen=True)
class ScaleSides(Scale):
    """`size` is the shorter side and a limit on the longer. Either may be 0."""

    def sizes(self, given: Array) -> Array:
        (shorter, limit), short, long = self.size, np.maximum(given.min(axis=1), 1), np.maximum(given.max(axis=1), 1)
        if shorter:
            short, long = short * 0 + shorter, shorter * long // short
        if limit:
            over = (long > limit) | (not shorter)
            short, long = np.where(over, limit * short // long, short), np.where(over, limit, long)
        return np.where(given[:, 1:] <= given[:, :1], np.stack([long, short], 1), np.stack([short, long], 1))


@dataclass(frozen=True)
class ScaleToFit(Scale):
    """Keeping the aspect ratio: around `size` if `longest` is 0, and inside it if that is 1."""

    longest: float

    def sizes(self, given: Array) -> Array:
        ratios = given / self.size
        ratio = ratios.max(axis=1) * self.longest + ratios.min(axis=1) * (1 - self.longest)
        return np.asarray(np.rint(given / np.maximum(ratio, 1e-9)[:, None]).astype(np.int64))


@dataclass(frozen=True)
class Frame(Geometry):
    """Add margins, and then cut out a window."""

    size: tuple[int, int] | None
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom and right
    at_random: bool = False
    widens: bool = False  # an image that is too small gets what it lacks on both sides
    padding: tuple[float, ...] | None = None

    @property
    def fill(self) -> tuple[float, ...] | None:
        return self.padding

    def plan(self, ctx: Context, sizes: Array) -> Window:
        padded = sizes + self.margins[:2] + self.margins[2:]
        size = padded if self.size is None else sizes * 0 + self.size
        room = padded - size
        if not self.at_random:
            start = np.where(room < 0, -(-room // 2), np.rint(room / 2).astype(np.int64))
        else:
            wanted = f"a crop of {self.size} is larger than the image"
            ctx.require((room >= 0) | self.widens, lambda i: f"{wanted}, {padded[i].tolist()}. Give pad_if_needed=True")
            start = (ctx.uniform(2) * (abs(room) + 1)).astype(np.int64) + np.minimum(room, 0)
        return Window(start - self.margins[:2], size)


@dataclass(frozen=True, kw_only=True)
class MirroredFrame(Warp):
    """A `Frame` whose margins show the image again."""

    frame: Frame
    map = Project.map

    def plan(self, ctx: Context, sizes: Array) -> Warping:
        window, matrices = self.frame.plan(ctx, sizes), np.tile(np.eye(3), (ctx.size, 1, 1))
        matrices[:, :2, 2] = window.start[:, ::-1]
        return Warping(window.size, self.map.table(ctx.size, matrix=matrices.reshape(-1, 9)))


@dataclass(frozen=True)
class RandomAffine(Affine):
    """torchvision's, in which angles are clockwise."""

    ranges: tuple[tuple[float, float], ...]  # of the angle, the shares to move by, the scale and the two shears
    centre: tuple[float, float] | None
    expands: bool = False

    def maps(self, ctx: Context, frames: Frames, draws: Array) -> tuple[Array, Array]:
        (low, high), extents = np.array(self.ranges).T, frames.size[:, ::-1]
        drawn = low + draws[:, :6] * (high - low)
        (across, down), one = np.tan(np.radians(drawn[:, 4:])).T, np.ones(len(drawn))
        unsheared = np.stack([1 + across * down, across, down, one], axis=1).reshape(-1, 2, 2)
        linear = unsheared @ turning(-drawn[:, 0]) / drawn[:, 3, None, None]
        centre = extents / 2 if self.centre is None else extents * 0.0 + self.centre
        if not self.expands:
            return frames.size, about(linear, centre, centre + np.rint(drawn[:, 1:3] * extents))
        reach = (abs(linear) @ extents[..., None])[..., 0] / 2
        grown = (np.ceil(centre + reach) - np.floor(centre - reach)).astype(np.int64)
        return grown[:, ::-1], about(linear, centre, grown / 2)


def _moved(picture: Picture, operator: Geometry, least: tuple[int, int]) -> Picture:
    picture = picture.edited() if operator.fill is None else picture.settled("")
    return replace(picture, node=emit(operator, picture.node), least=least)


def _scaling(step: Any, picture: Picture) -> tuple[bool, Any, tuple[Filter, ...], bool]:
    """The first fields of a `Scale`."""
    picture.require(np.uint8, np.float32)
    names, antialias = modes(step.interpolation), bool(getattr(step, "antialias", True)) or not picture.is_tensor
    if not set(names) <= _FILTERS.keys() or ("bicubic" in names and not antialias):
        raise Unknown(f"with {names[0]} interpolation" + " and no antialiasing" * (not antialias))
    from_corners = picture.is_tensor and names == ["nearest"]
    return antialias, picture.dtype, tuple(_FILTERS[name] for name in names), from_corners


@converts("Resize")
def resize(step: Any, picture: Picture) -> Picture:
    if np.size(step.size) == 2:
        return _moved(picture, Scale(*_scaling(step, picture), _pair(step.size)), _pair(step.size))
    shorter, limit = _pair(step.size or 0)[0], step.max_size or 0
    if limit and limit <= shorter:
        raise ValueError(f"max_size={limit} must be larger than the shorter side, {shorter}")
    return _moved(picture, ScaleSides(*_scaling(step, picture), (shorter, limit)), _pair(1 if limit else shorter))


@converts("timm.ResizeKeepRatio")
def resize_keeping_ratio(step: Any, picture: Picture) -> Picture:
    if step.random_scale_prob or step.random_aspect_prob:
        raise Unknown("with a random scale or aspect ratio")
    least = _pair(1 if step.longest else step.size)
    return _moved(picture, ScaleToFit(*_scaling(step, picture), _pair(step.size), step.longest), least)


@converts("RandomResizedCrop", "timm.RandomResizedCropAndInterpolation")
def random_resized_crop(step: Any, picture: Picture) -> Picture:
    scale = Scale(*_scaling(step, picture), _pair(step.size))
    window = RandomCrop.of(np.maximum(sorted(step.scale), 1e-12).tolist(), sorted(step.ratio), 10)
    return _moved(_moved(picture, window, (1, 1)), scale, scale.size)


@converts("CenterCrop", "timm.CenterCropOrPad")
def center_crop(step: Any, picture: Picture) -> Picture:
    size = _pair(step.size)
    return _framed(step, picture, Frame(size), pads=size[0] > picture.least[0] or size[1] > picture.least[1])


@converts("RandomCrop")
def random_crop(step: Any, picture: Picture) -> Picture:
    margins, size = _margins(step.padding or 0), _pair(step.size)
    if is_v2(step) and step.padding:  # it keeps them as left, right, top and bottom
        margins = step.padding[2], step.padding[0], step.padding[3], step.padding[1]
    frame = Frame(size, margins, at_random=True, widens=step.pad_if_needed)
    return _framed(step, picture, frame, pads=any(margins) or step.pad_if_needed)


@converts("Pad")
def pad(step: Any, picture: Picture) -> Picture:
    return _framed(step, picture, Frame(None, _margins(step.padding)), pads=True)


def _margins(padding: Any) -> tuple[int, int, int, int]:
    left, top, right, bottom = np.resize(padding, 4).astype(int).tolist()
    if min(left, top, right, bottom) < 0:
        raise Unknown("with negative padding")
    return top, left, bottom, right


def _framed(step: Any, picture: Picture, frame: Frame, *, pads: bool) -> Picture:
    """A frame that may pad ends its stage, so one that never does says so."""
    picture.require()
    mode, least = getattr(step, "padding_mode", "constant"), frame.size or picture.least
    if pads and mode != "constant":
        picture.require(np.uint8, np.float32)
        return _moved(picture, MirroredFrame(frame=frame, taps=1, border=_BORDERS[mode]), least)
    return _moved(picture, replace(frame, padding=fill_of(getattr(step, "fill", 0), picture)) if pads else frame, least)


@converts("RandomHorizontalFlip")
def horizontal_flip(step: Any, picture: Picture) -> Picture:
    return _flipped(picture, RandomFlip(0, step.p))


@converts("RandomVerticalFlip")
def vertical_flip(step: Any, picture: Picture) -> Picture:
    return _flipped(picture, RandomFlip(step.p, 0))


def _flipped(picture: Picture, flip: RandomFlip) -> Picture:
    """A flip commutes with all that is kept back, and is free in the stage before."""
    picture.require()
    return replace(picture, node=emit(flip, picture.node))


@converts("RandomRotation")
def random_rotation(step: Any, picture: Picture) -> Picture:
    if step.expand and (step.center is not None or picture.is_tensor):
        raise Unknown("with expand=True")
    angles = -step.degrees[1], -step.degrees[0]
    return _warped(step, picture, (angles, (0, 0), (0, 0), (1, 1), (0, 0), (0, 0)), step.expand)


@converts("RandomAffine")
def random_affine(step: Any, picture: Picture) -> Picture:
    shifts, shears = [(-share, share) for share in step.translate or (0, 0)], [*(step.shear or (0, 0)), 0, 0]
    return _warped(step, picture, (step.degrees, *shifts, step.scale or (1, 1), shears[:2], shears[2:4]), False)


def _warped(step: Any, picture: Picture, ranges: Any, expands: bool) -> Picture:
    picture.require(np.uint8, np.float32)
    sampling = fill_of(step.fill, picture), taps(step.interpolation, picture), picture.is_tensor
    warp = RandomAffine(*sampling, tuple(map(tuple, ranges)), step.center and tuple(step.center), expands)
    picture = picture.settled()
    return replace(picture, node=warp.emit(picture.node), least=(1, 1) if expands else picture.least)
