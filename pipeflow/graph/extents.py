"""The shapes that are known while tracing. A node that holds a shape needs its own known, to give its user a rank."""

from pipeflow.graph.builtin import Constant, Transfer
from pipeflow.graph.node import DataNode


def known_shape(value: DataNode) -> tuple[int, ...] | None:
    """The shape of every sample, or None. An operator tells it with a method `known_shape(node, output index)`."""
    node = value.node
    if value.spec.ndim == 0:
        return ()
    if isinstance(node.operator, Constant):
        return node.operator.value.shape
    if isinstance(node.operator, Transfer):
        return known_shape(node.inputs[0])
    method = getattr(node.operator, "known_shape", None)
    return None if method is None else method(node, value.index)
