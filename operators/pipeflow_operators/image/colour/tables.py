"""Any function of an integer value, as a table."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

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
    Pointwise,
    Ragged,
    Row,
    Spec,
    Table,
    between,
    emit,
    fits_float32,
    grid_kernel,
    operator,
    record,
    require_nodes,
    saturated,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.image.checks import white

MAX_KEY = 65_535

_RUN = record(height=np.int32, width=np.int64, source=np.int64, target=np.int64)


@dataclass(frozen=True, eq=False)
class LookUpPixels(Pointwise):
    values: Array = field(repr=False)  # the last is for all other keys
    affine: ClassVar[bool] = False

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.values.dtype)

    def plan(self, ctx: Context, channels: Array) -> Table:
        return Table(self.values[None])


@dataclass(frozen=True, eq=False)
class LookUp(GridOperator):
    values: Array = field(repr=False)

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.values.dtype)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_look_up(node.inputs[0].spec.dtype, self.values.itemsize)]

    def compute(self, ctx: Context, batch: Ragged) -> Ragged:
        output, rows = ctx.allocate(batch.shapes, self.values.dtype), np.empty(ctx.size, _RUN)
        rows["height"], rows["width"], rows["source"], rows["target"] = 1, batch.sizes, batch.offsets, output.offsets
        _look_up(batch.data.dtype, self.values.itemsize).run(ctx, rows, batch.data, self.values, output.data)
        return output


@functools.cache
def _look_up(keys_dtype: np.dtype[Any], itemsize: int) -> GridKernel:
    @grid_kernel(_RUN, keys_dtype, f"u{itemsize}", f"u{itemsize}", block=(1, 128))
    def look_up(row: Row, y: int, x: int, keys: Array, values: Array, target: Array) -> None:
        key = np.uint64(np.int64(keys[np.uint64(row.source + x)]))  # a negative key becomes a huge one
        target[np.uint64(row.target + x)] = values[min(key, np.uint64(len(values) - 1))]

    return look_up


@dataclass(frozen=True)
class Tone(Pointwise):
    """A curve with one parameter, over all the levels of an unsigned type."""

    affine: ClassVar[bool] = False

    def infer(self, *inputs: Spec) -> Spec:
        if inputs[0].dtype not in (np.uint8, np.uint16):
            raise ValueError(f"it takes uint8 or uint16 images, not {inputs[0].dtype}. For floats, use arithmetic")
        return super().infer(*inputs)

    def curve(self, levels: Array, white: int, parameter: Array) -> Array:
        raise NotImplementedError

    def plan(self, ctx: Context, channels: Array, **arguments: Array) -> Table:
        (parameter,), top = arguments.values(), white(ctx.node.specs[0].dtype)
        parameter = parameter[:1] if (parameter == parameter[0]).all() else parameter
        return Table(self.curve(np.arange(top + 1), top, parameter[:, None]))


@dataclass(frozen=True)
class Gamma(Tone):
    rules: ClassVar[dict[str, Argument]] = {"gamma": between(0, 1000)}

    def curve(self, levels: Array, white: int, parameter: Array) -> Array:
        return np.asarray(np.floor(white * (levels / white) ** parameter + 1e-6))  # so that a gamma of 1 keeps all


@dataclass(frozen=True)
class Solarize(Tone):
    rules: ClassVar[dict[str, Argument]] = {"threshold": Argument()}

    def curve(self, levels: Array, white: int, parameter: Array) -> Array:
        return np.where(levels < parameter, levels, white - levels)


@dataclass(frozen=True)
class Posterize(Tone):
    rules: ClassVar[dict[str, Argument]] = {"bits": between(0, 16)}

    def curve(self, levels: Array, white: int, parameter: Array) -> Array:
        return np.asarray(levels & ~(white >> parameter.astype(np.int64)))


@operator(gpu=True)
def lookup_table(
    data: DataNode,
    /,
    *,
    keys: int | Sequence[int] | Array = (),
    values: Numbers | Array = (),
    default_value: float = 0.0,
    dtype: DataType = types.FLOAT,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Replace each integer of any tensor by its entry in a table.

    >>> fn.lookup_table(images, keys=range(200), values=range(255, 55, -1), default_value=7, dtype=types.UINT8)
    >>> fn.lookup_table(labels, keys=(0, 2), values=(10, -3), default_value=-1, dtype=types.INT64)

    Args:
        keys: The integers to replace, from 0 to 65,535.
        values: What each becomes.
        default_value: What all others become.
        dtype: The output's type.
    """
    require_nodes(data)
    if data.spec.dtype.kind not in "iu":
        raise ValueError(f"the input must hold integers, not {data.spec.dtype}")
    indices, entries = np.array(keys).ravel(), np.array(values, np.float64).ravel()
    if len(indices) != len(entries):
        raise ValueError(f"there are {len(indices)} keys, but {len(entries)} values")
    if len(indices) and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() > MAX_KEY):
        raise ValueError(f"keys must be integers from 0 to {MAX_KEY}")
    table = np.full(int(indices.max(initial=0)) + 2, default_value, np.float64)
    table[indices.astype(np.int64)] = entries
    table = saturated(np, table, as_dtype(dtype))
    fusible = data.spec.is_image and fits_float32(table.dtype)
    return emit(LookUpPixels(table) if fusible else LookUp(table), data, device=device, name=name)


@operator(gpu=True)
def gamma_correction(
    images: DataNode, /, *, gamma: PerSample[float] = 0.5, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Compute `255 * (x / 255) ** gamma`, rounded down; for uint16, with 65,535.

    >>> fn.gamma_correction(images, gamma=2.2)
    """
    return emit(Gamma(), images, gamma=gamma, device=device, name=name)


@operator(gpu=True)
def solarize(
    images: DataNode, /, *, threshold: PerSample[float] = 128, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Invert the values at or above `threshold`. A threshold of 0 gives the negative.

    >>> fn.solarize(images, threshold=100)
    """
    return emit(Solarize(), images, threshold=threshold, device=device, name=name)


@operator(gpu=True)
def posterize(
    images: DataNode, /, *, bits: PerSample[int] = 4, device: DeviceName | None = None, name: str | None = None
) -> DataNode:
    """Keep only the highest `bits` bits of each value.

    >>> fn.posterize(images, bits=3)
    """
    return emit(Posterize(), images, bits=bits, device=device, name=name)
