"""One lane's stream and GPU memory. Operators see it as `ctx.gpu`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.pool import Block, Pool
from pipeflow.core.ragged import address
from pipeflow.cuda.export import Export
from pipeflow.cuda.kernel import GpuKernel

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

_ALIGNMENT = 16
_LARGEST_GRID = 65_535  # along y and z


@dataclass(eq=False)
class _Lease:
    block: Block


class Queue:
    """Work is only enqueued. The lane waits for it in `end_batch`, after the consumer has been given the batch.

    Each lane has its own pool, so the stream's order alone makes it safe to reuse a block that no one else has seen.
    """

    def __init__(self, device: "Gpu", stream: int, host_pool: Pool) -> None:
        self.device = device
        self.stream = stream
        self.xp = device.xp
        self._host_pool = host_pool
        self._pool = Pool(device.allocate)
        self._blocks: dict[int, Block] = {}  # this batch's, by address
        self._held: list[Any] = []

    @classmethod
    @contextlib.contextmanager
    def open(cls, device: "Gpu", host_pool: Pool) -> Iterator["Queue"]:
        with device.new_stream() as stream:
            yield cls(device, stream, host_pool)

    def allocate(self, size: int, *, unshared: bool = False) -> Any:
        """`size` bytes, for use on this stream. `unshared` ones never make it wait for the consumer's."""
        block = self._pool.take(size, unshared=unshared)
        while block.streams:  # that a framework has dropped its tensor does not mean that its kernels have run
            self.device.wait(self.stream, self.device.record(block.streams.pop()))
        self._blocks[block.memory.ptr] = block
        return self.device.array(block.memory.ptr, size, self._pool.lend(block, _Lease(block)))

    def hold(self, *values: Any) -> None:
        """Keep what enqueued work reads alive until that work has run."""
        self._held += values

    def upload(self, array: Array) -> Any:
        """A flat host array's copy on the GPU."""
        target = self.allocate(array.nbytes)
        self.upload_into(target, array)
        return target.view(array.dtype)

    def upload_into(self, target: Any, array: Array) -> None:
        if not array.nbytes:
            return
        self.hold(array := self.pinned(array))  # a copy from pageable memory may wait for the stream
        self.device.copy(self.stream, address(target), address(array), array.nbytes)

    def pinned(self, array: Array) -> Array:
        """A flat host array itself if it is page-locked, or else its bytes in memory that is."""
        if self.device.is_pinned(address(array)):
            return array
        staged = self._host_pool.host_array(array.nbytes)
        staged[:] = array.view(np.uint8)
        return staged

    def upload_tables(self, *arrays: Any) -> list[Any]:
        """Several host arrays of any type, as bytes, in one copy. Those that are on the GPU already pass through."""
        tables = [array for array in arrays if isinstance(array, np.ndarray)]
        spans, size = [], 0
        for table in tables:
            spans.append(slice(size, size + table.nbytes))
            size += -(-table.nbytes // _ALIGNMENT) * _ALIGNMENT
        staged = self._host_pool.host_array(size)
        for table, span in zip(tables, spans, strict=True):
            staged[span] = table.ravel().view(np.uint8)
        uploaded, places = self.upload(staged), iter(spans)
        return [uploaded[next(places)] if isinstance(array, np.ndarray) else array for array in arrays]

    def download(self, array: Any) -> Array:
        """A flat GPU array's copy on the host. The lane waits for it."""
        target = self._host_pool.host_array(array.nbytes)
        self.device.copy(self.stream, address(target), address(array), array.nbytes)
        self.synchronize()
        return np.asarray(target.view(array.dtype))

    def borrow(self, tensor: Any) -> Any:
        """Any framework's CUDA tensor as an array for this stream, without a copy. It lives until the batch has run."""
        kind, device_id = tensor.__dlpack_device__()
        if (int(kind), device_id) != (Export.CUDA, self.device.id):
            raise ValueError(f"the tensor is on DLPack device {(int(kind), device_id)}, not on GPU {self.device.id}")
        array = self.device.from_dlpack(tensor)
        self.hold(array)
        return array

    def launch(self, kernel: GpuKernel, extent: tuple[int, int, int], *arrays: Any) -> None:
        """Run a kernel's body for at least every (sample, y, x) below `extent`."""
        self.launch_each([(kernel, extent)], *arrays)

    def launch_each(self, schedule: Sequence[tuple[GpuKernel, tuple[int, int, int]]], *arrays: Any) -> None:
        """`launch` for several kernels in turn, which all take these arrays."""
        parameters = schedule[0][0].pack(arrays)
        for kernel, extent in schedule:
            grid = kernel.grid(*extent)
            if grid[1] > _LARGEST_GRID or grid[2] > _LARGEST_GRID:
                limits = f"{_LARGEST_GRID:,} samples of {_LARGEST_GRID * kernel.block[0]:,} rows"
                raise ValueError(f"the GPU takes batches of up to {limits}, not {extent[0]:,} of {extent[1]:,}")
            if 0 not in grid:  # CuPy would turn a grid of 0 into 1
                self.device.launch(kernel, grid, parameters)

    def synchronize(self) -> None:
        self.device.record(self.stream).synchronize()

    def publish(self, outputs: Sequence[Any]) -> list[Export | None]:
        """How to hand over each of a batch's flat outputs; None for one on the host."""
        on_host = [data for data in outputs if isinstance(data, np.ndarray)]
        uploading = [array for array in self._held if isinstance(array, np.ndarray)]
        if any(np.may_share_memory(data, array) for data in on_host for array in uploading):
            self.synchronize()  # the consumer may write to what it is given
        ready = self.device.record(self.stream)
        return [None if isinstance(d, np.ndarray) else Export(self.device, ready, self._block_of(d)) for d in outputs]

    def end_batch(self) -> None:
        # A fault stays with the CUDA context, so the next batch and the consumer's own next call both report it.
        with contextlib.suppress(RuntimeError):
            self.synchronize()
        self._held.clear()
        self._blocks.clear()
        self._pool.end_batch()

    def _block_of(self, data: Any) -> Block:
        if not data.size:
            return Block(None, 0)
        if address(data) not in self._blocks:
            raise TypeError("an operator's output on the GPU must come from ctx.allocate or ctx.stack")
        return self._blocks[address(data)]
