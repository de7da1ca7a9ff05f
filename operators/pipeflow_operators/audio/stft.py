"""The kernels of the short-time Fourier transform."""

import math

import numpy as np

from pipeflow.custom import Context, Ragged, Row, address, grid_kernel, helper, record
from pipeflow.custom.kernels import Task, array_at, private_copy, task
from pipeflow.native.vector import LANES, gather, store, zeros
from pipeflow.types import Array
from pipeflow_operators.audio import fft
from pipeflow_operators.audio.common import FLOAT, table

# Frame t is the `window` samples from `first + t * step` on. The strides are the output's.
FRAMES = record(
    **dict.fromkeys(("length", "frames", "first", "step", "window", "nfft", "stride_f", "stride_t"), np.int64),
    reflect=np.int32,
    power=np.int32,
)
_JOB = record(of=FRAMES, plan=fft.PLAN, source=np.int64, target=np.int64, weights=np.int64)
_GRID = record(
    of=FRAMES, **dict.fromkeys(("source", "parts", "target", "count"), np.int64), height=np.int32, width=np.int32
)


def run_on_cpu(ctx: Context, frames: Array, signals: Ragged, weights: Array, output: Ragged) -> None:
    sizes, which = np.unique(frames["nfft"], return_inverse=True)
    plans = list(map(fft.plan, sizes.tolist()))
    jobs = table(_JOB, len(frames), of=frames, source=signals.addresses, target=output.addresses)
    jobs["plan"], jobs["weights"] = np.array([plan.row for plan in plans])[which], address(weights)
    ctx.run(Task(transform_frames, jobs), scratch=max(plan.scratch for plan in plans))


def run_on_gpu(ctx: Context, frames: Array, signals: Ragged, weights: Array, output: Ragged) -> None:
    """One step of Cooley and Tukey's method, with factors near the square root: two launches, and no barriers."""
    nfft = int(frames["nfft"][0])
    count = next(n for n in range(math.isqrt(nfft), 0, -1) if nfft % n == 0)
    height = (count // 2 + 1) * (nfft // count)
    parts = ctx.allocate(2 * height * frames["frames"][:, None], FLOAT)
    rows = table(_GRID, len(frames), of=frames, source=signals.offsets, parts=parts.offsets, target=output.offsets)
    rows["count"], rows["height"], rows["width"] = count, height, frames["frames"]
    roots = fft.roots_of_unity(nfft).view(FLOAT)
    transform_parts.run(ctx, rows, signals.data, weights, roots, parts.data)
    rows["height"] = nfft // 2 + 1
    combine_parts.run(ctx, rows, parts.data, roots, output.data)


@helper
def _padded(signal: Array, start: int, of: Row, index: int) -> np.float32:
    last = of.length - 1
    if of.reflect:
        index = index if last else 0
        while index < 0 or index > last:  # more than once only for a signal shorter than the window
            index = -index if index < 0 else 2 * last - index
    return signal[np.uint64(start + index)] if 0 <= index <= last else np.float32(0)


@task(_JOB)
def transform_frames(job: Row, scratch: int) -> bool:
    of, count = private_copy(job.of), job.of.nfft // 2 + 1
    signal = array_at(job.source, of.length, np.float32)
    output = array_at(job.target, count * of.frames, np.float32)
    weights = array_at(job.weights, of.window, np.float32)
    bins = array_at(job.plan.bins, count, fft.BIN_TYPE)
    memory = array_at(scratch + -scratch % fft.ALIGNMENT, 2 * job.plan.size * fft.ELEMENT, np.float32)
    work, spare = memory[: len(memory) // 2], memory[len(memory) // 2 :]
    for frame in range(0, of.frames, LANES):
        lanes = min(LANES, of.frames - frame)
        _gather(signal, weights, of, frame, lanes, work)
        fft.transform(work, spare, job.plan)
        direct = of.stride_t == 1 and lanes == LANES
        for k in range(count):
            value = fft.strength(fft.spectrum_bin(work, bins[k]), of.power)
            if direct:
                store(output, k * of.stride_f + frame, value)
            else:
                store(spare, k * LANES, value)
        for lane in range(0 if direct else lanes):
            for k in range(count):
                output[np.uint64(k * of.stride_f + (frame + lane) * of.stride_t)] = spare[np.uint64(k * LANES + lane)]
    return True


@helper
def _gather(signal: Array, weights: Array, of: Row, frame: int, lanes: int, work: Array) -> None:
    """Put weighted frames into the lanes. Where the zeros go changes only phases."""
    pitch = fft.ELEMENT if of.nfft % 2 else LANES
    first = of.first + frame * of.step
    inside = lanes == LANES and first >= 0 and first + (LANES - 1) * of.step + of.window <= of.length
    for at in range(of.window * LANES if inside and pitch == LANES else 0, len(work), LANES):
        store(work, at, zeros())
    for n in range(of.window):
        if inside:
            store(work, n * pitch, gather(signal, first + n, of.step) * weights[n])
        else:
            for lane in range(lanes):
                work[np.uint64(n * pitch + lane)] = _padded(signal, 0, of, first + lane * of.step + n) * weights[n]


@grid_kernel(_GRID, FLOAT, FLOAT, FLOAT, FLOAT)
def transform_parts(row: Row, y: int, x: int, signal: Array, weights: Array, roots: Array, parts: Array) -> None:
    """Bin k of the `count` samples `part`, `part + gap`, ... of frame x. The upper bins mirror the lower ones."""
    of = row.of
    gap = np.uint32(of.nfft) // np.uint32(row.count)
    k = np.int64(np.uint32(y) // np.uint32(gap))
    re, im, angle, n = np.float32(0), np.float32(0), np.int64(0), y - k * np.int64(gap)
    while n < of.window:
        value = _padded(signal, row.source, of, of.first + x * of.step + n) * weights[np.uint64(n)]
        re, im = re + value * roots[np.uint64(2 * angle)], im + value * roots[np.uint64(2 * angle + 1)]
        n, angle = n + np.int64(gap), angle + k * np.int64(gap)
        angle -= of.nfft if angle >= of.nfft else 0
    at = row.parts + 2 * y * of.frames + x
    parts[np.uint64(at)], parts[np.uint64(at + of.frames)] = re, im


@grid_kernel(_GRID, FLOAT, FLOAT, FLOAT)
def combine_parts(row: Row, y: int, x: int, parts: Array, roots: Array, output: Array) -> None:
    of = row.of
    gap = np.int64(np.uint32(of.nfft) // np.uint32(row.count))
    k = np.int64(np.uint32(y) % np.uint32(row.count))
    sign = np.float32(-1 if 2 * k > row.count else 1)
    at = row.parts + 2 * min(k, row.count - k) * gap * of.frames + x
    re, im, angle = np.float32(0), np.float32(0), 0
    for _ in range(gap):
        a, b = parts[np.uint64(at)], parts[np.uint64(at + of.frames)] * sign
        cos, sin = roots[np.uint64(2 * angle)], roots[np.uint64(2 * angle + 1)]
        re, im = re + a * cos - b * sin, im + a * sin + b * cos
        at, angle = at + 2 * of.frames, angle + y
        angle -= of.nfft if angle >= of.nfft else 0
    power = re * re + im * im
    output[np.uint64(row.target + y * of.stride_f + x * of.stride_t)] = power if of.power == 2 else math.sqrt(power)
