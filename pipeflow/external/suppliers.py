"""Getting batches out of a user's callable or iterable, here or on other processes."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from pipeflow.core.callbacks import BatchInfo, SampleInfo
from pipeflow.external.keyed import GivesDicts, Keys
from pipeflow.external.processes import Processes, packed, portable
from pipeflow.runtime.inputs import Converter, split_outputs
from pipeflow.runtime.streams import Iteration, Stream, StreamBatch

Cycle: TypeAlias = Literal["no", "quiet", "raise"] | None


class Supplier:
    """Gives a source's values by their number in an epoch."""

    rewinds: bool
    broken = False  # whether the last exception ended a generator, and so cost more than one value
    _returned: tuple[int, Any] | None = None

    def take(self, number: int, info: SampleInfo | BatchInfo) -> Any:
        returned = self._returned
        if returned and (not self.rewinds or (returned[0], 0) == (number, info.epoch_idx)):
            self._returned = None
            return returned[1]
        return self.value(number, info)

    def put_back(self, number: int, value: Any) -> None:
        """A value of the first epoch was only looked at."""
        self._returned = number, value

    def value(self, number: int, info: SampleInfo | BatchInfo) -> Any:
        raise NotImplementedError


class Called(Supplier):
    """A callable. If it takes an argument, that says which value is wanted."""

    def __init__(self, function: Callable[..., Any], batch_info: bool) -> None:
        self._function = function
        self._batch_info = batch_info
        self.rewinds = any(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters_of(function))

    def value(self, number: int, info: SampleInfo | BatchInfo) -> Any:
        if not self.rewinds:
            return self._function()
        return self._function(info if self._batch_info or isinstance(info, SampleInfo) else number)


class Iterated(Supplier):
    """An iterable or a generator function. To reach any value but the next, it starts again and skips."""

    def __init__(self, source: Any, cycle: Cycle) -> None:
        self._source = source
        self._cycle = cycle
        # An iterator starts again only if its `__iter__` is written in Python and does more than return it.
        code = getattr(getattr(type(source), "__iter__", None), "__code__", None)
        once = isinstance(source, Iterator) and (code is None or code.co_code == Iterator.__iter__.__code__.co_code)
        if once and code is None and cycle in ("quiet", "raise"):
            raise TypeError("an iterator cannot be cycled. Give a collection, or the generator function itself")
        self.rewinds = not once and cycle in ("raise", None)
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._given = 0
        # Hugging Face's streams shuffle anew only when they are told the epoch.
        self._first_epoch = source.epoch if type(source).__module__ == "datasets.iterable_dataset" else None

    def value(self, number: int, info: SampleInfo | BatchInfo) -> Any:
        lost = self.broken or info.epoch_idx != self._epoch or number < self._given
        if self._iterator is None or (self.rewinds and lost):
            if self._first_epoch is not None:
                self._source.set_epoch(self._first_epoch + info.epoch_idx)
            self._restart()
            self._epoch = info.epoch_idx
        while self.rewinds and self._given < number:
            try:
                self._next()
            except Exception as error:  # a bad sample was reported at its own turn
                if self.broken or isinstance(error, StopIteration) or isinstance(info, BatchInfo):
                    raise
        try:
            return self._next()
        except StopIteration:
            if self._cycle != "quiet":
                raise
        self._restart()
        return self._next()

    def discount(self) -> None:
        """The last value was no batch, so the next one takes its number."""
        self._given -= 1

    def _next(self) -> Any:
        assert self._iterator is not None
        self._given += 1  # even if it raises
        try:
            return next(self._iterator)
        except BaseException as error:
            self.broken = inspect.isgenerator(self._iterator) and not isinstance(error, StopIteration)
            raise

    def _restart(self) -> None:
        self.broken = True  # unless the source opens
        self._iterator = iter(self._source() if _generates(self._source) else self._source)
        self._given, self.broken = 0, False


def _generates(source: Any) -> bool:
    if isinstance(source, Iterable) or not callable(source):
        return False
    return inspect.isgeneratorfunction(source) or inspect.isgeneratorfunction(type(source).__call__)


