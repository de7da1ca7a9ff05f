"""Where a consumer stands in the data."""

import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from pipeflow.runtime import agreement
from pipeflow.runtime.program import Program
from pipeflow.runtime.streams import Iteration
from pipeflow.sampling import state
from pipeflow.sampling.sampler import Sampler, Step


class Position:
    """The next step of a loader, or of `Pipeline.run`. Where the external sources must be follows from it."""

    def __init__(self, program: Program, sampler: Sampler) -> None:
        self._program = program
        self.step = sampler.step(0)
        self._moved = False
        if sampler.like_dali and not sampler.quotas:
            agreement.warn_of_lengths({node: order.length for node, order in program.orders.items()})
        elif not sampler.like_dali:
            agreement.warn_of_seeds(program.options)

    def advance(self) -> None:
        first, self._moved = not self._moved, True
        if first and self.step.sampler.ranks == 1:  # no sooner, as a framework may yet shard the loader
            agreement.warn_if_unsharded(self._program.sources)
        self.step = self.step.next

    def begin(self, epoch: int) -> None:
        if (step := self.step).segments and step.position and step.iteration == step.sampler.steps:
            warnings.warn(
                f"epoch {step.epoch} was ended after {step.iteration} steps, as many as the first has, but it has "
                f"{step.steps_left} more. Ask for len(loader) before each epoch; in Lightning, give the Trainer "
                "reload_dataloaders_every_n_epochs=1",
                stacklevel=3,
            )
        self.step = self.step.sampler.step(epoch)

    @property
    def counted_step(self) -> Step:
        """The step, for questions about the length of the epoch."""
        if not self.has_length:
            raise TypeError("the length of an external source is not known before it ends")
        return self.step

    @property
    def has_length(self) -> bool:
        return bool(self._program.sources)

    @property
    def in_streams(self) -> tuple[int, Iteration]:
        """The epoch, and how many of its batches the external sources have given."""
        step = self.step
        batches = Fraction(step.samples_before, step.sampler.batch_size)
        return step.epoch, batches if self._streams_count_samples else step.iteration

    def save(self) -> dict[str, Any]:
        return state.save(self.step, self._program.fingerprints)

    def restore(self, saved: Mapping[str, Any], *, seeded: bool) -> None:
        sampler, streams = self.step.sampler, self._program.streams
        # Ranks that were seeded one by one must not all take the seed of the rank that saved.
        step = state.restore(saved, sampler, self._program.fingerprints, keep_seed=seeded and sampler.ranks > 1)
        if any(stream.rewinds for stream in streams):
            state.check_streams(saved, sampler, any_batch_size=self._streams_count_samples)
        if step != self.step and not all(stream.rewinds for stream in streams):
            warnings.warn("an external source cannot be rewound, so it carries on from where it is", stacklevel=3)
        self.step = step

    @property
    def _streams_count_samples(self) -> bool:
        return self._program.streams.go_to_any_sample and not self.step.sampler.ordering.deals
