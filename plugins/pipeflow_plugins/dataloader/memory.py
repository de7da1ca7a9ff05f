"""Putting a collated batch, which may be any object, where it is wanted."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from pipeflow_plugins.pytorch import torch


def moved(batch: Any, device: Any, non_blocking: bool) -> Any:
    """The batch with its tensors on a device."""
    if isinstance(batch, torch.Tensor | torch.nn.utils.rnn.PackedSequence):  # whose sizes must stay on the host
        return batch.to(device, non_blocking=non_blocking)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: moved(value, device, non_blocking) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([moved(part, device, non_blocking) for part in batch])
    return batch.to(device) if callable(getattr(batch, "to", None)) else batch


def pinning_device(loader: Any) -> int | None:
    """The GPU that a loader's batches are page-locked for. It is the calling thread's: others would use GPU 0."""
    return torch.cuda.current_device() if loader.pin_memory and torch.cuda.is_available() else None


def pinned(batch: Any, device: int | None) -> Any:
    if device is None:
        return batch
    with torch.cuda.device(device):
        return torch.utils.data._utils.pin_memory.pin_memory(batch)
