"""Noise that is drawn anew for every value or pixel, in samples of any rank."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Frames,
    GridKernel,
    MovingOperator,
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    Spec,
    Strided,
    between,
    frame_row,
    grid_kernel,
    helper,
    operator,
    saturated,
)
from pipeflow.custom.kernels import converters, divided, draw, exp, normal, storage_type
from pipeflow.types import Array
from pipeflow_operators.arguments import NOT_NEGATIVE
from pipeflow_operators.image.checks import bits_of, white

f32, i32, u64 = np.float32, np.int32, np.uint64

_VALUES = frame_row(stream=u64, first=np.int64, mean=f32, stddev=f32, factor=f32)  # `first` is the frame's first draw
_PIXELS = frame_row(channels=np.int64, stream=u64, first=np.int64, prob=f32, salt_prob=f32, salt=u64, pepper=u64)
_FEW_EVENTS, _QUARTER = 8, 7  # with a mean under 8, more than 4 * 7 events are too rare for a float32 draw


def _any_layout(spec: Spec) -> str:
    """A layout that `Frames` understands, for any input. Without one, a third or later axis that is last is "C"."""
    letters = re.sub("[^FC]", "D", spec.layout or ("D" * spec.ndim if spec.ndim < 3 else "C".rjust(spec.ndim, "D")))
    return re.sub("D(?=C?$)", "W", re.sub("D(?=DC?$)", "H", letters))


@helper
def _gaussian(row: Row, number: int, value: np.float32) -> Any:
    return value + row.mean + row.stddev * normal(row.stream, number)


@helper
def _walk(walk: Any, mean: np.float32, quarter: int) -> Any:
    """For Intel's processors LLVM would not unroll one loop of all the steps, and so could not vectorise them."""
    few, chance, left = walk
    for step in range(1, _QUARTER + 1):
        left -= chance
        few += f32(1) if left >= 0 and chance > f32(1e-9) else f32(0)
        chance = max(f32(1e-20), chance * (mean * f32(1 / (quarter * _QUARTER + step))))
    return few, chance, left


@helper
def _shot(row: Row, number: int, value: np.float32) -> Any:
    """Both ways to a Poisson count are taken and one is kept, which vectorises."""
    mean = max(f32(0), divided(value, row.factor))
    # For few events, walk up the distribution function.
    walk = f32(0), exp(-min(mean, f32(_FEW_EVENTS))), draw(row.stream, 2 * number)
    few = _walk(_walk(_walk(_walk(walk, mean, 0), mean, 1), mean, 2), mean, 3)[0]
    # For many, correct a normal value (Cornish and Fisher).
    w, root = normal(row.stream, number), f32(math.sqrt(mean))
    many = mean + root * w + f32(1 / 3) + w * w * f32(1 / 6) - divided(w * (f32(1 / 36) + w * w * f32(1 / 72)), root)
    many = f32(i32(many)) if f32(0) < many < f32(2**23) else max(f32(0), many)
    noisy = (few if mean < f32(_FEW_EVENTS) else many) * row.factor
    return noisy if row.factor != 0 else value


@functools.cache
def _noiser(noisy: Callable[..., Any], dtype: np.dtype[Any]) -> GridKernel:
    load, store = converters(dtype)

    @grid_kernel(_VALUES, storage_type(dtype), storage_type(dtype))
    def add_noise(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        at = y * row.width + x
        target[u64(row.target + at)] = store(noisy(row, row.first + at, load(source[u64(row.source + at)])))

    return add_noise


def _first_value(frames: Frames) -> Array:
    return np.asarray(frames.offsets_in(frames.batch) - frames.batch.offsets[frames.sample])


@dataclass(frozen=True)
class Noise(PixelOperator):
    noisy: Callable[..., Any]
    rules: ClassVar[dict[str, Argument]] = {"mean": Argument(), "stddev": NOT_NEGATIVE, "factor": NOT_NEGATIVE}

    def layout(self, spec: Spec) -> str:
        return _any_layout(spec)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_noiser(self.noisy, dtype)]

    def apply(self, ctx: Context, frames: Frames, **arguments: Array) -> Ragged:
        kernel, streams = _noiser(self.noisy, frames.dtype), ctx.streams()[frames.sample]
        return frames.map(ctx, kernel, stream=streams, first=_first_value(frames), **arguments)


