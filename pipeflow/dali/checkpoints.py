"""DALI's checkpoints, which here are a loader's state as JSON bytes."""

import json
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any

from pipeflow.building.definition import Definition
from pipeflow.building.runner import Runner
from pipeflow.errors import StateError
from pipeflow.runtime.position import Position
from pipeflow.sampling.sharding import LastBatch
from pipeflow.tensors import Batch


class CheckpointedRunner(Runner):
    """Starts `run` and loaders from a checkpoint, and saves the position of whichever was used last."""

    def __init__(self, definition: Definition, checkpoint: bytes | str | None) -> None:
        super().__init__(definition)
        self.restored = None if checkpoint is None else _parsed(checkpoint)
        self._followed: Position | None = None

    def epochs(self, last_batch: LastBatch) -> Position:
        self._followed = self._resumed(super().epochs(last_batch))
        return self._followed

    @cached_property
    def endless(self) -> Position:
        position = self._resumed(super().endless)
        if saved := self.restored:
            sampler, (epoch, iteration) = position.step.sampler, saved["streams"]
            if saved["laps"] and sampler.last_batch == "wrap":
                start = saved["epoch"] - saved["laps"], saved["position"] + saved["laps"] * sampler.length
                position.step = sampler.step(*start)
            batches = Fraction(iteration)
            self.program.streams.seek(epoch, batches.numerator if batches.denominator == 1 else batches)
        return position

    def seek(self, position: Position) -> None:
        self._followed = position
        super().seek(position)

    def run(self, feed: Callable[[], None] | None = None) -> list[Batch]:
        self._followed = None
        return super().run(feed)

    def checkpoint(self, **more: Any) -> bytes:
        with self.turn:
            position, streams = self._followed or self.endless, self.program.streams
            epoch, iteration = position.in_streams if self._followed else (streams.epoch, streams.iteration)
            # `run` counts on past the end of an epoch, which a state does not.
            laps, within = divmod(position.step.position, position.step.sampler.length)
            state = position.save() | {"epoch": position.step.epoch + laps, "position": within, "laps": laps}
            return json.dumps(state | {"streams": [epoch, str(iteration)]} | more).encode()

    def _resumed(self, position: Position) -> Position:
        if self.restored:
            position.restore(self.restored, seeded=self.settings.seeded)
        return position


def _parsed(checkpoint: bytes | str) -> dict[str, Any]:
    try:
        state = json.loads(checkpoint)
    except (ValueError, TypeError):
        state = None
    if not (isinstance(state, dict) and {"laps", "streams"} <= state.keys()):
        raise StateError("this is not from pipeflow's checkpoint() or checkpoints(). DALI's own cannot be read")
    return state
