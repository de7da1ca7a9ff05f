"""Boosting high frequencies."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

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
    PerSample,
    Ragged,
    Row,
    Spec,
    emit,
    grid_kernel,
    operator,
    record,
)
from pipeflow.types import Array, DataType
from pipeflow_operators.arguments import one_of
from pipeflow_operators.audio.common import FLOAT, LINE, converted, table, time_first

_ROW = record(source=np.int64, before=np.int64, target=np.int64, weight=np.float32, height=np.int32, width=np.int32)


@grid_kernel(_ROW, FLOAT, FLOAT, block=LINE)
def _subtract(row: Row, y: int, x: int, source: Array, target: Array) -> None:
    value, before = source[np.uint64(row.source + x)], source[np.uint64(row.before + x)]
    target[np.uint64(row.target + x)] = value - row.weight * before


@dataclass(frozen=True)
class Preemphasis(GridOperator):
    border: str

    rules: ClassVar[Mapping[str, Argument]] = {"preemph_coeff": Argument()}

    def infer(self, *inputs: Spec) -> Spec:
        return time_first(inputs[0])

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_subtract]

    def compute(self, ctx: Context, signals: Ragged, preemph_coeff: Array) -> Ragged:
        output, sizes = ctx.allocate(signals.shapes, FLOAT), signals.sizes
        # A shape of (1, n) is one channel, as for `spectrogram`.
        lag = np.minimum(np.where(signals.shapes[:, 0] > 1, signals.shapes[:, 1:].prod(axis=1), 1), sizes)
        # The first instant has rows of its own, so that the kernel needs no branch.
        first = table(_ROW, ctx.size, source=signals.offsets, before=signals.offsets, target=output.offsets)
        first["weight"], first["height"], first["width"] = preemph_coeff, 1, lag
        rest = first.copy()
        rest["source"], rest["target"], rest["width"] = first["source"] + lag, first["target"] + lag, sizes - lag
        first["before"] += lag * (sizes > lag) * (self.border == "reflect")
        first["weight"] *= (self.border != "zero") * ((sizes > lag) | (self.border == "clamp"))
        _subtract.run(ctx, np.concatenate([rest, first]), signals.data, output.data)
        return output


@operator(gpu=True)
def preemphasis_filter(
    signal: DataNode,
    /,
    *,
    preemph_coeff: PerSample[float] = 0.97,
    border: Literal["zero", "clamp", "reflect"] = "clamp",
    dtype: DataType = types.FLOAT,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give `signal[t] - preemph_coeff * signal[t - 1]`, for a signal of shape (time,) or (time, channels).

    >>> fn.preemphasis_filter(audio, preemph_coeff=0.9, border="reflect")

    Args:
        border: What stands before the first sample: 0, the first sample ("clamp") or the second ("reflect").
        dtype: The output's type. Values are not rescaled.
    """
    primitive = Preemphasis(one_of("border", border, ("zero", "clamp", "reflect")))
    return converted(emit(primitive, converted(signal), preemph_coeff=preemph_coeff, device=device, name=name), dtype)
