"""A window given by its corners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.families.image import Geometry, Window
from pipeflow.graph.node import DataNode
from pipeflow.graph.operator import Argument, between
from pipeflow.graph.trace import emit
from pipeflow.kernels.tables import saturated
from pipeflow.runtime.context import Context
from pipeflow.types import Array

_STARTS, _ENDS = ("start", "rel_start"), ("end", "rel_end", "shape", "rel_shape")


@dataclass(frozen=True)
class Slice(Geometry):
    axes: tuple[int, ...]
    positional: bool
    rules: ClassVar[dict[str, Argument]] = dict.fromkeys(_STARTS + _ENDS, between(-(2**31), 2**31, width=None))

    def plan(self, ctx: Context, sizes: Array, **bounds: Array) -> Window:
        extents = sizes[:, self.axes]
        for name, values in bounds.items():
            _check_count(name, values.shape[1], self.axes)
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
        start, end = sizes * 0, sizes.copy()
        start[:, self.axes], end[:, self.axes] = (saturated(np, value, sizes.dtype) for value in (first, last))
        return Window(start, end - start)


def slice_image(
    images: DataNode,
    named: dict[str, Any],
    positional: dict[str, tuple[Any, bool]],
    axes: int | Sequence[int] | None,
    axis_names: str | None,
    name: str | None,
) -> DataNode:
    """Slice HWC images. `positional` holds bounds that are fractions if they are floats and their flag is set."""
    bounds = {key: value for key, value in named.items() if value is not None}
    if by_position := any(value is not None for value, _ in positional.values()):
        if bounds or any(value is None for value, _ in positional.values()):
            raise ValueError("give both positional inputs, anchor and shape, or named bounds, but not a mixture")
        for key, (value, normalized) in positional.items():
            dtype = value.spec.dtype if isinstance(value, DataNode) else np.asarray(value).dtype
            bounds[f"rel_{key}" if normalized and dtype.kind == "f" else key] = value
    for alternatives in (_STARTS, _ENDS):
        if len(bounds.keys() & alternatives) > 1:
            raise ValueError(f"give at most one of {', '.join(alternatives)}")
    if axis_names or axes is None:
        chosen = tuple("HWC".find(axis) for axis in axis_names or "WH")
    else:
        chosen = tuple(axis + 3 if axis < 0 else axis for axis in np.atleast_1d(axes).tolist())
    if chosen not in ((0,), (1,), (0, 1), (1, 0)):
        raise ValueError(f"only the height and the width can be sliced, not {axis_names or axes!r}")
    for key, value in bounds.items():
        if not isinstance(value, DataNode):
            _check_count(key, np.size(value), chosen)
    return emit(Slice(chosen, by_position), images, name=name, **bounds)


def _check_count(name: str, count: int, axes: tuple[int, ...]) -> None:
    if count != len(axes):
        raise ValueError(f"{name} has {count} values for {len(axes)} axes")
