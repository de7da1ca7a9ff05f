"""Affine warps of volumes. These mix slices, so they are no stack of images and have a kernel of their own."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.families.grid import GridKernel, GridOperator, grid_kernel
from pipeflow.families.image import computed, image_layout
from pipeflow.graph.node import Node, Spec
from pipeflow.graph.operator import Argument
from pipeflow.kernels.tables import converters, storage_type
from pipeflow.kernels.warp import Border, first_tap, folded, tap_weight
from pipeflow.native.jit import Row, record
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array
from pipeflow_operators.warps import matrices
from pipeflow_operators.warps.base import size_rule, whole_size

f32, u64 = np.float32, np.uint64

MAX_OUTPUT_VOXELS = 1 << 32

# The grid has one y for each slice of the output, and one x for each voxel in it.
_VOLUME = record(
    **dict.fromkeys(("source", "target"), np.int64),
    **dict.fromkeys(("height", "width", "row_length", "planes", "taps", "border"), np.int32),
    extents=(np.int32, 3),
    matrix=(f32, 12),
)


@dataclass(frozen=True, kw_only=True)
class WarpVolume(GridOperator):
    taps: int
    border: Border
    fill_values: tuple[float, ...]
    dtype: np.dtype[Any] | None

    def infer(self, *inputs: Spec) -> Spec:
        if image_layout(inputs[0]) not in ("DHWC", "DHW"):
            raise ValueError(f"volumes must be DHWC or DHW here, not {inputs[0].layout}")
        return computed(inputs[0], self.dtype)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_warper(node.inputs[0].spec.dtype, node.specs[0].dtype)]

    def plan(self, ctx: Context, sizes: Array, /, *unnamed: Any, **arguments: Any) -> tuple[Array, Array]:
        """The output's sizes, and the matrices from it to the input."""
        raise NotImplementedError

    def compute(self, ctx: Context, batch: Ragged, **arguments: Array) -> Ragged:
        sizes, channels, count = batch.shapes[:, :3], batch.shapes[:, 3:].prod(axis=1), len(self.fill_values)
        ctx.require(sizes > 0, lambda i: "the volume is empty")
        ctx.require((channels == count) | (count == 1), lambda i: f"{count} fill values for {channels[i]} channels")
        size, backward = self.plan(ctx, sizes, **arguments)
        fits = (size.prod(axis=1, dtype=float) <= MAX_OUTPUT_VOXELS) & (size[:, 1] * size[:, 2] < 2**31)
        ctx.require(fits, lambda i: f"cannot make a volume of {size[i].tolist()} voxels")
        output = ctx.allocate(np.hstack([size, batch.shapes[:, 3:]]), ctx.node.specs[0].dtype)
        rows = np.empty(ctx.size, _VOLUME)
        rows["source"], rows["target"], rows["extents"], rows["planes"] = batch.offsets, output.offsets, sizes, channels
        rows["height"], rows["width"], rows["row_length"] = size[:, 0], size[:, 1] * size[:, 2], size[:, 2]
        rows["taps"], rows["border"] = self.taps, self.border
        rows["matrix"] = matrices.by_index(backward, 0.5)[:, :3].reshape(-1, 12)
        fills = np.resize(self.fill_values, 4).astype(f32)
        _warper(batch.data.dtype, output.data.dtype).run(ctx, rows, fills, batch.data, output.data)
        return output


@dataclass(frozen=True)
class AffineVolume(WarpVolume):
    inverse: bool
    rules: ClassVar[dict[str, Argument]] = {"size": size_rule(3), "matrix": Argument(None)}

    def plan(self, ctx: Context, sizes: Array, matrix: Array, size: Array | None = None) -> tuple[Array, Array]:
        return whole_size(size, sizes), matrices.backward(ctx, matrices.square(matrix, 3, 4), self.inverse)


@dataclass(frozen=True)
class RotateVolume(WarpVolume):
    keep_size: bool
    rules: ClassVar[dict[str, Argument]] = {
        "size": size_rule(3),
        "angle": Argument(),
        "axis": Argument(3, lambda axis: np.isfinite(axis) & axis.any(axis=1, keepdims=True), "a direction"),
    }

    def plan(
        self, ctx: Context, sizes: Array, angle: Array, axis: Array, size: Array | None = None
    ) -> tuple[Array, Array]:
        turn = matrices.rotation(-angle, axis)
        size = whole_size(size, sizes if self.keep_size else matrices.canvas(turn, sizes))
        return size, matrices.centred(turn, sizes, size)


@functools.cache
def _warper(source_dtype: np.dtype[Any], target_dtype: np.dtype[Any]) -> GridKernel:
    load, convert = converters(source_dtype)[0], converters(target_dtype)[1]

    @grid_kernel(_VOLUME, f32, storage_type(source_dtype), storage_type(target_dtype), block=(1, 128))
    def warp(row: Row, layer: int, cell: int, fills: Array, source: Array, target: Array) -> None:
        line = np.int32(np.uint32(cell) // np.uint32(row.row_length))
        m, taps, x, y, z = row.matrix, row.taps, f32(cell - line * row.row_length), f32(line), f32(layer)
        left, across = first_tap(m[0] * x + m[1] * y + m[2] * z + m[3], taps)
        top, down = first_tap(m[4] * x + m[5] * y + m[6] * z + m[7], taps)
        front, inward = first_tap(m[8] * x + m[9] * y + m[10] * z + m[11], taps)
        depth, height, width = row.extents[0], row.extents[1], row.extents[2]
        for c in range(row.planes):
            total, fill = f32(0), fills[min(c, 3)]
            for i in range(taps):
                d = folded(front + i, depth, row.border)
                for j in range(taps):
                    h = folded(top + j, height, row.border)
                    weight = tap_weight(i, taps, inward) * tap_weight(j, taps, down)
                    for k in range(taps):
                        w = folded(left + k, width, row.border)
                        at = row.source + ((d * height + h) * width + w) * row.planes + c
                        value = fill if min(d, h, w) < 0 else load(source[u64(at)])
                        total += weight * tap_weight(k, taps, across) * value
            target[u64(row.target + (layer * row.width + cell) * row.planes + c)] = convert(total)

    return warp
