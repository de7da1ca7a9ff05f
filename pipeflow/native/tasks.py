"""The hot loop: workers claim samples and take each through a few compiled tasks, all without the GIL."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import address
from pipeflow.native.foreign import INT, POINTER, c_function
from pipeflow.native.intrinsics import address_of, call, claim
from pipeflow.native.jit import Kernel, array_of, compiled, helper, record

_CALL = record(function=np.int64, table=np.int64, row_size=np.int64, bracket=np.int64)
_COUNTER = array_of(np.int64, writable=True)
_MONOTONIC = time.CLOCK_MONOTONIC
_clock_gettime = c_function("clock_gettime", INT, INT, POINTER)


def _unexplained(index: int) -> Exception:
    return RuntimeError("a kernel failed")


class Task(NamedTuple):
    """A `@task` kernel with its table, one row per sample."""

    kernel: Kernel
    table: Array
    explain: Callable[[int], Exception] = _unexplained  # why the kernel returned False for a sample
    phase: str = ""  # what its time counts as, if not as the rest of its operator's
    # A callback `(scratch, entering)` that each worker runs before its first sample and after its last.
    bracket: Kernel | None = None


class Chain:
    """One pass over a batch. Any number of threads may call `run` together."""

    def __init__(self, tasks: Sequence[Task], cancelled: Array) -> None:
        self._tasks = tasks
        self._calls = np.array(
            [
                (t.kernel.address, address(t.table), t.table.strides[0], t.bracket.address if t.bracket else 0)
                for t in tasks
            ],
            _CALL,
        )
        self._cancelled = cancelled
        self._next = np.zeros(1, np.int64)
        self._failed_task = np.full(len(tasks[0].table), -1)

    def run(self, scratch: int) -> Array:
        """Returns the nanoseconds that this thread spent in each task."""
        spent, clock = np.ones(len(self._tasks), np.int64), np.empty(2, np.int64)
        run_chain(self._calls, self._next, self._cancelled, self._failed_task, spent, clock, scratch)
        return spent

    def failures(self) -> dict[int, Exception]:
        failed = (self._failed_task >= 0).nonzero()[0].tolist()
        return {index: self._tasks[self._failed_task[index]].explain(index) for index in failed}


@compiled(array_of(_CALL), _COUNTER, _COUNTER, _COUNTER, _COUNTER, _COUNTER, types.int64, nogil=True)
def run_chain(
    calls: Array, next_sample: Array, cancelled: Array, failed_task: Array, spent: Array, clock: Array, scratch: int
) -> None:
    _run_brackets(calls, scratch, 1)
    then = _now(clock)
    while not cancelled[0]:
        sample = claim(next_sample)
        if sample >= len(failed_task):
            break
        for n in range(len(calls)):
            if not call(calls[n].function, (calls[n].table + sample * calls[n].row_size, scratch)):
                failed_task[sample] = n
                break
            if len(calls) > 1:
                now = _now(clock)
                spent[n], then = spent[n] + now - then, now
    _run_brackets(calls, scratch, 0)


@helper
def _run_brackets(calls: Array, scratch: int, entering: int) -> None:
    for n in range(len(calls)):
        if calls[n].bracket:
            call(calls[n].bracket, (scratch, np.int64(entering)))


@helper
def _now(clock: Array) -> int:
    _clock_gettime(_MONOTONIC, address_of(clock))
    return int(clock[0] * 1_000_000_000 + clock[1])
