"""The consumer's side of `on_error`. A failure counts when its batch is taken, not when it is prefetched."""

import sys
import warnings

from pipeflow.errors import ErrorBudgetExceeded, SampleError, SampleWarning
from pipeflow.runtime.delivery import Delivery, OnError
from pipeflow.runtime.sampler import Step


class FailureLog:
    def __init__(self, on_error: OnError, budget: int | None) -> None:
        self.on_error = on_error
        self.budget = budget
        self.failures: list[SampleError] = []
        self._epoch = -1
        self._failed_this_epoch: set[int] = set()

    def settle(self, delivery: Delivery, step: Step) -> None:
        """Report a batch's failures. After an exception, a further call carries on with the rest."""
        known_length = step.sampler.length if step.sampler.orders else 0
        budget = max(100, known_length // 100) if self.budget is None else self.budget
        while delivery.failures:
            error = delivery.failures.pop(0)
            if self.on_error == "raise":
                raise error
            self._record(error)
            if len(self._failed_this_epoch) > budget:
                raise ErrorBudgetExceeded(
                    f"more than error_budget={budget} samples failed in epoch {error.epoch}; "
                    f"pipe.failures lists them. The last was {error}"
                ) from error
            verb = "skipped" if self.on_error == "skip" else "replaced"
            warnings.warn(f"{verb} {error}", SampleWarning, stacklevel=_users_stack_level())

    def nothing_left(self) -> ErrorBudgetExceeded:
        last = f" The last failure was {self.failures[-1]}" if self.failures else ""
        return ErrorBudgetExceeded(f"a whole batch failed, and so did every sample tried in its place.{last}")

    def _record(self, error: SampleError) -> None:
        _drop_tracebacks(error)
        self.failures.append(error)
        if error.epoch != self._epoch:
            self._epoch, self._failed_this_epoch = error.epoch, set()
        self._failed_this_epoch.add(error.index)


def _users_stack_level() -> int:
    """The `stacklevel` at which the caller's warning points to whoever asked for the batch."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("pipeflow", "pipeflow_plugins"):
        frame, level = frame.f_back, level + 1
    return level


def _drop_tracebacks(error: BaseException | None) -> None:
    """A traceback keeps its frames alive, and they keep a whole batch."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
