"""Epochs over a pipeline. Framework plugins subclass `Loader` and only convert the tensors."""

import operator
import warnings
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, Literal, Self

import numpy as np

from pipeflow import state
from pipeflow.errors import GraphError
from pipeflow.pipeline import Pipeline
from pipeflow.runtime.delivery import BatchInfo
from pipeflow.runtime.sampler import Step
from pipeflow.runtime.streams import Ended
from pipeflow.tensors import Batch, Tensor


class Loader:
    """An iterable that gives one epoch per `for` loop, as NumPy arrays.

    It yields what the pipeline's function returned: an array, a tuple or a dict. An output whose samples differ in
    shape is a list, from the first batch in which they do.

    Args:
        pipe: The pipeline.
        last_batch: "partial" gives every sample exactly once, "drop" leaves out an incomplete last step, and "pad"
            fills it with repeated samples, which `info.valid` tells apart.
    """

    def __init__(self, pipe: Pipeline, last_batch: Literal["partial", "drop", "pad"] = "partial") -> None:
        if not isinstance(pipe, Pipeline):
            hint = ". Call the @pipeline_def function to make one" if callable(pipe) else ""
            raise TypeError(f"Loader takes a Pipeline, not {type(pipe).__name__}{hint}")
        if last_batch not in ("partial", "drop", "pad"):
            raise ValueError(f'last_batch must be "partial", "drop" or "pad", not {last_batch!r}')
        if not (pipe.program.sources or pipe.program.streams):
            raise GraphError("a pipeline without a reader or an external source has no epochs; use pipe.run()")
        sampler = pipe.program.sampler(pipe.batch_size, pipe.seed, last_batch)
        self.pipe = pipe
        self._ragged: set[int] = set()  # outputs that stay lists, even in a last batch of one sample
        self.info: BatchInfo | None = None  # describes the batch just yielded
        self._step = sampler.step(0)  # the next one to yield
        self._begun = False  # whether a loop has asked for a batch of this epoch, so that a new one abandons it
        self._restored: int | None = None  # the epoch of a state just loaded
        self._spent = False  # whether the next loop is that epoch's remainder, and nothing remains
        self._loop = object()  # names the one loop that may take batches

    def convert(self, tensor: Tensor) -> Any:
        """One tensor in the form that this loader yields."""
        return np.asarray(tensor.as_cpu())

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._step.epoch

    @property
    def samples_left(self) -> int:
        """How many samples this rank has yet to get in that epoch, without padding."""
        return self._counted_step.samples_left()

    def __len__(self) -> int:
        return self._counted_step.sampler.steps

    def __bool__(self) -> bool:
        return True  # whether or not it has a length

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            self._move_to(self._step.sampler.step(self.epoch + 1))
        self._loop = object()
        spent, self._spent = self._spent, False
        return iter(()) if spent else _Epoch(self)

    def peek(self) -> list[Batch]:
        """The next batch's outputs, without taking it or reporting its failures. Empty if there is no such batch."""
        self._place_streams()
        try:
            return self.pipe.peek(self._step)
        except Ended:
            return []

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. Naming the epoch of a state just loaded keeps its position."""
        if (epoch := operator.index(epoch)) not in state.EPOCHS:
            raise ValueError(f"epoch must not be negative or above {state.EPOCHS[-1]}, but is {epoch}")
        if epoch == self._restored:
            self._spent = epoch != self.epoch  # "drop" with larger steps than were saved can leave nothing
        else:
            self._move_to(self._step.sampler.step(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON data. Any rank's state restores every rank."""
        return state.save(self._step, self._fingerprints())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop continue from a saved position, with any batch size and number of ranks."""
        sampler = self._step.sampler
        # Ranks that were seeded one by one must not all take the seed of the rank that saved.
        keep_seed = self.pipe.seeded and sampler.ranks > 1
        streams = self.pipe.program.streams
        step = state.restore(state_dict, sampler, self._fingerprints(), keep_seed=keep_seed)
        if any(stream.rewinds for stream in streams):
            state.check_streams(state_dict, sampler, any_batch_size=self._streams_count_samples)
        if step != self._step and not all(stream.rewinds for stream in streams):
            warnings.warn("an external source cannot be rewound, so it carries on from where it is", stacklevel=2)
        self._move_to(step)
        self._restored = state_dict["epoch"]

    def close(self) -> None:
        self.pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _counted_step(self) -> Step:
        if not self.pipe.program.sources:
            raise TypeError("the length of an external source is not known before it ends")
        return self._step

    @property
    def _streams_count_samples(self) -> bool:
        return self.pipe.program.streams.go_to_any_sample and not self._step.sampler.ordering.deals

    def _place_streams(self) -> None:
        if self.pipe.program.streams:
            step = self._step
            batches = Fraction(step.samples_before, step.sampler.batch_size)
            self.pipe.seek(step.epoch, batches if self._streams_count_samples else step.iteration)

    def _fingerprints(self) -> list[str]:
        return [dataset.fingerprint for dataset in self.pipe.program.datasets.values()]

    def _move_to(self, step: Step) -> None:
        self._step, self._loop = step, object()
        self._begun, self._restored, self._spent = False, None, False

    def _next_batch(self) -> Any:
        self._begun, self._restored = True, None
        while not (batches := self._fetch()):  # a stream's batch that was dropped, or failed as a whole
            self._step = self._step.next
        outputs = self.pipe.structured([self._converted(n, batch) for n, batch in enumerate(batches)])
        self._step = self._step.next
        self._begun = self._step.position > 0
        return outputs

    def _fetch(self) -> list[Batch]:
        self._place_streams()
        try:
            batches, self.info = self.pipe.fetch(self._step)
        except Ended:
            if self.pipe.program.sources:
                raise RuntimeError("an external source ended before the readers' epoch; give it cycle=True") from None
            self._step, self._begun = self._step.sampler.step(self.epoch + 1), False
            raise StopIteration from None
        return batches

    def _converted(self, output: int, batch: Batch) -> Any:
        if not batch.is_dense_tensor():
            self._ragged.add(output)
        return [self.convert(item) for item in batch] if output in self._ragged else self.convert(batch.as_tensor())


class _Epoch:
    """Not a generator, because a generator cannot go on after raising a `SampleError`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._loop = loader._loop
        self._epoch = loader.epoch
        self._finished = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._finished:
            raise StopIteration
        if self._loop is not self._loader._loop:
            raise RuntimeError("this loop was ended by a newer loop over the loader, set_epoch or load_state_dict")
        try:
            return self._loader._next_batch()
        finally:
            self._finished = self._loader.epoch != self._epoch
