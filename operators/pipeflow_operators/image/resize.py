"""Scaling images."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeflow import types
from pipeflow.families.image import Geometry, Resampling, fits_float32
from pipeflow.graph.node import DataNode, Spec
from pipeflow.graph.operator import Argument, between
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, Numbers, PerSample, emit
from pipeflow.kernels.filters import Filter
from pipeflow.runtime.context import Context
from pipeflow.types import Array, DALIInterpType, DataType, as_dtype

RESAMPLING_HINTS = ("minibatch_size", "temp_buffer_hint")

_MODES = ("default", "stretch", "not_larger", "not_smaller")
_FILTERS = np.array([Filter.NEAREST, Filter.TRIANGLE, Filter.CUBIC, Filter.LANCZOS, Filter.TRIANGLE])  # by INTERP_*
_INTERPOLATION = Argument(
    1,
    lambda kind: (kind >= 0) & (kind < len(_FILTERS)),
    "INTERP_NN, INTERP_LINEAR, INTERP_TRIANGULAR, INTERP_CUBIC or INTERP_LANCZOS3",
)
_FAR = 2**26


@dataclass(frozen=True)
class Resample(Geometry):
    """What all resizing operators share."""

    antialias: bool
    dtype: np.dtype[Any] | None
    rules: ClassVar[dict[str, Argument]] = {
        **dict.fromkeys(("min_filter", "mag_filter"), _INTERPOLATION),
        **dict.fromkeys(("size", "roi_start", "roi_end"), between(-_FAR, _FAR, width=2)),
        **dict.fromkeys(("resize_y", "resize_x"), between(-_FAR, _FAR)),
        "max_size": between(1, _FAR, width=2),
    }

    @property
    def resamples(self) -> bool:
        return True

    def infer(self, *inputs: Spec) -> Spec:
        spec = super().infer(*inputs)
        output = replace(spec, dtype=spec.dtype if self.dtype is None else self.dtype)
        if not fits_float32(output.dtype):
            raise ValueError(f"cannot resample to {output.dtype}. Cast to float32 or to 8 or 16 bits, or give dtype")
        return output

    def resampling(self, size: Array, start: Array, end: Array, min_filter: Array, mag_filter: Array) -> Resampling:
        kinds = np.where(abs(end - start) > size, min_filter[:, None], mag_filter[:, None])
        return Resampling(size, start, end, _FILTERS[kinds.astype(np.int64)], self.antialias)


@dataclass(frozen=True)
class Resize(Resample):
    mode: str
    roi_relative: bool
    subpixel_scale: bool

    def plan(self, ctx: Context, sizes: Array, min_filter: Array, mag_filter: Array, **given: Array) -> Resampling:
        start, end = sizes * 0.0, sizes * 1.0
        if "roi_start" in given:
            start, end = (given[name] * (sizes if self.roi_relative else 1) for name in ("roi_start", "roi_end"))
        span = end - start
        ctx.require(span != 0, lambda i: f"the region from {start[i]} to {end[i]} is empty")
        wanted = given["size"] if "size" in given else np.stack([given["resize_y"], given["resize_x"]], axis=1)
        exact = self._fitted(abs(wanted), abs(span), given.get("max_size", np.inf))
        size = np.maximum(np.minimum(exact, _FAR) + 0.5, 1).astype(np.int64)
        if self.subpixel_scale:  # keep the scale that was asked for, by trimming or growing the region a little
            span = span * (size / exact)
        centre, half = (start + end) / 2, np.where(wanted < 0, -span, span) / 2
        return self.resampling(size, centre - half, centre + half, min_filter, mag_filter)

    def _fitted(self, wanted: Array, extent: Array, limit: Array | float) -> Array:
        """The output's size before rounding. An extent of 0 was not given."""
        if self.mode == "stretch":
            return np.asarray(np.minimum(np.where(wanted > 0, wanted, extent), limit))
        scale = wanted / extent
        scale = np.where(scale > 0, scale, np.where(scale[:, ::-1] > 0, scale[:, ::-1], 1))
        if self.mode == "default":
            return np.asarray(np.minimum(np.where(wanted > 0, wanted, scale * extent), limit))
        scale = scale.min(axis=1) if self.mode == "not_larger" else scale.max(axis=1)
        return np.asarray(extent * np.minimum(scale, (limit / extent).min(axis=1))[:, None])


