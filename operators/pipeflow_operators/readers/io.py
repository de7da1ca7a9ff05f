"""Reading whole files without the GIL. Never through mmap: a file truncated under a mapping kills the process."""

import os
import stat
from collections.abc import Callable

import numpy as np

from pipeflow.native.foreign import INT, LONG, POINTER, c_function
from pipeflow.native.jit import Row, record, task
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.tasks import Task
from pipeflow.types import Array

MAX_FILE_BYTES = 1 << 36

_FILE = record(path=np.int64, size=np.int64, data=np.int64)
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a named pipe would otherwise hang
_SEEK_END = os.SEEK_END

_open = c_function("open", INT, POINTER, INT)
_lseek = c_function("lseek", LONG, INT, LONG, INT)
_read = c_function("read", LONG, INT, POINTER, LONG)
_close = c_function("close", INT, INT)


def prepare() -> None:
    _measure.load()
    _load.load()


def read_files(ctx: Context, paths: Array, name: Callable[[int], str]) -> Ragged:
    """The contents of the files whose zero-terminated paths are at these addresses. `name(i)` is the same path."""
    files = np.empty(len(paths), _FILE)
    files["path"] = paths
    ctx.run(Task(_measure, files, lambda i: _diagnose(name(i))), light=True)
    ctx.stop_at_failures()
    contents = ctx.allocate(files["size"][:, None].copy(), np.uint8)
    files["data"] = contents.addresses
    ctx.run(Task(_load, files, lambda i: _diagnose(name(i))), light=True)
    return contents


def _diagnose(path: str) -> Exception:
    """Repeat what failed in Python, which knows errno."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return OSError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            return OSError(f"the file has {status.st_size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        with open(path, "rb") as file:
            file.read()
    except OSError as error:
        return error
    return OSError("the file changed while it was being read")


@task(_FILE)
def _measure(file: Row, scratch: int) -> bool:
    descriptor = _open(file.path, _FLAGS)
    if descriptor < 0:
        return False
    file.size = _lseek(descriptor, 0, _SEEK_END)
    _close(descriptor)
    return bool(0 <= file.size <= MAX_FILE_BYTES)


@task(_FILE)
def _load(file: Row, scratch: int) -> bool:
    descriptor = _open(file.path, _FLAGS)
    if descriptor < 0:
        return False
    done = 0
    while done < file.size:
        count = _read(descriptor, file.data + done, file.size - done)
        if count <= 0:
            break
        done += count
    _close(descriptor)
    return bool(done == file.size)
