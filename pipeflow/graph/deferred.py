"""Calls that are traced later than they are written.

Tracing needs types, and an external source shows its type only by giving data. Scripts expect it to be left alone until
`build`, and may make it before there is a pipeline. So its node, and the calls on that node, wait in their order.
Anything that looks into such a node has them traced at once, so waiting never changes the graph.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np

from pipeflow.graph import trace
from pipeflow.graph.node import DataNode, DeviceName, Node


@dataclass(eq=False)
class WaitingCall:
    name: str
    run: Callable[[], Any] | None
    feeds: frozenset[Any]  # the streams that must be fed before it is traced
    queue: list["WaitingCall"]
    result: Any = None

    def finish(self) -> Any:
        """Trace the calls up to this one. One that raises stays first, and raises again."""
        while self.run is not None:
            first = self.queue[0]
            assert first.run is not None
            first.result, first.run = first.run(), None
            del self.queue[0]
        return self.result


class Deferred(DataNode):
    """An output of a waiting call. That of an external source may turn out to be a dict of nodes."""

    call: WaitingCall
    _output: int | None

    def __init__(self, call: WaitingCall, output: int | None = None) -> None:
        vars(self).update(call=call, _output=output)

    def resolved(self) -> Any:
        result = self.call.finish()
        return result if self._output is None else result[self._output]

    @property
    def node(self) -> Node:
        return self._single().node

    @property
    def index(self) -> int:
        return self._single().index

    def to(self, device: DeviceName) -> DataNode:
        return self._through(DataNode.to, self, device)

    def _through(self, function: Callable[..., DataNode], /, *inputs: Any, **options: Any) -> DataNode:
        return patient(function)(*inputs, **options)

    def _single(self) -> DataNode:
        if not isinstance(result := self.resolved(), DataNode):
            raise TypeError(f"the source gives dicts, so choose one of its keys {list(result)}")
        return result

    def _dict(self) -> dict[Any, Any]:
        if not isinstance(result := self.resolved(), dict):
            raise TypeError("this is one node. For several, give the source num_outputs, or let it give dicts")
        return result

    def __getitem__(self, key: Any) -> Any:
        return self._dict()[key] if isinstance(key, str) else super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return iter(self._dict())

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values", "items", "get", "pop"):
            raise AttributeError(f"a node has no attribute {name!r}")
        return getattr(self._dict(), name)

    def __repr__(self) -> str:
        return repr(self.resolved()) if self.call.run is None else "<DataNode whose type is known at build()>"


def defer(name: str, function: Callable[[], Any], outputs: int | None, feeds: Iterable[Any] = ()) -> Any:
    """Nodes for what `function` will return: one node if `outputs` is None, or else a list of so many."""
    queue = trace.active_trace().waiting
    queue.append(call := WaitingCall(name, trace.as_written_here(function), frozenset(feeds), queue))
    return Deferred(call) if outputs is None else [Deferred(call, n) for n in range(outputs)]


def when_ready(
    name: str, function: Callable[..., Any], inputs: Iterable[Any], options: Mapping[str, Any], outputs: int | None
) -> Any:
    """Call `function` now, or defer it if it has to wait. With 0 `outputs` their number is unknown, so it cannot."""
    awaited = waiting_calls([*inputs, *options.values()])
    queue = trace.active_trace().waiting
    # The calls of one operator are traced in the order written, which keys their random draws.
    earlier = [call for call in queue if call.name == name] if name else []
    if not (awaited or earlier) or trace.is_inside_call():
        return _call(function, inputs, options)
    if outputs == 0:
        for call in earlier:
            call.finish()
        return _call(function, inputs, options)
    inputs, options = [*map(_snapshot, inputs)], {key: _snapshot(value) for key, value in options.items()}
    return defer(name, partial(_call, function, inputs, options), outputs, feeds_of(awaited))


def patient(function: Callable[..., DataNode]) -> Callable[..., DataNode]:
    """A function of nodes that draws nothing, made to wait for its inputs as operators do."""
    return wraps(function)(lambda *inputs, **options: when_ready("", function, inputs, options, outputs=None))


def waiting_calls(values: Iterable[Any]) -> list[WaitingCall]:
    nodes = [item for value in values for item in (value if _is_nodes(value) else [value])]
    return [node.call for node in nodes if isinstance(node, Deferred) and node.call.run is not None]


def feeds_of(calls: Iterable[WaitingCall]) -> set[Any]:
    return {feed for call in calls for feed in call.feeds}


def settled(value: Any) -> Any:
    return value.resolved() if isinstance(value, Deferred) else value


def finish_all(queue: list[WaitingCall]) -> None:
    if queue:
        queue[-1].finish()


def _call(function: Callable[..., Any], inputs: Iterable[Any], options: Mapping[str, Any]) -> Any:
    return function(*map(settled, inputs), **{key: settled(value) for key, value in options.items()})


def _is_nodes(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], DataNode)


def _snapshot(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | np.ndarray) else value
