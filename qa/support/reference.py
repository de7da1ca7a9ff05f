"""Resampling as its textbook formula, in float64. It shares no code with pipeflow."""

import math
from fractions import Fraction

import numpy as np


def _cubic(x):  # Keys's kernel with a = -1/2
    return np.where(x < 1, 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2)


FILTERS = {"linear": (1, lambda x: 1 - x), "cubic": (2, _cubic), "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3))}


def weights(extent, size, start, end, kind, antialias):
    """The `[size, extent]` matrix that resamples one axis. Pixel k is centred at k + 1/2, and edge pixels repeat."""
    matrix, scale = np.zeros((size, extent)), (Fraction(end) - Fraction(start)) / size
    for j in range(size):
        centre = Fraction(start) + (j + Fraction(1, 2)) * scale
        if kind == "nearest":
            matrix[j, min(max(math.floor(centre), 0), extent - 1)] = 1
            continue
        support, response = FILTERS[kind]
        width = max(abs(float(scale)), 1) if antialias else 1
        taps = np.arange(math.floor(centre - support * width) - 1, math.ceil(centre + support * width) + 1)
        distance = abs(taps + 0.5 - float(centre)) / width
        row = np.where(distance < support, response(distance), 0)
        np.add.at(matrix[j], taps.clip(0, extent - 1), row / row.sum())
    return matrix


def resize(image, size, kind="linear", antialias=True, start=(0, 0), end=None):
    """An HWC image's region from `start` to `end`, scaled to `size`, neither rounded nor clamped.

    `kind` is "nearest", "linear", "cubic" or "lanczos", or a pair of them for y and x.
    """
    end, kinds = image.shape[:2] if end is None else end, (kind, kind) if isinstance(kind, str) else kind
    rows, columns = (weights(image.shape[n], size[n], start[n], end[n], kinds[n], antialias) for n in range(2))
    return np.einsum("yh,hwc,xw->yxc", rows, image.astype(np.float64), columns, optimize=True)
