"""The logarithmic scale."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    GridKernel,
    GridOperator,
    Node,
    Ragged,
    Row,
    emit,
    grid_kernel,
    helper,
    operator,
    record,
)
from pipeflow.types import Array
from pipeflow_operators.arguments import number
from pipeflow_operators.audio.common import FLOAT, LINE, converted, largest, largest_of_piece, table

_ROW = record(
    **dict.fromkeys(("source", "target", "sample"), np.int64),
    **dict.fromkeys(("gain", "floor", "least"), np.float32),
    height=np.int32,
    width=np.int32,
)
_ROOT_OF_HALF = np.float32(math.sqrt(0.5)).view(np.int32)
_ONE, _TWO, _LOG_2, _INFINITY = map(np.float32, (1, 2, math.log(2), math.inf))
_SERIES = tuple(np.float32(2 / n) for n in (3, 5, 7))


@helper
def _log(value: np.float32) -> np.float32:
    """The logarithm of a positive, normal number. Unlike a call to libm, it vectorises."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(bits - _ROOT_OF_HALF) >> np.int32(23)
    mantissa = np.int32(bits - (exponent << np.int32(23))).view(np.float32)
    s = (mantissa - _ONE) / (mantissa + _ONE)  # the logarithm is 2 atanh(s), and |s| < 0.18
    z = s * s
    series = _TWO + z * (_SERIES[0] + z * (_SERIES[1] + z * _SERIES[2]))
    return np.float32(np.float32(np.int32(exponent)) * _LOG_2 + s * series)


@grid_kernel(_ROW, FLOAT, FLOAT, FLOAT, block=LINE)
def _to_decibels(row: Row, y: int, x: int, source: Array, references: Array, target: Array) -> None:
    reference = references[np.uint64(row.sample)]
    ratio = source[np.uint64(row.source + x)] / (reference if reference > 0 else _ONE)
    level = row.gain * (_log(ratio) if ratio < _INFINITY else ratio)  # infinity and NaN stay what they are
    target[np.uint64(row.target + x)] = row.floor if ratio <= row.least else level


@dataclass(frozen=True)
class ToDecibels(GridOperator):
    multiplier: float
    reference: float | None
    cutoff: float

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_to_decibels] if self.reference else [largest_of_piece, _to_decibels]

    def compute(self, ctx: Context, batch: Ragged) -> Ragged:
        output = ctx.allocate(batch.shapes, FLOAT)
        references = np.full(ctx.size, self.reference, FLOAT) if self.reference else largest(ctx, batch)
        rows = table(_ROW, ctx.size, source=batch.offsets, target=output.offsets, height=1, width=batch.sizes)
        exponent = min(max(self.cutoff / self.multiplier, -37), 37)  # the range of float32
        rows["sample"], rows["gain"] = np.arange(ctx.size), self.multiplier / math.log(10)
        rows["floor"], rows["least"] = self.multiplier * exponent, 10**exponent
        _to_decibels.run(ctx, rows, batch.data, references, output.data)
        return output


@operator(gpu=True)
def to_decibels(
    data: DataNode,
    /,
    *,
    multiplier: float = 10.0,
    reference: float | None = None,
    cutoff_db: float = -200.0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give `multiplier * log10(data / reference)`, but no less than `cutoff_db`.

    >>> fn.to_decibels(audio, cutoff_db=-30)

    Args:
        multiplier: 10 for power, 20 for magnitudes.
        reference: The value that becomes 0 dB. By default, each sample's largest.
        cutoff_db: The floor, which is also what zeros and negative values become.
    """
    gain = number("multiplier", multiplier, lambda value: value > 0, "positive")
    level = number("reference", reference, lambda value: value > 0, "positive") if reference else None
    return emit(ToDecibels(gain, level, number("cutoff_db", cutoff_db)), converted(data), device=device, name=name)
