"""The hot loop: workers claim samples and take each through a few compiled tasks, all without the GIL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numba import types

from pipeflow.native.intrinsics import call, claim
from pipeflow.native.jit import Kernel, array_of, compiled, record
from pipeflow.types import Array

_CALL = record(function=np.int64, table=np.int64, row_size=np.int64)
_COUNTER = array_of(np.int64, writable=True)


def _unexplained(index: int) -> Exception:
    return RuntimeError("a kernel failed")


@dataclass(frozen=True)
class Task:
    """A `@task` kernel with its table, one row per sample."""

    kernel: Kernel
    table: Array
    explain: Callable[[int], Exception] = _unexplained  # why the kernel returned False for a sample


class Chain:
    """One pass over a batch. Any number of threads may call `run` together."""

    def __init__(self, tasks: Sequence[Task], cancelled: Array) -> None:
        self._tasks = tasks
        self._calls = np.array([(t.kernel.address, t.table.ctypes.data, t.table.strides[0]) for t in tasks], _CALL)
        self._cancelled = cancelled
        self._next = np.zeros(1, np.int64)
        self._failed_task = np.full(len(tasks[0].table), -1)

    def run(self, scratch: int) -> None:
        run_chain(self._calls, self._next, self._cancelled, self._failed_task, scratch)

    def failures(self) -> dict[int, Exception]:
        failed = (self._failed_task >= 0).nonzero()[0].tolist()
        return {index: self._tasks[self._failed_task[index]].explain(index) for index in failed}


@compiled(array_of(_CALL), _COUNTER, _COUNTER, _COUNTER, types.int64, nogil=True)
def run_chain(calls: Array, next_sample: Array, cancelled: Array, failed_task: Array, scratch: int) -> None:
    while not cancelled[0]:
        sample = claim(next_sample)
        if sample >= len(failed_task):
            return
        for n in range(len(calls)):
            if not call(calls[n].function, (calls[n].table + sample * calls[n].row_size, scratch)):
                failed_task[sample] = n
                break
