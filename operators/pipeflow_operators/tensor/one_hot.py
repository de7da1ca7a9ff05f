"""Class ids as vectors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import ArrayOperator, Context, DataNode, DeviceName, Ragged, Spec, emit, operator, saturated
from pipeflow.types import DataType, as_dtype


@dataclass(frozen=True)
class OneHot(ArrayOperator):
    classes: int
    axis: int
    axis_given: bool
    axis_name: str | None
    dtype: np.dtype[Any]
    on_value: float
    off_value: float

    def infer(self, *inputs: Spec) -> Spec:
        (ids,) = inputs
        if not -1 <= self.axis <= ids.ndim:
            raise ValueError(f"axis must be from -1 to {ids.ndim}, not {self.axis}")
        if self._takes_a_label(ids.ndim):
            ids = Spec(ids.dtype, 0)
        if self.axis_name is None:
            return Spec(self.dtype, ids.ndim + 1)
        if len(self.axis_name) != 1 or len(ids.layout) != ids.ndim:
            raise ValueError("axis_name must be one letter, and needs an input that has a layout")
        axis = self.axis % (ids.ndim + 1)
        return Spec(self.dtype, ids.ndim + 1, ids.layout[:axis] + self.axis_name + ids.layout[axis:])

    def compute(self, xp: Any, ctx: Context, ids: Ragged) -> Ragged:
        if self._takes_a_label(ids.shapes.shape[1]):
            counts = ids.shapes[:, 0]
            ctx.require(counts == 1, lambda i: f"expected one label, not {counts[i]}. For a list of ids, give axis=-1")
            ids = replace(ids, shapes=ids.shapes[:, :0])
        axis = self.axis % (ids.shapes.shape[1] + 1)
        output = ctx.allocate(np.insert(ids.shapes, axis, self.classes, axis=1), self.dtype)
        on, off = saturated(np, np.array([self.on_value, self.off_value], np.float64), self.dtype)
        # What follows the new axis; if all samples agree on that, the whole batch is one array operation.
        inner = ids.shapes[:, axis:].prod(axis=1)
        parts = [(ids.data, output.data, inner[0])]
        if (inner != inner[0]).any():
            parts = [(ids[i], output[i], inner[i]) for i in range(len(ids))]
        classes = xp.arange(self.classes)[:, None]
        for source, target, size in parts:
            if source.size:
                hit = source.reshape(-1, 1, int(size)).astype(np.int64) == classes
                target.reshape(hit.shape)[...] = xp.where(hit, on, off)
        return output

    def _takes_a_label(self, ndim: int) -> bool:
        """Without an axis, DALI treats a sample of one value as a scalar. Our ranks are fixed before shapes are."""
        return ndim == 1 and not self.axis_given


@operator(gpu=True)
def one_hot(
    ids: DataNode,
    /,
    *,
    num_classes: int,
    axis: int | None = None,
    axis_name: str | None = None,
    dtype: DataType = types.FLOAT,
    on_value: float = 1.0,
    off_value: float = 0.0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Add an axis that is `on_value` at each id and `off_value` elsewhere. An id out of range is off everywhere.

    >>> fn.one_hot(labels, num_classes=5, on_value=0.9, off_value=0.025)
    >>> fn.one_hot(images, num_classes=4, axis=0, dtype=types.UINT8)

    Args:
        num_classes: The new axis's length.
        axis: Its place in the output, by default the last. Without it, a 1-d input is one label, as readers give, and
            the output has the shape (num_classes,). For a list of ids, give -1.
        axis_name: Its letter in the layout. Without one, the output has no layout.
        dtype: The output's type.
    """
    if not isinstance(num_classes, int | np.integer) or num_classes < 1:
        raise ValueError(f"num_classes must be an integer of at least 1, not {num_classes!r}")
    place = -1 if axis is None else axis
    primitive = OneHot(
        num_classes, place, axis is not None, axis_name, as_dtype(dtype), float(on_value), float(off_value)
    )
    return emit(primitive, ids, device=device, name=name)
