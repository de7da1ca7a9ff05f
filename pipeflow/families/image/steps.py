"""Pointwise steps: what an operator plans, the table made of that, and how each device applies it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.native.intrinsics import address_of, array_at
from pipeflow.native.jit import Row, helper, record
from pipeflow.native.values import rounded, rounded_unsigned

f32, u64 = np.float32, np.uint64

_AFFINE, _MATRIX, _TABLE = range(3)
# One step on one channel. It first rounds and clamps as the previous operator's type would, if low < high.
STEP = record(
    **dict.fromkeys(("low", "high", "gain", "bias", "red", "green", "blue"), f32),
    **dict.fromkeys(("kind", "table", "last_entry"), np.int32),
)


@dataclass(frozen=True)
class Matrix:
    """`matrix @ pixel + bias`. They broadcast to `[N, outputs, inputs]` and `[N, outputs]`, with 1 or 3 of each."""

    matrix: Array
    bias: Any = 0


@dataclass(frozen=True)
class Table:
    """`values[x]` for integers, from one row for all samples or one for each. Beyond its ends x takes the last."""

    values: Array


# A tuple is the `gain` and `bias` of `x * gain + bias`. Each broadcasts to `[N, most channels]`.
Change: TypeAlias = tuple[Any, Any] | Matrix | Table


@dataclass(frozen=True)
class Steps:
    """A stage's steps on one batch."""

    table: Array  # [N, steps, channels] of STEP
    lookups: Array  # the values of all `Table`s

    @classmethod
    def of(cls, changes: Sequence[tuple[np.dtype[Any] | None, Change]], count: int, channels: int) -> "Steps":
        """Each change comes with the type that values are rounded to before it, if any."""
        table, lookups = np.zeros((count, len(changes), channels), STEP), [np.zeros(1, f32)]
        for n, (rounded_to, change) in enumerate(changes):
            step = table[:, n]
            if rounded_to is not None and rounded_to.kind in "iu":
                step["low"], step["high"] = np.iinfo(rounded_to).min, np.iinfo(rounded_to).max
            if isinstance(change, tuple):
                step["gain"], step["bias"] = change
            elif isinstance(change, Matrix):  # grey is kept as three equal channels
                step["kind"], step["bias"] = _MATRIX, change.bias
                for name, weights in zip(("red", "green", "blue"), np.moveaxis(change.matrix, -1, 0), strict=False):
                    step[name] = weights
            else:
                rows, entries = change.values.shape
                step["kind"], step["last_entry"] = _TABLE, entries - 1
                step["table"] = sum(map(len, lookups)) + entries * np.arange(rows)[:, None]
                lookups.append(change.values.astype(f32).ravel())
        return cls(table, np.concatenate(lookups))


@helper
def apply_to_planes(steps: Array, lookups: Array, planes: Array, width: Any, channels: Any) -> None:
    """One step, given by its `channels` records, on a row that is stored channel by channel."""
    low, high = steps[0].low, steps[0].high
    if steps[0].kind == _AFFINE and low == 0 < high:  # normalising uint8, which is worth a single pass
        for c in range(channels):
            plane, gain, bias = planes[c * width :], steps[c].gain, steps[c].bias
            for x in range(width):
                plane[u64(x)] = rounded_unsigned(plane[u64(x)], high) * gain + bias
        return
    if low < high:
        for x in range(channels * width):
            planes[u64(x)] = rounded(planes[u64(x)], low, high)
    if steps[0].kind == _MATRIX:
        red, green, blue = planes[:width], planes[width:], planes[2 * width :]
        first, second, third = _weights(steps[0]), _weights(steps[1]), _weights(steps[2])
        for x in range(width):
            pixel = red[u64(x)], green[u64(x)], blue[u64(x)]
            red[u64(x)], green[u64(x)], blue[u64(x)] = _mixed(first, pixel), _mixed(second, pixel), _mixed(third, pixel)
        return
    for c in range(channels):
        plane, step = planes[c * width :], steps[c]
        gain, bias, values, last = step.gain, step.bias, lookups[step.table :], step.last_entry
        if step.kind == _AFFINE:
            for x in range(width):
                plane[u64(x)] = plane[u64(x)] * gain + bias
        else:  # apart, the first loop vectorises
            entries = array_at(address_of(plane), width, np.uint32)
            for x in range(width):
                entries[u64(x)] = _entry(plane[u64(x)], last)
            for x in range(width):
                plane[u64(x)] = values[entries[u64(x)]]


@helper
def apply_to_pixel(row: Row, c: int, pixel: Any, steps: Array, lookups: Array) -> Any:
    """All of an image's steps on channels c to c + 2 of a pixel. Past the last channel, the last is repeated."""
    last = row.image.channels - 1
    for n in range(row.step_count):
        at = row.steps + n * row.step_stride
        first, second, third = steps[u64(at + c)], steps[u64(at + min(c + 1, last))], steps[u64(at + min(c + 2, last))]
        pixel = _settled(pixel[0], first), _settled(pixel[1], first), _settled(pixel[2], first)
        pixel = (
            _changed(pixel[0], pixel, first, lookups),
            _changed(pixel[1], pixel, second, lookups),
            _changed(pixel[2], pixel, third, lookups),
        )
    return pixel


@helper
def _settled(value: Any, step: Row) -> Any:
    return rounded(value, step.low, step.high) if step.low < step.high else value


@helper
def _changed(value: Any, pixel: Any, step: Row, lookups: Array) -> Any:
    if step.kind == _MATRIX:
        return _mixed(_weights(step), pixel)
    if step.kind == _TABLE:
        return lookups[u64(step.table + _entry(value, step.last_entry))]
    return value * step.gain + step.bias


@helper
def _weights(step: Row) -> Any:
    return step.red, step.green, step.blue, step.bias


@helper
def _mixed(weights: Any, pixel: Any) -> Any:
    return weights[0] * pixel[0] + (weights[1] * pixel[1] + (weights[2] * pixel[2] + weights[3]))


@helper
def _entry(value: Any, last: int) -> Any:
    return np.int32(min(value, f32(last)) if value >= f32(0) else f32(last))