def filter_arguments(interp_type: Any, min_filter: Any, mag_filter: Any) -> dict[str, Any]:
    if not isinstance(interp_type, DataNode) and not _INTERPOLATION.test(np.array(interp_type)).all():
        raise ValueError(_INTERPOLATION.complaint("interp_type", np.array(interp_type)))
    chosen = {"min_filter": min_filter, "mag_filter": mag_filter}
    return {name: interp_type if value is None else value for name, value in chosen.items()}


@operator(gpu=True, hints=RESAMPLING_HINTS)
def resize(
    images: DataNode,
    /,
    *,
    size: PerSample[Numbers] | None = None,
    resize_y: PerSample[float] | None = None,
    resize_x: PerSample[float] | None = None,
    resize_shorter: PerSample[float] | None = None,
    resize_longer: PerSample[float] | None = None,
    mode: str = "default",
    max_size: PerSample[Numbers] | None = None,
    roi_start: PerSample[Numbers] | None = None,
    roi_end: PerSample[Numbers] | None = None,
    roi_relative: bool = False,
    subpixel_scale: bool = True,
    interp_type: PerSample[DALIInterpType] = types.INTERP_LINEAR,
    min_filter: PerSample[DALIInterpType] | None = None,
    mag_filter: PerSample[DALIInterpType] | None = None,
    antialias: bool = True,
    dtype: DataType | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Scale images.

    >>> fn.resize(images, size=(24, 37))
    >>> fn.resize(images, resize_shorter=11, max_size=40, interp_type=types.INTERP_CUBIC)
    >>> fn.resize(images, resize_x=70, resize_y=-9, interp_type=types.INTERP_LANCZOS3, dtype=types.FLOAT)
    >>> fn.resize(images, size=15, roi_start=(0.1, 0.9), roi_end=(0.8, 0.2), roi_relative=True, antialias=False)
    >>> fn.resize(images, resize_longer=30, interp_type=types.INTERP_NN)

    Args:
        size: The output's (height, width). An extent of 0 is left to `mode`, and a negative one flips.
        resize_y: The height, instead of `size`.
        resize_x: The width, instead of `size`.
        resize_shorter: The shorter side, keeping the aspect ratio.
        resize_longer: The longer side, keeping the aspect ratio.
        mode: "default" scales a missing extent like the other, and "stretch" leaves it as it is. "not_larger" and
            "not_smaller" keep the aspect ratio, and fit the image inside the size or around it.
        max_size: A limit on the output's extents.
        roi_start: The (y, x) corner of the region to scale. It may be fractional.
        roi_end: The opposite corner. An end before the start flips.
        roi_relative: The corners are fractions of the image.
        subpixel_scale: When a size has to be rounded, keep the exact scale and adjust the region instead.
        interp_type: The filter: INTERP_NN, INTERP_LINEAR, INTERP_TRIANGULAR, INTERP_CUBIC or INTERP_LANCZOS3.
        min_filter: Another filter for axes that shrink.
        mag_filter: Another filter for axes that grow.
        antialias: Widen the filter when shrinking, so that every source pixel counts.
        dtype: The output's type. By default the input's.
    """
    by_axis = resize_y if resize_x is None else resize_x
    if sum(way is not None for way in (size, by_axis, resize_shorter, resize_longer)) != 1:
        raise ValueError("give exactly one of size, resize_x and resize_y, resize_shorter, or resize_longer")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
    if (roi_start is None) != (roi_end is None):
        raise ValueError("give both roi_start and roi_end, or neither")
    for side, its_mode in ((resize_shorter, "not_smaller"), (resize_longer, "not_larger")):
        if side is not None:
            if mode not in ("default", its_mode):
                raise ValueError(f"resize_shorter and resize_longer cannot be combined with mode={mode!r}")
            size, mode = side, its_mode
    extents: dict[str, Any] = {"size": size}
    if by_axis is not None:
        extents = {"resize_y": 0 if resize_y is None else resize_y, "resize_x": 0 if resize_x is None else resize_x}
    primitive = Resize(antialias, None if dtype is None else as_dtype(dtype), mode, roi_relative, subpixel_scale)
    arguments = extents | filter_arguments(interp_type, min_filter, mag_filter)
    arguments |= {"max_size": max_size, "roi_start": roi_start, "roi_end": roi_end}
    return emit(primitive, images, device=device, name=name, **arguments)
