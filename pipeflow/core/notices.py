"""What pipeflow says while it works. All of it follows the level and the handlers of the "pipeflow" logger."""

import contextlib
import io
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from pipeflow.errors import printable

QUIET_SECONDS = 1.0  # quick work passes in silence

log = logging.getLogger("pipeflow")


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # or a thread outlives the bar


class _LoggedBar(_Bar):
    _logged = -1

    def display(self, *where: Any, **more: Any) -> None:
        if self.n != self._logged:
            self._logged = self.n
            log.info("%s", str(self))


class _UnlessRedirected(logging.Handler):
    """Shows notices on stderr, until the program gives the logger, or the root logger, a handler of its own."""

    def is_alone(self) -> bool:
        return log.handlers == [self] and not (log.propagate and logging.root.handlers)

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr and self.is_alone():
            _Bar.write(f"pipeflow: {printable(record.getMessage())}", sys.stderr)


_Bar.set_lock(threading.RLock())  # tqdm's own lock would settle multiprocessing's start method
log.addHandler(_handler := _UnlessRedirected())
log.setLevel(log.level or logging.INFO)


@contextlib.contextmanager
def progress(activity: str, total: int | None = None, unit: str = "files") -> Iterator[Any]:
    """Explain a pause, if the with-block turns out to be one. Gives a tqdm bar: call `update` if there are steps.

    The bar is drawn on a terminal. Elsewhere, or if the log is redirected, it is a record every few seconds.
    """
    activity = printable(activity)
    common = {"total": total, "unit": f" {unit}", "delay": QUIET_SECONDS, "miniters": 1}
    if drawn := log.isEnabledFor(logging.INFO) and _handler.is_alone() and sys.stderr and sys.stderr.isatty():
        bar = _Bar(desc=f"pipeflow: {activity}", mininterval=0.2, **common)
    else:
        bar = _LoggedBar(desc=activity, mininterval=5, ncols=0, file=io.StringIO(), **common)
    timer = threading.Timer(QUIET_SECONDS, lambda: None if drawn and bar.n else log.info("%s", activity))
    timer.start()
    try:
        with bar:
            yield bar
    finally:
        timer.cancel()
        timer.join()
