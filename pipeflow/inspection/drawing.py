"""The optimised graph for Graphviz or Mermaid."""

from pipeflow.graph.builtin import Constant
from pipeflow.graph.node import DataNode, Graph, Node
from pipeflow.inspection.explain import stage_name

_FILL = {"cpu": "#e8eefa", "gpu": "#e3f4dc"}


def as_dot(graph: Graph) -> str:
    nodes, edges = _parts(graph)
    lines = [f'n{n} [label="{_for_dot(label)}", fillcolor="{_FILL[node.device]}"]' for n, node, label in nodes]
    lines += [f'n{a} -> n{b} [label="{_for_dot(label)}"{", style=dashed" * dashed}]' for a, b, label, dashed in edges]
    return "\n  ".join(["digraph pipeline {", 'node [shape=box, style="rounded,filled"]', *lines]) + "\n}"


def as_mermaid(graph: Graph) -> str:
    nodes, edges = _parts(graph)
    lines = [f'n{n}["{_for_mermaid(label)}"]:::{node.device}' for n, node, label in nodes]
    lines += [f'n{a} {"-.->" if dashed else "-->"}|"{_for_mermaid(label)}"| n{b}' for a, b, label, dashed in edges]
    return "\n  ".join(["flowchart TD", *lines, *(f"classDef {device} fill:{fill}" for device, fill in _FILL.items())])


def _parts(graph: Graph) -> tuple[list[tuple[int, Node, str]], list[tuple[int, int, str, bool]]]:
    """Stages are numbered as in the text. Arguments and branches are dashed, and constants are left out."""
    numbers = {node: n for n, node in enumerate(graph.nodes, 1) if not isinstance(node.operator, Constant)}
    nodes, edges = [], []
    for node, n in numbers.items():
        outputs = [f"output {k}: {value.spec}" for k, value in enumerate(graph.outputs) if value.node is node]
        nodes.append((n, node, "\n".join([f"#{n} {node.device}", stage_name(node), *outputs])))
        reads = [(value, str(value.spec), False) for value in node.inputs]
        reads += [(v, name.rpartition(".")[2], True) for name, v in node.arguments.items() if isinstance(v, DataNode)]
        reads += [] if node.guard is None else [(node.guard, f"branch {node.guard.index}", True)]
        edges += [(numbers[value.node], n, label, dashed) for value, label, dashed in reads if value.node in numbers]
    return nodes, edges


def _for_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _for_mermaid(text: str) -> str:
    return "".join("<br>" if c == "\n" else c if c.isalnum() or c in " ._+-:" else f"#{ord(c)};" for c in text)
