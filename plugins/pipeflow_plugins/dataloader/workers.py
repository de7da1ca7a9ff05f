"""A data set's worker processes.

They start as torch's do, by default with `fork` and anew for each epoch. So a data set need not be picklable, and what
a script changes in it between epochs takes effect. Large tensors come back in torch's shared memory.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any, TypeAlias

from pipeflow.external.processes import portable
from pipeflow_plugins.dataloader.fetcher import Failures, Fetcher
from pipeflow_plugins.dataloader.generators import seed_all
from pipeflow_plugins.pytorch import torch

Line: TypeAlias = Callable[..., tuple[Failures, Any]]  # calls a method of one `Fetcher`, by its name

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 5
_SMALL_BYTES = 1 << 17  # a tensor up to this size is copied sooner than its shared memory is handed over


class InProcess:
    """What `num_workers=0` has for workers."""

    def __init__(self, loader: Any) -> None:
        self._fetcher = Fetcher(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)
        self.running = True

    def line(self) -> contextlib.AbstractContextManager[Line]:
        return contextlib.nullcontext(self.call)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._fetcher, method)(*arguments)

    def stop(self) -> None:
        self.running = False


class Workers:
    """Each has a line for every batch that it may be asked for at once, so that it never waits for the next."""

    def __init__(self, loader: Any, seed: int) -> None:
        context, count = loader.multiprocessing_context or multiprocessing.get_context(), loader.num_workers
        self._timeout = loader.timeout or float("inf")
        self._idle: SimpleQueue[tuple[Any, Connection]] = SimpleQueue()
        self._lock, self._cause = threading.RLock(), ""  # only one thread can learn a process's exit status
        processes: list[Any] = []
        self.stop = weakref.finalize(self, _stop, processes, os.getpid(), self._lock)
        lines = []
        for number in range(count):
            ours, theirs = zip(*(context.Pipe() for _ in range(max(1, loader.prefetch_factor))), strict=True)
            info = {"id": number, "num_workers": count, "seed": seed + number, "dataset": loader.dataset}
            job = info, loader.worker_init_fn, loader.collate_fn, loader.batch_sampler is not None
            process = context.Process(target=_serve, args=(list(theirs), *job), daemon=True)
            process.start()
            processes.append(process)
            for connection in theirs:
                connection.close()
            lines.append([(process, connection) for connection in ours])
        for turn in zip(*lines, strict=True):
            for line in turn:
                self._idle.put(line)

    @property
    def running(self) -> bool:
        return self.stop.alive

    @contextlib.contextmanager
    def line(self) -> Iterator[Line]:
        line = self._idle.get()
        try:
            yield lambda *request: self._call(*line, request)
        finally:
            self._idle.put(line)

    def _call(self, process: Any, connection: Connection, request: tuple[Any, ...]) -> Any:
        deadline = time.monotonic() + self._timeout
        try:
            connection.send_bytes(_pickled(request))
            while not connection.poll(_POLL_SECONDS):
                if time.monotonic() > deadline:
                    raise self._give_up(lambda: _timed_out(process, self._timeout))
                with self._lock:
                    if not process.is_alive():  # a child of its own may be keeping the line open
                        raise EOFError
            reply = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._give_up(lambda: _obituary(process)) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _give_up(self, why: Callable[[], str]) -> RuntimeError:
        """Stopping fails the other lines too, and all of them report the first cause."""
        with self._lock:
            self._cause = self._cause or why()
            self.stop()
        return RuntimeError(self._cause)


def _timed_out(process: Any, seconds: float) -> str:
    process.kill()  # there is no use in waiting for its batch
    return f"DataLoader timed out after {seconds} seconds"


def _obituary(process: Any) -> str:
    process.join(_EXIT_SECONDS)
    status = process.exitcode
    how = f"was killed by signal {-status}" if status and status < 0 else f"exited with status {status}"
    return f"DataLoader worker {process.pid} {how}. To debug it, use num_workers=0"


def _stop(processes: list[Any], owner: int, lock: "threading.RLock") -> None:
    if os.getpid() != owner:
        return
    with lock:
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join(_EXIT_SECONDS)  # not for ever: one that waits for a lost disk cannot be killed


def _serve(lines: list[Connection], info: dict[str, Any], init: Any, collate_fn: Any, batched: bool) -> None:
    """A worker's life, which ends with its parent's."""
    parent, broken = os.getppid(), None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that multiprocessing removes its files
    torch.set_num_threads(1)
    worker = torch.utils.data._utils.worker  # `get_worker_info` has no public setter
    worker._worker_info = worker.WorkerInfo(**info)
    seed_all(info["seed"])
    try:
        if init:
            init(info["id"])
    except Exception as error:
        broken = portable(error)
    fetchers = {line: Fetcher(info["dataset"], collate_fn, batched) for line in lines}
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            ready = wait(lines, _POLL_SECONDS)
            for line in [line for line in lines if line in ready]:
                method, *arguments = line.recv()
                if method == "load":  # some data sets key a generator of their own by `torch.initial_seed()`
                    torch.default_generator.manual_seed(arguments[1].at(0))
                with _undisturbed():
                    reply = _pickled(broken) if broken else _reply(getattr(fetchers[line], method), arguments)
                line.send_bytes(reply)
                lines.remove(line)
                lines.append(line)  # the others have waited longer


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Put off being stopped for a while, since a data set may be in the middle of writing a file to its cache."""
    asked = False

    def later(*_: object) -> None:
        nonlocal asked
        asked = True
        signal.alarm(_EXIT_SECONDS)  # at exit, multiprocessing would wait for ever

    usual = signal.signal(signal.SIGTERM, later)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
        if asked:
            signal.raise_signal(signal.SIGTERM)


def _reply(method: Line, arguments: list[Any]) -> bytes:
    try:
        failures, batch = method(*arguments)
        return _pickled(({row: portable(error) for row, error in failures.items()}, batch))
    except Exception as error:
        return _pickled(portable(error))


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout is torch.strided and not vars(value):
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold it
                if value.nbytes <= _SMALL_BYTES:
                    return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _pickled(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
