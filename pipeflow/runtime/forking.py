"""Making `fork` wait for the batches in flight.

A child gets its parent's locks but not the threads that would release them, and readers hold locks while they fetch.
"""

import os
import sys
import threading
import time

from pipeflow.runtime.workers import on_pipeline_thread

WAIT_SECONDS = 10.0  # a batch that takes longer is left behind, and the child may not use its pipeline

_gate = threading.RLock()  # held during a fork, so that no batch begins
_running: dict[int, object] = {}  # what each lane is making a batch for
_torn: list[object] = []
_deadline = 0.0
_modules = 0


def begin_batch(owner: object) -> None:
    global _modules
    with _gate:
        _running[threading.get_ident()] = owner
        # The newest hook runs first. Ours must come before those of libraries, such as h5py, that take their own locks.
        if _modules != len(sys.modules) and hasattr(os, "register_at_fork"):
            _modules = len(sys.modules)
            os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)


def end_batch() -> None:
    _running.pop(threading.get_ident(), None)


def forget(owner: object) -> None:
    """`owner` is closed, so a batch of its that is stuck need not be waited for."""
    for lane, other in _running.copy().items():
        if other is owner:
            _running.pop(lane, None)


def is_torn(owner: object) -> bool:
    """Whether this process was forked in the middle of one of `owner`'s batches."""
    return owner in _torn


def _before() -> None:
    global _deadline
    _gate.acquire()
    _deadline = _deadline or time.monotonic() + WAIT_SECONDS
    while _running and time.monotonic() < _deadline and not on_pipeline_thread():  # which would wait for itself
        time.sleep(0.001)


def _after() -> None:
    global _deadline
    _deadline = 0.0
    _gate.release()


def _in_child() -> None:
    _torn.extend(_running.values())
    _running.clear()
    _after()
