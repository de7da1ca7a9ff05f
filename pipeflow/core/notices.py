"""What pipeflow says while it works. All of it goes through, or follows the level of, the "pipeflow" logger."""

import logging
import sys
from typing import Any

from tqdm import tqdm

from pipeflow.errors import printable

QUIET_SECONDS = 1.0  # quick work passes in silence

log = logging.getLogger("pipeflow")


class _UnlessRedirected(logging.Handler):
    """Shows notices on stderr, until the program gives the logger, or the root logger, a handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            tqdm.write(f"pipeflow: {printable(record.getMessage())}", sys.stderr)


log.addHandler(_UnlessRedirected())
log.setLevel(log.level or logging.INFO)


def progress(activity: str, total: int | None = None, unit: str = "files") -> Any:
    """A tqdm bar on stderr that explains a pause. Use it in a with-block, and call `update`."""
    return tqdm(
        desc=f"pipeflow: {printable(activity)}",
        total=total,
        unit=f" {unit}",
        delay=QUIET_SECONDS,
        mininterval=0.2 if sys.stderr and sys.stderr.isatty() else 5,  # a log file gets a line for each update
        disable=not log.isEnabledFor(logging.INFO),
    )
