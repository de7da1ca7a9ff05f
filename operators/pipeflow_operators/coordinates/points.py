"""Affine maps of the vectors along a tensor's last axis."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    GridKernel,
    GridOperator,
    Node,
    Numbers,
    PerSample,
    Ragged,
    Row,
    Spec,
    emit,
    grid_kernel,
    operator,
    record,
    require_nodes,
    starts,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.coordinates import affine
from pipeflow_operators.coordinates.per_frame import by_frame, flattened, frame_counts, is_per_frame
from pipeflow_operators.tensor.cast import cast

_LIGHT = 1 << 14  # values in a sample; boxes and points should not queue behind another batch's images
# `width` vectors of n values, each through the m x (n + 1) matrix that starts at `matrix`.
_VECTORS = record(
    source=np.uint64, target=np.uint64, matrix=np.uint64, n=np.uint64, m=np.uint64, height=np.int64, width=np.int64
)


@grid_kernel(_VECTORS, np.float32, np.float32, np.float32, block=(1, 128))
def _map_vector(row: Row, y: int, x: int, source: Array, matrices: Array, target: Array) -> None:
    vector = row.source + np.uint64(x) * row.n
    for i in range(row.m):
        weights = row.matrix + i * (row.n + np.uint64(1))
        total = np.float32(0)
        for j in range(row.n):
            total += matrices[weights + j] * source[vector + j]
        target[row.target + np.uint64(x) * row.m + i] = total + matrices[weights + row.n]


@dataclass(frozen=True)
class VectorMap(GridOperator):
    """A member gives the matrices."""

    def infer(self, *inputs: Spec) -> Spec:
        if inputs[0].ndim == 0:
            raise ValueError("the input must hold vectors along its last axis, but is a scalar")
        return inputs[0]

    def kernels(self, node: Node) -> list[GridKernel]:
        return [_map_vector]

    def mapped(self, ctx: Context, vectors: Ragged, matrices: Array, frames: Array | None = None) -> Ragged:
        """There is one matrix for each sample, or for each of its `frames`."""
        m, n = matrices.shape[1], matrices.shape[2] - 1
        lengths = vectors.shapes[:, -1]
        ctx.require((lengths == n) | (vectors.sizes == 0), lambda i: f"a vector has {n} values, not {lengths[i]}")
        output = ctx.allocate(np.column_stack([vectors.shapes[:, :-1], np.where(lengths, m, 0)]), np.float32)
        frames = np.ones(ctx.size, np.int64) if frames is None else frames
        rows = np.zeros(len(matrices), _VECTORS)
        rows["width"] = (vectors.sizes // n // np.maximum(frames, 1)).repeat(frames)
        before = (np.arange(len(rows)) - starts(frames).repeat(frames)) * rows["width"]
        rows["source"] = vectors.offsets.repeat(frames) + before * n
        rows["target"] = output.offsets.repeat(frames) + before * m
        rows["matrix"], rows["n"], rows["m"], rows["height"] = np.arange(len(rows)) * m * (n + 1), n, m, 1
        light = bool(vectors.sizes.max() <= _LIGHT)
        _map_vector.run(ctx, rows, vectors.data, matrices.astype(np.float32).ravel(), output.data, light=light)
        return output


def as_float32(values: DataNode) -> DataNode:
    require_nodes(values)
    return values if values.spec.dtype == np.float32 else cast(values, dtype=types.FLOAT)


def _vector_length(vectors: Ragged) -> int:
    """The commonest one, so that it is the odd samples that fail."""
    lengths, counts = np.unique(vectors.shapes[:, -1], return_counts=True)
    return max(int(lengths[(counts * (lengths > 0)).argmax()]), 1)


@dataclass(frozen=True)
class CoordTransform(VectorMap):
    ragged_arguments: ClassVar = ("M", "T", "MT")

    def compute(self, ctx: Context, vectors: Ragged, **arguments: Ragged) -> Ragged:
        per_frame = {name: is_per_frame(ctx.node.arguments[name]) for name in arguments}
        framed = [arguments[name] for name in arguments if per_frame[name]]
        frames = frame_counts(ctx, [vectors, *framed] if framed else [])
        if framed:
            ctx.require(vectors.shapes[:, 0] == frames, lambda i: f"{frames[i]} matrices for another number of frames")
        given = {name: by_frame(ctx, batch, per_frame[name], frames) for name, batch in arguments.items()}
        return self.mapped(ctx, vectors, _block_matrices(frames.sum(), _vector_length(vectors), given), frames)


def _block_matrices(count: int, n: int, given: dict[str, Array]) -> Array:
    name = "MT" if "MT" in given else "M"
    values, columns = given.get(name, np.ones(count)), n + (name == "MT")
    size = flattened(values).shape[1]
    if size == 1:
        matrices = values.reshape(count, 1, 1) * np.eye(n, columns)
    elif size % columns or (values.ndim > 2 and values.shape[2:] != (columns,)):
        raise ValueError(f"{name} must have {columns} columns for vectors of {n} values, but is {values.shape[1:]}")
    else:
        matrices = values.reshape(count, size // columns, columns)
    if name == "MT":
        return matrices
    offsets = flattened(given.get("T", np.zeros(count)))[..., None]
    if offsets.shape[1] not in (1, matrices.shape[1]):
        raise ValueError(f"T takes 1 or {matrices.shape[1]} values, not {offsets.shape[1]}")
    return np.concatenate([matrices, np.broadcast_to(offsets, (*matrices.shape[:2], 1))], axis=2)


@dataclass(frozen=True)
class CoordFlip(VectorMap):
    axes: str
    rules: ClassVar = {f"{kind}_{axis}": Argument() for kind in ("flip", "center") for axis in "xyz"}

    def compute(self, ctx: Context, points: Ragged, **arguments: Array) -> Ragged:
        axes = self.axes or "xyz"[: _vector_length(points)]
        flips, centers = (np.stack([arguments[f"{kind}_{a}"] for a in axes], axis=1) for kind in ("flip", "center"))
        return self.mapped(ctx, points, affine.scale(np.where(flips, -1.0, 1.0), centers))


@operator(gpu=True)
def coord_transform(
    vectors: DataNode,
    /,
    *,
    M: PerSample[Numbers] | None = None,
    T: PerSample[Numbers] | None = None,
    MT: PerSample[Numbers] | None = None,
    dtype: DataType = types.FLOAT,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Turn each vector v along the last axis, a point or a colour, into `M @ v + T`. The arithmetic is in float32.

    >>> fn.coord_transform(points, MT=fn.transforms.rotation(angle=30.0, center=(0.5, 0.5)))
    >>> fn.coord_transform(images, M=(0.3, 0.6, 0.1), T=5.25)

    Args:
        M: A matrix with a column for each value of a vector, or its rows end to end. One number scales.
        T: One value for each row of `M`, or one for all.
        MT: `M` with `T` as a last column, instead, as the `transforms` operators give. All three may be `per_frame`.
        dtype: The output's type. Integers are rounded and clamped.
    """
    if MT is not None and (M is not None or T is not None):
        raise ValueError("give MT, or M and T, but not both")
    vectors = as_float32(vectors)
    if any(map(is_per_frame, (M, T, MT))) and not (is_per_frame(vectors) and vectors.spec.ndim > 1):
        raise ValueError(f"a per-frame argument needs an input whose layout starts with F, not {vectors.spec}")
    output = emit(CoordTransform(), vectors, M=M, T=T, MT=MT, device=device, name=name)
    return output if as_dtype(dtype) == np.float32 else cast(output, dtype=dtype)


@operator(gpu=True)
def coord_flip(
    points: DataNode,
    /,
    *,
    flip_x: PerSample[int] = 1,
    flip_y: PerSample[int] = 0,
    flip_z: PerSample[int] = 0,
    center_x: PerSample[float] = 0.5,
    center_y: PerSample[float] = 0.5,
    center_z: PerSample[float] = 0.5,
    layout: str = "",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Mirror points, whose coordinates lie along the last axis. The output is float32.

    >>> fn.coord_flip(points, flip_x=0, flip_y=1, center_y=0.25)

    Args:
        flip_x: Turn x into `2 * center_x - x`, unless 0. Likewise for y and z.
        layout: The order of the coordinates, such as "yx". By default "x", "xy" or "xyz".
    """
    if len(set(layout) & set("xyz")) != len(layout):
        raise ValueError(f"layout must have each of x, y and z at most once, not {layout!r}")
    flips = {"flip_x": flip_x, "flip_y": flip_y, "flip_z": flip_z}
    centers = {"center_x": center_x, "center_y": center_y, "center_z": center_z}
    return emit(CoordFlip(layout), as_float32(points), device=device, name=name, **flips, **centers)
