"""Tracing a choice that each sample makes for itself.

A `Split` has one output for each branch, and the nodes of a branch carry that output as their guard. They run on its
samples only. A `Merge` puts the branches' results back into one batch.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeflow.graph.builtin import Merge, Split
from pipeflow.graph.node import DataNode, Place
from pipeflow.graph.scalar import ScalarConstant
from pipeflow.graph.trace import add_node, as_node, calling, guarded, transfer


class Fork:
    """With `count` branches the selector is an index. Without, true samples take branch 0 and false ones branch 1."""

    def __init__(self, name: str, selector: DataNode, count: int | None = None, label: str | None = None) -> None:
        with calling(name) as self.origin:
            self.guards = add_node(Split(count), (transfer(as_node(selector), "cpu"),), "cpu", name=label)
        self._name = name

    @contextlib.contextmanager
    def branch(self, index: int) -> Iterator[None]:
        # Inside another operator, the nodes stay attributed to that. The user's own branches have their own lines.
        with guarded(self.guards[index], None if self.origin.operator == self._name else self.origin):
            yield

    def trace(self, functions: Sequence[Callable[..., Any]], *operands: Any) -> list[Any]:
        """Call each function in its branch."""
        results = []
        for n, function in enumerate(functions):
            with self.branch(n):
                results.append(function(*operands))
        return results

    def merge(self, results: Sequence[Any]) -> Any:
        """One value from each branch's: nodes, numbers and arrays, or like tuples, lists and dicts of them."""
        with guarded(self.guards[0].node.guard, None), calling(self.origin):
            return self._merged(results)

    def _merged(self, results: Sequence[Any]) -> Any:
        first = results[0]
        is_alone = len(results) == 1 and isinstance(first, DataNode | Mapping | tuple | list)  # may be the branch's own
        if not is_alone and all(result is first or _equal_constants(result, first) for result in results):
            return first
        if all(isinstance(result, Mapping) and result.keys() == first.keys() for result in results):
            return {key: self._merged([result[key] for result in results]) for key in first}
        if all(isinstance(result, tuple | list) and len(result) == len(first) for result in results):
            items = map(self._merged, zip(*results, strict=True))
            if not all(isinstance(item, int | float) for result in results for item in result):
                return first._make(items) if hasattr(first, "_make") else type(first)(items)
        if not all(map(_is_data, results)):
            raise TypeError(f"the branches must give the same kind of result, not {' and '.join(map(repr, results))}")
        values = _as_nodes(results)
        return self._joined(values, "gpu" if any(value.device == "gpu" for value in values) else "cpu")

    def _joined(self, values: list[DataNode], place: Place) -> DataNode:
        for n, guard in enumerate(self.guards):
            with guarded(guard, self.origin):
                values[n].check_visible(guard)
                values[n] = transfer(values[n], place)
        return add_node(Merge(), (*values, *self.guards), place)[0]


def _equal_constants(first: Any, second: Any) -> bool:
    return type(first) is type(second) and isinstance(first, str | int | float) and first == second


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, DataNode | int | float | np.ndarray | np.generic)


def _as_nodes(results: Sequence[Any]) -> list[DataNode]:
    """Python numbers take the other branches' type if it can hold them, as in `angle if coin else 0`."""
    nodes = [as_node(result) for result in results]
    typed = [node for node, result in zip(nodes, results, strict=True) if not isinstance(result, int | float)]
    dtype = (typed[0] if typed else max(nodes, key=lambda node: "bif".index(node.spec.dtype.kind))).spec.dtype
    for n, result in enumerate(results):
        if isinstance(result, int | float) and (dtype.kind == "f" or ScalarConstant(result, dtype).value == result):
            nodes[n] = ScalarConstant(result, dtype)
    return nodes
