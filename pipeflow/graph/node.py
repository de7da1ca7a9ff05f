"""The graph's data: nodes, their outputs, and what is known of those while tracing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from pipeflow.errors import GraphError
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.graph.operator import Operator

Place: TypeAlias = Literal["cpu", "gpu"]
Slot: TypeAlias = tuple["Node", int]  # a hashable name for one output of a node


@dataclass(frozen=True)
class Spec:
    """What all samples of an output have in common."""

    dtype: np.dtype[Any]
    ndim: int
    layout: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout or f'{self.ndim}-d'}"


@dataclass(frozen=True)
class Origin:
    """The call in the user's code that made a node."""

    operator: str
    location: str

    def __str__(self) -> str:
        return f"{self.operator} ({self.location})"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operator: "Operator"
    inputs: tuple["DataNode", ...]
    arguments: Mapping[str, "DataNode | Array"]
    specs: tuple[Spec, ...]
    device: Place  # where the outputs are
    origin: Origin
    key: str  # selects this node's random stream
    name: str | None = None
    seed: int | None = None

    @property
    def dependencies(self) -> tuple["DataNode", ...]:
        return self.inputs + tuple(value for value in self.arguments.values() if isinstance(value, DataNode))


@dataclass(frozen=True, eq=False, repr=False)
class DataNode:
    """One output of an operator: a batch that does not exist yet."""

    node: Node
    index: int = 0

    @property
    def slot(self) -> Slot:
        return self.node, self.index

    @property
    def spec(self) -> Spec:
        return self.node.specs[self.index]

    @property
    def device(self) -> Place:
        return self.node.device

    def gpu(self) -> "DataNode":
        """The same data on the GPU."""
        return self._on("gpu")

    def cpu(self) -> "DataNode":
        """The same data in host memory."""
        return self._on("cpu")

    def _on(self, device: Place) -> "DataNode":
        from pipeflow.graph.trace import transfer  # tracing is built on this module

        return transfer(self, device)

    def __bool__(self) -> NoReturn:
        raise GraphError(
            f"{self!r} has no truth value: it stands for a batch that is computed later. "
            "Pass it as a per-sample argument instead, as in fn.flip(images, horizontal=coin)."
        )

    def __repr__(self) -> str:
        return f"<DataNode {self.spec} on the {self.device.upper()}, from {self.node.origin}>"


@dataclass(frozen=True)
class Graph:
    """The outputs and all that they depend on. Anything else that was traced is dead and is not part of it."""

    outputs: tuple[DataNode, ...]

    @cached_property
    def nodes(self) -> Sequence[Node]:
        """Every node, after its dependencies."""
        ordered: dict[Node, None] = {}
        pending = [output.node for output in reversed(self.outputs)]
        while pending:
            missing = [value.node for value in pending[-1].dependencies if value.node not in ordered]
            if missing:
                pending += reversed(missing)
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    @cached_property
    def uses(self) -> Counter[Slot]:
        consumed = [value for node in self.nodes for value in node.dependencies]
        return Counter(value.slot for value in (*consumed, *self.outputs))

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> "Graph":
        """Replace each node by `rule(original, node)`, where `node` already reads the replacements."""
        replacements: dict[Node, Node] = {}

        def updated(value: DataNode) -> DataNode:
            return DataNode(replacements[value.node], value.index)

        for node in self.nodes:
            arguments = {k: updated(v) if isinstance(v, DataNode) else v for k, v in node.arguments.items()}
            replacements[node] = rule(node, replace(node, inputs=tuple(map(updated, node.inputs)), arguments=arguments))
        return Graph(tuple(map(updated, self.outputs)))
