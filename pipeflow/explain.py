"""A built pipeline as text."""

from pipeflow.families.fused import Fused
from pipeflow.runtime.program import Program


def explain(program: Program) -> str:
    """One line per stage: its device, the operators in it, the stages that it reads, and its outputs."""
    numbers = {node: number for number, node in enumerate(program.graph.nodes, 1)}
    lines = []
    for node, number in numbers.items():
        members = node.operator.members if isinstance(node.operator, Fused) else (node,)
        names = " + ".join(origin.operator for origin in dict.fromkeys(member.origin for member in members))
        reads = ", ".join(f"#{n}" for n in dict.fromkeys(numbers[value.node] for value in node.dependencies))
        lines.append(f"#{number} {node.device}  {names}({reads}) -> {', '.join(map(str, node.specs))}")
        remark = (
            f"{len(program.datasets[node])} samples"
            if node in program.datasets
            else node.operator.describe(node, program.device)
        )
        lines += [f"        {line}" for line in remark.splitlines()]
    return "\n".join(lines)
