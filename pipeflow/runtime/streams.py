"""Sources that give batch after batch and cannot be asked for sample i.

Lanes run at the same time and their work can be thrown away. So a stream's batches wait in a queue until the consumer
has taken them, and each lane asks for the one whose turn it has.

Ctrl-C can interrupt the consumer after any call, so a change of state ends with its only call, or can be made twice.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.runtime.context import Cancelled

Iteration: TypeAlias = int | Fraction  # how many batches of an epoch have gone before

_NEVER = np.zeros(1, np.int64)
RECHECK_SECONDS = 0.25  # in case whoever should have woken a thread was interrupted, or a signal did not wake it


class Ended(Exception):
    """A stream's epoch is over."""


@dataclass(frozen=True)
class StreamBatch:
    """One batch of a stream."""

    outputs: list[Any]  # each an `[N, ...]` array, or a list of arrays with None for a failed sample
    failures: dict[int, Exception] = field(default_factory=dict)
    last: bool = False  # whether the epoch is known to end after it

    def __len__(self) -> int:
        return len(self.outputs[0])


class Stream:
    """`fetch(epoch, iteration)` is called by one thread at a time and in order. Without it, batches are `put`.

    A stream that `rewinds` can go to any epoch and iteration. Any other just carries on. One that is not `batched`
    is made of single samples, so it can also go to a fraction of an iteration.
    """

    def __init__(
        self,
        fetch: Callable[[int, Iteration], StreamBatch] | None = None,
        *,
        rewinds: bool = False,
        batched: bool = True,
    ) -> None:
        self.rewinds, self.batched = rewinds, batched
        self._fetch = fetch
        self._queue: deque[StreamBatch | Exception] = deque()  # nothing is fetched past an exception
        self._turn = self._epoch = 0  # of the head of the queue
        self._iteration: Iteration = 0
        self._lock = threading.RLock()  # taken directly: a `Condition` can be interrupted with its lock held
        self._changed = threading.Condition(self._lock)
        self._fetcher = 0  # the thread that is in `fetch`, if any
        self._closed = False
        self.keys: Any = None  # which output is which, if its values are dicts

    def at(self, turn: int, cancelled: Array = _NEVER) -> StreamBatch:
        """The batch that the consumer will take after `turn` others."""
        while True:
            try:
                with self._lock:
                    if cancelled[0] or self._closed or turn < self._turn:
                        raise Cancelled
                    if (item := self._item(turn - self._turn)) is not None:
                        break
                    if self._fetcher or self._fetch is None:
                        self._changed.wait(RECHECK_SECONDS)
                        continue
                    self._fetcher, wanted = threading.get_ident(), (self._epoch, self._iteration + len(self._queue))
                self.put(*_fetched(self._fetch, *wanted))
            finally:
                if self._fetcher == threading.get_ident():
                    self._fetcher = 0
                    self.wake()
        if isinstance(item, Exception):
            raise Ended if isinstance(item, Ended) else item
        return item

    def put(self, *items: StreamBatch | Exception) -> None:
        with self._lock:
            self._queue += items
            self._changed.notify_all()

    def has_ended(self) -> bool:
        """Whether the epoch has no batch left."""
        if self._fetch is not None:
            with contextlib.suppress(Exception):  # it stays in the queue, for whoever asks for that batch
                self.at(self._turn)
        return bool(self._queue) and isinstance(self._queue[0], Ended)

    def advance_to(self, turn: int) -> None:
        with self._lock:
            if self._turn < turn:
                self._turn, self._iteration = turn, self._iteration + 1
                self._queue.popleft()

    def seek(self, epoch: int, iteration: Iteration) -> None:
        with self._lock:
            if self.rewinds:
                while self._fetcher:
                    self._changed.wait(RECHECK_SECONDS)
                self._queue.clear()
            elif self._queue and isinstance(self._queue[0], Ended):
                self._queue.popleft()
            self._epoch, self._iteration = epoch, iteration

    def forget(self, error: BaseException) -> None:
        """The consumer has seen this error. If the stream raised it, the batch is fetched again."""
        with self._lock:
            if self._queue and self._queue[0] is error:
                self._queue.popleft()

    def wake(self) -> None:
        """Let waiting lanes see that they are cancelled."""
        self.put()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def _item(self, offset: int) -> StreamBatch | Exception | None:
        for n, item in enumerate(self._queue):
            if n == offset or isinstance(item, Exception):
                return item
        return None


def _fetched(fetch: Callable[[int, Iteration], StreamBatch], epoch: int, iteration: Iteration) -> list[Any]:
    try:
        batch = fetch(epoch, iteration)
    except Exception as error:
        return [error]
    return [batch] * bool(len(batch)) + [Ended()] * batch.last


class Streams:
    """All the streams of a graph, which move in step."""

    def __init__(self, streams: list[Stream]) -> None:
        self._streams = streams
        self.turn = 0  # how many batches the consumer has taken
        self.epoch = 0  # of the next one
        self.iteration: Iteration = 0
        self.go_to_any_sample = all(stream.rewinds and not stream.batched for stream in streams)

    def __len__(self) -> int:
        return len(self._streams)

    def __iter__(self) -> Iterator[Stream]:
        return iter(self._streams)

    def count(self, turn: int, cancelled: Array) -> int:
        """Wait for the batches of a turn, and give their size."""
        counts = sorted({len(stream.at(turn, cancelled)) for stream in self})
        if len(counts) > 1:
            raise ValueError(f"the external sources of a pipeline must give batches of one size, not {counts}")
        return counts[0]

    def advance(self) -> None:
        try:
            self.turn, self.iteration = self.turn + 1, self.iteration + 1
            self._catch_up()
        except KeyboardInterrupt:
            self._catch_up()
            raise

    def seek(self, epoch: int, iteration: Iteration) -> None:
        self.iteration = -1  # no position, until all of them are there
        for stream in self:
            stream.seek(epoch, iteration)
        self.epoch, self.iteration = epoch, iteration

    def _catch_up(self) -> None:
        for stream in self:
            stream.advance_to(self.turn)
