"""Which samples each node runs on, where sources are interleaved or samples are packed into rows."""

from collections import defaultdict

from pipeflow.errors import GraphError
from pipeflow.graph.flow import Interleave, Keep, Pack
from pipeflow.graph.node import Graph, Node
from pipeflow.runtime.source import Source
from pipeflow.runtime.streamed import Streamed

ALL, ROWS = -1, -2  # any other scope is the number of an interleaved source


def scopes_of(graph: Graph) -> dict[Node, int]:
    """Those that are not `ALL`."""
    if not any(isinstance(node.operator, Interleave | Pack) for node in graph.nodes):
        return {}
    readers, scopes = _sources_of_readers(graph), dict[Node, int]()
    for node in graph.nodes:
        given = {scopes[value.node] for value in node.dependencies if value.node in scopes}
        if isinstance(node.operator, Interleave):
            if any(scopes.get(value.node) == ROWS for value in node.inputs):
                raise GraphError(f"{node.origin}: rows cannot be interleaved. Call fn.pack on the interleaved samples")
            given = {ALL}
        elif isinstance(node.operator, Source | Streamed):
            given = {readers.get(node, ALL)}
        elif len(given) > 1:
            raise GraphError(f"{node.origin} combines {' with '.join(map(_called, sorted(given)))}")
        elif isinstance(node.operator, Pack):
            if node.guard is not None:
                raise GraphError(f"{node.origin} packs all samples, so it cannot stand in a branch")
            if given - {ALL}:
                raise GraphError(f"{node.origin} cannot pack {_called(*given)}. Call it once, after any fn.interleave")
            given = {ROWS}
        elif isinstance(node.operator, Keep) and given == {ROWS}:
            raise GraphError(f"{node.origin} drops samples, not rows. Call it before fn.pack")
        scopes |= dict.fromkeys([node], *given) if given else {}
    for output in graph.outputs:
        if (scope := scopes.get(output.node, ALL)) >= 0:
            raise GraphError(f"the output of {output.node.origin} has {_called(scope)}. Pass it through fn.interleave")
    return {node: scope for node, scope in (_inherited(graph, scopes) | scopes).items() if scope != ALL}


def _sources_of_readers(graph: Graph) -> dict[Node, int]:
    merges = [node for node in graph.nodes if isinstance(node.operator, Interleave)]
    if len({id(node.operator) for node in merges}) > 1:
        raise GraphError(f"{merges[-1].origin}: a pipeline has one order, so give all outputs to one fn.interleave")
    sources: dict[Node, int] = {}
    for merge in merges:
        for number, value in enumerate(merge.inputs):
            source = number % (len(merge.inputs) // 2)
            sources |= {root: source for root in value.roots if isinstance(root.operator, Source)}
    for node in graph.nodes:  # a reader that only a filter reads is paired with the one that is filtered
        if isinstance(node.operator, Keep) and (anchor := node.inputs[-1].node) in sources:
            sources = dict.fromkeys(node.inputs[0].roots, sources[anchor]) | sources
    for node in graph.nodes if merges else ():
        if isinstance(node.operator, Source) and node not in sources:
            raise GraphError(f"{node.origin} is in none of the sources of {merges[0].origin}")
    return sources


def _inherited(graph: Graph, scopes: dict[Node, int]) -> dict[Node, int]:
    """A node that reads no data, such as a random draw, belongs to a source if only that source uses it."""
    users: defaultdict[Node, set[int]] = defaultdict(set, {output.node: {ALL} for output in graph.outputs})
    inherited = {}
    for node in reversed(graph.nodes):
        inherited[node] = max(*users[node], ALL) if len(users[node]) == 1 else ALL
        for number, value in enumerate(node.dependencies):
            merges = isinstance(node.operator, Interleave)
            users[value.node].add(number % (len(node.inputs) // 2) if merges else scopes.get(node, inherited[node]))
    return inherited


def _called(scope: int) -> str:
    return {ALL: "all samples", ROWS: "packed rows"}.get(scope, f"only the samples of source {scope}")
