"""Random numbers and shuffles as pure functions of a key, an epoch and a position.

Saved loader states rely on these exact values, so they must never change.
"""

import hashlib
import math
from typing import Any

import numpy as np
from numba import types

from pipeflow.core.dtypes import Array
from pipeflow.native.jit import array_of, compiled, helper
from pipeflow.native.maths import cos_of_turns, log

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 8
_INTEGERS, _WORDS = array_of(np.int64), array_of(np.uint64, writable=True)


def derive_key(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def uniform(key: int, epochs: Array, positions: Array, counts: Array) -> Array:
    """`counts[i]` draws from [0, 1) for each sample i, end to end."""
    draws = np.empty(int(counts.sum()))
    _fill_uniform(np.uint64(key), epochs, positions, counts, draws)
    return draws


def uniform_at(key: int, epoch: int, numbers: Array) -> Array:
    """Chosen draws of those that `uniform` gives for position 0."""
    draws = np.empty(len(numbers))
    _fill_chosen(np.uint64(key), epoch, numbers, draws)
    return draws


def permute(key: int, epochs: Array, positions: Array, length: int) -> Array:
    """What stands at each position of its epoch's permutation of `range(length)`."""
    indices = np.empty(len(positions), np.int64)
    rows, values, streams = np.empty((3, len(positions)), np.int64)
    _fill_permuted(np.uint64(key), epochs, positions, length, indices, rows, values, streams.view(np.uint64))
    return indices


def streams(key: int, epochs: Array, positions: Array) -> Array:
    """A uint64 for each sample, which kernels pass to `draw`."""
    return (uniform(key, epochs, positions, np.ones(len(epochs), np.int64)) * 2.0**53).astype(np.uint64)


@helper
def draw(stream: np.uint64, number: int) -> np.float32:
    """A sample's draw `number` from [0, 1), on either device."""
    return np.float32(np.int32(_hash(stream, number) >> np.uint64(40))) * np.float32(2.0**-24)


def prepare() -> None:
    _fill_uniform.load()
    _fill_permuted.load()


@helper
def _hash(state: np.uint64, value: int | np.uint64) -> np.uint64:
    """Output number `value` of the SplitMix64 generator seeded with `state`."""
    z = state + (np.uint64(value) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compiled(types.uint64, _INTEGERS, _INTEGERS, _INTEGERS, array_of(np.float64, writable=True))
def _fill_uniform(key: np.uint64, epochs: Array, positions: Array, counts: Array, draws: Array) -> None:
    filled = 0
    for i in range(len(counts)):
        stream = _hash(_hash(key, epochs[i]), positions[i])
        for n in range(counts[i]):
            draws[np.uint64(filled + n)] = np.int64(_hash(stream, n) >> np.uint64(11)) * 2.0**-53
        filled += counts[i]


@compiled(types.uint64, types.int64, _INTEGERS, array_of(np.float64, writable=True))
def _fill_chosen(key: np.uint64, epoch: int, numbers: Array, draws: Array) -> None:
    stream = _hash(_hash(key, epoch), 0)
    for i in range(len(numbers)):
        draws[i] = (_hash(stream, numbers[i]) >> np.uint64(11)) * 2.0**-53


@compiled(types.uint64, _INTEGERS, _INTEGERS, types.int64, *[array_of(np.int64, writable=True)] * 3, _WORDS)
def _fill_permuted(
    key: np.uint64,
    epochs: Array,
    positions: Array,
    length: int,
    indices: Array,
    rows: Array,
    values: Array,
    streams: Array,
) -> None:
    # A Feistel network permutes a power of four; applying it until the value is in range permutes `length`.
    # That needs no table, so any position of any epoch costs the same. Halves under 4 bits would mix poorly.
    bits = 4
    while 1 << 2 * bits < length:
        bits += 1
    mask, count = (1 << bits) - 1, len(positions)
    for i in range(count):
        rows[i], streams[i], values[i] = i, _hash(key, epochs[i]), positions[i] % length
    while count:  # all that are out of range take each round together, which the processor can overlap
        for step in range(_ROUNDS):
            for i in range(count):
                left, right = values[i] >> bits, values[i] & mask
                values[i] = right << bits | left ^ (np.int64(_hash(streams[i], right * _ROUNDS + step)) & mask)
        walking, count = count, 0
        for i in range(walking):
            indices[rows[i]] = values[i]
            rows[count], streams[count], values[count] = rows[i], streams[i], values[i]
            count += values[i] >= length


@helper
def normal(stream: np.uint64, number: int) -> Any:
    """A standard normal value, from a sample's draws `2 * number` and `2 * number + 1` (Box and Muller)."""
    radius = np.float32(math.sqrt(np.float32(-2) * log(np.float32(1) - draw(stream, 2 * number))))
    return radius * cos_of_turns(draw(stream, 2 * number + 1))
