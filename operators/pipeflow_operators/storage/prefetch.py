"""Remote reads, many at a time and ahead of need."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import wait
from typing import NamedTuple

from pipeflow.custom import Cancelled
from pipeflow.types import Array
from pipeflow_operators.storage.disk import cache_folder, digest
from pipeflow_operators.storage.remote import Bytes
from pipeflow_operators.storage.sample_cache import KeptSamples
from pipeflow_operators.storage.storage import Storage

_SLACK = 64  # batches; what was anticipated longer ago than the look-ahead and this was a wrong guess
_CANCEL_SECONDS = 0.1


class Request(NamedTuple):
    url: str
    start: int
    size: int | None  # None for the whole file


class Prefetcher:
    """All of its state belongs to the event loop's thread, so it needs no locks."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._remote = storage, storage.remote
        self._slots = asyncio.Semaphore(int(storage.max_requests))
        self._kept = KeptSamples(cache_folder("samples"), storage.cache_bytes) if storage.cache_bytes else None
        self._ahead: dict[Request, asyncio.Task[Bytes | Exception | None]] = {}
        self._guesses: deque[dict[Request, object]] = deque()
        self._held: dict[Request, int] = {}
        self._held_bytes = 0

    def anticipate(self, requests: Sequence[Request]) -> None:
        self._remote.loop.call_soon_threadsafe(self._start, requests)

    def fetch(self, requests: Sequence[Request], cancelled: Array) -> list[Bytes | Exception]:
        future = self._remote.submit(self._gather(requests))
        while not wait([future], _CANCEL_SECONDS).done:
            if cancelled[0]:
                future.cancel()
                raise Cancelled
        return future.result()

    def put_back(self, contents: dict[Request, Bytes]) -> None:
        """Keep the good samples of a batch that is about to be fetched again without its bad ones."""
        self._remote.loop.call_soon_threadsafe(self._start, list(contents), contents)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has already gone
            self._remote.loop.call_soon_threadsafe(self._forget, 0)

    def _start(self, requests: Sequence[Request], known: dict[Request, Bytes] | None = None) -> None:
        self._guesses.append({})
        for request in requests:
            if request not in self._ahead:
                task = self._remote.loop.create_task(self._guess(request, known[request] if known else None))
                self._ahead[request] = task
                self._guesses[-1][request] = id(task)
        self._forget(self._storage.lookahead + _SLACK)

    def _forget(self, keep: int) -> None:
        while len(self._guesses) > keep:
            for request, identity in self._guesses.popleft().items():
                if id(self._ahead.get(request)) == identity and (task := self._claim(request)):
                    task.cancel()

    def _claim(self, request: Request) -> asyncio.Task[Bytes | Exception | None] | None:
        self._held_bytes -= self._held.pop(request, 0)
        return self._ahead.pop(request, None)

    def _hold(self, request: Request, size: int) -> None:
        if self._ahead.get(request) is asyncio.current_task():
            self._held_bytes += size - self._held.get(request, 0)
            self._held[request] = size

    async def _guess(self, request: Request, data: Bytes | Exception | None) -> Bytes | Exception | None:
        if data is None:
            async with self._slots:
                if request in self._ahead and self._held_bytes + (request.size or 1) > self._storage.prefetch_bytes:
                    return None
                self._hold(request, request.size or 0)
                data = await self._read(request)
        self._hold(request, 0 if isinstance(data, Exception) else len(data))
        return data

    async def _gather(self, requests: Sequence[Request]) -> list[Bytes | Exception]:
        tasks = {request: self._claim(request) for request in dict.fromkeys(requests)}
        for request, task in tasks.items():
            if task is None or (task.done() and task.result() is None):
                tasks[request] = self._remote.loop.create_task(self._demand(request))
        try:
            found = {request: await task if task else None for request, task in tasks.items()}
            for request, data in found.items():
                if data is None:
                    found[request] = await self._demand(request)
            return [data for request in requests if (data := found[request]) is not None]
        finally:
            for task in filter(None, tasks.values()):
                task.cancel()

    async def _demand(self, request: Request) -> Bytes | Exception:
        async with self._slots:
            return await self._read(request)

    async def _read(self, request: Request) -> Bytes | Exception:
        try:
            return await (self._read_through(self._kept, request) if self._kept else self._remote.read(*request))
        except Exception as error:
            return error.with_traceback(None)

    async def _read_through(self, kept: KeptSamples, request: Request) -> Bytes:
        """A shard's version is known from indexing it. A whole file's takes a request, which is made once in a run."""
        key, stamp = digest(self._storage.key(request.url), *request[1:]), self._storage.last_stamp(request.url)
        entry = kept.get(key)
        if stamp is None and entry and entry.is_confirmed:
            return entry.data
        if stamp is None and not entry and kept.is_full:
            return await self._remote.read(*request)
        size, marks = stamp or await self._remote.version(request.url)
        if size is None and not marks:  # nothing would show that it has changed
            return await self._remote.read(*request)
        version = digest(size, marks)
        if entry and entry.version == version:
            kept.confirm(key)
            return entry.data
        kept.put(key, version, data := await self._remote.read(*request))
        return data
