"""Sums, means and extremes along axes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Extents,
    GridKernel,
    GridOperator,
    Node,
    Ragged,
    Spec,
    Strided,
    as_node,
    emit,
    operator,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.tensor.arithmetic import apply
from pipeflow_operators.tensor.axes import Integers, chosen_axes, without
from pipeflow_operators.tensor.cast import cast
from pipeflow_operators.tensor.folding import fold_kernel

_MOST_LANES = 2048  # partial results that stay in the CPU's first cache


@dataclass(frozen=True)
class Reduce(GridOperator):
    """A long reduction has two passes. The partial results keep a GPU busy, vectorise, and make float sums accurate."""

    kind: str
    dtype: np.dtype[Any]
    axes: tuple[int, ...]
    keep_dims: bool
    ddof: int | None = None  # the result is divided by the count less this
    across_batch: bool = False

    def infer(self, *inputs: Spec) -> Spec:
        spec = inputs[0] if self.keep_dims else Spec(self.dtype, inputs[0].ndim - len(self.axes))
        return Spec(self.dtype, spec.ndim, spec.layout or "".join(without(inputs[0].layout, self.axes)))

    def known_shape(self, node: Node, index: int) -> Extents:
        extents = [1 if axis in self.axes else extent for axis, extent in enumerate(node.inputs[0].extents)]
        return without(extents, () if self.keep_dims else self.axes)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        again = self.kind if self.kind in ("min", "max") else "sum"
        return fold_kernel(self.kind, node.inputs[0].spec.dtype, self.dtype), fold_kernel(again, self.dtype, self.dtype)

    def compute(self, ctx: Context, batch: Ragged, *centre: Ragged) -> Ragged:
        first, again = self.kernels(ctx.node)
        kept, start = without(range(batch.shapes.shape[1]), self.axes), min(self.axes, default=0)
        kept_shapes, counts = batch.shapes[:, kept], batch.shapes[:, self.axes].prod(axis=1)
        shapes = batch.shapes.copy() if self.keep_dims else kept_shapes
        shapes[:, self.axes * self.keep_dims] = 1
        if (order := (*kept[:start], *sorted(self.axes), *kept[start:])) != tuple(sorted(order)):
            batch = ctx.gather(Strided.of(batch).axes(order))  # brings the axes together
        blocks, inner = kept_shapes[:, :start].prod(axis=1), kept_shapes[:, start:].prod(axis=1)
        parts = (np.sqrt(counts).astype(np.int64) + 31) // 32 * 32
        parts = np.where(counts < 64, 1, np.minimum(parts, _MOST_LANES // np.maximum(inner, 1)).clip(1))
        centres = None
        if centre:
            source = self._centres(ctx, centre[0], kept_shapes)
            spread = np.insert(kept_shapes, start, parts, axis=1), np.insert(source.strides, start, 0, axis=1)
            centres = ctx.gather(Strided(source.data, source.offsets, *spread)).data
        divisor = 1 if self.ddof is None else np.maximum((counts.sum() if self.across_batch else counts) - self.ddof, 0)
        if (parts == 1).all():
            output = self._fold(ctx, first, batch, blocks, counts * inner, inner, divisor, centres)
        else:
            partial = self._fold(ctx, first, batch, blocks, counts * inner, parts * inner, 1, centres)
            output = self._fold(ctx, again, partial, blocks, parts * inner, inner, divisor)
        if not self.across_batch:
            return replace(output, shapes=shapes)
        if (shapes != shapes[0]).any():
            raise ValueError("statistics of a whole batch need samples that agree along the axes that are kept")
        one, size = np.ones(1, np.int64), output.sizes[:1]
        total = self._fold(ctx, again, output.take(one - 1), one, size * ctx.size, size, 1)
        return Ragged(total.data, shapes, np.zeros(ctx.size, np.int64))

    def _centres(self, ctx: Context, centre: Ragged, shapes: Array) -> Strided:
        """One value for all results, or one for each, with or without the reduced axes."""
        sizes, wanted = centre.sizes, shapes.prod(axis=1)
        ctx.require((sizes == 1) | (sizes == wanted), lambda i: f"mean has {sizes[i]} values for {wanted[i]} results")
        source = Strided.of(replace(centre, shapes=shapes))
        return replace(source, strides=source.strides * (sizes != 1)[:, None])

    def _fold(
        self,
        ctx: Context,
        kernel: GridKernel,
        source: Ragged,
        blocks: Array,
        length: Array,
        lanes: Array,
        divisor: Any,
        centres: Any = None,
    ) -> Ragged:
        output, rows = ctx.allocate((blocks * lanes)[:, None], self.dtype), np.empty(len(source), kernel.row)
        rows["height"], rows["width"], rows["length"], rows["lanes"] = 1, blocks * lanes, length, lanes
        rows["source"], rows["target"], rows["divisor"] = source.offsets, output.offsets, divisor
        kernel.run(ctx, rows, source.data, output.data, output.data if centres is None else centres)
        return output


def real_type(*dtypes: DataType | None) -> np.dtype[Any]:
    """What floats are computed in."""
    return (
        np.dtype(np.float64)
        if any(d is not None and as_dtype(d) == np.float64 for d in dtypes)
        else np.dtype(np.float32)
    )


def reduce(
    kind: str,
    accumulator: np.dtype[Any],
    data: DataNode,
    centre: DataNode | None = None,
    ddof: int | None = None,
    across_batch: bool = False,
    /,
    *,
    axes: Integers | None = None,
    axis_names: str | None = None,
    keep_dims: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Add a reduction's node.

    Args:
        axes: The axes to reduce, by default all.
        axis_names: Their letters, instead.
        keep_dims: Keep them, with a length of 1.
    """
    if ddof is not None and (not isinstance(ddof, int | np.integer) or ddof < 0):
        raise ValueError(f"ddof must be an integer of at least 0, not {ddof!r}")
    inputs = [converted(data, np.dtype(np.float32)) if data.spec.dtype == np.float16 else data]
    inputs += [] if centre is None else [converted(as_node(centre), accumulator)]
    primitive = Reduce(kind, accumulator, chosen_axes(data.spec, axes, axis_names), bool(keep_dims), ddof, across_batch)
    return emit(primitive, *inputs, device=device, name=name)


