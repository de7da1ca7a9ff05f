"""A pipeline's graph: traced, settled and compiled."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, TypeVar

from pipeflow import cuda
from pipeflow.building.passes import compile_graph
from pipeflow.building.settings import Settings
from pipeflow.building.structure import flatten
from pipeflow.errors import GraphError, SampleError
from pipeflow.graph import deferred
from pipeflow.graph.builtin import Transfer
from pipeflow.graph.conversion import converted
from pipeflow.graph.flow import Keep
from pipeflow.graph.node import DataNode, Graph, Node
from pipeflow.graph.trace import Trace, constant, current_trace
from pipeflow.native.jit import compiling_together
from pipeflow.runtime.executor import Executor
from pipeflow.runtime.feeds import Feed
from pipeflow.runtime.program import OpenDatasets, Program
from pipeflow.runtime.source import Source
from pipeflow.runtime.streamed import Streamed, Unattached
from pipeflow.runtime.streams import Ended, Stream
from pipeflow.runtime.workers import usable_cores

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

S = TypeVar("S", bound=Stream)

_TRIAL_BATCHES = 16  # a branch may get no sample of the first
_DECLARE = "Give fn.external_source its dtype, and its ndim or layout"
_current: ContextVar["Definition | None"] = ContextVar("current_definition", default=None)


class Hooks(Protocol):
    """The methods that a subclass of `Pipeline` overrides."""

    def define_graph(self) -> Any: ...

    def iter_setup(self) -> None: ...


class NeedsData(GraphError):
    """Tracing cannot go on until something has been fed."""


class Definition:
    """Nodes need their types while tracing, but a source that is fed may not say its own.

    Then the graph is traced with a guess, and traced again when the first batch shows that the guess was wrong.
    """

    def __init__(self, settings: Settings, owner: Any) -> None:
        self.settings = settings
        self.owner = weakref.ref(owner)  # the `Pipeline`, whose threads must end when nothing else refers to it
        self._trace = Trace(self.settings.device_id)
        self._tokens: list[tuple[Token[Trace | None], Token[Any]]] = []
        self._function: Callable[[], Any] | None = None  # makes the outputs, if that can be done again
        self.can_retrace = False  # whether such a function is running
        self._returned: list[Any] = []  # the outputs, while they wait to be traced
        self._awaited: list[Feed] = []  # what they wait for
        self.graph: Graph | None = None
        self.structure: Callable[[Sequence[Any]], Any] = tuple
        self.program: Program | None = None
        self.device: Gpu | None = None
        self.opened = OpenDatasets()
        self.streams: dict[Hashable, Stream] = {}  # mostly by name or ordinal; they outlast a trace, as does their data
        self._traced_streams: list[Stream] = []
        self._effects: tuple[Node, ...] = ()
        self.filtered_together: list[list[Node]] = []  # the readers behind the outputs of each `fn.keep_if`
        self.building = threading.RLock()  # a batch that another thread feeds must not change types under a trace

    @staticmethod
    def current() -> "Definition | None":
        """The one that is being traced."""
        return _current.get()

    def __enter__(self) -> Self:
        self._tokens.append((current_trace.set(self._trace), _current.set(self)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        trace, pipeline = self._tokens.pop()
        current_trace.reset(trace)
        _current.reset(pipeline)
        if isinstance(error, GraphError) and any(feed.is_guessed for feed in self.feeds):
            error.add_note(f"A source that is fed was taken for 1-d uint8, as it has no data yet. {_DECLARE}.")

    def set_outputs(self, *outputs: Any) -> None:
        """Name the outputs: nodes, which may be nested in tuples, lists and dicts."""
        if self.program:
            raise GraphError("the pipeline is already built")
        returned = outputs[0] if len(outputs) == 1 else outputs
        self.graph, self._returned = None, [returned]
        awaited = deferred.waiting_calls(flatten(returned)[0])
        self._awaited = list(deferred.feeds_of(awaited))
        self._adopt(self._awaited)
        if not (awaited or self._trace.waiting):
            self._finish_graph()
        if not self._tokens:  # the nodes were made outside any pipeline; the next ones start afresh
            current_trace.set(None)

    def define(self, function: Callable[[], Any]) -> None:
        """Trace the outputs that `function` returns. What fails for want of fed data is tried again later."""
        self._function, self.graph, self._returned = None, None, []
        self._trace, self._traced_streams, self._effects = Trace(self.settings.device_id), [], ()
        self.filtered_together = []
        try:
            with self:
                self.can_retrace = True
                returned = (converted(function) if self.settings.enable_conditionals else function)()
                if self.feeds:  # a wrong guess at their types must fail here
                    deferred.finish_all(self._trace.waiting)
                self.set_outputs(returned)
        except Exception as error:
            if not (isinstance(error, NeedsData) or any(feed.is_guessed for feed in self.feeds)):
                raise
        finally:
            self.can_retrace = False
        if self.feeds:  # else it is never needed again, and a method would tie the pipeline into a reference cycle
            self._function = function

    def _finish_graph(self) -> None:
        """Trace the calls that have waited, and make the graph of what `set_outputs` was given."""
        with self:
            deferred.finish_all(self._trace.waiting)
            (returned,) = self._returned
            values, self.structure = flatten(returned, deferred.settled)
            if not values or any(value is None for value in values):
                raise GraphError(
                    f"a pipeline's outputs are nodes, alone or in tuples, lists and dicts, not {returned!r}"
                )
            graph = Graph(tuple(v if isinstance(v, DataNode) else constant(v) for v in values), effects=self._effects)
        names = [name for name, _ in {(node.name, id(node.origin)) for node in graph.nodes if node.name is not None}]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise GraphError(f"operator names must be unique, but {min(repeated)!r} is used more than once")
        self._adopt(_feeds_of(graph))
        self.graph, self._returned = graph, []

    def _adopt(self, feeds: Iterable[Feed]) -> None:
        """Take in those that were made outside the pipeline."""
        for feed in feeds:
            if feed not in self._traced_streams:
                self.streams[feed.name or feed] = feed
                self._traced_streams.append(feed)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a pipeline has threads and open files, so it cannot be pickled or deep-copied, nor can a loader. Pass the "
            "@pipeline_def function instead, with functools.partial for its arguments, and call it where a pipeline is "
            "needed. A loader's position travels as its state_dict()"
        )

    # For operators, while tracing

    def stream(self, name: Hashable | None, make: Callable[[], S]) -> S:
        """The stream of the node being traced: a new one, or the one that it had in an earlier trace."""
        key = len(self._traced_streams) if name is None else name
        if key not in self.streams:
            self.streams[key] = make()
        self._traced_streams.append(stream := self.streams[key])
        return stream  # type: ignore[return-value]

    def keep(self, effect: Node) -> None:
        """Have a node run, though no output depends on it."""
        self._effects += (effect,)
        self.graph = self.graph and replace(self.graph, effects=self._effects)

    def try_out(self, probe: DataNode) -> None:
        """Run the first batches as far as a node, which ends the trial by raising. No stream loses anything by it."""
        filters = (node for node in self._effects if isinstance(node.operator, Keep))
        relevant = tuple(node for node in filters if _data_roots(DataNode(node)) <= _data_roots(probe))
        graph = Graph((DataNode(replace(probe.node, inputs=(probe,), guard=None)),), effects=relevant)  # a `_Rehearsal`
        feeds = _feeds_of(graph)
        if empty := [feed.label for feed in feeds if not feed.waiting]:
            raise NeedsData(f"its outputs' types cannot be tried out, as {empty[0]} has no data yet. Declare them")
        program = self.compile(graph, trial=True)
        executor = Executor(program, self.settings.num_threads, 1, "skip", self.device)
        executor.max_sample_bytes = self.settings.max_sample_bytes
        failures: list[SampleError] = []
        try:
            step = program.endless_sampler(self.settings.batch_size, self.settings.seed).step(0)
            for turn in range(min([_TRIAL_BATCHES, *(feed.waiting for feed in feeds)])):
                failures += executor.make(replace(step, turn=turn)).failures
                if failures and not program.streams:  # many other samples have been tried in their place
                    break
                step = step.next
        except Ended:
            pass
        finally:
            executor.close()
        if failures:
            raise failures[0]

    # For building

    @property
    def hooks(self) -> Hooks:
        hooks: Hooks | None = self.owner()
        assert hooks is not None
        return hooks

    def build(self) -> bool:
        """Compile the graph, unless it must wait for fed data. Returns whether there is a `program` now."""
        with self.building:
            if self.program is None and (graph := self._settled_graph()):
                self.settings.check_outputs(graph.outputs)
                self.program = self.compile(graph)
            return self.program is not None

    @property
    def feeds(self) -> list[Feed]:
        """Those in the graph, or all so far if it is not finished."""
        if self.graph:
            return _feeds_of(self.graph)
        if self._returned:
            return self._awaited
        return [stream for stream in self._traced_streams if isinstance(stream, Feed)]

    def begin_tracing(self) -> None:
        if self.graph is None and self._function is None and not self._returned:
            self.define(self.hooks.define_graph)

    def feed_of(self, source: DataNode | str) -> Feed:
        self.begin_tracing()
        if (calls := deferred.waiting_calls([source])) and calls[0].name == "external_source":
            feed = next(iter(calls[0].feeds), None)
        elif isinstance(source, DataNode):
            feed = getattr(source.node.operator, "stream", None)
        elif self.graph is None and not self._returned:  # tracing stopped short, perhaps of this one
            feed = self.streams.setdefault(source, Feed(source))
        else:
            feed = self.streams.get(source)
        if not isinstance(feed, Feed) or feed not in self.streams.values():
            names = [
                name for name, stream in self.streams.items() if isinstance(stream, Feed) and isinstance(name, str)
            ]
            raise ValueError(f"{source!r} is not an external source that is fed; the named ones are {names}")
        return feed

    def _settled_graph(self) -> Graph | None:
        """The graph with the types that were fed, or None if it must wait for more."""
        self.begin_tracing()
        if self._function and not self._returned and (self.graph is None or _misjudged(self.graph)):
            self.define(self._function)
        if self._returned and not any(feed.is_guessed for feed in self.feeds):
            self._finish_graph()
        if self.graph is None or any(feed.is_guessed for feed in self.feeds):
            return None
        for name, stream in self.streams.items():
            if stream not in self._traced_streams:
                raise GraphError(f"{name!r} was fed, but no external source has that name")
        if wrong := _misjudged(self.graph):
            self.graph = self.graph.rewrite(lambda original, node: _retyped(original, node, wrong))
        return self.graph

    def compile(self, graph: Graph, *, trial: bool = False, optimize: bool = True) -> Program:
        graph = compile_graph(graph.rewrite(self._attached), optimize=optimize and self.settings.optimize)
        if self.device is None and any(node.device == "gpu" for node in graph.nodes):
            self.device = cuda.open_device(self.settings.device_id)
            self.settings.device_id = self.device.id
            self.device.threads, self.device.batch_size = self.settings.num_threads, self.settings.batch_size
        with compiling_together(min(self.settings.num_threads, usable_cores())):
            return Program(
                _Rehearsal((), graph, effects=graph.effects) if trial else graph, self.device, self.opened, trial=trial
            )

    def _attached(self, original: Node, node: Node) -> Node:
        if isinstance(loose := node.operator, Unattached):
            return replace(node, operator=Streamed(self.stream(loose, lambda: loose.open(self.settings)), loose.specs))
        if isinstance(loose, Streamed) and loose.stream not in (*self.streams.values(), *self.feeds):
            raise GraphError(f"{node.origin} belongs to another pipeline. Call it again for this one")
        return node


@dataclass(frozen=True, eq=False)
class _Rehearsal(Graph):
    """All of a graph but its output, which only stands for a probe: a node in a branch cannot be an output."""

    graph: Graph

    @cached_property
    def nodes(self) -> Sequence[Node]:
        return [node for node in self.graph.nodes if node is not self.graph.outputs[0].node]


def _data_roots(value: DataNode) -> set[Node]:
    return {node for node in value.roots if isinstance(node.operator, Source | Streamed | Unattached)}


def _fed_nodes(graph: Graph) -> dict[Node, Feed]:
    streams = {node: node.operator.stream for node in graph.nodes if isinstance(node.operator, Streamed)}
    return {node: stream for node, stream in streams.items() if isinstance(stream, Feed)}


def _feeds_of(graph: Graph) -> list[Feed]:
    return list(_fed_nodes(graph).values())


def _misjudged(graph: Graph) -> dict[Node, Feed]:
    return {node: feed for node, feed in _fed_nodes(graph).items() if node.specs != (feed.spec,)}


def _retyped(original: Node, node: Node, wrong: dict[Node, Feed]) -> Node:
    """A with-block cannot be traced again. Its guess can still be put right, if no operator has relied on it."""
    if feed := wrong.get(original):
        return replace(node, operator=Streamed(feed, (feed.spec,)), specs=(feed.spec,))
    for before, now in zip(original.dependencies, node.dependencies, strict=True):
        if before.spec != now.spec:
            if not isinstance(node.operator, Transfer):
                raise GraphError(f"{node.origin} was traced for {before.spec}, but {now.spec} was fed. {_DECLARE}")
            return replace(node, specs=(now.spec,))
    return node
