"""Telling slow storage which samples come next."""

from collections import deque

import numpy as np

from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Step


class Lookahead:
    """Announces each step after those in flight once, to the data sets that have a `lookahead`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._announced: list[deque[tuple[Step, int]]] = [deque() for _ in program.datasets]
        self._ahead = [0] * len(program.datasets)  # the samples in those steps

    def announce_from(self, first: Step) -> None:
        for reader, ((node, dataset), steps) in enumerate(
            zip(self._program.datasets.items(), self._announced, strict=True)
        ):
            if first.sampler.quotas and not first.sampler.quotas[self._program.scopes[node]]:
                continue  # its weight is 0, so no step has a sample of it
            while steps and steps[0][0] != first:  # now in flight, or left behind by a jump
                self._ahead[reader] -= steps.popleft()[1]
            while self._ahead[reader] < dataset.lookahead and len(steps) < dataset.lookahead:
                step = steps[-1][0].next if steps else first
                samples = step.samples()
                if (sources := step.sampler.sources(samples)) is not None:
                    samples = samples.take(np.flatnonzero(sources == self._program.scopes[node]))
                steps.append((step, len(samples)))
                self._ahead[reader] += len(samples)
                if len(samples):
                    dataset.anticipate(step.sampler.indices(samples, reader))
