"""Calling one function on processes of its own.

They are fresh interpreters that never import the main script: the function travels by value where it has to. A result's
arrays come back through an unnamed shared-memory file, which nothing can leave behind.
"""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import cloudpickle
import numpy as np

from pipeflow.runtime.workers import Threads

_POLL_SECONDS = 0.5
# Ctrl-C reaches the whole process group, and is the parent's to act on.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[3:]; "
    f"from {__name__} import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


def packed(function: Callable[..., Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise TypeError(
            f"parallel=True sends the source to other processes, but it cannot be pickled: {error}. "
            "Open files and connections on first use instead"
        ) from error


def portable(error: Exception) -> Exception:
    """An exception that will survive the way to the parent, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a worker process:\n{trace}")
    return error


class Processes:
    """Calls start in the order given. A process that dies fails its call. If it `revives`, the next starts it again."""

    def __init__(self, function: bytes, count: int, *, revives: bool = True) -> None:
        self.count = count
        self._pid = os.getpid()
        self._workers = [_Worker(function, revives) for _ in range(count)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = Threads(count, "pipeflow-process")

    def submit(self, *arguments: Any) -> Future[Any]:
        if os.getpid() != self._pid:
            raise RuntimeError("parallel=True cannot be used after fork. Make the pipeline in the new process instead")
        future: Future[Any] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                worker = self._idle.get()
                try:
                    future.set_result(worker.call(arguments))
                except Exception as error:
                    future.set_exception(error)
                self._idle.put(worker)

        self._threads.submit(call)
        return future

    def close(self) -> None:
        if os.getpid() == self._pid:
            for worker in self._workers:
                worker.close()
            self._threads.stop(then=self._close_files)

    def _close_files(self) -> None:
        for worker in self._workers:
            worker.close_files()


class _Worker:
    def __init__(self, function: bytes, revives: bool) -> None:
        self._function = function
        self._revives = revives
        self._memory = _shared_file()
        self._closed = self._dead = self._fresh = False
        self._start()

    def call(self, arguments: tuple[Any, ...]) -> Any:
        if self._closed:
            raise RuntimeError("the pipeline is closed")
        if self._dead:
            if not self._revives:
                raise RuntimeError("a worker process died, and its source cannot be rewound to where it was")
            self._start()
        try:
            if self._fresh:
                self._connection.send_bytes(self._function)
                self._fresh = False
            self._connection.send(arguments)
            while not self._connection.poll(_POLL_SECONDS):
                if self._process.poll() is not None:  # a child of its own may be keeping the connection open
                    raise EOFError
            message, sizes = self._connection.recv()
        except (EOFError, OSError):
            raise self._obituary() from None
        buffers = [np.empty(size, np.uint8) for size in sizes]
        _transfer(os.preadv, self._memory.fileno(), [buffer.data for buffer in buffers])
        result = pickle.loads(message, buffers=buffers)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.wait()

    def close_files(self) -> None:
        self._connection.close()
        self._memory.close()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        files = theirs.fileno(), self._memory.fileno()
        command = [sys.executable, "-c", _PROGRAM, *map(str, (*files, *sys.path))]
        with theirs:
            self._process = subprocess.Popen(command, pass_fds=files, stdin=subprocess.DEVNULL)
        self._fresh, self._dead = True, False

    def _obituary(self) -> RuntimeError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
        self._process.kill()
        self._dead, status = True, self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return RuntimeError("the pipeline is closed" if self._closed else f"a worker process {how}")


def serve(socket: int, memory: int) -> None:
    """The worker's side. It ends when the parent does."""
    connection, function = Connection(socket), None
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        pickled = connection.recv_bytes()
        while True:
            arguments = connection.recv()
            buffers: list[pickle.PickleBuffer] = []
            try:
                if function is None:
                    function = pickle.loads(pickled)
                message = cloudpickle.dumps(function(*arguments), buffer_callback=buffers.append)
            except Exception as error:
                message, buffers = cloudpickle.dumps(portable(error)), []
            views = [buffer.raw() for buffer in buffers]
            os.ftruncate(memory, sum(map(len, views)))  # so that one huge result does not keep its memory
            _transfer(os.pwritev, memory, views)
            sys.stdout.flush()  # the process will be killed, not asked to leave
            connection.send((message, list(map(len, views))))


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers, and one that is in a slow call does not notice by itself."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _transfer(move: Callable[..., int], file: int, views: list[memoryview]) -> None:
    offset = 0
    for view in views:
        while len(view):
            count = move(file, [view], offset)
            view, offset = view[count:], offset + count


def _shared_file() -> io.FileIO:
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("pipeflow"), "r+")
    return tempfile.TemporaryFile(buffering=0)
