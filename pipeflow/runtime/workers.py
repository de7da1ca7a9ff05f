"""The worker threads, and how many there should be."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from pipeflow.distributed import share_of_cores

T = TypeVar("T")

_thread = threading.local()


class Threads:
    """Threads that run calls in the order given. Unlike the standard pool's, they never hold up the process's exit."""

    def __init__(self, count: int, name: str) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.threads = [threading.Thread(target=self._serve, name=f"{name}-{n}", daemon=True) for n in range(count)]
        for thread in self.threads:
            thread.start()

    def submit(self, call: Callable[[], None]) -> None:
        self._queue.put(call)

    def share(self, work: Callable[[], None], helpers: int, *, join_in: bool = False) -> None:
        """Run `work`, which claims items until none is left, on up to `helpers` threads, and wait until it is done."""
        job = _Job(work)
        for _ in range(min(helpers, len(self.threads))):
            self.submit(job.help)
        if join_in:
            job.help()
        job.wait()

    def stop(self, then: Callable[[], None] | None = None) -> None:
        """End the threads once they have run what is queued. The last to finish calls `then`."""
        barrier = threading.Barrier(len(self.threads), action=then)

        def finish() -> None:
            _thread.serving = False
            barrier.wait()

        for _ in self.threads:
            self.submit(finish)

    def _serve(self) -> None:
        _thread.serving, _thread.resources = True, {}
        with contextlib.ExitStack() as _thread.cleanup:
            while _thread.serving:
                self._queue.get()()


def on_pipeline_thread() -> bool:
    return hasattr(_thread, "resources")


def thread_resource(key: Hashable, create: Callable[[], contextlib.AbstractContextManager[T]]) -> T:
    """The calling pipeline thread's own instance of something. It is entered on first use, and left on `close()`."""
    resources: dict[Hashable, Any] = _thread.resources
    if key not in resources:
        resources[key] = _thread.cleanup.enter_context(create())
    resource: T = resources[key]
    return resource


class _Job:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self._helpers = 0
        self._done: SimpleQueue[None] = SimpleQueue()  # far cheaper than an Event
        self._errors: list[BaseException] = []

    def help(self) -> None:
        with self._lock:
            if (work := self._work) is None:
                return
            self._helpers += 1
        try:
            work()
        except BaseException as error:
            self._errors.append(error)
        with self._lock:
            self._work = work = None  # nothing is left to claim, so latecomers need not start
            self._helpers -= 1
            if not self._helpers:
                self._done.put(None)

    def wait(self) -> None:
        self._done.get()
        if self._errors:
            raise self._errors.pop()


def usable_cores() -> int:
    """This rank's share of the cores, given its affinity, the container's quota and the other ranks on the machine."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return share_of_cores(allowed, machine, _cpu_quota())


def _cpu_quota(root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")) -> float:
    """The smallest quota of this process's control group and of those above it, in cores."""
    groups: dict[str, str] = {}  # by controller, which is "" for all those of version 2
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in memberships.read_text().splitlines()):
            groups |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    cores = math.inf
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        own = Path(groups.get(controller, ""))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                texts = [(root / controller / group / file).read_text() for file in files]
                quota, period = map(int, " ".join(texts).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
