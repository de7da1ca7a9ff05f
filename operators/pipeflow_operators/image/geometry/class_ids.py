"""Class ids must not be blended: halfway between classes 2 and 8 there is no class 5."""

from typing import Any

from pipeflow import types
from pipeflow.custom import Arrangement, CopyOperator, DataNode, Geometry, Node, ViewOperator

# Operators that move, convert or rename values, besides whole families of them.
_KEEPERS = ("Transfer", "Merge", "_Regroup", "CastImage", "Normalize")
_RENUMBERERS = ("Expression", "LookUp", "LookUpPixels")


def interpolation(interp_type: Any, data: DataNode) -> Any:
    """The filter that was asked for, or else the nearest pixel for class ids and a linear one for all else."""
    if interp_type is not None:
        return interp_type
    return types.INTERP_NN if isinstance(data, DataNode) and holds_ids(data) else types.INTERP_LINEAR


def holds_ids(data: DataNode) -> bool:
    """Whether all of its values come from outputs that their operators list as `class_ids`, and are still ids."""
    pending, seen = [data], set()
    while pending:
        value = pending.pop()
        if value.slot in seen or value.index in getattr(value.node.operator, "class_ids", ()):
            continue
        seen.add(value.slot)
        if not (sources := _passed_on(value.node)):
            return False
        pending += sources
    return True


def _passed_on(node: Node) -> list[DataNode]:
    """The inputs whose ids would still be ids in the output."""
    kind = type(node.operator).__name__
    if isinstance(node.operator, Geometry):  # a second input is a warp's map
        return [node.inputs[0]]
    whole = node.specs[0].dtype.kind != "f" or node.origin.operator in ("cast", "cast_like")
    keeps = isinstance(node.operator, CopyOperator | ViewOperator | Arrangement) or kind in _KEEPERS
    if keeps or (kind in _RENUMBERERS and whole):
        return [value for value in node.inputs if value.spec.ndim >= 2 and not value.node.operator.is_constant]
    return []
