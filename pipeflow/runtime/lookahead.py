"""Telling slow storage which samples come next."""

from collections import deque

from pipeflow.runtime.program import Program
from pipeflow.sampling.sampler import Step


class Lookahead:
    """Announces each step after those in flight once, to the data sets that have a `lookahead`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._announced: list[deque[Step]] = [deque() for _ in program.datasets]

    def announce_from(self, first: Step) -> None:
        for reader, (dataset, steps) in enumerate(zip(self._program.datasets.values(), self._announced, strict=True)):
            while steps and steps[0] != first:  # now in flight, or left behind by a jump
                steps.popleft()
            while len(steps) * first.sampler.batch_size < dataset.lookahead:
                steps.append(step := steps[-1].next if steps else first)
                dataset.anticipate(self._program.indices(step.sampler, step.samples(), reader))
