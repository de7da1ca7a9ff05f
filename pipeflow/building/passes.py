"""From the traced graph to the one that runs. Passes know operator families, never operators."""

from collections import defaultdict
from dataclasses import replace

from pipeflow.families.expression import fuse_expressions
from pipeflow.families.image.base import ImageOperator
from pipeflow.families.image.fused import Fused, fuse_nodes
from pipeflow.families.image.views import share_decoders
from pipeflow.families.pixels import write_in_place
from pipeflow.graph.builtin import Constant
from pipeflow.graph.node import DataNode, Graph, Node


def compile_graph(graph: Graph, *, optimize: bool) -> Graph:
    """Dead nodes need no pass: a `Graph` holds only what its outputs reach."""
    graph = separate_draws(graph)
    optimising = fold_constants, fuse_expressions, make_stages, fuse_stages, share_decoders, write_in_place
    for rewrite in optimising if optimize else (make_stages,):
        graph = rewrite(graph)
    return graph


def separate_draws(graph: Graph) -> Graph:
    """Nodes that were made outside the pipeline are numbered apart from those inside, so two calls may have one key."""
    calls: defaultdict[str, list[int]] = defaultdict(list)

    def rekey(original: Node, node: Node) -> Node:
        if node.seed is not None:
            return node
        if (call := id(node.origin)) not in calls[node.key]:
            calls[node.key].append(call)
        earlier = calls[node.key].index(call)
        return replace(node, key=f"{node.key}/{earlier}") if earlier else node

    return graph.rewrite(rekey)


def fold_constants(graph: Graph) -> Graph:
    """Pass constant nodes as plain arguments, so that they are not made again for every batch."""

    def fold(original: Node, node: Node) -> Node:
        folded = {
            name: value.node.operator.value
            for name, value in node.arguments.items()
            if isinstance(value, DataNode) and isinstance(value.node.operator, Constant)
        }
        return replace(node, arguments={**node.arguments, **folded})

    return graph.rewrite(fold)


def make_stages(graph: Graph) -> Graph:
    """Give each member of an image family a stage of its own."""
    return graph.rewrite(lambda original, node: fuse_nodes(node) if isinstance(node.operator, ImageOperator) else node)


def fuse_stages(graph: Graph) -> Graph:
    """Merge a stage into its only consumer where that cannot change the result.

    This is also what moves crops into the decoder: a stage asks its decoder for only the pixels that it reads.
    """

    def fuse(original: Node, node: Node) -> Node:
        if not isinstance(node.operator, Fused) or graph.uses[original.inputs[0].slot] > 1:
            return node
        producer = node.inputs[0].node
        if isinstance(producer.operator, Fused) and producer.operator.absorbs(node.operator):
            return fuse_nodes(producer, node)
        return node

    return graph.rewrite(fuse)
