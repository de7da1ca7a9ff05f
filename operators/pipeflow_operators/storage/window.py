"""Opening shards ahead of need, and letting go of them once they have been read."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from pipeflow.custom import Cancelled, progress
from pipeflow.errors import DatasetError
from pipeflow.types import Array

T = TypeVar("T")
Rows: TypeAlias = Mapping[int, Array]  # some samples' places in their shards, by shard

_BATCHES = 4  # that shards are opened ahead for at least, and that a shard is kept for after its last use
_GROWTH = 8  # announcing takes time, so the look-ahead grows by only this much for each sample that is read
_CANCEL_SECONDS, _CLOSE_SECONDS = 0.1, 0.5
_ABSENT_SECONDS = 60.0


class _Slot(Generic[T]):
    def __init__(self, size: int) -> None:
        self.opened: Future[T | Exception] = Future()
        self.dropped = threading.Event()
        self.unread = np.ones(size, bool)
        self.users = self.last_used = 0
        self.started = time.monotonic()

    @property
    def failure(self) -> Exception | None:
        result = self.opened.result() if self.opened.done() else None
        return result if isinstance(result, Exception) else None

    @property
    def deserves_another_try(self) -> bool:
        """After an outage at once. A shard that is missing or foreign is not asked for again by every batch."""
        if not isinstance(self.failure, FileNotFoundError | DatasetError):
            return self.failure is not None
        return not self.unread.any() or time.monotonic() - self.started > _ABSENT_SECONDS


class Window(Generic[T]):
    """The open shards of a reader that goes through `width` at a time. With a width of 0 they all stay open.

    `opening(shard, dropped)` is entered on a thread of the shard's own, and left when the shard is dropped.
    `has_room(count)` says whether so many may be open; it holds back only those that are not needed yet.
    """

    def __init__(
        self,
        sizes: Array,
        width: int,
        opening: Callable[[int, threading.Event], AbstractContextManager[T]],
        has_room: Callable[[int], bool],
    ) -> None:
        self._sizes, self._width, self._opening, self._has_room = sizes, width, opening, has_room
        self._span = width * int(sizes.max())  # the most samples that are read while one group is
        self._lock = threading.Lock()
        self._coming: dict[int, _Slot[T] | None] = {}  # in the order of need; None until it is being opened
        self._current: dict[int, _Slot[T]] = {}
        self._threads: list[threading.Thread] = []
        self._clock = self._batch = 0  # the samples asked for: in all, and the most at a time
        self._has_waited = False

    @property
    def lookahead(self) -> int:
        """Enough to hear of the next group when this one begins."""
        return min(max(self._span, _BATCHES * self._batch), _GROWTH * (self._clock + self._width))

    def anticipate(self, wanted: Rows) -> dict[int, T]:
        """Returns those of the shards that are open already."""
        with self._lock:
            slots = {shard: self._current[shard] for shard in wanted if shard in self._current}
            for shard, rows in wanted.items():
                if not (slot := slots.get(shard)):
                    self._coming.setdefault(shard)
                elif not slot.failure:  # it may be wanted for the next epoch
                    slot.unread[rows], slot.last_used = True, self._clock
            self._open_ahead()
        results = {shard: slot.opened.result() for shard, slot in slots.items() if slot.opened.done()}
        return {shard: result for shard, result in results.items() if not isinstance(result, Exception)}

    @contextlib.contextmanager
    def holding(self, wanted: Rows, cancelled: Array) -> Iterator[dict[int, T | Exception]]:
        """Each shard, or why it cannot be opened."""
        count = sum(map(len, wanted.values()))
        with self._lock:
            self._batch = max(self._batch, count)
            slots = {shard: self._take(shard) for shard in wanted}
        try:
            self._wait([slot.opened for slot in slots.values() if not slot.opened.done()], cancelled)
            yield {shard: slot.opened.result() for shard, slot in slots.items()}
        finally:
            with self._lock:
                self._clock += count
                for shard, slot in slots.items():
                    slot.unread[wanted[shard]] = bool(cancelled[0])
                    slot.users, slot.last_used = slot.users - 1, self._clock
                self._drop_idle()
                self._open_ahead()

    def close(self) -> None:
        with self._lock:
            for slot in filter(None, (*self._coming.values(), *self._current.values())):
                slot.dropped.set()
            self._coming, self._current = {}, {}
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))

    def _take(self, shard: int) -> _Slot[T]:
        while shard in self._coming:  # those before it are in use by now, or a jump has left them behind
            if slot := self._coming.pop(first := next(iter(self._coming))):
                self._current[first], slot.last_used = slot, self._clock
        if shard not in self._current or self._current[shard].deserves_another_try:
            self._current[shard] = self._open(shard)
        self._current[shard].users += 1
        return self._current[shard]

    def _wait(self, pending: list[Future[T | Exception]], cancelled: Array) -> None:
        if pending:
            is_first, self._has_waited = not self._has_waited, True
            with progress("opening the first shards") if is_first else contextlib.nullcontext():
                while wait(pending, _CANCEL_SECONDS).not_done:
                    if cancelled[0]:
                        raise Cancelled

    def _open_ahead(self) -> None:
        samples = 0
        for ahead, (shard, slot) in enumerate(self._coming.items()):
            if ahead >= self._width and samples >= _BATCHES * self._batch:
                break
            if not slot:
                if not self._has_room(len(self._current) + ahead + 1):
                    break
                self._coming[shard] = self._open(shard)
            samples += int(self._sizes[shard])

    def _drop_idle(self) -> None:
        """A shard that is only partly read is kept as long as its group may last. Others may have read the rest."""
        if not self._width:
            return
        grace, kept = _BATCHES * self._batch, itertools.count()
        for shard, slot in sorted(self._current.items(), key=lambda item: -item[1].last_used):
            if slot.users or (idle := self._clock - slot.last_used - grace) <= 0:
                continue
            if not slot.unread.any() or idle > self._span or next(kept) >= 2 * self._width:
                self._current.pop(shard).dropped.set()

    def _open(self, shard: int) -> _Slot[T]:
        slot: _Slot[T] = _Slot(int(self._sizes[shard]))

        def keep() -> None:
            try:
                with self._opening(shard, slot.dropped) as opened:
                    slot.opened.set_result(opened)
                    if self._width:
                        slot.dropped.wait()
            except Exception as error:
                if not slot.opened.done():
                    slot.opened.set_result(error.with_traceback(None))

        thread = threading.Thread(target=keep, name="pipeflow-shard", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return slot
