"""The loader for PyTorch, and DALI's iterators."""

from pipeflow_plugins.iterators import LastBatchPolicy
from pipeflow_plugins.pytorch import (
    DALIClassificationIterator,
    DALIGenericIterator,
    DALIRaggedIterator,
    Loader,
    feed_ndarray,
)

__all__ = [
    "DALIClassificationIterator",
    "DALIGenericIterator",
    "DALIRaggedIterator",
    "LastBatchPolicy",
    "Loader",
    "feed_ndarray",
]
