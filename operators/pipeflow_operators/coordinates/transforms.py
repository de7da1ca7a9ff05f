"""Affine matrices for `warp_affine` and `coord_transform`. They are small, and so are made on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Numbers, Operator, PerSample, Ragged, Spec, emit, operator
from pipeflow.types import Array
from pipeflow_operators.coordinates import affine
from pipeflow_operators.coordinates.per_frame import by_frame, flattened, frame_counts, is_per_frame

_CORNERS = ("from_start", "from_end", "to_start", "to_end")


@dataclass(frozen=True)
class Transform(Operator):
    """Applies the inputs, and then the map that `make` gives for the arguments."""

    make: Callable[..., Array] | None
    reverse: bool
    per_frame: bool
    ndim: int | None  # that single values are repeated to; by default the inputs'
    ragged_arguments: ClassVar = ("angle", "angles", "axis", "center", "offset", "scale", "shear", *_CORNERS)

    def infer(self, *inputs: Spec) -> Spec:
        for spec in inputs:
            if spec.ndim != 2 + spec.layout.startswith("F"):
                raise ValueError(f"an input must be a matrix, or one for each frame, not {spec}")
        return Spec(np.dtype(np.float32), 2 + self.per_frame, "F" * self.per_frame + "**")

    def run_cpu(self, ctx: Context, *inputs: Ragged, **arguments: Ragged) -> Ragged:
        given = [("an input", batch, is_per_frame(node)) for batch, node in zip(inputs, ctx.node.inputs, strict=True)]
        given += [(name, batch, is_per_frame(ctx.node.arguments[name])) for name, batch in arguments.items()]
        counts = frame_counts(ctx, [batch for _, batch, per_frame in given if per_frame])
        values = [by_frame(ctx, batch, per_frame, counts) for _, batch, per_frame in given]
        maps = self.combined(values[: len(inputs)], dict(zip(arguments, values[len(inputs) :], strict=True)))
        bad = np.bincount(np.arange(ctx.size).repeat(counts), ~np.isfinite(maps).all(axis=(1, 2)), ctx.size)
        ctx.require(bad == 0, lambda i: _complaint({name: batch[i] for name, batch, _ in given}))
        shapes = np.column_stack([counts, np.tile(maps.shape[1:], (ctx.size, 1))])
        return Ragged.packed(maps.ravel(), shapes if self.per_frame else shapes[:, 1:].copy())

    def combined(self, inputs: list[Array], arguments: dict[str, Array]) -> Array:
        for matrices in inputs:
            if matrices.shape[2] != matrices.shape[1] + 1:
                raise ValueError(f"an affine matrix has the shape (n, n + 1), not {matrices.shape[1:]}")
        rows = {name: flattened(values) for name, values in arguments.items()}
        if repeatable := rows.keys() & {"scale", *_CORNERS}:
            ndim = self.ndim or (inputs[0].shape[1] if inputs else max(row.shape[1] for row in rows.values()))
            for name in sorted(repeatable):
                if rows[name].shape[1] not in (1, ndim):
                    raise ValueError(f"{name} takes 1 or {ndim} values, not {rows[name].shape[1]}")
                rows[name] = np.broadcast_to(rows[name], (len(rows[name]), ndim))
        with np.errstate(all="ignore"):
            maps = inputs if self.make is None else [*inputs, self.make(**rows)]
            return affine.chained(*(maps[::-1] if self.reverse else maps)).astype(np.float32)


@operator(name="transforms.combine")
def combine(
    *matrices: DataNode, reverse_order: bool = False, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Make one affine matrix that does what several do in turn.

    Every `transforms` operator gives float32 of shape (n, n + 1) for points (x, y) or (x, y, z). With a `per_frame`
    input or argument, it gives one for each frame.

    >>> fn.transforms.combine(fn.transforms.rotation(angle=30.0), fn.transforms.translation(offset=(4, 1)))

    Args:
        reverse_order: Apply the last one first.
    """
    if len(matrices) < 2:
        raise ValueError("it takes at least two matrices")
    primitive = Transform(None, reverse_order, any(map(is_per_frame, matrices)), None)
    return emit(primitive, *matrices, device=device, name=name)


