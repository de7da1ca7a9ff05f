"""Beta variates, as ratios of gamma variates, from a fixed number of uniform draws."""

import numpy as np

from pipeflow.types import Array

_TRIES = 8  # each is accepted at least 95% of the time, so all fail for under 1 value in 10^10
BETA_DRAWS = 2 * (1 + 3 * _TRIES)


def beta_values(draws: Array, alpha: Array | float, beta: Array | float) -> Array:
    """One value for each row of `[N, BETA_DRAWS]` uniform draws."""
    first, second = np.hsplit(draws, 2)
    difference = _log_gamma(first, np.asarray(alpha)) - _log_gamma(second, np.asarray(beta))
    return np.asarray(np.exp(-np.logaddexp(0, -difference)))


def _log_gamma(draws: Array, shape: Array) -> Array:
    """Marsaglia and Tsang's method for `shape + 1`, scaled down to `shape`. Logarithms keep small shapes from 0 / 0."""
    radius, angle, test = np.hsplit(draws[:, 1:], 3)
    normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
    d = shape[..., None] + 2 / 3
    cube = np.maximum(1 + normal / np.sqrt(9 * d), 1e-30) ** 3
    accepted = np.log1p(-test) < normal**2 / 2 + d * (1 - cube + np.log(cube))
    chosen = np.take_along_axis(d * cube, accepted.argmax(axis=1)[:, None], axis=1)[:, 0]
    return np.asarray(np.log(chosen) + np.log1p(-draws[:, 0]) / shape)
