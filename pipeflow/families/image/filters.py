"""Resampling filters and their weights, for both devices. Positions are 32.32 fixed-point numbers of pixels."""

from enum import IntEnum
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.native.jit import Row, helper
from pipeflow.native.maths import exp

ONE = 1 << 32
HALF = 1 << 31

f32 = np.float32  # a bare Python number would make the arithmetic float64


class Filter(IntEnum):
    NEAREST = 0
    TRIANGLE = 1
    CUBIC = 2
    LANCZOS = 3
    GAUSSIAN = 4
    # As Pillow's and torch's: these leave out the taps outside the source, and scale up the others.
    TRIANGLE_INSIDE = 5
    CUBIC_INSIDE = 6
    LANCZOS_INSIDE = 7


SUPPORT = np.array([0.5, 1, 2, 3, 1, 1, 2, 3])  # each filter's radius before antialiasing widens it
_NEAREST, _TRIANGLE, _CUBIC, _GAUSSIAN = map(int, (Filter.NEAREST, Filter.TRIANGLE, Filter.CUBIC, Filter.GAUSSIAN))


@helper
def first_tap(axis: Row, extent: int, j: int) -> Any:
    """The first of the `axis.taps` source pixels of output pixel j."""
    return min(max((axis.origin + j * axis.step - axis.radius + HALF) >> 32, 0), extent - axis.taps)


@helper
def write_weights(axis: Row, extent: int, j: int, first: int, count: int, weights: Array, at: Any, stride: Any) -> None:
    """Write output pixel j's weights for `count` source pixels from `first` on, which must cover its taps.

    Taps outside the source add to the pixel at its edge. Nothing is read back, as that would be slow on a GPU.
    """
    for k in range(count):
        weights[np.uint64(at + k * stride)] = 0
    centre = axis.origin + j * axis.step
    start = (centre - axis.radius + HALF) >> 32
    end = start + ((2 * axis.radius + ONE - 1) >> 32)
    kind = np.int64(axis.filter)
    if kind > _GAUSSIAN:  # one of the `_INSIDE` filters, which are numbered in the same order
        kind, start, end = kind - _GAUSSIAN, max(start, 0), min(end, np.int64(extent))
    per_radius = f32(1) / f32(axis.radius)
    total = f32(0)
    for k in range(start, end):
        total += _response(kind, f32(abs(k * ONE + HALF - centre)) * per_radius)
    scale = f32(1) / total
    weight = f32(0)
    for k in range(start, end):
        weight += _response(kind, f32(abs(k * ONE + HALF - centre)) * per_radius)
        if 0 <= k < extent - 1 or k == end - 1:
            weights[np.uint64(at + (min(max(k, 0), extent - 1) - first) * stride)] = weight * scale
            weight = f32(0)


@helper
def _response(kind: Any, distance: Any) -> Any:
    """A filter's value at a distance that is given as a fraction of its radius."""
    if kind == _NEAREST:
        return f32(1)
    if distance >= f32(1):
        return f32(0)
    if kind == _TRIANGLE:
        return f32(1) - distance
    if kind == _CUBIC:  # Catmull-Rom
        x = f32(2) * distance
        if x < f32(1):
            return (f32(1.5) * x - f32(2.5)) * x * x + f32(1)
        return ((f32(-0.5) * x + f32(2.5)) * x - f32(4)) * x + f32(2)
    if kind == _GAUSSIAN:
        return exp(f32(-4) * distance * distance)
    return _sinc(f32(3) * distance) * _sinc(distance)


@helper
def _sinc(x: Any) -> Any:
    """sin(pi x) / (pi x) for x >= 0, by a series: the library's sine needs float64 and a stack on the GPU."""
    whole = np.int32(x + f32(0.5))
    rest = x - f32(whole)
    square = rest * rest * f32(np.pi**2)
    series = f32(1)
    for n in range(10, 0, -2):
        series = f32(1) - square * series * (f32(1) / f32(n * (n + 1)))
    if whole == 0:
        return series
    return (-series if whole & 1 else series) * rest / x
