"""Affine maps as `[N, n, n + 1]` arrays: a linear part, and a last column that is added. Arguments are `[N, k]`."""

import numpy as np

from pipeflow.types import Array
from pipeflow_operators.image.warps import matrices


def about(linear: Array, center: Array | None = None) -> Array:
    """The linear map that leaves `center`, by default the origin, where it is."""
    if center is None:
        center = np.zeros(linear.shape[:2])
    if center.shape[1] != linear.shape[1]:
        raise ValueError(f"center takes {linear.shape[1]} values, not {center.shape[1]}")
    return np.concatenate([linear, center[..., None] - linear @ center[..., None]], axis=2)


def chained(first: Array, *others: Array) -> Array:
    """The map that applies these in turn."""
    for second in others:
        if first.shape[1:] != second.shape[1:]:
            raise ValueError(f"cannot combine maps of {first.shape[1]} and {second.shape[1]} dimensions")
        first = second[..., :-1] @ first
        first[..., -1] += second[..., -1]
    return first


def translation(offset: Array) -> Array:
    return stretch(np.ones_like(offset), offset)


def stretch(gain: Array, offset: Array) -> Array:
    """`x * gain + offset`, axis by axis."""
    return np.concatenate([diagonal(gain), offset[..., None]], axis=2)


def diagonal(values: Array) -> Array:
    return np.asarray(values[..., None] * np.eye(values.shape[1]))


def scale(scale: Array, center: Array | None = None) -> Array:
    return about(diagonal(scale), center)


def rotation(angle: Array, axis: Array | None = None, center: Array | None = None) -> Array:
    """From x towards y, or by the right hand about `axis`."""
    if angle.shape[1] != 1 or (axis is not None and axis.shape[1] != 3):
        raise ValueError("angle takes 1 value, and axis 3")
    linear = matrices.rotation(angle[:, 0], np.array([[0.0, 0, 1]]) if axis is None else axis)
    return about(linear[:, :2, :2] if axis is None else linear, center)


def shear(shear: Array | None = None, angles: Array | None = None, center: Array | None = None) -> Array:
    factors = shear if angles is None else np.where(abs(angles) < 90, np.tan(np.radians(angles)), np.nan)
    assert factors is not None
    if (ndim := {2: 2, 6: 3}.get(factors.shape[1])) is None:
        raise ValueError(f"a shear takes 2 or 6 values, not {factors.shape[1]}")
    linear = np.ones((len(factors), ndim, ndim))
    linear[:, ~np.eye(ndim, dtype=bool)] = factors
    return about(linear, center)


def applied(maps: Array, points: Array) -> Array:
    """`[N, P, n]` points, each row through its own map."""
    return np.asarray(points @ maps[..., :-1].swapaxes(1, 2) + maps[:, None, :, -1])
