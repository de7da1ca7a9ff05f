"""Blurs, the Laplacian and correlation with any weights."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Frames,
    GridKernel,
    Node,
    Numbers,
    PerSample,
    PixelOperator,
    Ragged,
    Spec,
    operator,
    pixel_layout,
    require_nodes,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.image.filters.convolution import FLOAT, Stencil, correlate, correlate_separable, kernels
from pipeflow_operators.slips import warn_of_filtered_channels

_WIDEST_BLUR, _WIDEST_DERIVATIVE = 3001, 23


def spatial_layout(spec: Spec) -> str:
    """The layout with every axis but frames and channels renamed to D, H or W. Without one, all axes are spatial."""
    found = re.fullmatch("(F?C?|CF)([^FC]{1,3})(C?)", spec.layout or "?" * spec.ndim)
    if not found:
        raise ValueError(f"the input must have 1 to 3 axes beside F and C, and C first or last, not {spec}")
    return found[1] + "DHW"[-len(found[2]) :] + found[3]


def odd_sizes(axes: int, low: int, high: int) -> Argument:
    """Odd numbers from `low` to `high`, and 0 if that is `low`."""
    expected = f"odd and from {low} to {high}" if low else f"0, or odd and at most {high}"
    return Argument(axes, lambda v: (v >= low) & (v <= high) & ((v % 2 == 1) | (v == 0)), expected)


@dataclass(frozen=True)
class Linear(PixelOperator):
    axes: str  # the input's layout, as `spatial_layout` gives it
    dtype: np.dtype[Any] | None
    separable: ClassVar[bool] = False

    @property
    def rank(self) -> int:
        return sum(axis in "DHW" for axis in self.axes)

    def layout(self, spec: Spec) -> str:
        return self.axes

    def infer(self, *inputs: Spec) -> Spec:
        spec = super().infer(*inputs)
        if self.dtype is not None and self.dtype not in (spec.dtype, FLOAT):
            raise ValueError(f"dtype must be the input's ({spec.dtype}) or types.FLOAT, not {self.dtype}")
        return spec if self.dtype is None else replace(spec, dtype=self.dtype)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return kernels(node.inputs[0].spec.dtype, node.specs[0].dtype, node.device, separable=self.separable)

    def in_3d(self, values: Array, missing: float) -> Array:
        """Values for each spatial axis as `[frames, 3]`, with `missing` for the axes that the input lacks."""
        result = np.full((len(values), 3), missing, np.asarray(missing).dtype)
        result[:, -self.rank :] = values.reshape(len(values), -1)
        return result


@dataclass(frozen=True)
class Blur(Linear):
    box: bool  # where sigma is 0, take the mean instead of deriving a sigma from the window
    separable: ClassVar[bool] = True

    def check_type(self, dtype: np.dtype[Any]) -> None:
        if self.box or dtype != np.int32:  # a Gaussian takes that as float32, as in DALI
            super().check_type(dtype)

    @property
    def rules(self) -> dict[str, Argument]:  # type: ignore[override]
        largest = _WIDEST_BLUR // 6
        sigma = Argument(self.rank, lambda v: (v >= 0) & (v <= largest), f"from 0 to {largest}")
        return {"sigma": sigma, "window_size": odd_sizes(self.rank, 0, _WIDEST_BLUR)}

    def apply(self, ctx: Context, frames: Frames, sigma: Array, window_size: Array) -> Ragged:
        sigma, window = self.in_3d(sigma, 1.0), self.in_3d(window_size, 1)
        if not self.box:
            frames.require(ctx, (sigma > 0) | (window > 0), lambda i: "sigma and window_size cannot both be 0")
        reach = np.where(sigma > 0, np.ceil(3 * sigma.astype(np.float32)), 1).astype(np.int64)
        radius = np.where(window > 0, window // 2, reach)
        sigma = np.where(sigma > 0, sigma, np.inf if self.box else 0.3 * radius + 0.5)
        distance = np.arange(2 * radius.max() + 1) - radius[..., None]
        weights = np.exp(-0.5 * (distance / sigma.clip(1e-3)[..., None]) ** 2) * (distance <= radius[..., None])
        weights[weights < 1e-20] = 0  # denormal numbers are slow
        stencil = Stencil.centred((weights / weights.sum(axis=-1, keepdims=True))[:, None], 2 * radius[:, None] + 1)
        return correlate_separable(ctx, frames, stencil, ctx.allocate(frames.batch.shapes, ctx.node.specs[0].dtype))


def _binomial_windows() -> Array:
    """`[0, r]` smooths over a radius of r, and `[1, r]` takes the second derivative."""
    windows = np.zeros((2, _WIDEST_DERIVATIVE // 2 + 1, _WIDEST_DERIVATIVE))
    windows[:, 0, 0] = 1
    for radius in range(1, windows.shape[1]):
        for kind, factor in enumerate(([1, 2, 1], [1, -2, 1])):
            windows[kind, radius] = np.convolve(windows[0, radius - 1], factor)[:-2]
    return windows


_WINDOWS = _binomial_windows()


@dataclass(frozen=True)
class Laplacian(Linear):
    normalized: bool

    @property
    def rules(self) -> dict[str, Argument]:  # type: ignore[override]
        return {
            "window_size": odd_sizes(self.rank, 3, _WIDEST_DERIVATIVE),
            "smoothing_size": odd_sizes(self.rank, 1, _WIDEST_DERIVATIVE),
            "scale": Argument(self.rank),
        }

    def apply(
        self, ctx: Context, frames: Frames, window_size: Array, scale: Array, smoothing_size: Array | None = None
    ) -> Ragged:
        derives = np.eye(3, dtype=np.int64)[-self.rank :]  # [term, axis]
        window = window_size.reshape(len(frames), -1, 1).astype(np.int64)
        smoothing = window if smoothing_size is None else self.in_3d(smoothing_size, 1)[:, None]
        counts = np.where(derives, window, np.where(derives.any(axis=0), smoothing, 1))
        weights = _WINDOWS[derives, counts // 2, : counts.max()]
        gain = 2.0 ** (5 - counts.sum(axis=2)) if self.normalized else scale.reshape(len(frames), -1)
        weights[:, :, 2] *= gain[..., None]
        output = ctx.allocate(frames.batch.shapes, ctx.node.specs[0].dtype)
        return correlate(ctx, frames, Stencil.centred(weights, counts), output)


def optional_type(dtype: DataType | None) -> np.dtype[Any] | None:
    return None if dtype is None else as_dtype(dtype)


@operator(gpu=True)
def gaussian_blur(
    images: DataNode,
    /,
    *,
    sigma: PerSample[Numbers] = 0.0,
    window_size: PerSample[Numbers] = 0,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Blur with a Gaussian, along every axis but frames and channels. Borders are mirrored.

    An input without a layout has neither frames nor channels. Arguments take one value or one for each blurred axis,
    and may be per frame.

    >>> fn.gaussian_blur(images, sigma=(1.5, 0.6))
    >>> fn.gaussian_blur(volumes, window_size=3)

    Args:
        sigma: The standard deviation in pixels, up to 500. If 0, it is `0.3 * (window_size // 2) + 0.5`.
        window_size: Odd, up to 3001. If 0, it is `2 * ceil(3 * sigma) + 1`.
        dtype: The input's type (the default) or `types.FLOAT`.
    """
    require_nodes(images)
    warn_of_filtered_channels(images)
    primitive = Blur(spatial_layout(images.spec), optional_type(dtype), box=False)
    blurred = primitive.emit(images, sigma=sigma, window_size=window_size, device=device, name=name)
    constant = not isinstance(sigma, DataNode) and not isinstance(window_size, DataNode)
    if constant and not np.logical_or(np.asarray(sigma), np.asarray(window_size)).all():
        raise ValueError("sigma and window_size cannot both be 0")
    return blurred


