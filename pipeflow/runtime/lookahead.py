"""Telling slow storage which samples come next."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Samples, Step


@dataclass
class _Coming:
    """A step after those in flight. It is worked out once for all readers."""

    step: Step
    samples: Samples
    sources: Array | None
    announced: dict[int, int]  # how many of its samples each reader has heard of


class Lookahead:
    """Announces each step after those in flight once, to the data sets that have a `lookahead`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._coming: deque[_Coming] = deque()
        self._steps = [0] * len(program.datasets)  # how many of those each reader has heard of
        self._samples = [0] * len(program.datasets)

    def announce_from(self, first: Step) -> None:
        while self._coming and self._coming[0].step != first:  # now in flight, or left behind by a jump
            for reader, count in self._coming.popleft().announced.items():
                self._steps[reader] -= 1
                self._samples[reader] -= count
        for reader, (node, dataset) in enumerate(self._program.datasets.items()):
            if first.sampler.quotas and not first.sampler.quotas[self._program.scopes[node]]:
                continue  # its weight is 0, so no step has a sample of it
            while max(self._samples[reader], self._steps[reader]) < dataset.lookahead:
                if (coming := self._after(first, self._steps[reader])) is None:
                    break
                samples = coming.samples
                if coming.sources is not None:
                    samples = samples.take(np.flatnonzero(coming.sources == self._program.scopes[node]))
                coming.announced[reader] = count = len(samples)
                self._steps[reader] += 1
                self._samples[reader] += count
                if count:
                    dataset.anticipate(first.sampler.indices(samples, reader))

    def _after(self, first: Step, steps: int) -> _Coming | None:
        """None if an empty epoch is in the way."""
        while len(self._coming) <= steps:
            step = self._coming[-1].step.next if self._coming else first
            if step.is_empty:
                return None
            samples = step.samples()
            self._coming.append(_Coming(step, samples, step.sampler.sources(samples), {}))
        return self._coming[steps]
