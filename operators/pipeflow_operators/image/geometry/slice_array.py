"""A window of an array of any rank."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    CopyOperator,
    DataNode,
    DeviceName,
    Numbers,
    PerSample,
    Ragged,
    Strided,
    as_node,
    emit,
    operator,
    saturated,
)
from pipeflow.types import Array, DataType
from pipeflow_operators.image.geometry.slice import BOUND_RULES, Bounds, Slice, check_counts, parse_bounds
from pipeflow_operators.tensor.axes import Integers, chosen_axes, require_sensible, whole_rows
from pipeflow_operators.tensor.cast import cast
from pipeflow_operators.tensor.pad import extended, filled_window

_BORDERS = ("clamp", "wrap", "reflect_1001", "reflect_101")
_POLICIES = {name: name for name in ("error", "pad", "trim_to_shape", *_BORDERS)}
_POLICIES |= {"constant": "pad", "reflect": "reflect_1001"}


@dataclass(frozen=True)
class SliceArray(CopyOperator):
    bounds: Bounds
    rules: ClassVar[dict[str, Argument]] = BOUND_RULES

    def run_cpu(self, ctx: Context, batch: Ragged, axes: Array, **bounds: Array) -> Ragged:
        ndim, policy = batch.shapes.shape[1], self.bounds.policy
        axes = whole_rows(ctx, "axes", axes, axes[0].size)
        ctx.require((axes >= -ndim) & (axes < ndim), lambda i: f"axes is {axes[i]}, but the input has {ndim}")
        start, shapes = self.bounds.window(ctx, batch.shapes, axes, bounds)
        require_sensible(ctx, shapes)
        outside = (start < 0) | (start + shapes > batch.shapes)
        if policy != "pad":
            ctx.require(
                ~outside | ((batch.shapes > 0) & (policy in _BORDERS)),
                lambda i: f"a window of {shapes[i]} at {start[i]} does not fit in the shape {batch.shapes[i]}",
            )
        if not outside.any():
            return ctx.gather(Strided.of(batch).window(start, shapes))
        if policy == "pad":
            return filled_window(ctx, batch, start, shapes, self._fill(ctx, shapes))
        for axis in np.flatnonzero((outside | (shapes != batch.shapes)).any(axis=0)).tolist():
            batch = extended(ctx, batch, axis, start[:, axis], shapes[:, axis], policy)
        return batch

    def _fill(self, ctx: Context, shapes: Array) -> Strided:
        spec, strides = ctx.node.specs[0], np.zeros_like(shapes)
        values = saturated(np, np.array(self.bounds.fill_values), spec.dtype)
        if len(values) > 1:
            channels = shapes[:, spec.layout.index("C")]
            ctx.require(channels == len(values), lambda i: f"{len(values)} fill values for {channels[i]} channels")
            strides[:, spec.layout.index("C")] = 1
        return Strided(values, np.zeros(ctx.size, np.int64), shapes, strides)


@operator(name="slice", gpu=True, hints=["image_type"])
def slice_array(
    data: DataNode,
    anchor: PerSample[Numbers] | None = None,
    extent: PerSample[Numbers] | None = None,
    /,
    *,
    start: PerSample[Numbers] | None = None,
    rel_start: PerSample[Numbers] | None = None,
    end: PerSample[Numbers] | None = None,
    rel_end: PerSample[Numbers] | None = None,
    shape: PerSample[Numbers] | None = None,
    rel_shape: PerSample[Numbers] | None = None,
    axes: PerSample[Integers] | None = None,
    axis_names: str | None = None,
    normalized_anchor: bool = True,
    normalized_shape: bool = True,
    out_of_bounds_policy: str = "error",
    fill_values: Numbers = 0.0,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Cut a window out of arrays of any rank. One along an image's height and width moves into its decoder.

    >>> fn.slice(audio, start=-5, rel_end=0.5, axes=0, out_of_bounds_policy="reflect")
    >>> fn.slice(images, rel_start=(0.1, 0.2), shape=(30, 20), out_of_bounds_policy="pad", fill_values=(1, 2, 3))

    Args:
        anchor: The window's first corner. It and `extent` take the place of the named bounds.
        extent: The window's shape.
        start: The first index along each of the axes, by default 0. Each `rel_` form is in fractions of the extent.
        end: The index after the last, by default the extent.
        shape: The number of elements, instead of `end`.
        axes: The axes that the bounds are for. By default the width and the height, or 1 and 0 without a layout.
        normalized_anchor: Whether an `anchor` of floats is in fractions. Likewise `normalized_shape` for `extent`.
        out_of_bounds_policy: For a window that leaves the array: "error", "trim_to_shape", "pad" (or "constant"),
            "clamp", "wrap", "reflect_1001" (or "reflect"), which repeats the edge, or "reflect_101", which does not.
        fill_values: The padding, for all channels or for each.
        dtype: Cast the output to this type.
    """
    data = as_node(data)
    spec = data.spec
    if out_of_bounds_policy not in _POLICIES:
        raise ValueError(f"out_of_bounds_policy must be one of {tuple(_POLICIES)}, not {out_of_bounds_policy!r}")
    fill = tuple(np.array(fill_values, np.float64).ravel().tolist()) or (0.0,)
    if len(fill) > 1 and "C" not in spec.layout:
        raise ValueError(f"several fill_values need an axis C, which {spec} lacks")
    named = {"start": start, "rel_start": rel_start, "end": end, "rel_end": rel_end}
    positional = {"start": (anchor, normalized_anchor), "shape": (extent, normalized_shape)}
    given = parse_bounds(named | {"shape": shape, "rel_shape": rel_shape}, positional)
    bounds = Bounds(anchor is not None, _POLICIES[out_of_bounds_policy], fill)
    if axes is None and not axis_names:
        axes, axis_names = (None, "WH") if spec.layout else ((1, 0), None)
    letters = ""
    if not isinstance(axes, DataNode) or axis_names:
        axes = chosen_axes(spec, axes, axis_names) or tuple(range(spec.ndim))  # type: ignore[arg-type]
        letters = "".join(spec.layout[axis : axis + 1] for axis in axes)
        check_counts(given, len(axes))
    if spec.is_image and letters in ("H", "W", "HW", "WH") and bounds.policy not in _BORDERS:
        window = Slice(tuple(map("HW".index, letters)), bounds)
        data = data if dtype is None else cast(data, dtype=dtype, device=device)  # first, since the fill has that type
        return emit(window, data, device=device, name=name, **given)
    if dtype is not None and bounds.policy == "pad":
        data, dtype = cast(data, dtype=dtype, device=device), None
    result = emit(SliceArray(bounds), data, axes=axes, device=device, name=name, **given)
    return result if dtype is None else cast(result, dtype=dtype)
