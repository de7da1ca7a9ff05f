"""Mixing two images, and darkening the corners of one."""

import functools
from collections.abc import Iterable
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
    PerSample,
    PixelOperator,
    Ragged,
    Row,
    Spec,
    between,
    frame_row,
    grid_kernel,
    operator,
)
from pipeflow.custom.kernels import converters, exp, storage_type
from pipeflow.types import Array

f32, i32, u64 = np.float32, np.int32, np.uint64

_BLEND = frame_row(other=np.int64, ratio=f32)
_VIGNETTE = frame_row(channels=np.int64, centre_y=f32, centre_x=f32, falloff=f32)


@functools.cache
def _blender(dtype: np.dtype[Any]) -> GridKernel:
    load, store = converters(dtype)

    @grid_kernel(_BLEND, *[storage_type(dtype)] * 3)
    def blend_value(row: Row, y: int, x: int, other: Array, source: Array, target: Array) -> None:
        at = y * row.width + x
        first, second = load(source[u64(row.source + at)]), load(other[u64(row.other + at)])
        target[u64(row.target + at)] = store(row.ratio * first + (f32(1) - row.ratio) * second)

    return blend_value


@dataclass(frozen=True)
class Blend(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"ratio": Argument()}
    volumes: ClassVar[bool] = True

    def infer(self, *inputs: Spec) -> Spec:
        first, second = inputs
        if (first.dtype, self.layout(first)) != (second.dtype, self.layout(second)):
            raise ValueError(f"the inputs must have one type and layout, not {first} and {second}")
        return super().infer(first)

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_blender(dtype)]

    def apply(self, ctx: Context, frames: Frames, other: Ragged, ratio: Array | None = None) -> Ragged:
        ours, theirs = frames.batch.shapes, other.shapes
        ctx.require(ours == theirs, lambda i: f"the shapes differ: {ours[i].tolist()} and {theirs[i].tolist()}")
        ratio = 0.1 + 0.8 * ctx.uniform(1)[frames.sample, 0] if ratio is None else ratio
        return frames.map(ctx, _blender(frames.dtype), other.data, other=frames.offsets_in(other), ratio=ratio)


@operator(gpu=True)
def blend(
    first: DataNode,
    second: DataNode,
    /,
    *,
    ratio: PerSample[float] | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Mix two images of the same shape and type: `ratio * first + (1 - ratio) * second`.

    >>> fn.blend(images, fn.flip(images), ratio=0.3)

    Args:
        ratio: By default it is drawn for each sample, from 0.1 to 0.9.
    """
    return Blend().emit(first, second, ratio=ratio, seed=seed, device=device, name=name)


@functools.cache
def _vignetter(dtype: np.dtype[Any]) -> GridKernel:
    load, store = converters(dtype)

    @grid_kernel(_VIGNETTE, storage_type(dtype), storage_type(dtype))
    def darken_pixel(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        down, across = f32(i32(y)) - row.centre_y, f32(i32(x)) - row.centre_x
        gain = exp(-row.falloff * (down * down + across * across))
        at = (y * row.width + x) * row.channels
        for c in range(row.channels):
            target[u64(row.target + at + c)] = store(gain * load(source[u64(row.source + at + c)]))

    return darken_pixel


@dataclass(frozen=True)
class Vignette(PixelOperator):
    rules: ClassVar[dict[str, Argument]] = {"vignette": between(0, 1e6)}

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return [_vignetter(dtype)]

    def apply(self, ctx: Context, frames: Frames, vignette: Array) -> Ragged:
        (centre_y, centre_x), falloff = (frames.size.T - 1) / 2, vignette / frames.size.max(axis=1) ** 2
        return frames.map(ctx, _vignetter(frames.dtype), centre_y=centre_y, centre_x=centre_x, falloff=falloff)


@operator(gpu=True)
def vignette(
    images: DataNode, /, *, vignette: PerSample[float] = 0.5, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Darken towards the corners, by `exp(-vignette * (distance from the centre / longer side) ** 2)`.

    >>> fn.vignette(images, vignette=4)

    Args:
        vignette: The strength. The default is faint; 4 leaves a seventh of the light in a square's corners.
    """
    return Vignette().emit(images, vignette=vignette, device=device, name=name)