def supplier_of(source: Any, cycle: Cycle, batch_info: bool) -> Supplier:
    if isinstance(source, Mapping):
        raise TypeError(
            "source must give dicts, not be one. For a dict of columns, give [dict(zip(columns, row)) for row in "
            "zip(*columns.values())] and batch=False"
        )
    if isinstance(source, str):
        raise TypeError(f"source must not be a string. To feed it by name, say name={source!r}")
    if callable(source) and not (isinstance(source, Iterable) or _generates(source)):
        if cycle is not None:
            raise ValueError("cycle is for iterables and generator functions; a callable decides when it ends")
        return Called(source, batch_info)
    if not (callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TypeError(f"source must be a callable, an iterable or a generator function, not {type(source).__name__}")
    return Iterated(source, cycle)


def parameters_of(function: Callable[..., Any]) -> Sequence[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-in functions do not tell
        return []


@dataclass(frozen=True)
class BatchFetcher:
    supplier: Supplier
    converter: Converter
    dtypes: Sequence[np.dtype[Any] | None]  # one for each output
    several: bool  # whether a value is a tuple of outputs
    batched: bool
    batch_size: int
    remote: bool = False
    keys: Keys | None = None  # if a value is a dict of outputs

    def __call__(self, epoch: int, iteration: Iteration, rows: Sequence[int] | None = None) -> StreamBatch:
        if self.batched:
            try:
                return self._batch(epoch, int(iteration))
            except Exception as error:
                if isinstance(self.supplier, Iterated) and not isinstance(error, GivesDicts):
                    self.supplier.discount()
                raise
        outputs: list[list[Any]] = [[] for _ in self.dtypes]
        failures: dict[int, Exception] = {}
        first = int(iteration * self.batch_size)
        for row in range(self.batch_size) if rows is None else rows:
            info = SampleInfo(first + row, (first + row) % self.batch_size, (first + row) // self.batch_size, epoch)
            try:
                value = self.supplier.take(info.idx_in_epoch, info)
                if (epoch, iteration, row) == (0, 0, len(failures)):
                    self._expect_no_dict(row, value)
                arrays = self._converted(self.converter.sample, value)  # at once: the source may reuse its buffer
            except StopIteration:
                return StreamBatch(outputs, failures, last=True)
            except Exception as error:
                if self.supplier.broken or isinstance(error, GivesDicts):  # the rest of the epoch is at stake
                    raise
                arrays, failures[row] = [None] * len(outputs), portable(error) if self.remote else error
            for output, array in zip(outputs, arrays, strict=True):
                output.append(array)
        return StreamBatch(outputs, failures)

    def _batch(self, epoch: int, iteration: int) -> StreamBatch:
        try:
            value = self.supplier.take(iteration, BatchInfo(iteration, epoch))
        except StopIteration:
            return StreamBatch([[]], last=True)
        if (epoch, iteration) == (0, 0):
            self._expect_no_dict(0, value)
        try:
            outputs = self._converted(self.converter.batch, value)
        except TypeError as error:
            raise TypeError(f"{error}. If the source gives single samples, say batch=False") from None
        sizes = [len(output) for output in outputs]
        if len(set(sizes)) > 1 or not 0 < sizes[0] <= self.batch_size:
            raise ValueError(
                f"the source must give batches of one size from 1 to {self.batch_size}, not {sizes}. "
                "If it gives single samples, say batch=False"
            )
        return StreamBatch(outputs)

    def _expect_no_dict(self, number: int, value: Any) -> None:
        if self.keys is None and (keys := Keys.of(value, batched=self.batched and not self.several)):
            self.supplier.put_back(number, value)
            raise GivesDicts(keys)

    def _converted(self, convert: Callable[..., Any], value: Any) -> list[Any]:
        values = split_outputs(value, len(self.dtypes)) if self.several else [value]
        values = self.keys.split(value) if self.keys else values
        return [convert(*pair) for pair in zip(values, self.dtypes, strict=True)]


class ParallelStream(Stream):
    """A callable's batches, shared out among processes and asked for ahead. An iterable gets one process."""

    def __init__(self, fetcher: BatchFetcher, workers: int, ahead: int) -> None:
        super().__init__(self._collect, rewinds=fetcher.supplier.rewinds, batched=fetcher.batched)
        stateless = isinstance(fetcher.supplier, Called)
        if stateless and not self.rewinds:
            raise TypeError("with parallel=True a callable must take an argument, which says what to give")
        remote = packed(replace(fetcher, remote=True))
        self._processes = Processes(remote, workers if stateless else 1, revives=self.rewinds)
        pieces = 1 if fetcher.batched else min(self._processes.count, fetcher.batch_size)
        self._rows = [rows.tolist() for rows in np.array_split(np.arange(fetcher.batch_size), pieces)]
        self._ahead = max(ahead, workers // pieces) if stateless else 0
        self._pending: dict[tuple[int, Iteration], list[Future[StreamBatch]]] = {}

    def close(self) -> None:
        super().close()
        self._processes.close()

    def _collect(self, epoch: int, iteration: Iteration) -> StreamBatch:
        wanted = [(epoch, iteration + n) for n in range(self._ahead + 1)]
        for stale in self._pending.keys() - set(wanted):
            for future in self._pending.pop(stale):
                future.cancel()
        for batch in wanted:
            if batch not in self._pending:
                self._pending[batch] = [self._processes.submit(*batch, rows) for rows in self._rows]
        first, *others = self._pending.pop(wanted[0])
        whole = first.result()
        for future in others:
            if not whole.last:
                part = future.result()
                outputs = [[*ours, *theirs] for ours, theirs in zip(whole.outputs, part.outputs, strict=True)]
                whole = StreamBatch(outputs, whole.failures | part.failures, part.last)
        return whole
