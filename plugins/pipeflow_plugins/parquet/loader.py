"""Epochs of a fixed number of steps, cut from an endless stream."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from itertools import repeat
from typing import Any

from pipeflow import StateError
from pipeflow.types import Array
from pipeflow_plugins.parquet.chunks import Chunk, stacked
from pipeflow_plugins.parquet.stream import CachedStream, Stream
from pipeflow_plugins.pytorch import torch


class StepLoader:
    """Each `for` loop gives the stream's next `steps` batches, as dicts of tensors."""

    def __init__(self, stream: Stream | CachedStream, steps: int) -> None:
        self._stream, self._steps = stream, steps
        self._position = 0
        self._chunks: Generator[Chunk, None, None] | None = None
        self._batches: Iterator[dict[str, Any]] = iter(())  # the rest of the current chunk
        self._closed = False

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        span = self._stream.sampler.span
        for _ in range(self._steps):
            while (batch := next(self._batches, None)) is None:
                self._take_chunk()
            self._position += span
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON data. Any rank's state restores every rank."""
        return self._stream.save(self._position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any batch size and number of ranks."""
        try:
            self._position = self._stream.restore(state_dict)
        except StateError as error:  # Lightning gives no way to leave this state out, and Horovod's module has none
            warnings.warn(f"the checkpoint's position in the data is not restored: {error}", stacklevel=2)
        self._drop_chunks()

    def close(self) -> None:
        self._closed = True
        self._drop_chunks()
        self._stream.close()

    def _take_chunk(self) -> None:
        if self._closed:
            raise RuntimeError("the loader is closed")
        # One that raises is spent, so the next call starts another at the same position.
        source, self._chunks = self._chunks or self._stream.chunks(self._position), None
        chunk = next(source)
        columns = [_tensors(column, self._stream.sampler.batch_size) for column in chunk.values()]
        self._batches = map(dict, map(zip, repeat(tuple(chunk)), zip(*columns, strict=True)))
        self._chunks = source

    def _drop_chunks(self) -> None:
        self._chunks, self._batches = None, iter(())


def _tensors(column: Array, size: int) -> Iterator[Any]:
    """Not torch's views: those share a version counter, and `torch.save` would write the whole chunk for each."""
    batches = column.reshape(len(column) // size, size, *column.shape[1:])
    return map(_uneven if column.dtype == object else torch.from_numpy, batches)


def _uneven(cells: Any) -> Any:
    batch = stacked(cells)
    return [torch.tensor(cell) for cell in batch] if batch.dtype == object else torch.from_numpy(batch)
