"""A built pipeline as text."""

from pipeflow.families.expression import Expression
from pipeflow.families.image.fused import Fused
from pipeflow.graph.builtin import Merge, Split
from pipeflow.graph.node import Node, Origin
from pipeflow.runtime.program import Program


def as_text(program: Program) -> str:
    """One line per stage: its device, the operators in it, the stages that it reads, its outputs and its branch."""
    numbers = {node: number for number, node in enumerate(program.graph.nodes, 1)}
    lines = []
    for node, number in numbers.items():
        read = node.dependencies if node.guard is None else node.dependencies[:-1]
        reads = ", ".join(f"#{n}" for n in dict.fromkeys(numbers[value.node] for value in read))
        outputs = f"{len(node.specs)} branches" if isinstance(node.operator, Split) else ", ".join(map(str, node.specs))
        if node.guard is not None:
            outputs += f", in branch {node.guard.index} of #{numbers[node.guard.node]}"
        lines.append(f"#{number} {node.device}  {stage_name(node)}({reads}) -> {outputs}")
        remark = (
            f"{len(program.datasets[node])} samples"
            if node in program.datasets
            else node.operator.describe(node, program.device)
        )
        lines += [f"        {line}" for line in remark.splitlines()]
    return "\n".join(lines)


def stage_name(node: Node) -> str:
    names = " + ".join(origin.operator for origin in dict.fromkeys(_origins(node)))
    return f"end of {names}" if isinstance(node.operator, Merge) else names


def _origins(node: Node) -> list[Origin]:
    if isinstance(node.operator, Fused):
        return [member.origin for member in node.operator.members]
    return [*node.operator.origins, node.origin] if isinstance(node.operator, Expression) else [node.origin]
