"""Multiplying one axis by a matrix whose rows are mostly short runs of weights."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from pipeflow.custom import Context, GridKernel, Node, Ragged, Row, address, grid_kernel, helper, record
from pipeflow.custom.kernels import Task, array_at, private_copy, task
from pipeflow.native.vector import LANES, load, store, zeros
from pipeflow.types import Array
from pipeflow_operators.audio.common import FLOAT, TwoForms, joined, table

# A row of the matrix is zero except for `count` weights from column `first` on.
_BAND = record(first=np.int32, count=np.int32, weights=np.int32)
_BAND_TYPE = numba.from_dtype(_BAND)
# The input is [outer, size, inner] and the output [outer, height, inner]; `width` is outer * inner. The first four
# fields are offsets for the GPU, and addresses for the CPU.
_ROW = record(
    **dict.fromkeys(("source", "target", "bands", "weights", "size", "inner"), np.int64),
    height=np.int32,
    width=np.int32,
)


@helper
def _place(row: Row, column: int, size: int) -> int:
    """Where a line along the axis starts, if that has this size."""
    outer = np.int64(np.uint32(column) // np.uint32(row.inner))
    return int(column + outer * (size - 1) * row.inner)


@grid_kernel(_ROW, FLOAT, _BAND, FLOAT, FLOAT)
def _project_cell(row: Row, y: int, x: int, source: Array, bands: Array, weights: Array, target: Array) -> None:
    band, total = bands[np.uint64(row.bands + y)], np.float32(0)
    at = row.source + _place(row, x, row.size) + band.first * row.inner
    for n in range(band.count):
        total += source[np.uint64(at + n * row.inner)] * weights[np.uint64(row.weights + band.weights + n)]
    target[np.uint64(row.target + _place(row, x, row.height) + y * row.inner)] = total


@helper
def _weighted(source: Array, at: int, stride: int, band: Row, weights: Array) -> Any:
    total = zeros()
    for n in range(band.count):
        total = total + load(source, at + (band.first + n) * stride) * weights[np.uint64(band.weights + n)]
    return total


@task(_ROW)
def _project(job: Row, scratch: int) -> bool:
    row = private_copy(job)
    source = array_at(row.source, row.width * row.size, np.float32)
    target = array_at(row.target, row.width * row.height, np.float32)
    bands = array_at(row.bands, row.height, _BAND_TYPE)
    weights = array_at(row.weights, bands[-1].weights + bands[-1].count, np.float32)
    if row.inner >= LANES:
        for outer in range(row.width // row.inner):
            for y in range(row.height):
                for x in range(0, row.inner, LANES):
                    x = min(x, row.inner - LANES)  # the last vector overlaps the one before it
                    total = _weighted(source, outer * row.size * row.inner + x, row.inner, bands[y], weights)
                    store(target, (outer * row.height + y) * row.inner + x, total)
        return True
    lines = array_at(scratch, row.size * LANES, np.float32)
    totals = array_at(scratch + 4 * row.size * LANES, row.height * LANES, np.float32)
    for x in range(0, row.width, LANES):  # too few lines lie side by side, so they are transposed into lanes
        for lane in range(LANES):
            at = _place(row, min(x + lane, row.width - 1), row.size)
            for n in range(row.size):
                lines[np.uint64(n * LANES + lane)] = source[np.uint64(at + n * row.inner)]
        for y in range(row.height):
            store(totals, y * LANES, _weighted(lines, 0, LANES, bands[y], weights))
        for lane in range(min(LANES, row.width - x)):
            at = _place(row, x + lane, row.height)
            for y in range(row.height):
                target[np.uint64(at + y * row.inner)] = totals[np.uint64(y * LANES + lane)]
    return True


@dataclass(frozen=True)
class Projection(TwoForms):
    axis: int

    cpu_task = _project

    def matrix(self, size: int) -> Array:
        """`[outputs, size]`, for an axis of at least 2 values."""
        raise NotImplementedError

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_project_cell]

    def compute(self, ctx: Context, batch: Ragged) -> Ragged:
        sizes = batch.shapes[:, self.axis]
        ctx.require(sizes >= 2, lambda i: f"axis {self.axis} must have at least 2 values, not {sizes[i]}")
        distinct, which = np.unique(sizes, return_inverse=True)
        each_bands, each_weights = zip(*(_banded(self, size) for size in distinct.tolist()), strict=True)
        (bands, first_band), (weights, first_weight) = joined(each_bands), joined(each_weights)
        shapes = batch.shapes.copy()
        shapes[:, self.axis] = heights = np.array([len(part) for part in each_bands])[which]
        output = ctx.allocate(shapes, FLOAT)
        inner = shapes[:, self.axis + 1 :].prod(axis=1)
        rows = table(_ROW, ctx.size, size=sizes, inner=inner, height=heights, width=batch.sizes // sizes)
        if ctx.node.device == "gpu":
            rows["source"], rows["target"] = batch.offsets, output.offsets
            rows["bands"], rows["weights"] = first_band[which], first_weight[which]
            _project_cell.run(ctx, rows, batch.data, bands, weights, output.data)
        else:
            rows["source"], rows["target"] = batch.addresses, output.addresses
            rows["bands"] = address(bands) + first_band[which] * bands.itemsize
            rows["weights"] = address(weights) + first_weight[which] * weights.itemsize
            ctx.run(Task(_project, rows), scratch=4 * LANES * int((sizes + heights).max()))
        return output


@functools.lru_cache(64)
def _banded(projection: Projection, size: int) -> tuple[Array, Array]:
    matrix = projection.matrix(size).astype(FLOAT)
    runs = [np.trim_zeros(line) for line in matrix]
    weights, places = joined(runs)
    counts = [len(run) for run in runs]
    return table(_BAND, len(runs), first=(matrix != 0).argmax(axis=1), count=counts, weights=places), weights
