"""Batches as PyTorch tensors."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pipeflow
from pipeflow.copying import handle
from pipeflow.errors import import_extra
from pipeflow_plugins import iterators
from pipeflow_plugins.handover import is_page_locked, require_gpu

torch = import_extra("torch", extra="torch")


class Loader(pipeflow.Loader):
    """A `pipeflow.Loader` that yields torch tensors, on the device where each output was made, without a copy.

    Args:
        pin_memory: Copy host outputs to page-locked memory, for `.to(device, non_blocking=True)`. Without CUDA it
            warns and has no effect, as in torch's `DataLoader`.
    """

    batch_sampler = None  # Lightning expects one beside `sampler`

    def __init__(self, pipe: pipeflow.Pipeline, *arguments: Any, pin_memory: bool = False, **options: Any) -> None:
        super().__init__(pipe, *arguments, **options)
        require_gpu(pipe, "PyTorch", torch.cuda.device_count)
        self.pin_memory = pin_memory and torch.cuda.is_available()
        if pin_memory and not self.pin_memory:
            warnings.warn("pin_memory=True has no effect, because PyTorch finds no GPU", stacklevel=2)

    def convert(self, tensor: pipeflow.Tensor) -> Any:
        if not self.pin_memory or tensor.device_id() is not None:
            return _to_torch(self.pipe, tensor)
        source = torch.from_dlpack(tensor)
        with torch.cuda.device(self.pipe.device_id):  # or every rank would start a context on GPU 0
            # torch's own allocator knows when an upload has finished with a block.
            return torch.empty_like(source, pin_memory=True).copy_(source)

    @property
    def sampler(self) -> SimpleNamespace | None:
        """For Lightning, and for scripts that call `loader.sampler.set_epoch(epoch)`."""
        # Lightning takes a batch from a loader without a length before it sets the epoch, which would end that loop.
        return SimpleNamespace(set_epoch=self.set_epoch) if self.pipe.program.sources else None

    def __iter__(self) -> Iterator[Any]:
        # The loop begins at its first batch, because Lightning calls iter() before it sets the epoch.
        return itertools.chain.from_iterable(map(pipeflow.Loader.__iter__, [self]))


def _to_torch(pipe: pipeflow.Pipeline, tensor: pipeflow.Tensor) -> Any:
    result = torch.from_dlpack(tensor)
    return result.clone() if is_page_locked(pipe) and tensor.device_id() is None else result


class DALIGenericIterator(iterators.GenericIterator):
    __doc__ = iterators.GenericIterator.__doc__
    convert = staticmethod(_to_torch)
    loader_type = Loader


class DALIClassificationIterator(iterators.ClassificationIterator, DALIGenericIterator):
    __doc__ = iterators.ClassificationIterator.__doc__


def feed_ndarray(dali_tensor: pipeflow.Tensor | pipeflow.Batch, arr: Any, cuda_stream: Any = None) -> Any:
    """Copy into a torch tensor of the same shape and type, on `cuda_stream` or the current stream, and return it."""
    tensor = dali_tensor.as_tensor() if isinstance(dali_tensor, pipeflow.Batch) else dali_tensor
    pointer = handle(cuda_stream) if arr.is_cuda else 0
    with torch.cuda.stream(torch.cuda.ExternalStream(pointer, arr.device)) if pointer else contextlib.nullcontext():
        source = torch.from_dlpack(tensor)
        iterators.check_target(source, arr)
        arr.detach().copy_(source)
    return arr