@operator(gpu=True)
def blur(
    images: DataNode,
    /,
    *,
    window_size: PerSample[Numbers] = 0,
    sigma: PerSample[Numbers] = 0.0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace each pixel by the mean of a window around it. Borders are mirrored.

    >>> fn.blur(images, window_size=(3, 5))

    Args:
        window_size: Odd: one size, or one for each spatial axis. If 0, it is 3, or what `sigma` needs.
        sigma: If above 0, the mean is weighted as in `gaussian_blur`.
    """
    require_nodes(images)
    primitive = Blur(pixel_layout(images.spec, volumes=True), None, box=True)
    return primitive.emit(images, sigma=sigma, window_size=window_size, device=device, name=name)


@operator(gpu=True)
def laplacian(
    images: DataNode,
    /,
    *,
    window_size: PerSample[Numbers] = 3,
    smoothing_size: PerSample[Numbers] | None = None,
    scale: PerSample[Numbers] | None = None,
    normalized_kernel: bool = False,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Add up the second derivatives along every axis but frames and channels, with Sobel's windows.

    Axes, borders and arguments are treated as in `gaussian_blur`.

    >>> fn.laplacian(images, window_size=5, smoothing_size=3, scale=(0.5, 0.25), dtype=types.FLOAT)

    Args:
        window_size: The size of the derivative's window: odd, from 3 to 23.
        smoothing_size: The size of the window along an axis while another is derived: odd, from 1 (no smoothing) to
            23. By default it is the size of that derivative's window.
        scale: A factor for each derivative, by default 1.
        normalized_kernel: Choose the factors that make the result independent of the sizes for a quadratic input.
        dtype: The input's type (the default) or `types.FLOAT`. Integers are clamped.
    """
    require_nodes(images)
    if normalized_kernel and scale is not None:
        raise ValueError("give scale or normalized_kernel, not both")
    warn_of_filtered_channels(images)
    primitive = Laplacian(spatial_layout(images.spec), optional_type(dtype), bool(normalized_kernel))
    sizes = {"window_size": window_size, "smoothing_size": smoothing_size}
    return primitive.emit(images, **sizes, scale=1.0 if scale is None else scale, device=device, name=name)
