"""The loaders for PyTorch, and DALI's iterators."""

from pipeflow.dali.pytorch import TorchPythonFunction, fn, to_torch_type
from pipeflow_plugins import accelerate as _accelerate
from pipeflow_plugins.dataloader.loader import DataLoader
from pipeflow_plugins.iterators import LastBatchPolicy
from pipeflow_plugins.pytorch import (
    DALIClassificationIterator,
    DALIGenericIterator,
    DALIRaggedIterator,
    Loader,
    feed_ndarray,
)
from pipeflow_plugins.transforms import convert_transform

__all__ = [
    "DALIClassificationIterator",
    "DALIGenericIterator",
    "DALIRaggedIterator",
    "DataLoader",
    "LastBatchPolicy",
    "Loader",
    "TorchPythonFunction",
    "convert_transform",
    "feed_ndarray",
    "fn",
    "to_torch_type",
]

_accelerate.install()
