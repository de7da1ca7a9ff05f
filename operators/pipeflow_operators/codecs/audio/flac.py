"""A short cut for the FLAC files that speech corpora use: mono, with up to 24 bits and predictors of order 12.

libFLAC reads a block's residuals and then predicts from them, and each step of either waits for the one before. In one
loop the two waits overlap. Anything else, and any frame whose checksum is wrong, is left to libsndfile.
"""

from typing import Any

import numpy as np

from pipeflow.custom import helper
from pipeflow.native.foreign import big_endian, leading_zeros
from pipeflow.types import Array

u64 = np.uint64

_MAGIC, _SYNC = int.from_bytes(b"fLaC"), 0x7FFC
_STREAM_INFO_END = 42
_USUAL_ORDER, _ORDER = 8, 12
_FAILED = -1
_FIXED = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])
_DEPTHS = np.array([0, 8, 12, 0, 16, 20, 24, 32])
_BLOCK_SIZES = np.array([0, 192, *(576 << n for n in range(4)), 0, 0, *(256 << n for n in range(8))])


def _crc_tables() -> Array:
    """Row n is the CRC-16 of each byte when n zero bytes follow it."""
    rows, crc = [], np.arange(256) << 8
    for _ in range(8):
        for _ in range(8):
            crc = (crc << 1 ^ (crc >> 15) * 0x8005) & 0xFFFF
        rows.append(crc)
    return np.array(rows, np.uint16)


_CRC = _crc_tables()


@helper
def decode(data: Array, target: Array, scratch: Array) -> bool:
    """Fill `target` with the file's first samples, from -1 to 1, if the short cut takes it. `scratch` is int64."""
    if len(data) < _STREAM_INFO_END or _bits(data, 0, 32) != _MAGIC or _bits(data, 8 * 18 + 20, 3) != 0:
        return False
    depth, start, is_last = _bits(data, 8 * 18 + 23, 5) + 1, 4, False
    while not is_last and start + 4 <= len(data):
        is_last, start = data[start] >= 0x80, start + 4 + _bits(data, 8 * start + 8, 24)
    if depth not in (8, 16, 24):
        return False
    weights, samples, done = scratch[:_ORDER], scratch[_ORDER:], 0
    while done < len(target):
        count, at = _frame_header(data, 8 * start, depth)
        if not 0 < count <= len(samples) - _ORDER:
            return False
        wasted: Any = 0  # low bits that are zero in the whole block
        if _bits(data, at + 7, 1):
            wasted = np.int64(leading_zeros(_peek(data, at + 8))) + 1
        if wasted >= depth:
            return False
        at = _subframe(data, at + 8 + wasted, _bits(data, at, 7), depth - wasted, weights, samples[: _ORDER + count])
        end = (at + 7) // 8 + 2
        if at == _FAILED or end > len(data) or _crc(data[start:end]) != 0:
            return False
        scale, block = np.float32(2.0 ** (wasted + 1 - depth)), target[done : done + count]
        for n in range(len(block)):
            block[u64(n)] = np.float32(samples[u64(_ORDER + n)]) * scale
        start, done = end, done + count
    return True


@helper
def _frame_header(data: Array, at: int, depth: int) -> Any:
    """The number of samples, or 0, and where the header ends. Positions count bits."""
    size_code, rate_code, depth_code = _bits(data, at + 16, 4), _bits(data, at + 20, 4), _bits(data, at + 28, 3)
    if _bits(data, at, 15) != _SYNC or _bits(data, at + 24, 4) or (depth_code and _DEPTHS[depth_code] != depth):
        return 0, at
    at += 32 + 8 * max(1, int(np.int64(leading_zeros(~_peek(data, at + 32)))))  # the frame's number is coded like UTF-8
    count = _BLOCK_SIZES[size_code]
    if size_code in (6, 7):
        count, at = _bits(data, at, 8 * (size_code - 5)) + 1, at + 8 * (size_code - 5)
    return count, at + (8 if rate_code == 12 else 16 if rate_code in (13, 14) else 0) + 8


