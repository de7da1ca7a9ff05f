"""A rank's endless stream of rows.

The engine's cost is mostly per batch and column, so it is asked for chunks of many batches. A row's place in the stream
does not depend on where chunks end, and so neither do batches or checkpoints.
"""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeflow import Batch, BatchInfo, Pipeline, SampleError, StateError
from pipeflow.external import processes
from pipeflow.pipeline import runner_of
from pipeflow.samplers import BlockShuffle
from pipeflow.sampling import state
from pipeflow.sampling.order import Draws
from pipeflow.types import Array
from pipeflow_plugins.parquet import chunks
from pipeflow_plugins.parquet.chunks import Chunk, Row, RowError

_CHUNK_BYTES = 1 << 22
_CHUNK_ROWS, _TRANSFORMED_ROWS = 1 << 14, 1 << 9


@dataclass(frozen=True, eq=False)
class BlocksInTurns(BlockShuffle):
    """Ranks take the stream's rows in turns, so this interleaves their runs of blocks."""

    deals: ClassVar = False

    ranks: int = 1

    def order(self, size: int, draws: Draws) -> Array:
        rounds = np.concatenate([np.arange(rank, size, self.ranks) for rank in range(self.ranks)])
        table = np.empty(size, np.int64)
        table[rounds] = super().order(size, draws)
        return table


