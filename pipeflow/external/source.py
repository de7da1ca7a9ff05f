"""Data that Python code gives, batch after batch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeflow.building.definition import Definition
from pipeflow.building.settings import Settings
from pipeflow.core.callbacks import BatchInfo, SampleInfo
from pipeflow.core.dtypes import DataType
from pipeflow.core.spec import Spec
from pipeflow.external.declared import Declared
from pipeflow.external.keyed import GivesDicts, Keys
from pipeflow.external.suppliers import BatchFetcher, Cycle, ParallelStream, Supplier, supplier_of
from pipeflow.graph.deferred import defer
from pipeflow.graph.node import DataNode, DeviceName, Place
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import add_node, calling, resolve_device
from pipeflow.runtime.feeds import Feed
from pipeflow.runtime.inputs import Converter, stream_handle
from pipeflow.runtime.streamed import Streamed, Unattached
from pipeflow.runtime.streams import Ended, Stream, StreamBatch

_CYCLES: dict[Any, Cycle] = {None: None, False: "no", True: "quiet", "no": "no", "quiet": "quiet", "raise": "raise"}


@operator(gpu=True, hints=["use_copy_kernel"])
def external_source(
    source: Any = None,
    num_outputs: int | None = None,
    *,
    cycle: bool | Literal["no", "quiet", "raise"] | None = None,
    name: str | None = None,
    device: DeviceName | None = "cpu",
    layout: str | Sequence[str | None] | Mapping[Any, Any] | None = None,
    dtype: DataType | Sequence[DataType | None] | Mapping[Any, Any] | None = None,
    ndim: int | Sequence[int | None] | Mapping[Any, Any] | None = None,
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

    A source of dicts, such as a streaming data set, gives a dict of nodes.

    >>> fn.external_source(lambda info: np.full((2, 3), info.idx_in_epoch), batch=False, device=device)

    Args:
        source: An iterable, a generator function or a callable. A callable may take a `types.SampleInfo`, or with
            `batch` the batch's number in its epoch. `StopIteration` ends an epoch. Without a source, the data comes
            from `Pipeline.feed_input`.
        num_outputs: If given, each value of the source is a tuple of this many, and a list of nodes is returned.
        cycle: What follows the end of an iterable: "quiet" (True) starts it again at once, "raise" or None in the next
            epoch, and "no" (False) never.
        layout: The samples' axes, such as "HWC". Like `dtype` and `ndim`, it is one for all outputs, a list, or
            a dict by key.
        dtype: The samples' type. By default, that of the first, which `build` takes and keeps.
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
    if cycle not in _CYCLES:
        raise ValueError(f'cycle must be True, False, "no", "quiet" or "raise", not {cycle!r}')
    described = {"dtype": dtype, "ndim": ndim, "layout": layout}
    by_key = any(isinstance(setting, Mapping) for setting in described.values())
    plain = [None] * 3 if by_key and source is not None else described.values()
    outputs = Declared.for_each(1 if num_outputs is None else num_outputs, *plain)
    place = resolve_device(device or "cpu")
    converter = Converter(not no_copy, place == "gpu" and not parallel, stream_handle(cuda_stream))
    if source is None:
        _refuse("a source", num_outputs=num_outputs, cycle=cycle, parallel=parallel, batch_info=batch_info)
        definition = Definition.current()
        feed = definition.stream(name, lambda: Feed(name)) if definition else Feed(name)
        feed.dtype, feed.ndim, feed.layout = outputs[0].dtype, outputs[0].ndim, outputs[0].layout
        feed.converter, feed.blocking, feed.repeat_last = converter, bool(blocking), repeat_last

        def trace_feed() -> DataNode:
            with calling("external_source"):
                return add_node(Streamed(feed, (feed.spec,)), (), place, name=name)[0]

        waits = feed.is_guessed and not (definition and definition.can_retrace)
        return defer("external_source", trace_feed, None, [feed]) if waits else trace_feed()

    _refuse("feed_input", repeat_last=repeat_last)

    def supplier() -> Supplier:
        return supplier_of(source, _CYCLES[cycle], bool(batch_info))

    batched, dtypes = not parallel if batch is None else batch, [output.dtype for output in outputs]
    fetcher = BatchFetcher(supplier(), converter, dtypes, num_outputs is not None, batched, batch_size=1)
    supply = _Supply(fetcher, outputs, described, supplier if parallel else None, prefetch_queue_depth or 1)
    if supply.is_declared or by_key or _has_rows(source):
        return supply.trace(place, name)
    return defer("external_source", lambda: supply.trace(place, name), num_outputs)


@dataclass
class _Supply:
    """A source on its way into a graph."""

    fetcher: BatchFetcher
    outputs: list[Declared]
    described: dict[str, Any]  # the arguments that `outputs` come from
    remote_supplier: Callable[[], Supplier] | None  # for worker processes, one that has not been used
    ahead: int

    @property
    def is_declared(self) -> bool:
        return all(output.is_complete for output in self.outputs) and not self.fetcher.keys

    def trace(self, place: Place, name: str | None) -> Any:
        with calling("external_source"):
            primitive: Streamed | Unattached
            if definition := Definition.current():
                stream = definition.stream(name, lambda: self._open_for_its_values(definition.settings))
                if stream.keys:
                    self._expect(stream.keys)
                primitive = Streamed(stream, self._specs(lambda: stream.at(0)))
            else:
                primitive = Unattached(self._open, self._specs(self._glimpse))
            nodes = add_node(primitive, (), place, name=name)
            if keys := self.fetcher.keys:
                return keys.nest(nodes)
            if any(isinstance(setting, Mapping) for setting in self.described.values()):
                raise ValueError("dtype, ndim and layout may be dicts only if the source gives dicts")
            return list(nodes) if self.fetcher.several else nodes[0]

    def _open(self, settings: Settings) -> Stream:
        fetcher = replace(self.fetcher, batch_size=settings.batch_size)
        if self.remote_supplier and settings.py_num_workers:
            fetcher = replace(fetcher, supplier=self.remote_supplier())
            stream: Stream = ParallelStream(fetcher, settings.py_num_workers, self.ahead)
        else:
            stream = Stream(fetcher, rewinds=fetcher.supplier.rewinds, batched=fetcher.batched)
        stream.keys = fetcher.keys
        return stream

    def _open_for_its_values(self, settings: Settings) -> Stream:
        stream = self._open(settings)
        try:
            if not self.is_declared:
                stream.at(0)
        except GivesDicts as found:
            stream.close()
            self._expect(found.keys)
            return self._open(settings)
        except Exception:  # it stays in the stream, for `_specs` to raise
            pass
        return stream

    def _glimpse(self) -> StreamBatch:
        """The first value as a batch, without a pipeline to say how large batches are. The source keeps it."""
        supplier, batched = self.fetcher.supplier, self.fetcher.batched
        try:
            value = supplier.take(0, BatchInfo(0, 0) if batched else SampleInfo(0, 0, 0, 0))
        except StopIteration:
            raise Ended from None
        if keys := Keys.of(value, batched=batched and not self.fetcher.several):
            self._expect(keys)
        supplier.put_back(0, value)
        batch = replace(self.fetcher, batch_size=sys.maxsize if batched else 1)(0, 0)
        supplier.put_back(0, value)
        return batch

    def _expect(self, keys: Keys) -> None:
        if self.fetcher.several:
            raise ValueError(str(GivesDicts(keys)))
        dtypes, ndims, layouts = (keys.spread(*setting) for setting in self.described.items())
        layouts = [given or shown for given, shown in zip(layouts, keys.layouts, strict=True)]
        self.outputs = Declared.for_each(len(keys.paths), dtypes, ndims, layouts)
        self.fetcher = replace(self.fetcher, keys=keys, dtypes=[output.dtype for output in self.outputs])

    def _specs(self, first_batch: Callable[[], StreamBatch]) -> tuple[Spec, ...]:
        if self.is_declared:
            return tuple(output.spec() for output in self.outputs)
        try:
            first = first_batch()
        except Ended:
            raise ValueError("the source is empty, so its type is not known. Give dtype and ndim") from None
        if len(first.failures) == len(first):
            raise first.failures[0]
        return tuple(output.spec(batch) for output, batch in zip(self.outputs, first.outputs, strict=True))


def _has_rows(source: Any) -> bool:
    """Whether it is a data set, whose values may well be dicts. Then a real dict of nodes is worth a first look."""
    if isinstance(source, list | tuple):
        return bool(source) and Keys.of(source[0], batched=True) is not None
    return any(kind.__name__ in ("Dataset", "IterableDataset") for kind in type(source).__mro__)


def _refuse(needed: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value]:
        raise ValueError(f"{given[0]} only goes with {needed}")