@helper
def _subframe(data: Array, at: int, kind: int, depth: int, weights: Array, samples: Array) -> int:
    """Decode into `samples[_ORDER:]`, and return where the subframe ends."""
    count, fixed, linear = len(samples) - _ORDER, 8 <= kind <= 12, 32 <= kind < 32 + _ORDER
    if kind == 0:
        samples[:] = _signed(data, at, depth)
        return at + depth
    order = kind - 8 if fixed else kind - 31 if linear else count  # a verbatim one is all warm-up
    if not (fixed or linear or kind == 1) or order > count:
        return _FAILED
    for n in range(order):
        samples[_ORDER + n] = _signed(data, at + n * depth, depth)
    at, shift = at + order * depth, 0
    if kind == 1:
        return at
    weights[:] = 0
    if linear:
        precision, shift = _bits(data, at, 4) + 1, _signed(data, at + 4, 5)
        for n in range(order):
            weights[n] = _signed(data, at + 9 + n * precision, precision)
        at += 9 + order * precision
    else:
        for n in range(order):
            weights[n] = _FIXED[order, n]
    method, splits = _bits(data, at, 2), _bits(data, at + 2, 4)
    if shift < 0 or method > 1 or count % (1 << splits) or count >> splits < order:
        return _FAILED
    at, first = at + 6, order
    for part in range(1, (1 << splits) + 1):
        rice, end = _bits(data, at, 4 + method), part * (count >> splits)
        if rice == (16 << method) - 1:  # an escape to plain numbers, which encoders hardly use
            return _FAILED
        arguments = data, at + 4 + method, rice, weights, shift, samples[first : _ORDER + end]
        at = _predict_usual(*arguments) if order <= _USUAL_ORDER else _predict_longest(*arguments)
        first = end
    return at


def _predictor(order: int) -> Any:
    """With a constant order the sum unrolls, so shorter predictors are padded with zeros."""

    @helper
    def predict(data: Array, at: int, rice: int, weights: Array, shift: int, samples: Array) -> int:
        """Fill `samples[_ORDER:]`, each from a Rice-coded residual and the samples before it."""
        latest = samples[_ORDER - 1]
        for n in range(_ORDER, len(samples)):
            word, first = _peek(data, at), at
            while word < u64(1 << 40) and at < 8 * len(data):  # a long run of zeros would outlast the word
                word, at = _peek(data, at + 24), at + 24
            zeros: Any = np.int64(leading_zeros(word | u64(1)))
            at += zeros
            folded = (at - first - 1 << rice) + np.int64(word << u64(zeros) >> u64(63 - rice))
            at, total = at + 1 + rice, 0
            for k in range(1, order):
                total += weights[k] * samples[u64(n - 1 - k)]
            latest = ((total + weights[0] * latest) >> shift) + (folded >> 1 ^ -(folded & 1))
            samples[u64(n)] = latest
        return at

    return predict


_predict_usual, _predict_longest = _predictor(_USUAL_ORDER), _predictor(_ORDER)


@helper
def _peek(data: Array, at: int) -> Any:
    """At least 57 bits from `at` on. Past the end they mean nothing, and the frame's length check fails."""
    byte = min(at >> 3, len(data) - 8)
    return big_endian(data, byte) << u64((at - 8 * byte) & 63)


@helper
def _bits(data: Array, at: int, count: int) -> Any:
    return np.int64(_peek(data, at) >> u64(64 - count))


@helper
def _signed(data: Array, at: int, count: int) -> Any:
    return np.int64(_peek(data, at)) >> (64 - count)


@helper
def _crc(data: Array) -> Any:
    crc, whole = u64(0), len(data) // 8 * 8
    for at in range(0, whole, 8):
        word, crc = big_endian(data, at) ^ crc << u64(48), u64(0)
        for n in range(8):
            crc ^= u64(_CRC[n, word >> u64(8 * n) & u64(255)])
    for at in range(whole, len(data)):
        crc = crc << u64(8) & u64(0xFFFF) ^ u64(_CRC[0, crc >> u64(8) ^ u64(data[at])])
    return crc
