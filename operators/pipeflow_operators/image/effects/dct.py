"""What JPEG does to 8x8 blocks, with libjpeg's accurate integer transform, so that the results are libjpeg's.

A plane of B blocks is stored as `[line of the block, block, column]` and its coefficients as `[line, column, block]`.
Every step is then a long loop over blocks, which vectorises.
"""

from typing import Any

import numpy as np

from pipeflow.custom import Context, Row, grid_kernel, helper, record
from pipeflow.custom.kernels import divided, shifted
from pipeflow.types import Array

f32, i32, u64 = np.float32, np.int32, np.uint64

_ROW = record(**dict.fromkeys(("height", "width", "pixels", "coefficients"), np.int64), steps=(f32, 64))

# The example tables of ITU-T T.81, annex K.
_LUMA = """16 11 10 16 24 40 51 61  12 12 14 19 26 58 60 55  14 13 16 24 40 57 69 56  14 17 22 29 51 87 80 62
    18 22 37 56 68 109 103 77  24 35 55 64 81 104 113 92  49 64 78 87 103 121 120 101  72 92 95 98 112 100 103 99"""
_CHROMA = [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]
_TABLES = np.stack([np.array(_LUMA.split(), int), np.pad(_CHROMA, (0, 4), constant_values=99).ravel()])


