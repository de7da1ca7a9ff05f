"""A window given by its corners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, Geometry, Window, between, emit, saturated
from pipeflow.types import Array

_STARTS, _ENDS = ("start", "rel_start"), ("end", "rel_end", "shape", "rel_shape")
BOUND_RULES = dict.fromkeys(_STARTS + _ENDS, between(-(2**31), 2**31, width=None))


@dataclass(frozen=True)
class Bounds:
    """How a window follows from the arguments."""

    positional: bool
    policy: str = "error"
    fill_values: tuple[float, ...] = (0.0,)

    def window(self, ctx: Context, shapes: Array, axes: Array, bounds: dict[str, Array]) -> tuple[Array, Array]:
        """The start and the shape along all axes. `axes` is `[N, count]`, or one row for all."""
        check_counts({name: values[0] for name, values in bounds.items()}, axes.shape[1])
        chosen = np.arange(len(shapes))[:, None], axes
        extents = shapes[chosen]
        # DALI's fractions are float32, and so are the corners that named ones give. That decides near ties.
        pixels = {
            name.removeprefix("rel_"): v.astype(np.float32) * extents if name.startswith("rel_") else v
            for name, v in bounds.items()
        }
        first = pixels.get("start", extents * 0.0)
        last = first + pixels["shape"] if "shape" in pixels else pixels.get("end", extents)
        if not self.positional:
            first = first.astype(np.float32) if "rel_start" in bounds else first
            last = last.astype(np.float32) if "rel_end" in bounds else last
        start, end = shapes * 0, shapes.copy()
        start[chosen], end[chosen] = (saturated(np, value, shapes.dtype) for value in (first, last))
        if self.policy == "trim_to_shape":
            ctx.require(end >= start, lambda i: f"the window ends at {end[i]}, before its start {start[i]}")
            start, end = start.clip(0, shapes), end.clip(0, shapes)
        return start, end - start


@dataclass(frozen=True)
class Slice(Geometry):
    axes: tuple[int, ...]  # 0 is the height and 1 the width
    bounds: Bounds
    rules: ClassVar[dict[str, Argument]] = BOUND_RULES

    @property
    def fill(self) -> tuple[float, ...] | None:
        return self.bounds.fill_values if self.bounds.policy == "pad" else None

    def plan(self, ctx: Context, sizes: Array, **bounds: Array) -> Window:
        return Window(*self.bounds.window(ctx, sizes, np.array([self.axes]), bounds))


def parse_bounds(named: dict[str, Any], positional: dict[str, tuple[Any, bool]]) -> dict[str, Any]:
    """The bounds that are given. The `positional` ones are fractions if they are floats and their flag is set."""
    bounds = {key: value for key, value in named.items() if value is not None}
    if any(value is not None for value, _ in positional.values()):
        if bounds or any(value is None for value, _ in positional.values()):
            raise ValueError("give both positional inputs, anchor and shape, or named bounds, but not a mixture")
        for key, (value, normalized) in positional.items():
            dtype = value.spec.dtype if isinstance(value, DataNode) else np.asarray(value).dtype
            value = value.cpu() if isinstance(value, DataNode) else value
            bounds[f"rel_{key}" if normalized and dtype.kind == "f" else key] = value
    for alternatives in (_STARTS, _ENDS):
        if len(bounds.keys() & alternatives) > 1:
            raise ValueError(f"give at most one of {', '.join(alternatives)}")
    return bounds


def check_counts(bounds: dict[str, Any], axes: int) -> None:
    for name, value in bounds.items():
        if not isinstance(value, DataNode) and np.size(value) != axes:
            raise ValueError(f"{name} has {np.size(value)} values for {axes} axes")


def slice_image(
    images: DataNode,
    named: dict[str, Any],
    positional: dict[str, tuple[Any, bool]],
    axes: int | Sequence[int] | None,
    axis_names: str | None,
    name: str | None,
) -> DataNode:
    """Slice the height and width of HWC images."""
    bounds = parse_bounds(named, positional)
    if axis_names or axes is None:
        chosen = tuple("HWC".find(axis) for axis in axis_names or "WH")
    else:
        chosen = tuple(axis + 3 if axis < 0 else axis for axis in np.atleast_1d(axes).tolist())
    if chosen not in ((0,), (1,), (0, 1), (1, 0)):
        raise ValueError(f"only the height and the width can be sliced, not {axis_names or axes!r}")
    check_counts(bounds, len(chosen))
    return emit(Slice(chosen, Bounds(positional["start"][0] is not None)), images, name=name, **bounds)
