"""Handing GPU memory to a consumer that has streams of its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.pool import Block
from pipeflow.core.ragged import address

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

# DLPack's numbers for these are also CUDA's handles.
_LEGACY_STREAM, _PER_THREAD_STREAM, _UNORDERED = 1, 2, -1


@dataclass(frozen=True)
class Export:
    """One output of a batch, which is complete once `ready` has happened."""

    CUDA: ClassVar[int] = 2  # DLPack's device type

    device: "Gpu"
    ready: Any
    block: Block

    def dlpack(self, array: Any, stream: int | None, **options: Any) -> Any:
        """Make the consumer's stream wait, not the host."""
        if options.get("copy") or options.get("dl_device") not in (None, (self.CUDA, self.device.id)):
            raise BufferError("a batch is exported only in place; copy it afterwards, or call as_cpu() first")
        stream = stream or _LEGACY_STREAM
        with self.device.selected():
            if stream == _UNORDERED:
                self.ready.synchronize()  # the consumer has nothing of ours to wait for by itself
            else:
                self.device.wait(stream, self.ready)
            # Another thread's default stream cannot be named later, but the legacy stream waits for it.
            self.block.streams.add(_LEGACY_STREAM if stream in (_PER_THREAD_STREAM, _UNORDERED) else stream)
            return array.__dlpack__(stream=_UNORDERED, **options)

    def synchronize(self) -> None:
        """For a consumer that takes the bare address."""
        self.ready.synchronize()
        self.block.streams.add(_LEGACY_STREAM)

    def download(self, array: Any) -> Array:
        target = np.empty(array.shape, array.dtype)
        with self.device.selected():
            self.device.wait(_PER_THREAD_STREAM, self.ready)
            self.device.copy(_PER_THREAD_STREAM, address(target), address(array), array.nbytes)
            self.device.record(_PER_THREAD_STREAM).synchronize()
        return target
