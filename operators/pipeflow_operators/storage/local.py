"""Reading local files without the GIL. Never through mmap: a file truncated under a mapping kills the process.

A file is open only while one sample is read from it, so no number of shards can exhaust the descriptors.
"""

import os
import stat
from collections.abc import Callable

import numpy as np

from pipeflow.custom import Context, Ragged, Row, record
from pipeflow.custom.kernels import Task, task
from pipeflow.native.foreign import INT, LONG, POINTER, c_function
from pipeflow.types import Array

_RANGE = record(
    path=np.int64, start=np.int64, size=np.int64, data=np.int64, limit=np.int64, whole=np.int32, resized=np.int32
)
_IS_POSIX = all(hasattr(os, name) for name in ("O_CLOEXEC", "O_NONBLOCK", "pread"))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK if _IS_POSIX else 0  # opening a named pipe would otherwise hang
_SEEK_END = os.SEEK_END

_open = c_function("open", INT, POINTER, INT)
_lseek = c_function("lseek", LONG, INT, LONG, INT)
_pread = c_function("pread", LONG, INT, POINTER, LONG, LONG)
_close = c_function("close", INT, INT)


class Resized(OSError):
    """A file has been replaced or written to since it was measured."""


def prepare() -> None:
    if not _IS_POSIX:
        raise OSError("pipeflow reads local files with POSIX calls, which this system lacks: on Windows, run it in WSL")
    _measure.load()
    _load.load()


def measure(ctx: Context, paths: Array, name: Callable[[int], str], limit: int) -> Array:
    """The sizes of the files whose zero-terminated paths are at these addresses. `name(i)` is the same path."""
    rows = np.empty(len(paths), _RANGE)
    rows["path"], rows["limit"] = paths, limit
    ctx.run(Task(_measure, rows, lambda i: _diagnose(name(i), 0, None, limit)), light=True)
    ctx.stop_at_failures()
    return rows["size"].copy()


def loading(paths: Array, starts: Array | None, target: Ragged, name: Callable[[int], str]) -> Task:
    """The task that fills each sample of `target` from its file. Without `starts`, a sample must be all of it."""
    rows = np.zeros(len(paths), _RANGE)
    rows["path"], rows["size"], rows["data"] = paths, target.sizes, target.addresses
    rows["start"], rows["whole"] = (0, True) if starts is None else (starts, False)

    def explain(index: int) -> Exception:
        if rows["resized"][index]:
            return Resized("the file keeps changing while it is being read")
        return _diagnose(name(index), int(rows["start"][index]), int(rows["size"][index]), 0)

    return Task(_load, rows, explain)


def too_large(size: int, limit: int) -> OSError:
    return OSError(f"it has {size:,} bytes; the limit, max_file_bytes, is {limit:,}")


def cut_short(start: int, size: int) -> OSError:
    return OSError(f"the file is cut short: it ends before byte {start + size:,}")


def _diagnose(path: str, start: int, size: int | None, limit: int) -> Exception:
    """Repeat what failed in Python, which knows errno."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return OSError("not a regular file")
        if size is None and status.st_size > limit:
            return too_large(status.st_size, limit)
        with open(path, "rb") as file:
            file.seek(start)
            if size is not None and len(file.read(size)) < size:
                return cut_short(start, size)
    except OSError as error:
        return error
    return OSError("the file changed while it was being read")


@task(_RANGE)
def _measure(file: Row, scratch: int) -> bool:
    descriptor = _open(file.path, _FLAGS)
    if descriptor < 0:
        return False
    file.size = _lseek(descriptor, 0, _SEEK_END)
    _close(descriptor)
    return bool(0 <= file.size <= file.limit)


@task(_RANGE)
def _load(file: Row, scratch: int) -> bool:
    descriptor = _open(file.path, _FLAGS)
    if descriptor < 0:
        return False
    done, file.resized = 0, file.whole and _lseek(descriptor, 0, _SEEK_END) != file.size
    while done < file.size:
        count = _pread(descriptor, file.data + done, file.size - done, file.start + done)
        if count <= 0:
            break
        done += count
    _close(descriptor)
    return bool(done == file.size and not file.resized)
