"""Finding where the sound starts and ends."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    GridKernel,
    Node,
    Ragged,
    Row,
    Spec,
    emit_all,
    grid_kernel,
    helper,
    operator,
    record,
)
from pipeflow.custom.kernels import Task, array_at, task
from pipeflow.types import Array
from pipeflow_operators.arguments import number, whole
from pipeflow_operators.audio import common
from pipeflow_operators.audio.common import FLOAT, LINE, PIECES, TwoForms, converted, table

# A window's energy is the sum of its squares. It is loud from `ratio * reference` on; a reference of 0 is the largest.
# `source`, `energies`, `begin` and `extent` are offsets for the GPU, and addresses for the CPU.
_ROW = record(
    **dict.fromkeys(("source", "energies", "begin", "extent", "length", "window"), np.int64),
    ratio=np.float32,
    reference=np.float32,
    height=np.int32,
    width=np.int32,
)
_INT = np.dtype(np.int32)


@helper
def _region(row: Row, first: int, end: int) -> tuple[int, int]:
    """The begin and the length, if the loud windows are those that stop at samples from `first` to before `end`."""
    begin = max(first - row.window + 1, 0) if first < end else 0
    return begin, end - begin if first < end else 0


@helper
def _change(signal: Array, at: int, window: int) -> np.float64:
    """What the energy gains when the window moves on to a sample. Squares of float32 are exact in float64."""
    new = np.float64(signal[np.uint64(at)])
    old = np.float64(signal[np.uint64(at - window)]) if at >= window else np.float64(0)
    return new * new - old * old


@task(_ROW)
def _search(row: Row, scratch: int) -> bool:
    signal, window = array_at(row.source, row.length, np.float32), row.window
    peak = energy = np.float64(0)
    for at in range(0 if row.reference else len(signal)):
        energy += _change(signal, at, window)
        peak = energy if energy > peak else peak
    threshold = np.float64(row.ratio) * (row.reference if row.reference else peak)
    first, energy = 0, np.float64(0)
    while first < len(signal) and (energy := energy + _change(signal, first, window)) < threshold:
        first += 1
    end, energy = len(signal), np.float64(0)
    for at in range(len(signal) - window, len(signal)):
        energy += np.float64(signal[at]) ** 2
    while end > first + 1 and energy < threshold:
        end -= 1
        energy -= _change(signal, end, window)
    array_at(row.begin, 1, np.int32)[0], array_at(row.extent, 1, np.int32)[0] = _region(row, first, end)
    return True


@grid_kernel(_ROW, FLOAT, FLOAT, block=LINE)
def _measure(row: Row, y: int, x: int, signal: Array, energies: Array) -> None:
    """The windows that stop in block x. Each is a block's tail and the next one's head, so float32 never subtracts."""
    start, tail, head = x * row.window, np.float32(0), np.float32(0)
    for back in range(row.window):
        at = start + row.window - 1 - back
        if at < row.length:
            energies[np.uint64(row.energies + at)] = tail
        value = signal[np.uint64(row.source + at - row.window)] if x else np.float32(0)
        tail += value * value
    for at in range(start, min(start + row.window, row.length)):
        value = signal[np.uint64(row.source + at)]
        head += value * value
        energies[np.uint64(row.energies + at)] += head


@grid_kernel(_ROW, FLOAT, FLOAT, _INT, block=LINE)
def _search_piece(row: Row, y: int, x: int, energies: Array, peaks: Array, edges: Array) -> None:
    threshold = row.ratio * (row.reference if row.reference > 0 else peaks[np.uint64(row.begin)])
    first, end = row.length, 0
    for turn in range((row.length - x + PIECES - 1) // PIECES):
        at = x + turn * PIECES
        if energies[np.uint64(row.energies + at)] >= threshold:
            first, end = min(first, at), at + 1
    at = 2 * (row.begin * PIECES + x)
    edges[np.uint64(at)], edges[np.uint64(at + 1)] = first, end


@grid_kernel(_ROW, _INT, _INT, _INT, block=(1, 1))
def _merge_pieces(row: Row, y: int, x: int, edges: Array, begins: Array, extents: Array) -> None:
    first, end = row.length, 0
    for piece in range(row.begin * PIECES, (row.begin + 1) * PIECES):
        first, end = min(first, edges[np.uint64(2 * piece)]), max(end, edges[np.uint64(2 * piece + 1)])
    begins[np.uint64(row.begin)], extents[np.uint64(row.extent)] = _region(row, first, end)


@dataclass(frozen=True)
class NonsilentRegion(TwoForms):
    cutoff: float
    window: int
    reference: float

    cpu_task = _search

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        return Spec(_INT, 0), Spec(_INT, 0)

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return _measure, common.largest_of_piece, _search_piece, _merge_pieces

    def compute(self, ctx: Context, signals: Ragged) -> tuple[Ragged, Ragged]:
        lengths = common.mono_lengths(ctx, signals)
        begins, extents = (ctx.allocate(signals.shapes[:, :0], _INT) for _ in range(2))
        windows = np.minimum(lengths, self.window)
        rows = table(_ROW, ctx.size, length=lengths, window=windows, reference=self.reference * windows, height=1)
        rows["ratio"] = 10 ** (self.cutoff / 10)
        if ctx.node.device == "cpu":
            rows["source"], rows["begin"], rows["extent"] = signals.addresses, begins.addresses, extents.addresses
            ctx.run(Task(_search, rows))
            return begins, extents
        energies, edges = ctx.allocate(signals.shapes, FLOAT), ctx.allocate(np.full((ctx.size, 1), 2 * PIECES), _INT)
        rows["source"], rows["energies"] = signals.offsets, energies.offsets
        rows["begin"], rows["extent"], rows["width"] = begins.offsets, extents.offsets, -(-lengths // self.window)
        _measure.run(ctx, rows, signals.data, energies.data)
        rows["width"] = PIECES
        _search_piece.run(ctx, rows, energies.data, common.largest(ctx, energies), edges.data)
        rows["width"] = 1
        _merge_pieces.run(ctx, rows, edges.data, begins.data, extents.data)
        return begins, extents


@operator(gpu=True, hints=["reset_interval"])
def nonsilent_region(
    signal: DataNode,
    /,
    *,
    cutoff_db: float = -60.0,
    window_length: int = 2048,
    reference_power: float | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, DataNode]:
    """Give the begin and the length, as int32 scalars, of the span from a signal's first loud window to its last.

    If none is loud, both are 0.

    >>> fn.nonsilent_region(audio, cutoff_db=-1, window_length=16)

    Args:
        cutoff_db: A window is loud if its mean square reaches this level.
        window_length: The samples in a window.
        reference_power: The mean square that counts as 0 dB. By default, that of the signal's loudest window.
    """
    cutoff = number("cutoff_db", cutoff_db, lambda level: abs(level) <= 370, "from -370 to 370")
    reference = number("reference_power", reference_power or 0, lambda power: power >= 0, "positive")
    primitive = NonsilentRegion(cutoff, whole("window_length", window_length), reference)
    begin, length = emit_all(primitive, converted(signal), device=device, name=name)
    return begin, length
