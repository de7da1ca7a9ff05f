"""The loader for PyTorch, and DALI's iterators."""

from pipeflow_plugins.iterators import LastBatchPolicy
from pipeflow_plugins.pytorch import DALIClassificationIterator, DALIGenericIterator, Loader, feed_ndarray

__all__ = ["DALIClassificationIterator", "DALIGenericIterator", "LastBatchPolicy", "Loader", "feed_ndarray"]
