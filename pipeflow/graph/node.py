"""The graph's data: nodes, their outputs, and what is known of those while tracing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from pipeflow.core.dtypes import Array
from pipeflow.core.spec import Extents, Spec
from pipeflow.errors import GraphError
from pipeflow.graph.syntax import Syntax

if TYPE_CHECKING:
    from pipeflow.graph.operator import Operator

Place: TypeAlias = Literal["cpu", "gpu"]
DeviceName: TypeAlias = Literal["cpu", "gpu", "mixed", "auto"]
Slot: TypeAlias = tuple["Node", int]  # a hashable name for one output of a node


@dataclass(frozen=True)
class Origin:
    """The call in the user's code that made a node."""

    operator: str
    location: str

    def __str__(self) -> str:
        return f"{self.operator} ({self.location})"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One call of an operator in a graph."""

    operator: "Operator"
    inputs: tuple["DataNode", ...]
    arguments: Mapping[str, "DataNode | Array"]
    specs: tuple[Spec, ...]
    device: Place  # where the outputs are
    origin: Origin
    key: str  # selects this node's random stream
    name: str | None = None
    seed: int | None = None
    guard: "DataNode | None" = None  # the branch that it is in; see branches.py
    extents: tuple[Extents | None, ...] = ()  # of the outputs; see extents.py

    @cached_property
    def dependencies(self) -> tuple["DataNode", ...]:
        return self.inputs + tuple(v for v in (*self.arguments.values(), self.guard) if isinstance(v, DataNode))


@dataclass(frozen=True, eq=False, repr=False)
class DataNode(Syntax):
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
    def extents(self) -> Extents:
        known = self.node.extents[self.index] if self.node.extents else None
        return (None,) * self.spec.ndim if known is None else known

    @property
    def known_shape(self) -> tuple[int, ...] | None:
        """The shape of every sample, if tracing can tell."""
        known = tuple(extent for extent in self.extents if extent is not None)
        return known if len(known) == self.spec.ndim else None

    @property
    def roots(self) -> list[Node]:
        """The nodes that bring in the data that this is made from, such as readers. Constants are not among them."""
        nodes = Graph((), effects=(self.node,)).nodes
        return [node for node in nodes if not node.dependencies and not node.operator.is_constant]

    @property
    def device(self) -> Place:
        return self.node.device

    def gpu(self) -> "DataNode":
        """The same data on the GPU."""
        return self.to("gpu")

    def cpu(self) -> "DataNode":
        """The same data in host memory."""
        return self.to("cpu")

    def to(self, device: DeviceName) -> "DataNode":
        """The same data where an operator's `device` argument would put it."""
        from pipeflow.graph.trace import transfer  # tracing is built on this module

        return transfer(self, device)

    def check_visible(self, guard: "DataNode | None") -> None:
        """Raise unless every sample of that branch, or of the whole batch, has this value."""
        own = self.node.guard
        while guard is not None and guard is not own:
            guard = guard.node.guard
        if own is not None and guard is None:
            raise GraphError(
                f"the output of {self.node.origin} exists only in one branch of {own.node.origin}, but is used "
                "outside it. Return it from every branch, or assign it to the same variable in each"
            )

    def __bool__(self) -> bool:
        raise GraphError(
            f"{self!r} has no truth value: it stands for a batch that is computed later. "
            "To decide sample by sample, use fn.cond(condition, if_true, if_false), or give pipeline_def "
            "enable_conditionals=True, which converts `if`, `and`, `or` and `not` in functions whose source it finds."
        )

    def __repr__(self) -> str:
        return f"<DataNode {self.spec} on the {self.device.upper()}, from {self.node.origin}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """The outputs, the effects and all that they depend on. Anything else that was traced is dead."""

    outputs: tuple[DataNode, ...]
    effects: tuple[Node, ...] = field(default=(), kw_only=True)  # they run though nothing reads them

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.check_visible(None)

    @cached_property
    def nodes(self) -> Sequence[Node]:
        """Every node, after its dependencies."""
        ordered: dict[Node, None] = {}
        pending = [*(output.node for output in self.outputs), *self.effects][::-1]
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
            inputs, guard = tuple(map(updated, node.inputs)), None if node.guard is None else updated(node.guard)
            replacements[node] = rule(node, replace(node, inputs=inputs, arguments=arguments, guard=guard))
        return Graph(tuple(map(updated, self.outputs)), effects=tuple(replacements[node] for node in self.effects))
