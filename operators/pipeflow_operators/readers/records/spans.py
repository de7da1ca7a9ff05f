"""Where millions of samples are in their shards, in little memory."""

import numpy as np

from pipeflow.types import Array

_BLOCK = 512  # tar pads its members to this


class Column:
    """Integers, each in as few bytes as their range and their common divisor allow: none if all are equal."""

    def __init__(self, values: Array) -> None:
        self._least = int(values.min())
        above = values - self._least
        self._unit = int(np.gcd.reduce(above))
        self._counts = (
            (above // self._unit).astype(np.min_scalar_type(above.max() // self._unit)) if self._unit else None
        )

    def __getitem__(self, rows: Array) -> Array:
        if self._counts is None:
            return np.full(len(rows), self._least, np.int64)
        return np.asarray(self._counts[rows].astype(np.int64) * self._unit + self._least)


class Spans:
    """The starts and sizes of each sample's components, from two `[samples, components]` arrays.

    A component's start is kept as the distance from the end of the one before it in the file, which rarely varies.
    """

    def __init__(self, starts: Array, sizes: Array) -> None:
        some = starts[:: len(starts) // 4096 + 1].astype(np.int64)
        order = np.argsort(np.median(some - some[:, :1], axis=0)).tolist()
        self._columns: dict[int, tuple[Column, Column]] = {}
        end: Array | int = 0
        for n in order:
            start, size = starts[:, n].astype(np.int64), sizes[:, n].astype(np.int64)
            self._columns[n] = Column(start - end), Column(size)
            end = start + (size + _BLOCK - 1 & -_BLOCK)

    def __getitem__(self, rows: Array) -> tuple[Array, Array]:
        starts, sizes = np.empty((2, len(rows), len(self._columns)), np.int64)
        end: Array | int = 0
        for n, (gaps, lengths) in self._columns.items():
            starts[:, n], sizes[:, n] = end + gaps[rows], lengths[rows]
            end = starts[:, n] + (sizes[:, n] + _BLOCK - 1 & -_BLOCK)
        return starts, sizes
