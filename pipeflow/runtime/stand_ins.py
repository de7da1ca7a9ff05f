"""Filling the places of samples that failed or were dropped."""

from dataclasses import replace

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.runtime.context import Context, Resources
from pipeflow.runtime.evaluation import Result, evaluate
from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Sampler, Samples

_ATTEMPTS = 64
_ATTEMPTS_PAST_FILTERS = 1 << 20
_CANDIDATES_AT_ONCE = 256


def mended(
    program: Program, sampler: Sampler, samples: Samples, first: Result, resources: Resources, *, replaces: bool
) -> tuple[Samples, Result]:
    """The samples that a batch ends up with, padding last, and their outputs."""
    # Padding repeats a sample whose failure is reported at its own turn.
    failures = {row: error for row, error in first.failures.items() if samples.valid[row]}
    search, failed = _Search(program, sampler, samples, resources, first), np.array(sorted(first.failures), np.int64)
    pads, groups = sampler.last_batch == "pad", samples.groups
    if replaces or (pads and groups is None):
        search.fill(failed)
    valid = np.zeros(len(samples), bool)
    valid[list(search.found) if replaces else first.rows] = True
    valid &= samples.valid
    if not search.found:
        search.find_any(int(failed[0]) if len(failed) else 0)
    donors = {row: row for row in search.found}
    if pads and donors:
        donors |= dict.fromkeys(_unfilled(sampler, samples, list(donors)), min(donors))
    rows = np.array(sorted(donors, key=lambda row: (not valid[row], row)), np.int64)
    copied = np.array([donors[row] for row in rows.tolist()], np.int64)
    if groups is not None:  # numbered anew, since rows of padding have moved to the end
        groups = np.diff(groups[rows], prepend=-1).astype(bool).cumsum()
    found = replace(samples, picks=search.picks, positions=search.positions)
    final = replace(found.take(copied), valid=valid[rows], groups=groups)
    if not donors or (np.array_equal(copied, first.rows) and len(first.rows)):
        return final, Result(rows, first.outputs, failures)
    if program.packs:
        last = evaluate(program, sampler, final, resources)
        failures |= {int(rows[n]): error for n, error in last.failures.items() if final.valid[n]}
        return final.take(last.rows), Result(rows[last.rows], last.outputs, failures)
    outputs = []
    for k, output in enumerate(program.graph.outputs):
        items = [part.outputs[k][n] for part, n in map(search.found.__getitem__, copied.tolist())]
        outputs.append(Context(resources.unlimited, output.node, final, sampler.seed).stack(items, output.index))
    return final, Result(rows, outputs, failures)


def _unfilled(sampler: Sampler, samples: Samples, filled: list[int]) -> list[int]:
    """The places that a full batch lacks: any that is empty, or the first of each packed row that is."""
    if samples.groups is None:
        return sorted(set(range(len(samples))) - set(filled))
    if not (sampler.ordering._packing and sampler.ordering._packing.of_rows):
        return []
    return list(samples.groups.searchsorted(np.setdiff1d(samples.groups, samples.groups[filled])).tolist())


class _Search:
    def __init__(self, program: Program, sampler: Sampler, samples: Samples, resources: Resources, first: Result):
        self._program, self._sampler, self._samples, self._resources = program, sampler, samples, resources
        self.picks, self.positions = samples.picks.copy(), samples.positions.copy()
        self.found = {row: (first, n) for n, row in enumerate(first.rows.tolist())}  # where a row's outputs are
        self._others = 0 if program.streams and not program.sources else min(_ATTEMPTS, sampler.length)

    def fill(self, rows: Array) -> None:
        samples, room = self._samples, self._room(rows)
        # A stream has nothing but this batch to offer, and a reader beside it must stay paired with it while it can.
        neighbours = len(samples) - 1 if self._program.streams else 0
        for attempt in range(-neighbours, self._others):
            if not len(rows):
                break
            if attempt < 0:
                neighbour = samples.take((rows + attempt) % len(samples))
                stand_ins = replace(samples.take(rows), picks=neighbour.picks, rows=neighbour.rows)
            else:
                stand_ins = self._sampler.stand_ins(samples.take(rows), attempt, None if room is None else room[rows])
            rows = np.delete(rows, self._try(rows, stand_ins).rows)

    def find_any(self, row: int) -> None:
        """So that the batch is not empty. A filter may pass few samples, so ever more are tried at once."""
        if self._program.streams:
            return self.fill(np.array([row]))
        filters, tried, failed = self._program.filters, 0, 0
        limit = min(_ATTEMPTS_PAST_FILTERS, 4 * max(self._sampler.length, _CANDIDATES_AT_ONCE))
        limit = limit if filters else self._others
        # Only what the filter drops is a reason to go on for long. Failures may be a mistake that no sample escapes.
        while tried < limit and not self.found and (failed < _ATTEMPTS or 2 * failed < tried):
            attempts = np.arange(tried, tried := min(tried + min(tried, _CANDIDATES_AT_ONCE) + 1, limit))
            rows = np.full(len(attempts), row)
            stand_ins = self._sampler.stand_ins(self._samples.take(rows), attempts)
            if filters:  # a random condition would drop all that have this row's draws
                stand_ins = replace(stand_ins, positions=stand_ins.positions + attempts)
            failed += len(self._try(rows, stand_ins).failures)

    def _try(self, rows: Array, stand_ins: Samples) -> Result:
        apart = None if stand_ins.groups is None else np.arange(len(rows))
        part = evaluate(self._program, self._sampler, replace(stand_ins, groups=apart), self._resources)
        for n, passed in reversed(list(enumerate(part.rows.tolist()))):
            row = int(rows[passed])
            self.found[row] = part, n
            self.picks[row], self.positions[row] = stand_ins.picks[passed], stand_ins.positions[passed]
        return part

    def _room(self, rows: Array) -> Array | None:
        """What each may take, if they share what the samples in their packed rows leave."""
        groups, packing = self._samples.groups, self._sampler.ordering._packing
        if groups is None or packing is None:
            return None
        kept, count = list(self.found), groups[-1] + 1
        used = np.bincount(groups[kept], self._sampler.lengths(self._samples)[kept], count)
        return np.asarray((packing.capacity - used) / np.bincount(groups[rows], minlength=count).clip(1))[groups]
