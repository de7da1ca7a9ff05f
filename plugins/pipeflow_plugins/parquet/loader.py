"""Epochs of a fixed number of steps, cut from a pipeline's endless stream.

The engine's cost is mostly per step and column, so one of its steps is a chunk of many batches. A row's place in the
stream does not depend on where chunks end, and so neither do batches or checkpoints.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

from pipeflow import Pipeline, StateError
from pipeflow.pipeline import runner_of
from pipeflow.sampling import state
from pipeflow.sampling.order import Order
from pipeflow.sampling.sampler import Sampler
from pipeflow.types import Array
from pipeflow_plugins.parquet.chunks import Chunk, joined, stacked
from pipeflow_plugins.parquet.executor import ChunkExecutor
from pipeflow_plugins.pytorch import torch

_CHUNK_BYTES = 1 << 22


class StepLoader:
    """Each `for` loop gives the next `steps` batches, as dicts of tensors. Pass follows pass without a gap.

    Args:
        pipe: One that runs on a `ChunkExecutor`.
        batches_in_chunk: None lets the size of the first batch decide, up to `most_rows`.
    """

    def __init__(self, pipe: Pipeline, steps: int, batches_in_chunk: int | None, most_rows: int) -> None:
        self._pipe, self._steps, self._batches_in_chunk, self._most_rows = pipe, steps, batches_in_chunk, most_rows
        self._sampler = pipe.program.sampler(pipe.batch_size, pipe.seed, "wrap")
        self._fingerprints = pipe.program.fingerprints
        self._position = 0  # the rows that all ranks have taken
        self._batches: Iterator[dict[str, Any]] = iter(())  # the rest of the current chunk
        self._closed = False

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        span = self._sampler.span
        for _ in range(self._steps):
            while (batch := next(self._batches, None)) is None:
                if self._closed:
                    raise RuntimeError("the loader is closed")
                self._batches = _batches(self._chunk_at(self._position), self._sampler.batch_size)
            self._position += span
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON data. Any rank's state restores every rank."""
        return state.save(self._sampler.step(*divmod(self._position, self._sampler.length)), self._fingerprints)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any batch size and number of ranks."""
        try:
            self._restore(state_dict)
        except StateError as error:  # Lightning gives no way to leave this state out, and Horovod's module has none
            warnings.warn(f"the checkpoint's position in the data is not restored: {error}", stacklevel=2)
        self._batches = iter(())

    def close(self) -> None:
        self._closed, self._batches = True, iter(())
        self._pipe.close()

    def _restore(self, saved: Mapping[str, Any]) -> None:
        step = state.restore(saved, self._sampler, self._fingerprints, keep_seed=False)
        self._sampler, self._position = step.sampler, step.epoch * step.sampler.length + step.position

    def _chunk_at(self, position: int) -> Chunk:
        """If this raises, so does asking again: a new `Step` gets its failures anew."""
        runner, sampler = runner_of(self._pipe), self._sampler
        step = replace(sampler, batch_size=sampler.batch_size * (self._batches_in_chunk or 1)).step(0, position)
        executor = runner.running_executor()
        assert isinstance(executor, ChunkExecutor)
        delivery = executor.peek(step)
        runner.fetch(step)  # reports its failures, and moves on
        if self._batches_in_chunk is None:
            fitting = _CHUNK_BYTES // max(1, sum(output.data.nbytes for output in delivery.outputs))
            self._batches_in_chunk = max(1, min(fitting, self._most_rows // sampler.batch_size, sampler.steps))
        return executor.chunk(delivery)


class CachingLoader(StepLoader):
    """Reads the stream's first `cached` batches once and replays them. If it shuffles, each replay has a new order."""

    def __init__(self, *arguments: Any, cached: int, shuffle: bool) -> None:
        super().__init__(*arguments)
        self._rows, self._shuffle = cached * self._sampler.batch_size, shuffle
        self._columns: Chunk = {}

    def _restore(self, saved: Mapping[str, Any]) -> None:
        if self._columns and saved.get("readers") != self.state_dict()["readers"]:
            raise StateError("the loader has already cached other rows than those of the state")
        super()._restore(saved)

    def _chunk_at(self, position: int) -> Chunk:
        columns, rows, size = self._columns or self._load(), self._rows, self._sampler.batch_size
        fitting = min(rows, _CHUNK_BYTES * rows // max(1, sum(column.nbytes for column in columns.values())))
        order = Order(rows, self._shuffle, self._sampler.orders[0].seed)
        replay = Sampler(rows, max(1, fitting // size) * size, 0, 1, "wrap", 0, (order,))
        indices = replay.indices(replay.step(0, position // self._sampler.span * size).samples(), 0)
        return {name: column[indices] for name, column in columns.items()}

    def _load(self) -> Chunk:
        parts, taken = [], 0
        while taken < self._rows:
            chunk = super()._chunk_at(taken * self._sampler.ranks)
            parts.append({name: column[: self._rows - taken] for name, column in chunk.items()})
            taken += len(next(iter(chunk.values())))
        self._pipe.close()
        self._columns = {name: joined([part.pop(name) for part in parts]) for name in list(parts[0])}
        return self._columns


def _batches(chunk: Chunk, size: int) -> Iterator[dict[str, Any]]:
    columns = [_tensors(column, size) for column in chunk.values()]
    return map(dict, map(zip, repeat(tuple(chunk)), zip(*columns, strict=True)))


def _tensors(column: Array, size: int) -> Iterator[Any]:
    """Not torch's views: those share a version counter, and `torch.save` would write the whole chunk for each."""
    batches = column.reshape(len(column) // size, size, *column.shape[1:])
    return map(_uneven if column.dtype == object else torch.from_numpy, batches)


def _uneven(cells: Any) -> Any:
    batch = stacked(cells)
    return [torch.tensor(cell) for cell in batch] if batch.dtype == object else torch.from_numpy(batch)
