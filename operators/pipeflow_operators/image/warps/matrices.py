"""Batches of matrices on (x, y) or (x, y, z). Sizes are the other way round, as shapes are."""

import numpy as np

from pipeflow.custom import Context
from pipeflow.types import Array


def square(values: Array, rows: int, columns: int) -> Array:
    """Homogeneous matrices from their first rows, given as `[N, rows * columns]`."""
    if values.shape[1] != rows * columns:
        raise ValueError(f"matrix takes {rows}x{columns} values, not {values.shape[1]}")
    matrices = np.tile(np.eye(columns), (len(values), 1, 1))
    matrices[:, :rows] = values.reshape(-1, rows, columns)
    return matrices


def backward(ctx: Context, matrices: Array, inverse: bool) -> Array:
    """From the output to the input, which `inverse` ones already lead."""
    if inverse:
        return matrices
    ctx.require(np.linalg.det(matrices) != 0, lambda i: f"the matrix {matrices[i].tolist()} has no inverse")
    return np.linalg.inv(matrices)


def by_index(matrices: Array, offset: float) -> Array:
    """The same maps on pixel indices, if they take the first pixel's centre to be at `offset`."""
    there, back = np.eye(matrices.shape[1]), np.eye(matrices.shape[1])
    there[:-1, -1], back[:-1, -1] = offset, -offset
    return np.asarray(back @ matrices @ there)


def rotation(degrees: Array, axes: Array) -> Array:
    """`[N, 3, 3]`, by Rodrigues' formula. Right angles come out exact."""
    axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    cos, sin = (np.round(f(np.radians(degrees % 360)), 12)[:, None, None] for f in (np.cos, np.sin))
    crossing = np.cross(np.eye(3), axes[:, None])
    return np.asarray(cos * np.eye(3) + sin * crossing + (1 - cos) * axes[:, :, None] * axes[:, None])


def canvas(turn: Array, sizes: Array) -> Array:
    """The size that holds turned inputs. An extent has the parity of the input's along it, so centres stay sharp."""
    reach, extents = abs(turn), sizes[:, ::-1]  # [N, input axis, output axis]
    needed = np.ceil((reach * extents[:, :, None]).sum(axis=1) - 0.01).astype(np.int64)
    along = np.take_along_axis(extents, (reach + 1e-9 * np.eye(turn.shape[1])).argmax(axis=1), axis=1)
    return np.asarray(needed + (needed - along) % 2)[:, ::-1]


def centred(turn: Array, input_sizes: Array, output_sizes: Array) -> Array:
    """Homogeneous matrices that turn about the output's centre, and take it to the input's."""
    shift = (input_sizes[:, ::-1, None] - turn @ output_sizes[:, ::-1, None]) / 2
    axes = turn.shape[1]
    return square(np.concatenate([turn, shift], axis=2).reshape(len(turn), -1), axes, axes + 1)
