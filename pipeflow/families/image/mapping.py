"""Any chain of windows around one resampling, as a single map from output pixels to source pixels.

What every batch needs is compiled, because planning holds the GIL and so limits how many cores a process can feed.
"""

import math
from typing import Any

import numba
import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.families.image.base import Resampling, Window
from pipeflow.families.image.filters import HALF, ONE, SUPPORT, Filter
from pipeflow.families.image.tables import IMAGE
from pipeflow.native.jit import Row, array_of, compiled, helper, record

MAX_OUTPUT_PIXELS = 1 << 30  # per image; beyond it a size is surely a mistake
FAR = 1 << 26  # pixels; fixed-point positions beyond it could overflow

# Pixel j of an axis is centred at `origin + j * step` in the source. Those two and `radius` are fixed-point numbers. So
# crops and flips fold in exactly, and nearest-neighbour sampling picks the same pixel fused or not, on either device.
_AXIS = record(
    **dict.fromkeys(("origin", "step", "radius", "filter"), np.int64),
    **dict.fromkeys(("low", "high"), np.int64),  # the source pixels that may be read; the edge is repeated beyond
    size=np.int64,  # the part of the output that comes from the source
    inset=np.int64,  # where that part starts; around it is padding
    canvas=np.int64,  # the whole output
)
_NEAREST = int(Filter.NEAREST)
_AXES, _PAIRS, _REALS = array_of(_AXIS, 2, writable=True), array_of(np.int64, 2), array_of(np.float64, 2)


