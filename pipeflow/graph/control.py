"""What `if`, `and`, `or` and `not` become under `enable_conditionals=True`. On Python values they do as they did."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

from pipeflow.errors import GraphError
from pipeflow.graph.branches import Fork
from pipeflow.graph.node import DataNode
from pipeflow.graph.scalar import ScalarConstant

Later = Callable[[], Any]


class Unusable(DataNode):
    """A variable that an `if` could not merge. Most are never read again, so it is an error only to use one."""

    def __init__(self, reason: str) -> None:
        vars(self)["reason"] = reason

    @property
    def node(self) -> NoReturn:
        raise GraphError(repr(self))

    def __bool__(self) -> NoReturn:
        raise GraphError(repr(self))

    def __repr__(self) -> str:
        return str(vars(self)["reason"])


class If:
    """One `if` statement. It is given the variables, and the dicts, lists and objects, that its sides assign to."""

    def __init__(self, test: Any, variables: Mapping[str, Later], containers: Sequence[Later]) -> None:
        self.is_node = _is_node(test)
        if not self.is_node:
            self._side = 0 if test else 1
            return
        self._fork, self._variables, self._branch = Fork("if", test), variables, contextlib.ExitStack()
        found = [getattr(c, "__dict__", c) if not isinstance(c, dict | list) else c for c in map(_read, containers)]
        self._containers = list({id(c): c for c in found if isinstance(c, dict | list)}.values())
        self._states = [self._state()]  # before, after the first side, and after the second

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if self.is_node:
            self._branch.close()
            if error is None and len(self._states) < 3:
                raise GraphError(
                    f"{self._fork.origin}: its condition is a node, so it cannot be left by break or continue, "
                    "nor by return inside a loop, with or try. Assign a variable instead"
                )

    def runs(self, side: int) -> bool:
        if self.is_node:
            self._branch.enter_context(self._fork.branch(side))
        return self.is_node or side == self._side

    def leave(self) -> list[Any]:
        """End a side. Gives the variables' values to go on with."""
        self._branch.close()
        self._states.append(self._state())
        before, *sides = self._states
        variables, *contents = before if len(sides) == 1 else map(self._merged, *sides)
        for container, items in zip(self._containers, contents, strict=True):
            if isinstance(container, list):
                container[:] = items.values()
            else:
                for key in container.keys() - items.keys():
                    del container[key]
                container.update(items)
        return [variables[name] if name in variables else self._undefined(name) for name in self._variables]

    def _state(self) -> list[dict[Any, Any]]:
        variables = {name: value for name, read in self._variables.items() if (value := _read(read)) is not _read}
        return [variables, *(dict(enumerate(c) if isinstance(c, list) else c) for c in self._containers)]

    def _merged(self, first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
        merged = {}
        for key in first | second:
            try:
                both_have = key in first and key in second
                merged[key] = self._fork.merge([first[key], second[key]]) if both_have else self._undefined(key)
            except GraphError as error:
                merged[key] = Unusable(f"{_called(key)} has no value after {error}")
        return merged

    def _undefined(self, key: Any) -> Unusable:
        return Unusable(f"{_called(key)} is not assigned on both sides of {self._fork.origin}")


def choose(test: Any, if_true: Later, if_false: Later) -> Any:
    if not _is_node(test):
        return if_true() if test else if_false()
    fork = Fork("if", test)
    return fork.merge(fork.trace([if_true, if_false]))


def both(first: Any, second: Later) -> Any:
    return _logical("and", first, [second, lambda: first]) if _is_node(first) else first and second()


def either(first: Any, second: Later) -> Any:
    return _logical("or", first, [lambda: first, second]) if _is_node(first) else first or second()


def negated(value: Any) -> Any:
    return value == 0 if _is_node(value) else not value


def _logical(name: str, first: DataNode, sides: Sequence[Later]) -> Any:
    """One of the operands, as in Python, or its truth if they differ in type."""
    fork = Fork(name, first)
    results = fork.trace(sides)
    with contextlib.suppress(GraphError):
        return fork.merge(results)
    return fork.merge(fork.trace([lambda result=result: _truth(result) for result in results]))


def _truth(value: Any) -> Any:
    if not _is_node(value):
        return bool(value)
    return (value[0] if value.spec.ndim == 1 else value) != 0  # a label has one axis


def _is_node(value: Any) -> bool:
    return isinstance(value, DataNode) and not isinstance(value, ScalarConstant)


def _read(variable: Later) -> Any:
    """Its value, or this function if it has none."""
    try:
        return variable()
    except (NameError, AttributeError, LookupError):
        return _read


def _called(key: Any) -> str:
    return "the function's result" if key == "__result__" else repr(key)