@operator(name="transforms.translation")
def translation(
    matrix: DataNode | None = None,
    /,
    *,
    offset: PerSample[Numbers],
    reverse_order: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make the affine matrix of a shift. See `transforms.combine` for its form.

    >>> fn.transforms.translation(offset=(3, -2))

    Args:
        matrix: A transform to apply before this one.
        offset: What is added to each point.
        reverse_order: Apply `matrix` after this one instead.
    """
    return _emit(affine.translation, matrix, reverse_order, device, name, offset=offset)


@operator(name="transforms.scale")
def scale(
    matrix: DataNode | None = None,
    /,
    *,
    scale: PerSample[Numbers],
    center: PerSample[Numbers] | None = None,
    ndim: int | None = None,
    reverse_order: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make the affine matrix of a scaling. See `transforms.translation` for the other arguments.

    >>> fn.transforms.scale(scale=(2, 0.5), center=(8, 8))

    Args:
        scale: The factor along each axis, or one for all.
        center: The point that stays where it is. By default the origin.
        ndim: The number of axes, where no other argument shows it.
    """
    if ndim is not None and (not isinstance(ndim, int | np.integer) or ndim < 1):
        raise ValueError(f"ndim must be an integer of at least 1, not {ndim!r}")
    return _emit(affine.scale, matrix, reverse_order, device, name, ndim, scale=scale, center=center)


@operator(name="transforms.rotation")
def rotation(
    matrix: DataNode | None = None,
    /,
    *,
    angle: PerSample[float],
    axis: PerSample[Numbers] | None = None,
    center: PerSample[Numbers] | None = None,
    reverse_order: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make the affine matrix of a rotation. See `transforms.translation` for the other arguments.

    >>> fn.transforms.rotation(angle=25.0, axis=(1, 2, 0), center=(4, 4, 1))

    Args:
        angle: Degrees from x towards y, which is clockwise in an image.
        axis: For three dimensions, the direction to turn about, by the right-hand rule. Any length but 0.
        center: The point that stays where it is. By default the origin.
    """
    return _emit(affine.rotation, matrix, reverse_order, device, name, angle=angle, axis=axis, center=center)


@operator(name="transforms.shear")
def shear(
    matrix: DataNode | None = None,
    /,
    *,
    shear: PerSample[Numbers] | None = None,
    angles: PerSample[Numbers] | None = None,
    center: PerSample[Numbers] | None = None,
    reverse_order: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make the affine matrix of a shear. See `transforms.translation` for the other arguments.

    >>> fn.transforms.shear(angles=(10, -5), center=(8, 8))

    Args:
        shear: The entries off the diagonal, row by row: (xy, yx), or (xy, xz, yx, yz, zx, zy). xy is how far x moves
            for each step in y.
        angles: The same as angles, in degrees between -90 and 90, instead.
        center: The point that stays where it is. By default the origin.
    """
    if (shear is None) == (angles is None):
        raise ValueError("give either shear or angles")
    return _emit(affine.shear, matrix, reverse_order, device, name, shear=shear, angles=angles, center=center)


@operator(name="transforms.crop")
def crop(
    matrix: DataNode | None = None,
    /,
    *,
    from_start: PerSample[Numbers] = 0.0,
    from_end: PerSample[Numbers] = 1.0,
    to_start: PerSample[Numbers] = 0.0,
    to_end: PerSample[Numbers] = 1.0,
    absolute: bool = False,
    reverse_order: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make the affine matrix that takes one box onto another. See `transforms.translation` for the other arguments.

    >>> fn.transforms.crop(from_start=(2, 3), from_end=(10, 7), to_end=(224, 224))

    Args:
        from_start: A corner, which goes to `to_start`. A single value stands for all axes.
        from_end: The opposite corner, which goes to `to_end`.
        absolute: Put each start before its end first, so that nothing is mirrored.
    """
    corners = dict(zip(_CORNERS, (from_start, from_end, to_start, to_end), strict=True))
    return _emit(partial(_box_onto_box, absolute), matrix, reverse_order, device, name, None, **corners)


def _box_onto_box(absolute: bool, from_start: Array, from_end: Array, to_start: Array, to_end: Array) -> Array:
    if absolute:
        (from_start, from_end), (to_start, to_end) = np.sort([[from_start, from_end], [to_start, to_end]], axis=1)
    gain = (to_end - to_start) / (from_end - from_start)
    return affine.stretch(gain, to_start - gain * from_start)


def _emit(
    make: Callable[..., Array],
    matrix: DataNode | None,
    reverse: bool,
    device: DeviceName | None,
    name: str | None,
    ndim: int | None = None,
    **arguments: Any,
) -> DataNode:
    inputs = () if matrix is None else (matrix,)
    primitive = Transform(make, reverse, any(map(is_per_frame, (matrix, *arguments.values()))), ndim)
    output = emit(primitive, *inputs, device=device, name=name, **arguments)
    constants = {key: value for key, value in output.node.arguments.items() if not isinstance(value, DataNode)}
    if len(constants) == len(output.node.arguments):
        trial = primitive.combined([], {key: value[None].astype(np.float64) for key, value in constants.items()})
        if not np.isfinite(trial).all():
            raise ValueError(_complaint(constants))
    return output


def _complaint(values: dict[str, Array]) -> str:
    return "no finite matrix comes of " + ", ".join(f"{name}={value.tolist()}" for name, value in values.items())
