"""Whether files are as they were, for results that are kept between runs."""

import errno
import hashlib
import os
import time
from dataclasses import replace
from typing import NamedTuple

from pipeflow.custom import progress
from pipeflow_operators.storage.files import FileSet
from pipeflow_operators.storage.paths import display, is_url

_AT_ONCE = 4096
_FINE_TICK, _COARSE_TICK = 0.02, 2.0  # seconds that a file system's clock may stand still, if it shows fractions or not
_LASTING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG)


class Versions(NamedTuple):
    digest: bytes  # changes whenever a file does, unless there is a doubt
    doubt: str
    settled: float  # before this time, a file could be written to again and keep its times


def versions(files: FileSet) -> Versions:
    """Look at every file now. Programs can set a file's time of modification back, but not its time of change."""
    storage = files._storage
    anew = replace(storage)  # which remembers no answers
    doubts, settled = list[str](), [0.0]

    def version(path: str) -> object:
        try:
            if not is_url(path):
                status = os.stat(path)
                tick = _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
                settled[0] = max(settled[0], status.st_ctime + tick)
                return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
            size, marks = anew._version(path)
        except OSError as error:
            if not is_lasting(error):
                doubts.append(f"{display(path)} cannot be looked at")
            return display(path), error.errno
        if not marks:
            doubts.append(f"the server does not say when {display(path)} changes")
        elif storage.versions.get(path, (size, marks)) != (size, marks):  # copies of the old one may be read
            doubts.append(f"{display(path)} has changed since the pipeline was made")
        elif "etag=" not in marks:  # a time, in whole seconds
            settled[0] = max(settled[0], time.time() + _COARSE_TICK)
        return storage.key(path), size, marks

    digest = hashlib.blake2b()
    with progress("checking whether the files have changed", len(files)) as bar:
        for first in range(0, len(files), _AT_ONCE):
            paths = [files.path(file) for file in range(first, min(first + _AT_ONCE, len(files)))]
            digest.update(repr(anew.each(version, paths, paths)).encode())
            bar.update(len(paths))
    return Versions(digest.digest(), min(doubts, default=""), min(settled[0], time.time() + _COARSE_TICK))


def is_lasting(error: BaseException | None) -> bool:
    """Whether a failure will recur until a file changes. That of a network, a disk or a full machine may pass."""
    if error is None:
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _LASTING
    from_store = isinstance(error, OSError) and str(error).startswith("cannot read ") and "://" in str(error)
    passes = from_store or isinstance(error, MemoryError | ConnectionError | TimeoutError | ImportError)
    return not passes and is_lasting(error.__cause__)
