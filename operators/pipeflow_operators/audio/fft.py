"""The CPU's Fourier transform, of `LANES` real frames at once: each is one lane of a vector, so nothing is shuffled.

The work array holds one vector of real parts, then one of imaginary parts, for each complex element. A frame of even
length is read as half as many complex numbers, and `spectrum_bin` separates the even and the odd samples again.
"""

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np

from pipeflow.custom import Row, address, helper, record
from pipeflow.custom.kernels import array_at
from pipeflow.native.vector import LANES, load, square_root, store, zeros
from pipeflow.types import Array

ELEMENT = 2 * LANES
# A bin is `a * work[own] + b * conj(work[mirror])`.
BIN = record(own=np.int32, mirror=np.int32, a=np.complex64, b=np.complex64)
BIN_TYPE = numba.from_dtype(BIN)
# A `Plan`'s addresses and lengths.
PLAN = record(**dict.fromkeys(("radices", "roots", "bins", "passes", "size"), np.int64))
ALIGNMENT = 4 * LANES


class Plan(NamedTuple):
    radices: Array
    roots: Array  # of unity, one for each complex element
    bins: Array

    @property
    def row(self) -> Array:
        """Valid for as long as the plan is referred to."""
        return np.array((*map(address, self), len(self.radices), len(self.roots)), PLAN)

    @property
    def scratch(self) -> int:
        """Bytes for the work array and the spare one."""
        return 8 * len(self.roots) * ELEMENT + ALIGNMENT


@functools.lru_cache(32)
def plan(nfft: int) -> Plan:
    size = nfft if nfft % 2 else nfft // 2
    radices = _radices(size)
    k = np.arange(nfft // 2 + 1)
    bins = np.zeros(len(k), BIN)
    bins["own"], bins["mirror"] = (_place(index % size, radices) * ELEMENT for index in (k, -k))
    turn = 1j * np.exp(-2j * np.pi * k / nfft)
    bins["a"], bins["b"] = (1, 0) if nfft % 2 else ((1 - turn) / 2, (1 + turn) / 2)
    return Plan(np.array(radices, np.int64), roots_of_unity(size), bins)


def roots_of_unity(count: int) -> Array:
    return np.exp(-2j * np.pi * np.arange(count) / count).astype(np.complex64)


def _radices(size: int) -> list[int]:
    radices = []
    for radix in (4, 2, *range(3, math.isqrt(size) + 1, 2)):
        while size % radix == 0:
            radices.append(radix)
            size //= radix
    return radices + [size] * (size > 1)


def _place(index: Array, radices: list[int]) -> Array:
    """Where `transform` leaves an element: its digits are reversed."""
    place = index * 0
    for radix in radices:
        place, index = place * radix + index % radix, index // radix
    return place


@helper
def transform(work: Array, spare: Array, plan: Row) -> None:
    """Decimation in frequency, in place. `spare` holds as many elements as the largest radix."""
    roots, span = array_at(plan.roots, plan.size, np.complex64), plan.size
    for radix in array_at(plan.radices, plan.passes, np.int64):
        turn, gap = len(roots) // span, span // radix
        for start in range(0, len(roots), span):
            for j in range(gap):
                if radix == 4:
                    _butterfly_of_four(work, (start + j) * ELEMENT, gap * ELEMENT, roots, j * turn)
                else:
                    _butterfly(work, (start + j) * ELEMENT, gap * ELEMENT, roots, j * turn, radix, spare)
        span = gap


@helper
def spectrum_bin(work: Array, entry: Row) -> tuple[Any, Any]:
    """The real and imaginary parts of one frequency of the transformed frames."""
    own_re, own_im = _times(_get(work, entry.own), entry.a)
    re, im = _get(work, entry.mirror)
    b = entry.b
    return own_re + re * b.real + im * b.imag, own_im + re * b.imag - im * b.real


@helper
def strength(value: tuple[Any, Any], power: int) -> Any:
    square = value[0] * value[0] + value[1] * value[1]
    return square if power == 2 else square_root(square)


@helper
def _butterfly_of_four(work: Array, at: int, gap: int, roots: Array, turn: int) -> None:
    a, b, c, d = _get(work, at), _get(work, at + gap), _get(work, at + 2 * gap), _get(work, at + 3 * gap)
    even_re, even_im, odd_re, odd_im = a[0] + c[0], a[1] + c[1], b[0] + d[0], b[1] + d[1]
    ac_re, ac_im, bd_re, bd_im = a[0] - c[0], a[1] - c[1], b[0] - d[0], b[1] - d[1]
    _put(work, at, (even_re + odd_re, even_im + odd_im))
    _put(work, at + gap, _times((ac_re + bd_im, ac_im - bd_re), roots[np.uint64(turn)]))
    _put(work, at + 2 * gap, _times((even_re - odd_re, even_im - odd_im), roots[np.uint64(2 * turn)]))
    _put(work, at + 3 * gap, _times((ac_re - bd_im, ac_im + bd_re), roots[np.uint64(3 * turn)]))


@helper
def _butterfly(work: Array, at: int, gap: int, roots: Array, turn: int, radix: int, spare: Array) -> None:
    """Any radix, by the definition of the transform."""
    for n in range(radix):
        _put(spare, n * ELEMENT, _get(work, at + n * gap))
    unit = len(roots) // radix
    for k in range(radix):
        re, im, angle = zeros(), zeros(), 0
        for n in range(radix):
            term = _times(_get(spare, n * ELEMENT), roots[np.uint64(angle)])
            re, im, angle = re + term[0], im + term[1], angle + k * unit
            angle -= len(roots) if angle >= len(roots) else 0
        _put(work, at + k * gap, _times((re, im), roots[np.uint64(k * turn)]))


@helper
def _get(work: Array, at: int) -> tuple[Any, Any]:
    return load(work, at), load(work, at + LANES)


@helper
def _put(work: Array, at: int, value: tuple[Any, Any]) -> None:
    store(work, at, value[0])
    store(work, at + LANES, value[1])


@helper
def _times(value: tuple[Any, Any], factor: Any) -> tuple[Any, Any]:
    re, im = value
    return re * factor.real - im * factor.imag, re * factor.imag + im * factor.real
