"""Making operators of one's own."""

from pipeflow.graph.registry import operator
from pipeflow_operators.external.decorator import sample_operator

__all__ = ["operator", "sample_operator"]