class Mapping:
    """`mapping[field]` is `[N, 2]`, for y and x. Its methods change it in place."""

    def __init__(self, sizes: Array) -> None:
        """The identity."""
        self._axes = np.empty(sizes.shape, _AXIS)
        _start(self._axes, np.asarray(sizes, np.int64))

    def __getitem__(self, field: str) -> Array:
        return np.asarray(self._axes[field])

    @staticmethod
    def prepare() -> None:
        for kernel in (_start, _crop, _resample, _cover, _write_axes):
            kernel.load()

    def apply(self, change: Window | Resampling, *, may_pad: bool) -> bool:
        """Returns False if the change makes no sense for some image. The mapping is then of no use."""
        size = self._pairs(change.size, np.int64)
        if isinstance(change, Window):
            flipped = self._pairs(False if change.flipped is None else change.flipped, np.bool_)
            return bool(_crop(self._axes, self._pairs(change.start, np.int64), size, flipped, may_pad))
        start, end = self._pairs(change.start, np.float64), self._pairs(change.end, np.float64)
        return bool(_resample(self._axes, size, start, end, self._pairs(change.filter, np.int64), change.antialias))

    def source_region(self) -> Window:
        """The source pixels that the output depends on."""
        region = np.empty((2, *self._axes.shape), np.int64)
        _cover(self._axes, region)
        return Window(region[0], region[1])

    def write_axes(self, images: Array, region: Window) -> None:
        """Fill in how `IMAGE` rows resample their source, which is that region."""
        _write_axes(self._axes, region.start, images)

    def mirror_source(self, where: Array, extent: Array) -> None:
        """Give the same output from a source that is stored mirrored."""
        axes, was, extent = self._axes, self._axes[where], extent[where]
        axes["origin"][where] = extent * ONE - 1 - was["origin"]  # the 1 keeps ties on their pixel
        axes["step"][where], axes["low"][where], axes["high"][where] = (
            -was["step"],
            extent - was["high"],
            extent - was["low"],
        )

    def transpose(self, where: Array) -> None:
        self._axes[where] = self._axes[where, ::-1]

    def reduce_source(self, factor: Array) -> None:
        """Give nearly the same output from a source that is `[N]` times smaller."""
        axes, factor = self._axes, factor[:, None]
        for field in ("origin", "step", "low"):
            axes[field] //= factor
        axes["radius"] = np.maximum(axes["radius"] // factor, (SUPPORT[axes["filter"]] * ONE).astype(np.int64))
        axes["high"] = -(-axes["high"] // factor)

    def _pairs(self, values: Any, dtype: Any) -> Array:
        if getattr(values, "shape", None) == self._axes.shape:
            return np.asarray(values, dtype)
        return np.full(self._axes.shape, values, dtype)


@compiled(_AXES, _PAIRS)
def _start(axes: Array, sizes: Array) -> None:
    for i in range(len(axes)):
        for n in range(2):
            axis = axes[i, n]
            axis.origin, axis.step, axis.radius, axis.filter, axis.low, axis.inset = HALF, ONE, HALF, _NEAREST, 0, 0
            axis.high = axis.size = axis.canvas = sizes[i, n]


@compiled(_AXES, _PAIRS, _PAIRS, array_of(np.bool_, 2), numba.boolean)
def _crop(axes: Array, starts: Array, sizes: Array, flipped: Array, may_pad: bool) -> bool:
    sound = True
    for i in range(len(axes)):
        sound &= float(sizes[i, 0]) * sizes[i, 1] <= MAX_OUTPUT_PIXELS
        for n in range(2):
            axis, start, size = axes[i, n], starts[i, n], sizes[i, n]
            sound &= (size >= 0) & (may_pad | (start >= 0) & (start + size <= axis.canvas))
            first = min(max(start - axis.inset, 0), axis.size)
            axis.origin += first * axis.step
            axis.size = min(max(start + size - axis.inset, first), axis.size) - first
            axis.inset, axis.canvas = min(max(axis.inset - start, 0), size), size
            if flipped[i, n]:
                axis.origin += (axis.size - 1) * axis.step
                axis.step, axis.inset = -axis.step, size - axis.inset - axis.size
    return sound


@compiled(_AXES, _PAIRS, _REALS, _REALS, _PAIRS, numba.boolean)
def _resample(axes: Array, sizes: Array, starts: Array, ends: Array, filters: Array, antialias: bool) -> bool:
    """Only whole pixels have been moved so far, so `step` is one pixel, forwards or backwards."""
    for i in range(len(axes)):
        for n in range(2):
            axis, size, start, end, kind = axes[i, n], sizes[i, n], starts[i, n], ends[i, n], filters[i, n]
            sound = (size > 0) & (axis.canvas > 0) & (abs(start) < FAR) & (abs(end) < FAR) & (0 <= kind < len(SUPPORT))
            if not sound or float(sizes[i, 0]) * sizes[i, 1] > MAX_OUTPUT_PIXELS:
                return False
            scale, backwards = (end - start) / size, axis.step < 0
            # Rounding up lands exact ties, which are common, on the pixel that exact arithmetic would pick.
            step, origin = math.ceil(scale * ONE), math.ceil((start + scale / 2) * ONE)
            edge = (axis.origin >> 32) + backwards
            axis.origin, axis.step = (edge * ONE - 1 - origin, -step) if backwards else (edge * ONE + origin, step)
            axis.radius = SUPPORT[kind] * (max(abs(scale), 1.0) if antialias and kind != _NEAREST else 1.0) * ONE
            axis.filter, axis.low = kind, edge - backwards * axis.size
            axis.high = axis.low + axis.size
            axis.size = axis.canvas = size
    return True


@compiled(_AXES, array_of(np.int64, 3, writable=True))
def _cover(axes: Array, region: Array) -> None:
    for i in range(len(axes)):
        for n in range(2):
            axis = axes[i, n]
            last = axis.origin + (axis.size - 1) * axis.step
            start = max(min((min(axis.origin, last) - axis.radius + HALF) >> 32, axis.high - 1), axis.low)
            end = ((max(axis.origin, last) - axis.radius + HALF) >> 32) + _taps(axis)
            region[0, i, n], region[1, i, n] = start, min(max(end, start + 1), axis.high) - start


@compiled(_AXES, _PAIRS, array_of(IMAGE, writable=True))
def _write_axes(axes: Array, starts: Array, images: Array) -> None:
    for i in range(len(axes)):
        _write_axis(axes[i, 0], starts[i, 0], images[i].source.height, images[i].y)
        _write_axis(axes[i, 1], starts[i, 1], images[i].source.width, images[i].x)


@helper
def _write_axis(axis: Row, start: int, extent: int, row: Row) -> None:
    row.origin, row.step, row.radius = axis.origin - start * ONE, axis.step, axis.radius
    row.filter, row.taps = axis.filter, min(_taps(axis), extent)


@helper
def _taps(axis: Row) -> Any:
    return (2 * axis.radius + ONE - 1) >> 32
