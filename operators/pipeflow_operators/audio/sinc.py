"""Band-limited interpolation with a windowed sinc."""

import functools
import math
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged, Row, address, grid_kernel, helper, record
from pipeflow.custom.kernels import Task, array_at, private_copy, task
from pipeflow.native.vector import LANES, load, total, zeros
from pipeflow.types import Array
from pipeflow_operators.audio.common import FLOAT, LINE, joined, table

MAX_RATIO = 4096  # between the two rates, either way

_PHASES = 256  # rows of weights per zero crossing, between which kernels interpolate
_WIDTHS_PER_OCTAVE = 64  # filters are widened in steps, so that random rates share few tables
_FRACTION_BITS = 32
_FRACTION = np.float32(2.0**-_FRACTION_BITS)

# Output x lies at the fixed-point input position `x * step`. `height` is the number of channels. Values are mapped
# to `(value - bias_in) * gain + bias_out`. The first three fields are offsets for the GPU, and addresses for the CPU.
_ROW = record(
    **dict.fromkeys(("source", "target", "weights", "length", "step", "taps", "phases"), np.int64),
    **dict.fromkeys(("bias_in", "gain", "bias_out"), np.float32),
    height=np.int32,
    width=np.int32,
)


def interpolate(
    ctx: Context,
    signals: Ragged,
    lengths: Array,
    steps: Array,
    quality: float,
    antialias: bool,
    mapping: tuple[float, float, float] = (0, 1, 0),
) -> Ragged:
    """`lengths` instants of float32 signals, `steps` of their samples apart. Beyond their ends there is silence."""
    ratios = np.maximum(steps, 1 / steps)
    ctx.require(ratios <= MAX_RATIO, lambda i: f"the rates differ {ratios[i]:g} times; the limit is {MAX_RATIO}")
    shapes = signals.shapes.copy()
    shapes[:, 0] = lengths
    output = ctx.allocate(shapes, FLOAT)
    lobes = round(0.007 * quality**2 - 0.09 * quality + 3)
    widenings = np.ceil(np.log2(np.maximum(steps, 1)) * _WIDTHS_PER_OCTAVE) * antialias
    distinct, which = np.unique(widenings, return_inverse=True)
    filters = [_filter(lobes, 2 ** (widening / _WIDTHS_PER_OCTAVE)) for widening in distinct.tolist()]
    weights, places = joined(filters)
    rows = table(_ROW, len(signals), length=signals.shapes[:, 0], height=shapes[:, 1:].prod(axis=1), width=lengths)
    rows["step"] = np.rint(steps * 2.0**_FRACTION_BITS)
    rows["phases"], rows["taps"] = np.array([(len(each) - 1, each.shape[1]) for each in filters])[which].T
    rows["bias_in"], rows["gain"], rows["bias_out"] = mapping
    if ctx.node.device == "gpu":
        rows["source"], rows["target"], rows["weights"] = signals.offsets, output.offsets, places[which]
        interpolate_cell.run(ctx, rows, signals.data, weights, output.data)
    else:
        rows["source"], rows["target"] = signals.addresses, output.addresses
        rows["weights"] = address(weights) + places[which] * weights.itemsize
        ctx.run(Task(interpolate_signal, rows), scratch=4 * int((rows["length"] + rows["taps"]).max()))
    return output


@functools.lru_cache(256)
def _filter(lobes: int, width: float) -> Array:
    """`[phases + 1, taps]`, for a sinc whose zeros are `width` apart. Tap 0 is `taps // 2 - 1` before the position."""
    taps, phases = math.ceil(2 * lobes * width / LANES) * LANES, math.ceil(_PHASES / width)
    x = (np.arange(taps) - (taps // 2 - 1) - np.arange(phases + 1)[:, None] / phases) / width
    hann = np.cos(np.pi / 2 * x / lobes) ** 2 * (abs(x) < lobes)
    return np.asarray(np.where(x % 1 == 0, x == 0, np.sinc(x)) * hann / width, FLOAT)


@helper
def _locate(row: Row, x: int) -> tuple[int, int, Any]:
    """The sample at or before output x, the first of two rows of weights, and the second's share."""
    position = x * row.step
    phase = (position & (1 << _FRACTION_BITS) - 1) * row.phases
    share = np.float32(phase & (1 << _FRACTION_BITS) - 1) * _FRACTION
    return min(position >> _FRACTION_BITS, row.length), (phase >> _FRACTION_BITS) * row.taps, share


@grid_kernel(_ROW, FLOAT, FLOAT, FLOAT, block=LINE)
def interpolate_cell(row: Row, y: int, x: int, source: Array, weights: Array, target: Array) -> None:
    centre, phase, share = _locate(row, x)
    first, result = centre - row.taps // 2 + 1, np.float32(0)
    for at in range(max(first, 0), min(first + row.taps, row.length)):
        tap = row.weights + phase + at - first
        low, high = weights[np.uint64(tap)], weights[np.uint64(tap + row.taps)]
        result += (source[np.uint64(row.source + at * row.height + y)] - row.bias_in) * (low + (high - low) * share)
    target[np.uint64(row.target + x * row.height + y)] = result * row.gain + row.bias_out


@task(_ROW)
def interpolate_signal(job: Row, scratch: int) -> bool:
    row = private_copy(job)
    source = array_at(row.source, row.length * row.height, np.float32)
    target = array_at(row.target, row.width * row.height, np.float32)
    weights = array_at(row.weights, (row.phases + 1) * row.taps, np.float32)
    padded = array_at(scratch, row.length + row.taps, np.float32)
    margin, unchanged = row.taps // 2 - 1, row.step == 1 << _FRACTION_BITS
    padded[:margin], padded[margin + row.length :] = 0, 0
    for channel in range(row.height):
        for at in range(row.length):
            padded[np.uint64(margin + at)] = source[np.uint64(at * row.height + channel)] - row.bias_in
        for x in range(row.width):
            centre, phase, share = _locate(row, x)
            result = zeros()
            for tap in range(0, 0 if unchanged else row.taps, LANES):
                low, high = load(weights, phase + tap), load(weights, phase + row.taps + tap)
                result = result + load(padded, centre + tap) * (low + (high - low) * share)
            value = padded[np.uint64(margin + centre)] if unchanged else total(result)
            target[np.uint64(x * row.height + channel)] = value * row.gain + row.bias_out
    return True
