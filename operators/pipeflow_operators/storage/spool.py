"""Files that are on local disk only while they are being read."""

import contextlib
import itertools
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

from pipeflow_operators.storage.disk import cache_folder, file_lock, locked


class Spool:
    """One user's folder in the cache directory. If that user is killed, the next one removes it."""

    def __init__(self, budget: int | None) -> None:
        root = cache_folder("streams")
        self._folder, self._numbers, self._largest = root / os.urandom(8).hex(), itertools.count(), 0
        with locked(root / ".lock"):
            for folder in root.glob("[!.]*"):
                with contextlib.suppress(OSError), file_lock(folder / ".held").acquire(blocking=False):
                    shutil.rmtree(folder)
            self._folder.mkdir()
            hold = file_lock(self._folder / ".held")
            with contextlib.suppress(OSError):
                hold.acquire()
        self._budget = shutil.disk_usage(root).free // 2 if budget is None else int(budget)
        self.close = weakref.finalize(self, _remove, self._folder, os.getpid(), hold)

    @contextlib.contextmanager
    def file(self) -> Iterator[Path]:
        """The name for a file that lasts as long as the block."""
        path = self._folder / str(next(self._numbers))
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def measure(self, path: Path) -> None:
        """Let `has_room` learn from a finished file."""
        self._largest = max(self._largest, path.stat().st_size)

    def has_room(self, files: int) -> bool:
        """Whether so many files are within the budget, if they are like those so far."""
        return files * self._largest <= self._budget


def _remove(folder: Path, owner: int, hold: object) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
