"""Every call that pipeflow makes to CuPy. Streams are raw handles, so that a framework's can be used alike."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import runtime

from pipeflow.core.pool import Pool
from pipeflow.cuda import compiler
from pipeflow.cuda.kernel import GpuKernel
from pipeflow.cuda.queue import Queue
from pipeflow.errors import DeviceError

T = TypeVar("T")

_HOST_MEMORY = 1  # cudaMemoryTypeHost


class Gpu:
    """One GPU. The current device is per thread: call these methods inside `selected()` or `new_stream()`."""

    xp: Any = cupy
    threads = batch_size = 1  # of the pipeline that it serves, for operators that weigh it against the host

    def __init__(self, device_id: int | None) -> None:
        count = runtime.getDeviceCount()
        self.id: int = runtime.getDevice() if device_id is None else device_id
        if not 0 <= self.id < count:
            raise DeviceError(f"device_id is {self.id}, but CUDA sees {count} device(s), numbered from 0")
        properties = runtime.getDeviceProperties(self.id)
        self.name: str = properties["name"].decode()
        self.capability: tuple[int, int] = properties["major"], properties["minor"]
        self.pid = os.getpid()
        self._functions: dict[GpuKernel, Any] = {}

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the calling thread's device for a while."""
        runtime.getDevice()  # loads the driver, or says why it cannot
        context = ctypes.c_void_p()
        self.driver.cuCtxGetCurrent(ctypes.byref(context))
        if not context:
            runtime.setDevice(self.id)  # and stay: going "back" to device 0 would give every rank a context there
        selection: contextlib.AbstractContextManager[Any] = cupy.cuda.Device(self.id)
        return selection

    @contextlib.contextmanager
    def new_stream(self) -> Iterator[int]:
        """Select the device, and make a new stream the calling thread's, which CuPy's own functions then use."""
        runtime.setDevice(self.id)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr
        cupy.get_default_memory_pool().free_all_blocks(stream)  # the temporaries of those functions

    def run_alone(self, work: Callable[[Queue], T]) -> T:
        """Call `work` with a queue of its own, outside any batch. Another thread does, to leave this one's device."""

        def run() -> T:
            with Queue.open(self, Pool(self.allocate_pinned)) as queue, contextlib.ExitStack() as finish:
                finish.callback(queue.end_batch)
                return work(queue)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()

    @cached_property
    def driver(self) -> Any:
        """The CUDA driver's library, for compiled code that records and awaits events."""
        return ctypes.CDLL("libcuda.so.1")

    # Ordering

    def record(self, stream: int) -> Any:
        """An event after all that a stream has been given so far. Its `synchronize()` sleeps instead of spinning."""
        event = cupy.cuda.Event(block=True, disable_timing=True)
        runtime.eventRecord(event.ptr, stream)
        return event

    def wait(self, stream: int, event: Any) -> None:
        runtime.streamWaitEvent(stream, event.ptr)

    # Memory

    def allocate(self, size: int) -> Any:
        """Memory with a `ptr`. It bypasses CuPy's pool, which would hand a dropped block out again at once."""
        return cupy.cuda.Memory(size)

    def allocate_pinned(self, size: int) -> Any:
        """Page-locked host memory with the buffer protocol. Called by the pipeline's own threads only."""
        runtime.setDevice(self.id)
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, runtime.hostAllocPortable), 0)

    def is_pinned(self, address: int) -> bool:
        return bool(runtime.pointerGetAttributes(address).type == _HOST_MEMORY)

    def array(self, address: int, size: int, owner: object) -> Any:
        """`size` bytes of device memory. It and all views of it keep `owner` alive."""
        memory = cupy.cuda.UnownedMemory(address, size, owner, self.id)
        return cupy.ndarray(size, np.uint8, cupy.cuda.MemoryPointer(memory, 0))

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream)

    def from_dlpack(self, tensor: Any) -> Any:
        """A framework's tensor. Its producer makes the calling thread's stream wait until it is complete."""
        return cupy.from_dlpack(tensor)

    # Kernels

    def load(self, kernel: GpuKernel) -> Any:
        if kernel not in self._functions:
            with self.selected(), compiler.cubin_file(kernel, self.capability) as path:
                function = cupy.RawModule(path=str(path)).get_function(compiler.ENTRY)
                self._functions[kernel] = function.kernel
        return self._functions[kernel]

    def launch(self, kernel: GpuKernel, grid: tuple[int, int, int], parameters: Sequence[np.int64]) -> None:
        """Launch on the calling thread's stream."""
        self.load(kernel)(grid, (kernel.block[1], kernel.block[0], 1), parameters)
