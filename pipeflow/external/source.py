"""Data that Python code gives, batch after batch."""

from collections.abc import Sequence
from typing import Any, Literal

from pipeflow.core.dtypes import DataType
from pipeflow.core.spec import Spec
from pipeflow.external.declared import Declared, current_definition
from pipeflow.external.suppliers import BatchFetcher, Cycle, ParallelStream, supplier_of
from pipeflow.graph.node import DeviceName
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import emit_all, resolve_device
from pipeflow.runtime.feeds import Feed
from pipeflow.runtime.inputs import Converter, stream_handle
from pipeflow.runtime.streamed import Streamed
from pipeflow.runtime.streams import Ended, Stream

_CYCLES: dict[Any, Cycle] = {None: None, False: "no", True: "quiet", "no": "no", "quiet": "quiet", "raise": "raise"}


@operator(gpu=True, hints=["use_copy_kernel"])
def external_source(
    source: Any = None,
    num_outputs: int | None = None,
    *,
    cycle: bool | Literal["no", "quiet", "raise"] | None = None,
    name: str | None = None,
    device: DeviceName | None = "cpu",
    layout: str | Sequence[str | None] | None = None,
    dtype: DataType | Sequence[DataType | None] | None = None,
    ndim: int | Sequence[int | None] | None = None,
    cuda_stream: Any = None,
    blocking: bool | None = None,
    batch: bool | None = True,
    repeat_last: bool = False,
    parallel: bool | None = None,
    no_copy: bool | None = None,
    prefetch_queue_depth: int | None = None,
    batch_info: bool | None = None,
) -> Any:
    """Take data from Python: arrays of any framework, DLPack capsules, PIL images, bytes, strings or numbers.

    >>> fn.external_source(lambda info: np.full((2, 3), info.idx_in_epoch), batch=False, device=device)

    Args:
        source: An iterable, a generator function or a callable. A callable may take a `types.SampleInfo`, or with
            `batch` the batch's number in its epoch. `StopIteration` ends an epoch. Without a source, the data comes
            from `Pipeline.feed_input`.
        num_outputs: If given, each value of the source is a tuple of this many, and a list of nodes is returned.
        cycle: What follows the end of an iterable: "quiet" (True) starts it again at once, "raise" or None in the next
            epoch, and "no" (False) never.
        layout: The samples' axes, such as "HWC". Like `dtype` and `ndim`, it is one for all outputs or a list.
        dtype: The samples' type. By default, that of the first, which is taken while tracing and not lost.
        ndim: The samples' rank. By default, that of the layout or of the first sample.
        cuda_stream: A stream that may still be writing CUDA tensors when they are given.
        blocking: Wait for another thread's `feed_input` instead of raising an error.
        batch: Whether each value is a whole batch, as an array or a list of samples.
        repeat_last: Give the batch that was fed last again, when no other is waiting.
        parallel: Run the source on the pipeline's `py_num_workers` processes.
        no_copy: Use the source's memory in place if it is dense. The source must never write to it again.
        prefetch_queue_depth: With `parallel`: how many batches a callable is asked for in advance.
        batch_info: Give a callable a `types.BatchInfo` in place of the batch's number.
    """
    definition = current_definition()
    settings = definition.settings
    if cycle not in _CYCLES:
        raise ValueError(f'cycle must be True, False, "no", "quiet" or "raise", not {cycle!r}')
    outputs = Declared.for_each(1 if num_outputs is None else num_outputs, dtype, ndim, layout)
    place = resolve_device(device or "cpu")
    batched = not parallel if batch is None else batch
    converter = Converter(not no_copy, place == "gpu" and not parallel, stream_handle(cuda_stream))
    if source is None:
        _refuse("a source", num_outputs=num_outputs, cycle=cycle, parallel=parallel, batch_info=batch_info)
        feed = definition.stream(name, lambda: Feed(repr(name) if name else "an external source"))
        feed.dtype, feed.ndim, feed.layout = outputs[0].dtype, outputs[0].ndim, outputs[0].layout
        feed.converter, feed.blocking, feed.repeat_last = converter, bool(blocking), repeat_last
        return emit_all(Streamed(feed, (feed.spec,)), device=place, name=name)[0]

    _refuse("feed_input", repeat_last=repeat_last)

    def open_stream() -> Stream:
        supplier = supplier_of(source, _CYCLES[cycle], bool(batch_info))
        dtypes = [output.dtype for output in outputs]
        fetcher = BatchFetcher(supplier, converter, dtypes, num_outputs is not None, batched, settings.batch_size)
        if parallel and settings.py_num_workers:
            return ParallelStream(fetcher, settings.py_num_workers, prefetch_queue_depth or 1)
        return Stream(fetcher, rewinds=supplier.rewinds, batched=batched)

    stream = definition.stream(name, open_stream)
    nodes = emit_all(Streamed(stream, _specs(stream, outputs)), device=place, name=name)
    return nodes[0] if num_outputs is None else list(nodes)


def _refuse(needed: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value]:
        raise ValueError(f"{given[0]} only goes with {needed}")


def _specs(stream: Stream, outputs: list[Declared]) -> tuple[Spec, ...]:
    if all(output.is_complete for output in outputs):
        return tuple(output.spec() for output in outputs)
    try:
        first = stream.at(0)
    except Ended:
        raise ValueError("the source is empty, so its type is not known. Give dtype and ndim") from None
    if len(first.failures) == len(first):
        raise first.failures[0]
    return tuple(output.spec(batch) for output, batch in zip(outputs, first.outputs, strict=True))
