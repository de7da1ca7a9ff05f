"""The primitives that resize images, and any other axes by viewing them as images."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Filter,
    Geometry,
    Operator,
    Ragged,
    Resampling,
    Spec,
    add_node,
    emit,
)
from pipeflow.types import Array
from pipeflow_operators.image.geometry.sizing import Sizing, filters

RESAMPLING_HINTS = ("minibatch_size", "temp_buffer_hint")

_INTEGERS = np.dtype(np.int64)


@dataclass(frozen=True)
class Resample(Geometry):
    """What all resizing operators share."""

    antialias: bool
    dtype: np.dtype[Any] | None

    @property
    def resamples(self) -> bool:
        return True

    def infer(self, *inputs: Spec) -> Spec:
        return super().infer(*inputs).computed(self.dtype)

    def resampling(self, size: Array, start: Array, end: Array, min_filter: Array, mag_filter: Array) -> Resampling:
        return Resampling(size, start, end, filters(size, start, end, min_filter, mag_filter), self.antialias)


@dataclass(frozen=True)
class Resize(Resample):
    sizing: Sizing

    @property
    def rules(self) -> dict[str, Argument]:  # type: ignore[override]
        return self.sizing.rules

    def plan(self, ctx: Context, sizes: Array, min_filter: Array, mag_filter: Array, **given: Array) -> Resampling:
        return self.resampling(*self.sizing.plan(ctx, sizes, given), min_filter, mag_filter)


class _View(NamedTuple):
    """A tensor as FHWC."""

    cuts: tuple[int, int, int]  # the axes at which H, W and C begin
    height: int | None  # the axis that is resized as H, if any
    width: int | None


def resize_axes(
    data: DataNode, axes: tuple[int, ...], resize: Resize, device: DeviceName | None, name: str | None, **arguments: Any
) -> DataNode:
    """Resize any axes: the innermost two together if they are an image's, and then the others one by one."""
    ndim, last = data.spec.ndim, max(axes)
    passes = [_View((axis, axis + 1, ndim), axis, None) for axis in sorted(axes, reverse=True)]
    if last >= ndim - 1 - (data.spec.layout[-1:] in "C"):  # only channels follow it
        if last - 1 in axes:
            passes[:2] = [_View((last - 1, last, last + 1), last - 1, last)]
        else:
            passes[0] = _View((0, last, last + 1), None, last)
    spec, dtype = data.spec, data.spec.dtype if resize.dtype is None else resize.dtype
    shape, *plans = add_node(_PlanPasses(resize.sizing, axes, tuple(passes)), (data,), "cpu", **arguments)
    for n, (as_images, plan) in enumerate(zip(plans[::2], plans[1::2], strict=True), 1):
        images = emit(_Regroup(4, "FHWC"), data, shape=as_images, device=device)
        data = emit(_Pass(resize.antialias, dtype if n == len(passes) else np.dtype(np.float32)), images, plan=plan)
    return emit(_Regroup(spec.ndim, spec.layout), data, shape=shape, name=name)


@dataclass(frozen=True)
class _PlanPasses(Operator):
    """Gives the final shape, and for each pass its input's shape as FHWC and a plan for `_Pass`."""

    sizing: Sizing
    axes: tuple[int, ...]
    passes: tuple[_View, ...]

    @property
    def rules(self) -> dict[str, Argument]:  # type: ignore[override]
        return self.sizing.rules

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return Spec(_INTEGERS, 1), *(Spec(_INTEGERS, 1), Spec(np.dtype(np.float64), 2)) * len(self.passes)

    def run_cpu(
        self, ctx: Context, batch: Ragged, min_filter: Array, mag_filter: Array, **given: Array
    ) -> tuple[Ragged, ...]:
        shapes, outputs = batch.shapes.copy(), []
        ctx.require(shapes > 0, lambda i: f"cannot resize a tensor of shape {shapes[i].tolist()}")
        region = self.sizing.plan(ctx, shapes[:, self.axes], given)
        plans = dict(zip(self.axes, np.stack([*region, filters(*region, min_filter, mag_filter)]).T, strict=True))
        for view in self.passes:
            as_images = np.stack([part.prod(axis=1) for part in np.split(shapes, view.cuts, axis=1)], axis=1)
            plan = []
            for axis, extent in ((view.height, as_images[:, 1]), (view.width, as_images[:, 2])):
                if axis is None:
                    plan.append(extent[:, None] * np.array([1, 0, 1, 0]) + [0, 0, 0, Filter.NEAREST])
                else:
                    plan.append(plans[axis])
                    shapes[:, axis] = plans[axis][:, 0]
            outputs += [as_images, np.stack(plan, axis=2).astype(np.float64)]
        return tuple(map(Ragged.dense, (shapes, *outputs)))


@dataclass(frozen=True)
class _Pass(Resample):
    def plan(self, ctx: Context, sizes: Array, plan: Array) -> Resampling:
        size, start, end, kinds = np.moveaxis(plan, 1, 0)
        return Resampling(size.astype(np.int64), start, end, kinds.astype(np.int64), self.antialias)


@dataclass(frozen=True)
class _Regroup(Operator):
    ndim: int
    layout: str

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].dtype, self.ndim, self.layout)

    def run_cpu(self, ctx: Context, batch: Ragged, shape: Array) -> Ragged:
        return Ragged(batch.data, shape, batch.offsets)

    run_gpu = run_cpu
