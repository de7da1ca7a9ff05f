"""8-bit CIE L*a*b* planes, scaled as OpenCV scales them, from sRGB and back."""

from typing import Any

import numpy as np

from pipeflow.custom import Row, frame_row, grid_kernel, helper
from pipeflow.custom.kernels import colour_at, exp, log
from pipeflow.types import Array

f32, i32, u64 = np.float32, np.int32, np.uint64

ROW = frame_row(channels=np.int64, colour_stride=np.int64, planes=np.int64)

_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_XYZ /= np.array([[0.950456], [1], [1.088754]])  # relative to the white of D65
_TO_XYZ = tuple(tuple(line) for line in np.rint(_XYZ * 2**12).astype(i32))
_TO_RGB = tuple(tuple(line) for line in np.linalg.inv(_XYZ).astype(f32))
_WHITE = 255 * 8  # in steps of linear light
_ROOTS = 256  # where the second table starts


def _tables() -> Array:
    """From a level to linear light, and from light to its cube root."""
    level, light = np.arange(256) / 255, np.arange(_WHITE + 1) / _WHITE
    lights = np.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4)
    roots = np.where(light < (6 / 29) ** 3, light * (841 / 108) + 4 / 29, np.cbrt(light))
    return np.asarray(np.rint(np.concatenate([lights * _WHITE, roots * 2**15])), np.uint16)


TABLES = _tables()


@helper
def _descaled(value: Any, bits: int) -> Any:
    return (value + (1 << bits - 1)) >> bits


@helper
def _root(tables: Array, weights: tuple[int, ...], r: int, g: int, b: int) -> np.int64:
    return np.int64(tables[u64(_ROOTS + _descaled(weights[0] * r + weights[1] * g + weights[2] * b, 12))])


@grid_kernel(ROW, np.uint16, np.uint8, np.uint8)
def to_lab(row: Row, y: int, x: int, tables: Array, source: Array, planes: Array) -> None:
    """In fixed point, because a tone curve magnifies any difference in rounding."""
    pixel, area = y * row.width + x, row.height * row.width
    r = tables[source[u64(row.source + colour_at(row, pixel, 0))]]
    g = tables[source[u64(row.source + colour_at(row, pixel, 1))]]
    b = tables[source[u64(row.source + colour_at(row, pixel, 2))]]
    fx, fy = _root(tables, _TO_XYZ[0], r, g, b), _root(tables, _TO_XYZ[1], r, g, b)
    fz = _root(tables, _TO_XYZ[2], r, g, b)
    planes[u64(row.planes + pixel)] = _descaled(296 * fy - (16 * 255 << 15) // 100, 15)
    planes[u64(row.planes + area + pixel)] = 128 + _descaled(500 * (fx - fy), 15)
    planes[u64(row.planes + 2 * area + pixel)] = 128 + _descaled(200 * (fy - fz), 15)


@helper
def _cubed(root: np.float32) -> np.float32:
    return root * root * root if root > f32(6 / 29) else (root - f32(4 / 29)) * f32(108 / 841)


@helper
def _level(weights: tuple[np.float32, ...], x: np.float32, y: np.float32, z: np.float32) -> Any:
    light = min(f32(1), max(f32(1e-9), weights[0] * x + weights[1] * y + weights[2] * z))
    curved = f32(1.055) * exp(log(light) * f32(1 / 2.4)) - f32(0.055)  # a table would not vectorise
    return i32((curved if light > f32(0.0031308) else light * f32(12.92)) * f32(255) + f32(0.5))


@grid_kernel(ROW, np.uint8, np.uint8)
def from_lab(row: Row, y: int, x: int, planes: Array, target: Array) -> None:
    pixel, area = y * row.width + x, row.height * row.width
    fy = f32(planes[u64(row.planes + pixel)]) * f32(100 / 255 / 116) + f32(16 / 116)
    fx = fy + (f32(planes[u64(row.planes + area + pixel)]) - f32(128)) * f32(1 / 500)
    fz = fy - (f32(planes[u64(row.planes + 2 * area + pixel)]) - f32(128)) * f32(1 / 200)
    xyz = _cubed(fx), _cubed(fy), _cubed(fz)
    r, g, b = _level(_TO_RGB[0], *xyz), _level(_TO_RGB[1], *xyz), _level(_TO_RGB[2], *xyz)
    target[u64(row.target + colour_at(row, pixel, 0))] = r
    target[u64(row.target + colour_at(row, pixel, 1))] = g
    target[u64(row.target + colour_at(row, pixel, 2))] = b
