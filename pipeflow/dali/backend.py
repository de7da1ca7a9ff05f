"""`backend`: DALI has a class of tensors and of batches for each device, where pipeflow has `Tensor` and `Batch`."""

from typing import Any

import numpy as np

from pipeflow.core.ragged import Ragged
from pipeflow.runtime.inputs import Converter
from pipeflow.tensors import Batch, Tensor

__all__ = [
    "PreallocateDeviceMemory",
    "PreallocatePinnedMemory",
    "ReleaseUnusedMemory",
    "TensorCPU",
    "TensorGPU",
    "TensorListCPU",
    "TensorListGPU",
]


class _Kind(type):
    """`isinstance` looks at the device. Calling one for the host wraps data of one's own."""

    holds: type[Tensor | Batch]
    on_gpu: bool

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.holds) and (value.device_id() is not None) == cls.on_gpu

    def __call__(cls, data: Any, layout: str | None = None, is_pinned: bool = False) -> Tensor | Batch:
        if cls.on_gpu:
            raise TypeError(f"a {cls.__name__} comes only from a pipeline. Feed CUDA tensors as they are")
        made = Tensor(Converter(copy=False).sample(data)) if cls.holds is Tensor else Batch(_packed(data))
        made.set_layout(layout or layout_of(data))
        return made


def layout_of(data: Any) -> str:
    """That of a tensor, a batch or a list of tensors. Other data has none."""
    first = data[0] if isinstance(data, list) and data else data
    return first.layout() if isinstance(first, Tensor | Batch) else ""


def _packed(data: Any) -> Ragged:
    samples = Converter(copy=False).batch(data)
    if isinstance(samples, np.ndarray):
        return Ragged.dense(samples)
    if len({(sample.dtype, sample.ndim) for sample in samples}) != 1:
        raise TypeError("a batch needs at least one sample, and all must have one type and rank")
    shapes = np.array([sample.shape for sample in samples], np.int64)
    return Ragged.packed(np.concatenate([sample.ravel() for sample in samples]), shapes)


TensorCPU = _Kind("TensorCPU", (), {"holds": Tensor, "on_gpu": False})
TensorGPU = _Kind("TensorGPU", (), {"holds": Tensor, "on_gpu": True})
TensorListCPU = _Kind("TensorListCPU", (), {"holds": Batch, "on_gpu": False})
TensorListGPU = _Kind("TensorListGPU", (), {"holds": Batch, "on_gpu": True})


def _memory_hint(*sizes: int, **named: int) -> None:
    """A hint without effect: a pipeline's memory grows as needed, and goes when it is closed."""


PreallocateDeviceMemory = PreallocatePinnedMemory = ReleaseUnusedMemory = _memory_hint
