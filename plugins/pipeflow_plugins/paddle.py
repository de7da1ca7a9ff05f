"""Batches as PaddlePaddle tensors."""

import copy
from typing import Any

import pipeflow
from pipeflow import types
from pipeflow.errors import import_extra
from pipeflow_plugins import iterators
from pipeflow_plugins.handover import is_page_locked, require_gpu

paddle = import_extra("paddle", extra="paddle")


class Loader(pipeflow.Loader):
    """A `pipeflow.Loader` that yields Paddle tensors, on the device where each output was made, without a copy.

    uint16, which Paddle would take for bfloat16, becomes int32.
    """

    def __init__(self, pipe: pipeflow.Pipeline, *arguments: Any, **options: Any) -> None:
        super().__init__(pipe, *arguments, **options)
        require_gpu(pipe, "Paddle", paddle.device.cuda.device_count)

    def convert(self, tensor: pipeflow.Tensor) -> Any:
        return _to_paddle(self.pipe, tensor)


def _to_paddle(pipe: pipeflow.Pipeline, tensor: pipeflow.Tensor) -> Any:
    result = _shared(tensor)
    return result.clone() if is_page_locked(pipe) and tensor.device_id() is None else result


def _shared(tensor: pipeflow.Tensor) -> Any:
    if tensor.dtype != types.UINT16:
        return paddle.from_dlpack(tensor)
    signed = copy.copy(tensor)
    signed.reinterpret(types.INT16)
    return paddle.from_dlpack(signed).astype("int32") % (1 << 16)


class DALIGenericIterator(iterators.GenericIterator):
    __doc__ = iterators.GenericIterator.__doc__
    convert = staticmethod(_to_paddle)
    loader_type = Loader


class DALIClassificationIterator(iterators.ClassificationIterator, DALIGenericIterator):
    __doc__ = iterators.ClassificationIterator.__doc__


def feed_ndarray(dali_tensor: pipeflow.Tensor | pipeflow.Batch, ptr: Any, cuda_stream: Any = None) -> Any:
    """Copy into a Paddle tensor of the same shape and type, or to a bare address, and return `ptr`."""
    tensor = dali_tensor.as_tensor() if isinstance(dali_tensor, pipeflow.Batch) else dali_tensor
    if not isinstance(ptr, paddle.Tensor):
        tensor.copy_to_external(ptr, cuda_stream)
        return ptr
    iterators.check_target(_shared(tensor), ptr)
    tensor.copy_to(ptr.detach())  # complete on return, so it is ordered on every stream
    return ptr
