"""Outputs that a loader gives as Python values."""

import codecs
from dataclasses import dataclass

import numpy as np

from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Extents, Spec
from pipeflow.families.array import ViewOperator
from pipeflow.graph.builtin import Merge, Transfer
from pipeflow.graph.node import DataNode, Node
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import emit
from pipeflow.runtime.context import Context
from pipeflow.tensors import Batch


@dataclass(frozen=True)
class AsList(ViewOperator):
    """Changes nothing. A loader looks for it at the end of each output."""

    def known_shape(self, node: Node, index: int) -> Extents:
        return node.inputs[0].extents

    def run_cpu(self, ctx: Context, batch: Ragged) -> Ragged:
        return batch


@dataclass(frozen=True)
class AsText(AsList):
    encoding: str
    errors: str

    def infer(self, *inputs: Spec) -> Spec:
        if not inputs[0].is_bytes:
            raise ValueError(f"the input must be bytes, which are 1-d uint8, not {inputs[0]}")
        return inputs[0]

    def run_cpu(self, ctx: Context, batch: Ragged) -> Ragged:
        for row in range(ctx.size):  # here, so that a bad sample falls under `on_error`
            try:
                batch[row].tobytes().decode(self.encoding, self.errors)
            except UnicodeDecodeError as error:
                ctx.fail(row, error)
        return batch

    def texts(self, batch: Batch) -> list[str]:
        return [np.asarray(sample).tobytes().decode(self.encoding, self.errors) for sample in batch.as_cpu()]


def form_of(output: DataNode) -> AsList | None:
    node = output.node
    while isinstance(node.operator, Transfer | Merge):
        node = node.inputs[0].node
    return node.operator if isinstance(node.operator, AsList) else None


@operator(gpu=True)
def ragged(data: DataNode, /, *, name: str | None = None) -> DataNode:
    """Have a loader always give this output as a list of samples, even when they happen to have one shape.

    It must be the output's last operator.

    >>> fn.ragged(images)
    """
    return emit(form_of(data) or AsList(), data, name=name)  # text stays text


@operator
def as_text(data: DataNode, /, *, encoding: str = "utf-8", errors: str = "strict", name: str | None = None) -> DataNode:
    """Have a loader give this output, which is bytes, as a list of `str`. It must be the output's last operator.

    >>> fn.as_text(labels.source_info())

    Args:
        encoding: As in `bytes.decode`.
        errors: Likewise. By default, a sample that is no such text fails.
    """
    try:
        codecs.lookup(encoding), codecs.lookup_error(errors)
    except LookupError as error:
        raise ValueError(str(error)) from None
    return emit(AsText(encoding, errors), data.cpu(), name=name)
