"""Where DALI's scripts import `LastBatchPolicy` from. It needs no framework."""

from pipeflow_plugins.iterators import GenericIterator as _DaliBaseIterator  # noqa: F401
from pipeflow_plugins.iterators import LastBatchPolicy

__all__ = ["LastBatchPolicy"]
