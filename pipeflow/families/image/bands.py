"""Resampling along x on the CPU, for a band of four rows at once.

Neighbouring output pixels read unevenly spaced source pixels, so they cannot share a load. Rows can: with the rows
side by side in memory, one vector holds four channels of a pixel in all four of them.
"""

from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.families.image.filters import first_tap, write_weights
from pipeflow.native.jit import Row, helper
from pipeflow.native.vector import LANES, load, store, store_quads, transposed_quads, zeros, zipped

u64 = np.uint64

BAND = 4


@helper
def pitch_for(values: Any) -> Any:
    """A row's length in whole vectors. A quad that starts at its last value reaches three past it."""
    return (values + 3 + LANES - 1) & -LANES


@helper
def tabulate_columns(axis: Row, extent: int, width: Any, channels: Any, lefts: Array, weights: Array) -> None:
    """For each four columns, their weights tap by tap. The last column is repeated to fill its four."""
    for x in range(len(lefts)):
        column = min(x, width - 1)
        first = first_tap(axis, extent, column)
        lefts[u64(x)] = BAND * channels * first
        write_weights(axis, extent, column, first, axis.taps, weights, (x & -4) * axis.taps + (x & 3), np.int64(4))


@helper
def interleave(rows: Array, band: Array) -> None:
    """`band[BAND * x + n]` becomes value x of row n."""
    pitch = len(rows) // BAND
    for x in range(0, pitch, LANES):
        even = zipped(load(rows, x), load(rows, x + 2 * pitch))
        odd = zipped(load(rows, x + pitch), load(rows, x + 3 * pitch))
        (a, b), (c, d), at = zipped(even[0], odd[0]), zipped(even[1], odd[1]), BAND * x
        store(band, at, a)
        store(band, at + LANES, b)
        store(band, at + 2 * LANES, c)
        store(band, at + 3 * LANES, d)


@helper
def blend_columns(band: Array, lefts: Array, weights: Array, width: Any, channels: Any, planes: Array) -> None:
    """Fill `planes` with the band's output rows, each channel by channel."""
    taps, pitch = len(weights) // len(lefts), len(planes) // BAND
    swapped = 2 if 2 <= taps <= 5 else 0  # the order of a sum decides its last bit, and released pixels must not change
    for first in range(0, channels, 4):
        for x in range(len(lefts) - 4, -1, -4):  # backwards, because the last four may spill into the next plane
            a = b = c = d = zeros()
            for n in range(taps):
                k = n ^ (n < swapped)
                at, tap = BAND * (first + k * channels), x * taps + 4 * k
                a = a + load(band, lefts[u64(x)] + at) * weights[u64(tap)]
                b = b + load(band, lefts[u64(x + 1)] + at) * weights[u64(tap + 1)]
                c = c + load(band, lefts[u64(x + 2)] + at) * weights[u64(tap + 2)]
                d = d + load(band, lefts[u64(x + 3)] + at) * weights[u64(tap + 3)]
            rows, at, count = transposed_quads((a, b, c, d)), first * width + x, channels - first
            store_quads(planes, at, width, count, rows[0])
            store_quads(planes, at + pitch, width, count, rows[1])
            store_quads(planes, at + 2 * pitch, width, count, rows[2])
            store_quads(planes, at + 3 * pitch, width, count, rows[3])
