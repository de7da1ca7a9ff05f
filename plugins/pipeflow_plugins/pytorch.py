"""Batches as PyTorch tensors."""

from typing import Any

import pipeflow
from pipeflow.errors import import_extra

torch = import_extra("torch", extra="torch")


class Loader(pipeflow.Loader):
    """A `pipeflow.Loader` that yields torch tensors, on the device where each output was made, without a copy."""

    def convert(self, tensor: pipeflow.Tensor) -> Any:
        return torch.from_dlpack(tensor)
