"""The pipeline's executor, whose lanes go on to make a chunk of each step's rows."""

from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import dataclass, replace
from typing import Any

from pipeflow import BatchInfo, SampleError
from pipeflow.custom import Cancelled
from pipeflow.external import processes
from pipeflow.runtime.delivery import Delivery
from pipeflow.runtime.executor import Executor
from pipeflow.sampling.sampler import Step
from pipeflow.types import Array
from pipeflow_plugins.parquet import chunks
from pipeflow_plugins.parquet.chunks import Chunk, RowError, Transform

_POLL_SECONDS = 0.1


@dataclass
class _Chunked(Delivery):
    chunk: Chunk


class ChunkExecutor(Executor):
    """A transform's results have no type until it has run, so it cannot be a node.

    Args:
        codecs: Those of the columns that are the pipeline's outputs.
        transform: It runs in the `pool`: on a "process", on a worker "thread", or for "dummy" in `chunk`.
    """

    def __init__(self, codecs: Mapping[str, str], transform: Transform | None, pool: str, *settings: Any) -> None:
        self._codecs, self._transform, self._is_deferred = codecs, transform, pool == "dummy"
        function = _packed(transform) if transform and pool == "process" else None
        super().__init__(*settings)
        self._processes = processes.Processes(function, len(self._workers.threads)) if function else None

    def produce(self, step: Step, cancelled: Array) -> Delivery:
        delivery = super().produce(step, cancelled)
        if not delivery.outputs or (delivery.failures and self._on_error == "raise"):
            return delivery
        chunk = dict(zip(self._codecs, map(chunks.column_of, delivery.outputs, self._codecs.values()), strict=True))
        chunk = chunk if self._is_deferred else self._finished(chunk, delivery.info, cancelled)
        return _Chunked(**vars(delivery), chunk=chunk)

    def chunk(self, delivery: Delivery) -> Chunk:
        """That of a delivery that was taken without an error."""
        assert isinstance(delivery, _Chunked)
        return self._finished(delivery.chunk, delivery.info, None) if self._is_deferred else delivery.chunk

    def close(self) -> None:
        if self._processes:
            self._processes.close()
        super().close()

    def _finished(self, chunk: Chunk, info: BatchInfo, cancelled: Array | None) -> Chunk:
        if transform := self._transform:
            try:
                chunk = transform(chunk) if cancelled is None else self._in_pool(transform, chunk, cancelled)
            except RowError as failure:
                row, cause = failure.args
                name = getattr(transform.function, "__qualname__", type(transform.function).__name__)
                index = int(info.indices[row])
                raise SampleError(info.sources[row], index, info.epoch, "the transform", name, repr(cause)) from cause
        return {name: chunks.promoted(column) for name, column in chunk.items()}

    def _in_pool(self, transform: Transform, chunk: Chunk, cancelled: Array) -> Chunk:
        results: list[Chunk] = []
        if not self._processes:
            self._workers.share(lambda: results.append(transform(chunk, cancelled)), 1)
            return results.pop()
        future = self._processes.submit(chunk)
        while wait([future], _POLL_SECONDS).not_done:
            if cancelled[0]:
                future.cancel()
                raise Cancelled
        return dict(future.result())


def _packed(transform: Transform) -> bytes:
    try:
        return processes.packed(replace(transform, portable=processes.portable))
    except TypeError as error:
        message = f'the transform cannot be sent to a process ({error.__cause__}); use reader_pool_type="thread"'
        raise TypeError(message) from None
