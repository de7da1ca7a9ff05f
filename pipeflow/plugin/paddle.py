"""The loader for PaddlePaddle, and DALI's iterators."""

from pipeflow_plugins.iterators import LastBatchPolicy
from pipeflow_plugins.paddle import DALIClassificationIterator, DALIGenericIterator, Loader, feed_ndarray

__all__ = ["DALIClassificationIterator", "DALIGenericIterator", "LastBatchPolicy", "Loader", "feed_ndarray"]