@functools.cache
def _sprinkler(dtype: np.dtype[Any], per_channel: bool) -> GridKernel:
    bits = bits_of(dtype)

    @grid_kernel(_PIXELS, bits, bits)
    def sprinkle(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        at = (y * row.width + x) * row.channels
        shared = draw(row.stream, row.first + at)
        for c in range(row.channels):
            chance, value = (
                draw(row.stream, row.first + at + c) if per_channel else shared,
                source[u64(row.source + at + c)],
            )
            grain = bits(row.salt) if chance < row.salt_prob else bits(row.pepper)
            target[u64(row.target + at + c)] = grain if chance < row.prob else value

    return sprinkle


@dataclass(frozen=True)
class SaltAndPepper(MovingOperator):
    per_channel: bool
    rules: ClassVar[dict[str, Argument]] = {
        **dict.fromkeys(("prob", "salt_vs_pepper", "p_noise", "p_salt"), between(0, 1)),
        **dict.fromkeys(("salt_val", "pepper_val", "noise_val"), Argument()),
    }

    def layout(self, spec: Spec) -> str:
        return _any_layout(spec)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_sprinkler(dtype, self.per_channel)]

    def apply(self, ctx: Context, frames: Frames, **values: Array) -> Ragged:
        prob, salt_vs_pepper = values["prob"], values["salt_vs_pepper"]
        dtype, first = frames.dtype, _first_value(frames)
        darkest = np.iinfo(dtype).min if dtype.kind == "i" else -(dtype.kind == "f")
        salt, pepper = (
            saturated(np, values.get(key, np.array([default])), dtype).view(bits_of(dtype))
            for key, default in (("salt_val", white(dtype)), ("pepper_val", darkest))
        )
        if not self.per_channel and "C" in frames.layout:  # planes share their draws
            first -= frames.index("C") * Strided.of(frames.batch).strides[frames.sample, frames.layout.index("C")]
        fields = {"first": first, "prob": prob, "salt_prob": prob * salt_vs_pepper, "salt": salt, "pepper": pepper}
        kernel = _sprinkler(dtype, self.per_channel)
        return frames.map(ctx, kernel, stream=ctx.streams()[frames.sample], **fields)


@dataclass(frozen=True)
class RelativeSaltAndPepper(SaltAndPepper):
    def apply(self, ctx: Context, frames: Frames, **values: Array) -> Ragged:
        salt, pepper = (values[key] * float(white(frames.dtype)) for key in ("salt_val", "noise_val"))
        chances = {"prob": values["p_noise"], "salt_vs_pepper": values["p_salt"]}
        return super().apply(ctx, frames, **chances, salt_val=salt, pepper_val=pepper)


@operator(name="noise.gaussian", gpu=True)
def gaussian(
    data: DataNode,
    /,
    *,
    mean: PerSample[float] = 0.0,
    stddev: PerSample[float] = 1.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Add normally distributed noise to every value. Integers are rounded and clamped.

    >>> fn.noise.gaussian(images, mean=3, stddev=20)

    Args:
        mean: The noise's mean, in the input's units.
        stddev: Its standard deviation.
    """
    return Noise(_gaussian).emit(data, mean=mean, stddev=stddev, seed=seed, device=device, name=name)


@operator(name="noise.shot", gpu=True)
def shot(
    data: DataNode,
    /,
    *,
    factor: PerSample[float] = 20.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Imitate a sensor that counts photons: a value x becomes `factor` times a Poisson draw with mean `x / factor`.

    >>> fn.noise.shot(squares, factor=12)

    Args:
        factor: What one photon adds, so more is noisier. 0 changes nothing.
    """
    return Noise(_shot).emit(data, factor=factor, seed=seed, device=device, name=name)


@operator(name="noise.salt_and_pepper", gpu=True)
def salt_and_pepper(
    data: DataNode,
    /,
    *,
    prob: PerSample[float] = 0.05,
    salt_vs_pepper: PerSample[float] = 0.5,
    salt_val: PerSample[float] | None = None,
    pepper_val: PerSample[float] | None = None,
    per_channel: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace random pixels by a bright or a dark value.

    >>> fn.noise.salt_and_pepper(images, prob=0.2, salt_vs_pepper=0.7, salt_val=200)

    Args:
        prob: The chance that a pixel is replaced.
        salt_vs_pepper: The chance that a replaced pixel is salt.
        salt_val: By default the type's largest value, or 1 for floats.
        pepper_val: By default the type's smallest value, or -1 for floats.
        per_channel: Draw for each channel of a pixel by itself.
    """
    values = {"prob": prob, "salt_vs_pepper": salt_vs_pepper, "salt_val": salt_val, "pepper_val": pepper_val}
    return SaltAndPepper(bool(per_channel)).emit(data, **values, seed=seed, device=device, name=name)


@operator(gpu=True)
def snp_noise(
    images: DataNode,
    /,
    *,
    p_noise: PerSample[float] = 0.05,
    p_salt: PerSample[float] = 0.5,
    salt_val: PerSample[float] = 1.0,
    noise_val: PerSample[float] = 0.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """`noise.salt_and_pepper` with rocAL's names, and with values as fractions of white.

    >>> fn.snp_noise(images, p_noise=0.1, p_salt=0.3, salt_val=0.9, noise_val=0.1)

    Args:
        p_noise: The chance that a pixel is replaced.
        p_salt: The chance that a replaced pixel is salt.
        salt_val: The salt's brightness.
        noise_val: The pepper's.
    """
    values = {"p_noise": p_noise, "p_salt": p_salt, "salt_val": salt_val, "noise_val": noise_val}
    return RelativeSaltAndPepper(per_channel=False).emit(images, **values, seed=seed, device=device, name=name)
