"""Files in the cache directory, which any number of processes share."""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pipeflow.custom import cache_root
from pipeflow.errors import printable


def digest(*parts: object) -> str:
    """A file name for anything, which gives none of it away."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def cache_folder(name: str) -> Path:
    """A writable folder in the cache directory, or else one that lasts as long as the process."""
    folder = cache_root() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary(folder)


@functools.cache
def _temporary(instead_of: Path) -> Path:
    print(f"pipeflow: {instead_of} is not writable; set PIPEFLOW_CACHE_DIR to keep what goes there", file=sys.stderr)
    folder, owner = tempfile.mkdtemp(prefix="pipeflow-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that others see whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def making(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """The right to make `path`, or False if another has it and `wait` is off.

    It only saves work, since writes are atomic. So where the file system has no locks, everyone has the right.
    """
    lock = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as held:
        granted = True
        try:
            file = held.enter_context(open(lock, "ab"))
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough if a forked child has it open
            held.callback(lock.unlink, missing_ok=True)
        except BlockingIOError:
            granted = False
        except OSError:
            pass
        yield granted


@contextlib.contextmanager
def locked(path: Path) -> Iterator[int]:
    """A descriptor of a file that nobody else has meanwhile, where the file system has locks."""
    with contextlib.ExitStack() as held:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        held.callback(os.close, descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield descriptor


class Progress:
    """Explains a pause on stderr, with a line every few seconds. Quick work passes in silence."""

    quiet_seconds, interval_seconds = 1.0, 5.0

    def __init__(self, activity: str, total: int, unit: str = "files") -> None:
        self._activity, self._total, self._unit = printable(activity), total, unit
        self._done, self._spoken = 0, False
        self._due = time.monotonic() + self.quiet_seconds

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if time.monotonic() >= self._due or (self._spoken and self._done == self._total):
            self._due, self._spoken = time.monotonic() + self.interval_seconds, True
            count = f"{self._done:,} of {self._total:,} {self._unit}"
            print(f"pipeflow: {self._activity} for first use: {count}", file=sys.stderr, flush=True)
