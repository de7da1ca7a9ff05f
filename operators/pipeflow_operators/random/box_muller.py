"""Normal values in bulk. The series are good to float64's last digits, and unlike libm's functions they vectorise."""

import math
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged, helper
from pipeflow.custom.kernels import array_of, compiled
from pipeflow.types import Array

_PIECE = 1 << 16  # values that are drawn at a time, so that their draws stay in the cache
_ROOT_OF_HALF = np.float64(math.sqrt(0.5)).view(np.int64)
_ATANH = tuple(2 / n for n in range(19, 0, -2))
_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(19, 0, -2))
_FLOATS = array_of(np.float64)


@helper
def _odd_series(coefficients: Any, x: float) -> Any:
    square, total = x * x, 0.0
    for coefficient in coefficients:
        total = total * square + coefficient
    return total * x


@compiled(
    *(array_of(np.float64, writable=True), array_of(np.int64), _FLOATS, _FLOATS, array_of(np.float32, writable=True)),
    nogil=True,
)
def transform(draws: Array, counts: Array, means: Array, deviations: Array, values: Array) -> None:
    for i in range(len(counts)):
        mean, deviation = means[i], deviations[i]
        for n in range(counts[i]):
            bits = np.float64(1 - draws[np.uint64(2 * n)]).view(np.int64)
            octaves = (bits - _ROOT_OF_HALF) >> 52
            mantissa = np.int64(bits - (octaves << 52)).view(np.float64)
            log = np.int32(octaves) * math.log(2) + _odd_series(_ATANH, (mantissa - 1) / (mantissa + 1))
            cosine = _odd_series(_SINE, (abs(draws[np.uint64(2 * n + 1)] - 0.5) - 0.25) * (2 * math.pi))
            values[np.uint64(n)] = mean + deviation * math.sqrt(-2 * log) * cosine
        draws, values = draws[2 * counts[i] :], values[counts[i] :]


def normal_values(ctx: Context, shapes: Array, mean: Array, stddev: Array) -> Ragged:
    """float32, from the same draws as the formula in NumPy takes."""
    output, counts = ctx.allocate(shapes, np.float32), shapes.prod(axis=1)
    firsts = np.flatnonzero(np.diff(output.offsets // _PIECE, prepend=-1))
    pieces = dict(zip(firsts.tolist(), np.split(np.arange(ctx.size), firsts[1:]), strict=True))

    def fill(first: int) -> None:
        rows = pieces[first]
        draws = ctx.repeated(rows).ragged_uniform(2 * counts[rows])
        transform(draws, counts[rows], mean[rows], stddev[rows], output.data[output.offsets[first] :])

    ctx.map(fill, pieces)
    ctx.stop_at_failures()  # or the rest of a failed piece would pass unfilled
    return output
