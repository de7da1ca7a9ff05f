"""Connected regions of equal values, in any number of dimensions.

Regions are joined from runs along the last axis, of which real masks have far fewer than pixels.
"""

import functools
from typing import Any

import numpy as np

from pipeflow.custom import helper
from pipeflow.custom.kernels import Kernel, array_of, compiled
from pipeflow.types import Array

_INTEGERS, _FILLED = array_of(np.int64), array_of(np.int64, writable=True)


def prepare(dtype: np.dtype[Any]) -> None:
    for kernel in (*_scanners(dtype.itemsize), _join):
        kernel.load()


def find_blobs(mask: Array) -> tuple[Array, Array]:
    """Each region's value, and its box as `[2, ndim]`: the start and the end. Touching corners do not join regions."""
    count_runs, list_runs = _scanners(mask.itemsize)
    flat, width = mask.reshape(-1), mask.shape[-1]
    bits = flat.view(f"u{mask.itemsize}")
    first = np.zeros(mask.size // width + 1, np.int64)  # each line's first run
    count_runs(bits, width, first)
    edges, parents = np.full(first[-1] + 1, mask.size), np.arange(first[-1])  # where each run starts in `flat`
    list_runs(bits, width, first, edges)
    values, boxes = flat[edges[:-1]].astype(np.int64), np.empty((first[-1], 2, mask.ndim), np.int64)
    _join(np.array(mask.shape), first, edges, values, parents, boxes)
    roots = parents == np.arange(len(parents))
    return values[roots], boxes[roots]


@functools.cache
def _scanners(itemsize: int) -> tuple[Kernel, Kernel]:
    mask_type = array_of(f"u{itemsize}", writable=True).copy(readonly=True)

    @compiled(mask_type, _INTEGERS.dtype, _FILLED, nogil=True)
    def count_runs(mask: Array, width: int, first: Array) -> None:
        for line in range(len(first) - 1):
            runs = np.int32(1)
            for n in range(line * width + 1, (line + 1) * width):
                runs = np.int32(runs + (mask[np.uint64(n)] != mask[np.uint64(n - 1)]))
            first[line + 1] = first[line] + runs

    @compiled(mask_type, _INTEGERS.dtype, _INTEGERS, _FILLED, nogil=True)
    def list_runs(mask: Array, width: int, first: Array, edges: Array) -> None:
        for line in range(len(first) - 1):
            n = edges[first[line]] = line * width
            for run in range(first[line] + 1, first[line + 1]):
                n += 1
                while n < (line + 1) * width - 1 and mask[np.uint64(n)] == mask[np.uint64(n - 1)]:
                    n += 1
                edges[run] = n

    return count_runs, list_runs


@helper
def _root(parents: Array, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@compiled(*[_INTEGERS] * 4, _FILLED, array_of(np.int64, 3, writable=True), nogil=True)
def _join(shape: Array, first: Array, edges: Array, values: Array, parents: Array, boxes: Array) -> None:
    """Union-find, in which a region's root is its first run. The root's box grows to hold the others'."""
    width = shape[-1]
    for line in range(len(first) - 1):
        for run in range(first[line], first[line + 1]):
            boxes[run, 0, -1], boxes[run, 1, -1] = edges[run] - line * width, edges[run + 1] - line * width
        stride = 1
        for axis in range(len(shape) - 2, -1, -1):
            position = line // stride % shape[axis]
            for run in range(first[line], first[line + 1]):
                boxes[run, 0, axis], boxes[run, 1, axis] = position, position + 1
            # Both lines are covered by runs, so advancing the one that ends first visits each pair that touches.
            run, other = first[line], first[line - stride] if position else 0
            while position and run < first[line + 1]:
                if values[run] == values[other]:
                    one, two = _root(parents, run), _root(parents, other)
                    parents[max(one, two)] = min(one, two)
                end, other_end = boxes[run, 1, -1], boxes[other, 1, -1]
                run, other = run + (end <= other_end), other + (other_end <= end)
            stride *= shape[axis]
    for run in range(len(parents)):
        root = _root(parents, run)
        for axis in range(len(shape)):
            boxes[root, 0, axis] = min(boxes[root, 0, axis], boxes[run, 0, axis])
            boxes[root, 1, axis] = max(boxes[root, 1, axis], boxes[run, 1, axis])
