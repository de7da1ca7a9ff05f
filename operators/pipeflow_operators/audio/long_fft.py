"""The spectrum of one long signal. Every sixteenth sample goes to one lane, and a second transform joins the lanes."""

import functools

import numpy as np

from pipeflow.custom import Context, Ragged, Row, address, record
from pipeflow.custom.kernels import Task, array_at, task
from pipeflow.native.vector import LANES, gather, load, store
from pipeflow.types import Array
from pipeflow_operators.audio import fft
from pipeflow_operators.audio.common import FLOAT, table
from pipeflow_operators.audio.fft import ELEMENT

UNIT = LANES * ELEMENT  # the length must be a multiple of this

_JOB = record(
    along=fft.PLAN,
    across=fft.PLAN,
    **dict.fromkeys(("source", "length", "target", "nfft", "turns", "power"), np.int64),
)


def run(ctx: Context, signals: Ragged, sizes: Array, power: int, output: Ragged) -> None:
    distinct, which = np.unique(sizes, return_inverse=True)
    plans, turns = [fft.plan(size // LANES) for size in distinct.tolist()], list(map(_turns, distinct.tolist()))
    across = fft.plan(2 * LANES)  # a complex transform of `LANES` elements
    jobs = table(_JOB, len(sizes), source=signals.addresses, target=output.addresses, nfft=sizes, power=power)
    jobs["along"], jobs["across"] = np.array([plan.row for plan in plans])[which], across.row
    jobs["length"], jobs["turns"] = np.minimum(signals.sizes, sizes), np.array(list(map(address, turns)))[which]
    ctx.run(Task(transform_signal, jobs), scratch=plans[-1].scratch + across.scratch)


@functools.lru_cache(8)
def _turns(nfft: int) -> Array:
    """For each bin of the lanes' spectra, what makes up for each lane's delay."""
    angles = -2 * np.pi / nfft * np.outer(np.arange(nfft // ELEMENT + 1), np.arange(LANES))
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(FLOAT)


@task(_JOB)
def transform_signal(job: Row, scratch: int) -> bool:
    nfft, count = job.nfft, job.along.size + 1
    signal, output = array_at(job.source, job.length, np.float32), array_at(job.target, nfft // 2 + 1, np.float32)
    bins, places = array_at(job.along.bins, count, fft.BIN_TYPE), array_at(job.across.bins, LANES, fft.BIN_TYPE)
    turns = array_at(job.turns, count * ELEMENT, np.float32)
    memory = array_at(scratch + -scratch % fft.ALIGNMENT, nfft + 2 * UNIT, np.float32)
    work, block, spare = memory[:nfft], memory[nfft : nfft + UNIT], memory[nfft + UNIT :]
    for n in range(len(signal)):
        work[np.uint64(n)] = signal[np.uint64(n)]
    work[len(signal) :] = 0
    fft.transform(work, spare, job.along)
    for first in range(0, count, LANES):
        first = min(first, count - LANES)
        for n in range(LANES):
            re, im = fft.spectrum_bin(work, bins[first + n])
            cos, sin = load(turns, (first + n) * ELEMENT), load(turns, (first + n) * ELEMENT + LANES)
            store(spare, n * ELEMENT, re * cos - im * sin)
            store(spare, n * ELEMENT + LANES, re * sin + im * cos)
        for lane in range(LANES):
            store(block, lane * ELEMENT, gather(spare, lane, ELEMENT))
            store(block, lane * ELEMENT + LANES, gather(spare, lane + LANES, ELEMENT))
        fft.transform(block, spare, job.across)
        for n in range(LANES):
            at, k = places[n].own, first + n * (nfft // LANES)
            value = fft.strength((load(block, at), load(block, at + LANES)), job.power)
            if 2 * n < LANES:
                store(output, k, value)
            else:  # these mirror the bins in between
                store(spare, 0, value)
                store(output, nfft - k - LANES + 1, gather(spare, LANES - 1, -1))
    return True