class Stream:
    """Pass follows pass without a gap. A position counts the rows that all ranks have taken.

    Args:
        pipe: A Parquet reader's columns. Its threads are as many as the transform's workers.
        function: The transform, if any.
        removed: Columns to leave out after it.
        pool: Where it runs: "process", "thread", or "dummy" for the consumer's thread.
        ahead: About how many batches may be made in advance. By default their size decides.
    """

    def __init__(
        self,
        pipe: Pipeline,
        function: Callable[[Row], Row] | None,
        removed: Collection[str],
        pool: str,
        ahead: int | None,
    ) -> None:
        self.pipe, self._ahead = pipe, ahead
        self.sampler = pipe.program.sampler(pipe.batch_size, pipe.seed, "wrap")
        if self.sampler.ordering.deals or self.sampler.ordering.rounding:
            raise ValueError(f"{type(self.sampler.ordering).__name__} shapes epochs, which an endless stream lacks")
        self._fingerprints = pipe.program.fingerprints
        reader: Any = next(iter(pipe.program.sources.values()))
        self._codecs = {c.name: c.codec for c in reader.columns if function or c.name not in removed}
        strings = {name: codec for name, codec in self._codecs.items() if codec in ("text", "bytes")}
        if strings and not function:
            raise TypeError(
                f"the column {next(iter(strings))!r} holds strings, which a tensor cannot. "
                "Leave it out of schema_fields, or convert it in a transform"
            )
        self._transform = chunks.Transform(function, strings, removed) if function else None
        self._submit: Callable[[Chunk], Future[Chunk]] | None = None
        self._stop_workers: Callable[[], object] = lambda: None
        if self._transform and pool != "dummy":
            self._start_workers(self._transform, pool)
        self._pending = pipe.num_threads + 1 if self._submit else 0  # chunks with the workers

    def _start_workers(self, transform: chunks.Transform, pool: str) -> None:
        if pool == "thread":
            threads = ThreadPoolExecutor(self.pipe.num_threads, "pipeflow-transform")
            self._submit = lambda chunk: threads.submit(transform, chunk)
            self._stop_workers = lambda: threads.shutdown(cancel_futures=True)
            return
        try:
            function = processes.packed(replace(transform, portable=processes.portable))
        except TypeError as error:
            message = f'the transform cannot be sent to a process ({error.__cause__}); use reader_pool_type="thread"'
            raise TypeError(message) from None
        workers = processes.Processes(function, self.pipe.num_threads)
        self._submit, self._stop_workers = workers.submit, weakref.finalize(self, workers.close)

    def close(self) -> None:
        self._stop_workers()
        self.pipe.close()

    def save(self, position: int) -> dict[str, Any]:
        return state.save(self.sampler.step(*divmod(position, self.sampler.length)), self._fingerprints)

    def restore(self, saved: Mapping[str, Any]) -> int:
        """Take a state's seeds, and return its position."""
        step = state.restore(saved, self.sampler, self._fingerprints, keep_seed=False)
        self.sampler = step.sampler
        return step.epoch * step.sampler.length + step.position

    def chunks(self, position: int) -> Generator[Chunk, None, None]:
        """From this position on, each a whole number of batches."""
        pending: deque[tuple[Future[Chunk], BatchInfo]] = deque()
        try:
            for chunk, info in self._read(position):
                if self._submit:
                    pending.append((self._submit(chunk), info))
                    if len(pending) <= self._pending:
                        continue
                    future, info = pending.popleft()
                    chunk = future.result()
                elif self._transform:
                    chunk = self._transform(chunk)
                yield {name: chunks.promoted(column) for name, column in chunk.items()}
        except RowError as failure:
            raise self._blame(info, *failure.args) from failure.args[1]
        finally:
            for future, _ in pending:
                future.cancel()

    def _read(self, position: int) -> Iterator[tuple[Chunk, BatchInfo]]:
        step = self.sampler.step(0, position)
        while True:
            outputs, info = runner_of(self.pipe).fetch(step)
            batches = runner_of(self.pipe).definition.structure(outputs)
            chunk = {name: _column(batches[name], codec) for name, codec in self._codecs.items()}
            yield chunk, info
            if step.position == position:  # one batch, which shows the size of a row
                rows = self.sampler.batch_size * self._batches_in_chunk(chunk)
                step = replace(self.sampler, batch_size=rows).step(0, step.end)
            else:
                step = step.next

    def _batches_in_chunk(self, batch: Chunk) -> int:
        if self._ahead is not None:
            return max(1, self._ahead // (1 + self.pipe.prefetch_queue_depth + self._pending))
        size = sum(sum(cell.nbytes for cell in c) if c.dtype == object else c.nbytes for c in batch.values())
        rows = _TRANSFORMED_ROWS if self._transform else _CHUNK_ROWS
        return max(1, min(_CHUNK_BYTES // max(size, 1), rows // self.sampler.batch_size, self.sampler.steps))

    def _blame(self, info: BatchInfo, row: int, cause: Exception) -> SampleError:
        assert self._transform
        name = getattr(self._transform.function, "__qualname__", type(self._transform.function).__name__)
        return SampleError(info.sources[row], int(info.indices[row]), info.epoch, "the transform", name, repr(cause))


class CachedStream:
    """The first `batches` of a stream, read once and then replayed. If it shuffles, each replay has a new order."""

    def __init__(self, stream: Stream, batches: int, shuffle: bool) -> None:
        self._stream, self._batches, self._shuffle = stream, batches, shuffle
        self._columns: Chunk = {}
        self.sampler, self.save, self.close = stream.sampler, stream.save, stream.close

    def restore(self, saved: Mapping[str, Any]) -> int:
        if self._columns and saved.get("readers") != self.save(0)["readers"]:
            raise StateError("the loader has already cached other rows than those of the state")
        return self._stream.restore(saved)

    def chunks(self, position: int) -> Generator[Chunk, None, None]:
        size, seed = self.sampler.batch_size, self._stream.sampler.orders[0].seed
        columns, rows = self._columns or self._load(), self._batches * size
        stride = size * max(1, _CHUNK_BYTES * self._batches // max(1, sum(c.nbytes for c in columns.values())))
        replay, batch = divmod(position // self.sampler.span, self._batches)
        while True:
            order = Draws(replay, seed, self._shuffle).usual_order(rows)
            for first in range(batch * size, rows, stride):
                yield {name: column[order[first : first + stride]] for name, column in columns.items()}
            replay, batch = replay + 1, 0

    def _load(self) -> Chunk:
        parts, missing, source = [], self._batches * self.sampler.batch_size, self._stream.chunks(0)
        while missing:
            parts.append({name: column[:missing] for name, column in next(source).items()})
            missing -= len(next(iter(parts[-1].values())))
        source.close()
        self._stream.close()
        self._columns = {name: chunks.joined([part.pop(name) for part in parts]) for name in list(parts[0])}
        return self._columns


def _column(batch: Batch, codec: str) -> Array:
    def shaped(cells: Array) -> Array:  # Petastorm's grey images have no channel axis
        return cells[..., 0] if codec.endswith("image") and batch.ndim() == 3 and cells.shape[-1] == 1 else cells

    if batch.is_dense_tensor():
        return shaped(batch.as_array())
    return chunks.uneven([shaped(batch.at(n)) for n in range(len(batch))])
