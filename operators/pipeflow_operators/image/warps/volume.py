"""Affine warps of volumes. These mix slices, so they are no stack of images and have a kernel of their own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Border,
    Context,
    GridKernel,
    GridOperator,
    Node,
    Ragged,
    Spec,
    image_layout,
    volume_warper,
)
from pipeflow.types import Array
from pipeflow_operators.image.warps import matrices
from pipeflow_operators.image.warps.base import size_rule, whole_size

MAX_OUTPUT_VOXELS = 1 << 32


@dataclass(frozen=True, kw_only=True)
class WarpVolume(GridOperator):
    taps: int
    border: Border
    fill_values: tuple[float, ...]
    dtype: np.dtype[Any] | None

    def infer(self, *inputs: Spec) -> Spec:
        if image_layout(inputs[0]) not in ("DHWC", "DHW"):
            raise ValueError(f"volumes must be DHWC or DHW here, not {inputs[0].layout}")
        return inputs[0].computed(self.dtype)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [volume_warper(node.inputs[0].spec.dtype, node.specs[0].dtype)]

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
        kernel = volume_warper(batch.data.dtype, output.data.dtype)
        rows = np.empty(ctx.size, kernel.row)
        rows["source"], rows["target"], rows["extents"], rows["planes"] = batch.offsets, output.offsets, sizes, channels
        rows["height"], rows["width"], rows["row_length"] = size[:, 0], size[:, 1] * size[:, 2], size[:, 2]
        rows["taps"], rows["border"] = self.taps, self.border
        rows["matrix"] = matrices.by_index(backward, 0.5)[:, :3].reshape(-1, 12)
        fills = np.resize(self.fill_values, 4).astype(np.float32)
        kernel.run(ctx, rows, fills, batch.data, output.data)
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
