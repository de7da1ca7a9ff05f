"""Streams whose batches the user hands to `Pipeline.feed_input`."""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeflow.core.spec import Spec
from pipeflow.errors import GraphError
from pipeflow.runtime.inputs import Converter, spec_of
from pipeflow.runtime.streams import RECHECK_SECONDS, Ended, Stream, StreamBatch


class Feed(Stream):
    def __init__(self, name: str | None) -> None:
        super().__init__()
        self.name, self.label = name, repr(name) if name else "an external source"
        # As `fn.external_source` was told:
        self.dtype: np.dtype[Any] | None = None
        self.ndim: int | None = None
        self.layout = ""
        self.converter = Converter(gpu=True)
        self.blocking = self.repeat_last = False

        self.seen: Spec | None = None  # of the first batch
        self._last: StreamBatch | None = None

    @property
    def is_guessed(self) -> bool:
        return self.seen is None and (self.dtype is None or self.ndim is None)

    @property
    def is_ending(self) -> bool:
        return any(isinstance(item, Ended) for item in list(self._queue))

    @property
    def waiting(self) -> int:
        """How many batches have been fed and not yet taken."""
        return len(self._queue)

    @property
    def spec(self) -> Spec:
        """As far as it is known. The guess is the bytes of a file."""
        seen = self.seen or Spec(np.dtype(np.uint8), 1)
        dtype = seen.dtype if self.dtype is None else self.dtype
        return Spec(dtype, seen.ndim if self.ndim is None else self.ndim, self.layout or seen.layout)

    def feed(self, data: Any, layout: str, cuda_stream: int | None, batch_size: int) -> None:
        converter = self.converter if cuda_stream is None else replace(self.converter, cuda_stream=cuda_stream)
        batch = converter.batch(data, self.dtype)
        if not 0 < len(batch) <= batch_size:
            raise ValueError(f"a batch must have 1 to {batch_size} samples, not {len(batch)}")
        seen = spec_of(batch[0], layout)
        if layout and (self.seen or self.layout) and layout != self.spec.layout:
            raise ValueError(f"the layout of {self.label} is {self.spec.layout!r}, and cannot become {layout!r}")
        if not self.is_guessed and isinstance(batch, np.ndarray):
            expected = Spec(self.spec.dtype, self.spec.ndim)
            if spec_of(batch[0]) != expected:
                raise ValueError(f"{self.label} takes samples of {expected}, not {spec_of(batch[0])}")
        self.seen = self.seen or seen
        # As a list it is copied whenever it is used, so the consumer cannot write to what is repeated.
        self._last = StreamBatch([list(batch) if self.repeat_last else batch])
        self.put(self._last)

    def wait_for_first(self) -> None:
        self.demand()
        if not self.seen:
            raise GraphError(f"{self.label} ended before its first batch, so its type is not known")

    def demand(self) -> None:
        """The consumer wants the next batch now."""
        with self._lock:
            if not self._queue and self.repeat_last and self._last:
                self.put(self._last)
            while self.blocking and not (self._queue or self._closed):
                self._changed.wait(RECHECK_SECONDS)
            if self._closed:
                raise RuntimeError("the pipeline is closed")
            if not self._queue:
                raise RuntimeError(f"{self.label} has no data: call feed_input first, or give it blocking=True")
