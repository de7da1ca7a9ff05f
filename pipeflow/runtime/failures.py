"""The consumer's side of `on_error`. A failure counts when its batch is taken, not when it is prefetched."""

import sys
import warnings
from collections import OrderedDict
from typing import Any

import numpy as np

from pipeflow.errors import ErrorBudgetExceeded, SampleError, SampleWarning
from pipeflow.runtime.delivery import Delivery, OnError
from pipeflow.sampling.sampler import Step

SAMPLES_KEPT = 10_000  # or all that one epoch's budget allows, if that is more
_OUR_MODULES = ("pipeflow.", "pipeflow_plugins.")


class FailureLog:
    """Remembers each bad sample once, and only so many, since a run may last for weeks."""

    def __init__(self, on_error: OnError, budget: int | None) -> None:
        self.on_error = on_error
        self.budget = budget
        self._latest: OrderedDict[tuple[str, int], SampleError] = OrderedDict()
        self._epoch = -1
        self._failed_this_epoch: set[tuple[str, int]] = set()
        self._shown: dict[Any, Any] = {}  # Python's record of warnings, which in the user's module would only grow

    @property
    def failures(self) -> list[SampleError]:
        return list(self._latest.values())

    def settle(self, delivery: Delivery, step: Step) -> None:
        """Report a batch's failures. After an exception, a further call carries on with the rest."""
        known_length = step.sampler.length if step.sampler.orders else 0
        budget = max(100, known_length // 100) if self.budget is None else self.budget
        while delivery.failures:
            if self.on_error == "raise":
                # Unnamed: this frame is in its traceback, and a cycle would hold buffers.
                raise delivery.failures.pop(0)
            error = delivery.failures.pop(0)
            self._record(error, max(SAMPLES_KEPT, budget + 1))
            if len(self._failed_this_epoch) > budget:
                raise ErrorBudgetExceeded(
                    f"more than error_budget={budget} samples failed in epoch {error.epoch}; "
                    f"pipe.failures lists them. The last was {error}"
                ) from error
            self._warn(f"{'skipped' if self.on_error == 'skip' else 'replaced'} {error}")

    def nothing_left(self, *, filters: bool) -> ErrorBudgetExceeded:
        last = f" The last failure was {next(reversed(self._latest.values()))}" if self._latest else ""
        if filters:
            return ErrorBudgetExceeded(
                f"fn.keep_if left nothing of a batch, or of the samples tried in its place. "
                f"Is its condition ever true?{last}"
            )
        return ErrorBudgetExceeded(f"a whole batch failed, and so did every sample tried in its place.{last}")

    def _record(self, error: SampleError, room: int) -> None:
        _let_go_of_batch(error, set())
        if earlier := self._latest.pop((error.source, error.index), None):
            error.count = earlier.count + 1
        self._latest[error.source, error.index] = error
        if len(self._latest) > room:
            self._latest.popitem(last=False)
        if len(self._shown) > room:
            self._shown.clear()
        if error.epoch != self._epoch:
            self._epoch, self._failed_this_epoch = error.epoch, set()
        self._failed_this_epoch.add((error.source, error.index))

    def _warn(self, message: str) -> None:
        """The warning points to whoever asked for the batch."""
        frame = sys._getframe()
        while (module := frame.f_globals.get("__name__", "")).startswith(_OUR_MODULES) and frame.f_back:
            frame = frame.f_back
        warnings.warn_explicit(message, SampleWarning, frame.f_code.co_filename, frame.f_lineno, module, self._shown)


def _let_go_of_batch(error: BaseException | None, seen: set[int]) -> None:
    """A traceback's frames keep a whole batch alive, and so does a view of one sample."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.__traceback__ = None
    if isinstance(error, AttributeError):
        error.obj = None
    if any(isinstance(value, np.ndarray) for value in error.args):
        error.args = tuple(value.copy() if isinstance(value, np.ndarray) else value for value in error.args)
    vars(error).update({name: value.copy() for name, value in vars(error).items() if isinstance(value, np.ndarray)})
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *grouped):
        _let_go_of_batch(other, seen)