def quantise(ctx: Context, pixels: Any, offsets: Array, blocks: Array, quality: Array) -> None:
    """Compress and restore uint8 planes in place. `offsets` and `blocks` are `[frame, 2]`, for luma and chroma."""
    percent = np.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    steps = ((_TABLES * percent[:, None, None] + 50) // 100).clip(1, 255)
    coefficients, kept = (ctx.allocate(blocks.reshape(-1, 1) * 64, np.int16) for _ in range(2))  # in place is scalar
    rows = np.empty(blocks.size, _ROW)
    rows["height"], rows["width"], rows["pixels"] = 8, blocks.ravel(), offsets.ravel()
    rows["coefficients"], rows["steps"] = coefficients.offsets, steps.reshape(-1, 64)
    _transform_lines.run(ctx, rows, pixels, coefficients.data)
    _quantise_columns.run(ctx, rows, coefficients.data, kept.data)
    _restore_lines.run(ctx, rows, kept.data, pixels)


@helper
def _odd_part(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Cosines in units of 2**-13 / sqrt(2). The matrix is symmetric, so it serves both ways, as the next one does."""
    return (
        11363 * a + 9633 * b + 6437 * c + 2260 * d,
        9633 * a - 2259 * b - 11362 * c - 6436 * d,
        6437 * a - 11362 * b + 2261 * c + 9633 * d,
        2260 * a - 6436 * b + 9633 * c - 11363 * d,
    )


@helper
def _rotated(a: Any, b: Any) -> Any:
    return 10703 * a + 4433 * b, 4433 * a - 10704 * b


@helper
def _forward(v: Any) -> Any:
    a, b, c, d = v[0] + v[7], v[1] + v[6], v[2] + v[5], v[3] + v[4]
    even, odd = _rotated(a - d, b - c), _odd_part(v[0] - v[7], v[1] - v[6], v[2] - v[5], v[3] - v[4])
    return (a + b + c + d) << 13, odd[0], even[0], odd[1], (a - b - c + d) << 13, odd[2], even[1], odd[3]


@helper
def _inverse(v: Any) -> Any:
    high, low = (v[0] + v[4]) << 13, (v[0] - v[4]) << 13
    even, odd = _rotated(v[2], v[6]), _odd_part(v[1], v[3], v[5], v[7])
    a, b, c, d = high + even[0], low + even[1], low - even[1], high - even[0]
    return a + odd[0], b + odd[1], c + odd[2], d + odd[3], d - odd[3], c - odd[2], b - odd[1], a - odd[0]


@helper
def _descaled(value: Any, bits: int) -> Any:
    return shifted(i32(value + (1 << bits - 1)), i32(bits))


@helper
def _eight(array: Array, at: int, stride: int) -> Any:
    return _four(array, at, stride) + _four(array, at + 4 * stride, stride)


@helper
def _four(array: Array, at: int, stride: int) -> Any:
    a, b, c, d = array[u64(at)], array[u64(at + stride)], array[u64(at + 2 * stride)], array[u64(at + 3 * stride)]
    return i32(a), i32(b), i32(c), i32(d)


@helper
def _store(array: Array, at: int, stride: int, v: Any, bits: int) -> None:
    array[u64(at)], array[u64(at + stride)] = _descaled(v[0], bits), _descaled(v[1], bits)
    array[u64(at + 2 * stride)], array[u64(at + 3 * stride)] = _descaled(v[2], bits), _descaled(v[3], bits)
    array[u64(at + 4 * stride)], array[u64(at + 5 * stride)] = _descaled(v[4], bits), _descaled(v[5], bits)
    array[u64(at + 6 * stride)], array[u64(at + 7 * stride)] = _descaled(v[6], bits), _descaled(v[7], bits)


@grid_kernel(_ROW, np.uint8, np.int16)
def _transform_lines(row: Row, line: int, block: int, pixels: Array, coefficients: Array) -> None:
    v = _forward(_eight(pixels, row.pixels + (line * row.width + block) * 8, 1))
    centred = (v[0] - (8 * 128 << 13), v[1], v[2], v[3], v[4], v[5], v[6], v[7])
    _store(coefficients, row.coefficients + line * 8 * row.width + block, row.width, centred, 11)


@helper
def _quantised(value: Any, step: np.float32) -> Any:
    """The nearest multiple of the step, away from zero at a tie. Coefficients come eight times too large."""
    exact = _descaled(value, 15)
    size = i32(f32(i32((f32(i32(abs(exact))) + f32(4) * step + f32(0.5)) * divided(f32(0.125), step))) * step)
    return i32(-size if exact < 0 else size)


@helper
def _four_quantised(a: Any, b: Any, c: Any, d: Any, steps: Array, at: int) -> Any:
    first = _quantised(a, steps[u64(at)]), _quantised(b, steps[u64(at + 8)])
    return first + (_quantised(c, steps[u64(at + 16)]), _quantised(d, steps[u64(at + 24)]))  # noqa: RUF005


@grid_kernel(_ROW, np.int16, np.int16)
def _quantise_columns(row: Row, column: int, block: int, coefficients: Array, kept: Array) -> None:
    at = row.coefficients + column * row.width + block
    v = _forward(_eight(coefficients, at, 8 * row.width))
    low = _four_quantised(v[0], v[1], v[2], v[3], row.steps, column)
    high = _four_quantised(v[4], v[5], v[6], v[7], row.steps, column + 32)
    _store(kept, at, 8 * row.width, _inverse(low + high), 11)


@helper
def _level(value: Any) -> Any:
    return min(max(i32(_descaled(value, 18) + 128), i32(0)), i32(255))


@grid_kernel(_ROW, np.int16, np.uint8)
def _restore_lines(row: Row, line: int, block: int, coefficients: Array, pixels: Array) -> None:
    v = _inverse(_eight(coefficients, row.coefficients + line * 8 * row.width + block, row.width))
    at = row.pixels + (line * row.width + block) * 8
    pixels[u64(at)], pixels[u64(at + 1)], pixels[u64(at + 2)] = _level(v[0]), _level(v[1]), _level(v[2])
    pixels[u64(at + 3)], pixels[u64(at + 4)], pixels[u64(at + 5)] = _level(v[3]), _level(v[4]), _level(v[5])
    pixels[u64(at + 6)], pixels[u64(at + 7)] = _level(v[6]), _level(v[7])


KERNELS = (_transform_lines, _quantise_columns, _restore_lines)
