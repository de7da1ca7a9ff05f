"""Files in the cache directory, which any number of processes share."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pipeflow.custom import cache_root, log

if TYPE_CHECKING:
    from filelock import BaseFileLock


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
    log.warning("%s is not writable; set PIPEFLOW_CACHE_DIR to keep what goes there", instead_of)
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


def file_lock(path: Path) -> "BaseFileLock":
    """A lock that ends with its process, however that ends. Taking it raises `OSError` where there are no locks."""
    from filelock import FileLock  # slow to import

    return FileLock(path, thread_local=False, fallback_to_soft=False, poll_interval=0.005)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock, or give False if another has it and `wait` is off. Where there are no locks, everyone has it."""
    with contextlib.ExitStack() as held:
        granted = True
        try:
            held.enter_context(file_lock(path).acquire(blocking=wait))
        except OSError as error:
            granted = wait or not isinstance(error, TimeoutError)
        yield granted


@contextlib.contextmanager
def making(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """The right to make `path`, as `locked` gives it. It only saves work, since writes are atomic."""
    lock = path.with_name(f".{path.name}.lock")
    with locked(lock, wait=wait) as granted:
        try:
            yield granted
        finally:
            if granted:
                with contextlib.suppress(OSError):
                    lock.unlink()
