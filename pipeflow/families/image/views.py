"""Several views of one decoded image, as self-supervised training makes, in a single pass."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.ragged import Ragged
from pipeflow.families.image.base import Window
from pipeflow.families.image.fused import Fused, fuse_nodes
from pipeflow.families.image.plan import Plan, plan_stage
from pipeflow.graph.node import DataNode, Graph, Node, Slot
from pipeflow.runtime.context import Context

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu


@dataclass(frozen=True)
class Views(Fused):
    """Stages that start with the same decoder. It decodes the box around their regions, once.

    Output n is that of `stages[n]`, whose argument `name` is called `n/name`.
    """

    stages: tuple[Node, ...]

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        for stage in self.stages:
            stage.operator.prepare(stage, device)

    def run_cpu(self, ctx: Context, *inputs: Ragged, **arguments: Any) -> Any:
        plans: list[Plan] = []
        for n, stage in enumerate(self.stages):
            own = {name: arguments[f"{n}/{name}"] for name in stage.arguments}
            plans.append(plan_stage(ctx, _members(stage), inputs, own, may_reduce=False))
        start = np.min([plan.region.start for plan in plans], axis=0)
        end = np.max([plan.region.start + plan.region.size for plan in plans], axis=0)
        return self.run_plans(ctx, inputs, plans, Window(start, end - start))

    run_gpu = run_cpu


def share_decoders(graph: Graph) -> Graph:
    """Make one stage of a decoder and all the stages that read it, if nothing else does."""
    for decoder in graph.nodes:
        readers = [node for node in graph.nodes if any(value.node is decoder for value in node.inputs)]
        if _may_share(graph, decoder, readers):
            stages = tuple(fuse_nodes(decoder, reader) for reader in readers)
            members = tuple(dict.fromkeys(member for stage in stages for member in _members(stage)))
            shared = replace(
                decoder,
                operator=Views(members, stages),
                arguments={f"{n}/{k}": v for n, stage in enumerate(stages) for k, v in stage.arguments.items()},
                specs=tuple(reader.specs[0] for reader in readers),
                extents=tuple(DataNode(reader).extents for reader in readers),
            )
            moved = {(reader, 0): DataNode(shared, n) for n, reader in enumerate(readers)}
            return share_decoders(_redirected(graph, moved))
    return graph


def _may_share(graph: Graph, decoder: Node, readers: list[Node]) -> bool:
    if type(stage := decoder.operator) is not Fused or not stage.decoder or len(stage.members) > 1:
        return False
    alike = (len(reader.inputs) == 1 and _place(reader) == _place(decoder) for reader in readers)
    if not (len(readers) == graph.uses[decoder, 0] > 1 and all(alike) and all(map(_members, readers))):
        return False
    # One view's size may come from another view.
    arguments = tuple(v.node for reader in readers for v in reader.arguments.values() if isinstance(v, DataNode))
    return decoder not in Graph((), effects=arguments).nodes


def _place(node: Node) -> object:
    return node.device, None if node.guard is None else node.guard.slot


def _members(node: Node) -> tuple[Node, ...]:
    return node.operator.members if isinstance(node.operator, Fused) else ()


def _redirected(graph: Graph, moved: dict[Slot, DataNode]) -> Graph:
    """The graph in which whatever read some outputs reads others instead."""

    def now(value: Any) -> Any:
        return moved.get(value.slot, value) if isinstance(value, DataNode) else value

    nodes = {}
    for node in graph.nodes:
        if any(value.slot in moved for value in node.dependencies):
            arguments = {name: now(value) for name, value in node.arguments.items()}
            nodes[node] = replace(node, inputs=tuple(map(now, node.inputs)), arguments=arguments, guard=now(node.guard))
            moved |= {(node, n): DataNode(nodes[node], n) for n in range(len(node.specs))}
    return Graph(tuple(map(now, graph.outputs)), effects=tuple(nodes.get(node, node) for node in graph.effects))
