"""Epochs over a pipeline. Framework plugins subclass `Loader` and only convert the tensors."""

import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Never, Self

import numpy as np

from pipeflow.errors import GraphError, refuse_torch_arguments
from pipeflow.external.forms import AsText, form_of
from pipeflow.graph.flow import Interleave
from pipeflow.graph.node import Graph
from pipeflow.graph.registry import refuse_unknown
from pipeflow.pipeline import Pipeline, runner_of
from pipeflow.runtime.delivery import BatchInfo
from pipeflow.runtime.streams import Ended
from pipeflow.sampling import state
from pipeflow.tensors import Batch, Tensor


class Loader:
    """An iterable that gives one epoch per `for` loop, as NumPy arrays.

    It yields what the pipeline's function returned: an array, a tuple or a dict. An output whose samples differ in
    shape is a list, from the first batch in which they do; `fn.ragged` makes it one from the start.

    Args:
        pipe: The pipeline.
        last_batch: "partial" gives every sample exactly once, "drop" leaves out an incomplete last step, and "pad"
            fills it with repeated samples, which `info.valid` tells apart.
    """

    def __init__(
        self, pipe: Pipeline, last_batch: Literal["partial", "drop", "pad"] = "partial", **unknown: Never
    ) -> None:
        refuse_torch_arguments(unknown)
        refuse_unknown(unknown, ["last_batch"])
        if not isinstance(pipe, Pipeline):
            hint = ". Call the @pipeline_def function to make one" if callable(pipe) else ""
            raise TypeError(f"Loader takes a Pipeline, not {type(pipe).__name__}{hint}")
        if last_batch not in ("partial", "drop", "pad"):
            raise ValueError(f'last_batch must be "partial", "drop" or "pad", not {last_batch!r}')
        self.pipe = pipe
        self._runner = runner_of(pipe)
        self._position = self._runner.epochs(last_batch)
        _check_texts(pipe.program.graph)
        self._forms = [form_of(output) for output in pipe.program.graph.outputs]
        # Outputs that stay lists, even in a last batch of one sample.
        self._ragged = {n for n, form in enumerate(self._forms) if form}
        self.info: BatchInfo | None = None  # describes the batch just yielded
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
        return self._position.step.epoch

    @property
    def samples_left(self) -> int:
        """How many samples this rank has yet to get in that epoch, without padding."""
        return self._position.counted_step.samples_left()

    def __len__(self) -> int:
        return self._position.counted_step.sampler.steps_in(self.epoch)

    def __bool__(self) -> bool:
        return True  # whether or not it has a length

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            self._position.begin(self.epoch + 1)
            self._end_loop()
        self._loop = object()
        spent, self._spent = self._spent, False
        return iter(()) if spent else _Epoch(self)

    def peek(self) -> list[Batch]:
        """The next batch's outputs, without taking it or reporting its failures. Empty if there is no such batch."""
        with self._runner.turn:
            self._runner.seek(self._position)
            try:
                return [] if self._position.step.is_empty else self._runner.peek(self._position.step)
            except Ended:
                return []

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. Naming the epoch of a state just loaded keeps its position."""
        if (epoch := operator.index(epoch)) not in state.EPOCHS:
            raise ValueError(f"epoch must not be negative or above {state.EPOCHS[-1]}, but is {epoch}")
        if epoch == self._restored:
            self._spent = epoch != self.epoch  # "drop" with larger steps than were saved can leave nothing
        else:
            self._position.begin(epoch)
            self._end_loop()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON data. Any rank's state restores every rank."""
        with self._runner.turn:
            return self._position.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop continue from a saved position, with any batch size and number of ranks."""
        self._position.restore(state_dict, seeded=self.pipe.seeded)
        self._end_loop()
        self._restored = state_dict["epoch"]

    def close(self) -> None:
        self.pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end_loop(self) -> None:
        self._loop = object()
        self._begun, self._restored, self._spent = False, None, False

    def _next_batch(self) -> Any:
        self._begun, self._restored = True, None
        while not (batches := self._fetch()):  # a stream's batch that was dropped, or failed as a whole
            self._position.advance()
        outputs = self._runner.definition.structure([self._converted(n, batch) for n, batch in enumerate(batches)])
        self._position.advance()
        self._begun = self._position.step.position > 0
        return outputs

    def _fetch(self) -> list[Batch]:
        if (step := self._position.step).is_empty:
            warnings.warn(step.sampler.emptiness(step.epoch), stacklevel=4)
            self._end_epoch()
        self._runner.seek(self._position)
        try:
            batches, self.info = self._runner.fetch(self._position.step)
        except Ended:
            if self._position.has_length:
                raise RuntimeError("an external source ended before the readers' epoch; give it cycle=True") from None
            self._end_epoch()
        return batches

    def _end_epoch(self) -> Never:
        self._position.begin(self.epoch + 1)
        self._begun = False
        raise StopIteration from None

    def _converted(self, output: int, batch: Batch) -> Any:
        if isinstance(form := self._forms[output], AsText):
            return form.texts(batch)
        if not batch.is_dense_tensor():
            self._ragged.add(output)
        return [self.convert(item) for item in batch] if output in self._ragged else self.convert(batch.as_tensor())


def _check_texts(graph: Graph) -> None:
    """An output has one form, so one source's encoding would be taken for that of all."""
    for node in graph.nodes:
        if isinstance(node.operator, Interleave):
            forms = map(form_of, node.inputs[: len(node.inputs) // 2])
            if len({form if isinstance(form, AsText) else None for form in forms}) > 1:
                raise GraphError(f"{node.origin}: the sources differ in fn.as_text. Call it once, after fn.interleave")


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
        with self._loader._runner.turn:
            if self._finished:
                raise StopIteration
            if self._loop is not self._loader._loop:
                raise RuntimeError("this loop was ended by a newer loop over the loader, set_epoch or load_state_dict")
            try:
                return self._loader._next_batch()
            finally:
                self._finished = self._loader.epoch != self._epoch