def converted(data: DataNode, dtype: DataType | None) -> DataNode:
    return data if dtype is None or as_dtype(dtype) == data.spec.dtype else cast(data, dtype=dtype)


@operator(name="reductions.sum", gpu=True, forwards=[reduce])
def total(data: DataNode, /, *, dtype: DataType | None = None, **options: Any) -> DataNode:
    """The sum along some axes. Integers give uint64 or int64.

    >>> fn.reductions.sum(images, axis_names="HW")

    Args:
        dtype: Cast the result to this type.
    """
    data = as_node(data)
    own = data.spec.dtype
    wide = real_type(own, dtype) if own.kind == "f" else np.dtype(np.int64 if own.kind == "i" else np.uint64)
    return converted(reduce("sum", wide, data, **options), dtype)


def _extreme(kind: str, data: DataNode, options: dict[str, Any]) -> DataNode:
    own = (data := as_node(data)).spec.dtype
    wide = real_type(own) if own.kind == "f" else np.dtype(np.uint8) if own.kind == "b" else own
    return converted(reduce(kind, wide, data, **options), own)


@operator(name="reductions.min", gpu=True, forwards=[reduce])
def smallest(data: DataNode, /, **options: Any) -> DataNode:
    """The smallest value along some axes. NaNs are passed over.

    >>> fn.reductions.min(images, axes=-1)
    """
    return _extreme("min", data, options)


@operator(name="reductions.max", gpu=True, forwards=[reduce])
def largest(data: DataNode, /, **options: Any) -> DataNode:
    """The largest value along some axes. NaNs are passed over.

    >>> fn.reductions.max(audio, keep_dims=True)
    """
    return _extreme("max", data, options)


def _mean(kind: str, data: DataNode, dtype: DataType | None, options: dict[str, Any]) -> DataNode:
    return reduce(kind, real_type(as_node(data).spec.dtype, dtype), as_node(data), None, 0, **options)


@operator(name="reductions.mean", gpu=True, forwards=[reduce])
def mean(data: DataNode, /, *, dtype: DataType | None = None, **options: Any) -> DataNode:
    """The mean along some axes, by default as float32.

    >>> fn.reductions.mean(images, axes=(0, 2))
    """
    return converted(_mean("sum", data, dtype, options), dtype)


@operator(name="reductions.mean_square", gpu=True, forwards=[reduce])
def mean_square(data: DataNode, /, *, dtype: DataType | None = None, **options: Any) -> DataNode:
    """The mean of the squares along some axes, by default as float32.

    >>> fn.reductions.mean_square(audio)
    """
    return converted(_mean("squares", data, dtype, options), dtype)


@operator(name="reductions.rms", gpu=True, forwards=[reduce])
def rms(data: DataNode, /, *, dtype: DataType | None = None, **options: Any) -> DataNode:
    """The root of the mean of the squares along some axes, by default as float32.

    >>> fn.reductions.rms(audio)
    """
    return converted(apply("sqrt", _mean("squares", data, dtype, options)), dtype)


@operator(name="reductions.variance", gpu=True, forwards=[reduce])
def variance(data: DataNode, mean: DataNode, /, *, ddof: int = 0, **options: Any) -> DataNode:
    """The mean squared distance from a given mean, along some axes.

    >>> fn.reductions.variance(images, fn.reductions.mean(images), ddof=1)

    Args:
        mean: One value, or one for each result.
        ddof: Divide by the count less this.
    """
    return reduce("deviations", real_type(as_node(data).spec.dtype), as_node(data), mean, ddof, **options)


@operator(name="reductions.std_dev", gpu=True, forwards=[variance])
def std_dev(data: DataNode, mean: DataNode, /, **options: Any) -> DataNode:
    """The root of `reductions.variance`.

    >>> fn.reductions.std_dev(images, fn.reductions.mean(images, axes=(0, 1)), axes=(0, 1))
    """
    return apply("sqrt", variance(data, mean, **options))
