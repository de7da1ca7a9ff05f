"""Short-lived copies of this process. Kernels are closures, which no fresh interpreter could be sent."""

import contextlib
import gc
import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def forked(count: int, work: Callable[[T], None], items: Sequence[T]) -> Iterator[None]:
    """`count` children each call `work` on all items, until the block ends. Rely on none of them: they may fail."""
    parent, children = os.getpid(), []
    try:
        # Python and JAX warn that a child of several threads may hang. This one is not waited for.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
            for _ in range(count):
                children.append(os.fork() or _serve(parent, work, items))
        yield
    finally:
        if os.getpid() != parent:  # Ctrl-C came before the child had given up its handlers
            os._exit(1)
        for child in children:
            with contextlib.suppress(OSError):
                if not os.waitpid(child, os.WNOHANG)[0]:  # so the number is still our child's
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


def _serve(parent: int, work: Callable[[T], None], items: Sequence[T]) -> NoReturn:
    """Runs none of the program's finalisers, signal handlers or exit handlers, and says nothing."""
    try:
        gc.disable()
        logging.disable()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for item in items:
            if os.getppid() == parent:
                work(item)
    finally:
        os._exit(0)
