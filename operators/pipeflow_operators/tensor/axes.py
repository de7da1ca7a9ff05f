"""The axes and shapes that the tensor operators are given."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import Context, DataNode, Spec
from pipeflow.types import Array

Integers: TypeAlias = int | Sequence[int]

MAX_ELEMENTS = 1 << 33  # per sample; beyond it a shape is surely a mistake


def integers(name: str, values: Any) -> tuple[int, ...]:
    array = np.array(values)
    if array.size and (array.dtype.kind not in "iu" or array.ndim > 1):
        raise TypeError(f"{name} must be constant integers, not {values!r}")
    return tuple(array.ravel().tolist())


def numbered(axes: Integers, ndim: int, name: str = "axes") -> tuple[int, ...]:
    """Different axes, counted from the front."""
    given = integers(name, axes)
    if not all(-ndim <= axis < ndim for axis in given) or len({axis % ndim for axis in given}) < len(given):
        raise ValueError(f"{name} cannot be {axes}: there are {ndim} axes, and none may be given twice")
    return tuple(axis % ndim for axis in given)


def chosen_axes(spec: Spec, axes: Integers | None, axis_names: str | None) -> tuple[int, ...]:
    """The axes that are given by number or by letter, or else all."""
    if not axis_names:
        return tuple(range(spec.ndim)) if axes is None else numbered(axes, spec.ndim)
    if axes is not None:
        raise ValueError("give the axes by number or by name, but not both")
    if missing := [axis for axis in axis_names if axis not in spec.layout]:
        raise ValueError(f"axis_names has {missing[0]!r}, which is not in the input's layout {spec.layout!r}")
    return numbered([spec.layout.index(axis) for axis in axis_names], spec.ndim, "axis_names")


def without(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def checked_layout(layout: str, ndim: int) -> str:
    if not isinstance(layout, str) or len(layout) not in (0, ndim):
        raise ValueError(f"the layout {layout!r} does not fit {ndim} axes")
    return layout


def length_of(name: str, shape: Any, layout: str | None) -> int:
    """How many values a shape has. The rank of every node is fixed while tracing."""
    if not isinstance(shape, DataNode):
        return int(np.size(shape))
    if (known := shape.known_shape) is not None:
        return math.prod(known)
    if not layout:
        raise ValueError(f"the length of {name} is not known while tracing. Give a layout, or fn.reshape it to [ndim]")
    return len(layout)


def whole_rows(ctx: Context, name: str, values: Array, count: int) -> Array:
    """An argument as `[N, count]` of int64."""
    rows = values.reshape(ctx.size, values[0].size)
    ctx.require(np.full(ctx.size, rows.shape[1] == count), lambda i: f"{name} has {rows.shape[1]} values, not {count}")
    if rows.dtype.kind == "f":
        ctx.require((abs(rows) < 2.0**62) & (rows == np.trunc(rows)), lambda i: f"{name} must be whole, not {rows[i]}")
    return rows.astype(np.int64)


def require_sensible(ctx: Context, shapes: Array) -> None:
    sizes = np.maximum(shapes, 1).prod(axis=1, dtype=np.float64)
    ok = (shapes >= 0).all(axis=1) & (sizes <= MAX_ELEMENTS)
    ctx.require(ok, lambda i: f"cannot make an array of shape {tuple(shapes[i].tolist())}")
