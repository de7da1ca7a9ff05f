"""The public operators, ours and other packages'. A function's signature and docstring are its only schema."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar, cast, get_args, get_origin, overload

from pipeflow.errors import suggestion
from pipeflow.graph.arguments import as_meant, check_kind, input_sets, passing
from pipeflow.graph.bfloat import takes_bfloat16, through_float32
from pipeflow.graph.deferred import when_ready
from pipeflow.graph.node import DataNode
from pipeflow.graph.trace import active_trace, as_node, calling

F = TypeVar("F", bound=Callable[..., Any])

ENTRY_POINT_GROUP = "pipeflow.operators"
COMMON_HINTS = ("bytes_per_sample_hint", "preserve")
_DOCUMENTED_ARGUMENT = re.compile(r"^(    (\w+): .*(?:\n        .*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    name: str
    function: Callable[..., Any]
    backends: tuple[str, ...]
    mixes: bool = False

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def examples(self) -> list[str]:
        """The expressions that follow `>>>` in the docstring."""
        lines = (inspect.getdoc(self.function) or "").splitlines()
        return [line.removeprefix(">>> ") for line in lines if line.startswith(">>> ")]


entries: dict[str, Entry] = {}
aliases: dict[str, Callable[..., Any]] = {}
absent: dict[str, str] = {}  # operators that users may look for, and what to do instead


@overload
def operator(function: F, /) -> F: ...
@overload
def operator(
    *,
    name: str | None = None,
    gpu: bool = False,
    hints: Collection[str] = (),
    forwards: Collection[Callable[..., Any]] = (),
    passes: Mapping[str, str] | None = None,
    mixes: bool = False,
) -> Callable[[F], F]: ...
def operator(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    gpu: bool = False,
    hints: Collection[str] = (),
    forwards: Collection[Callable[..., Any]] = (),
    passes: Mapping[str, str] | None = None,
    mixes: bool = False,
) -> Any:
    """Register a function as `fn.<name>`; a dot in the name makes a namespace.

    Args:
        gpu: It takes inputs on the GPU, or puts its outputs there. `pipeflow.testing` checks that this is true.
        hints: DALI's tuning arguments, which are accepted and have no effect.
        forwards: The functions that it passes its `**options` to. Their keywords join its signature and docstring.
        passes: The arguments that it hands on under other names, and those names. Errors then use the user's.
        mixes: A sample's result depends on the others in its batch.
    """

    def register(function: F) -> F:
        full_name = name or function.__name__
        if forwards:
            forwarding(*forwards)(function)
        parameters = inspect.signature(function).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        # A seed means nothing to an operator that takes none, but `**arguments` may be taking it.
        ignored = {*COMMON_HINTS, *hints, *getattr(function, "hints", ()), *([] if open_ended else ["seed"])} - set(
            parameters
        )
        # As in DALI, numbers and arrays may stand for inputs.
        node_inputs = {
            n for n, p in enumerate(parameters.values()) if p.annotation is DataNode and p.kind < p.VAR_POSITIONAL
        }

        widened = function if takes_bfloat16(full_name) else through_float32(function)
        returned = inspect.signature(function).return_annotation

        def checked(arguments: dict[str, Any]) -> dict[str, Any]:
            arguments = {key: value for key, value in arguments.items() if key not in ignored}
            for older in ("output_dtype", "type"):  # DALI's older names
                if "dtype" in parameters and older not in parameters and arguments.get(older) is not None:
                    if arguments.get("dtype") is not None:
                        raise ValueError(f"give dtype or {older}, not both")
                    arguments["dtype"] = arguments.pop(older)
            arguments = as_meant(arguments, parameters, open_ended=open_ended)
            if not open_ended:
                refuse_unknown(arguments, [key for key, p in parameters.items() if p.kind is not p.POSITIONAL_ONLY])
            for key, value in arguments.items():
                if key in parameters:
                    check_kind(key, value, parameters[key].annotation)
            return arguments

        def call_once(inputs: Sequence[Any], arguments: dict[str, Any]) -> Any:
            nodes = [as_node(value) if n in node_inputs else value for n, value in enumerate(inputs)]
            return widened(*nodes, **arguments)

        def call(*inputs: Any, **arguments: Any) -> Any:
            with calling(full_name), passing(passes or {}, arguments):
                if len(sets := input_sets(inputs, parameters)) == 1:
                    return call_once(sets[0], arguments)
                results, ordinals = [], active_trace().ordinals.copy()
                for each in sets:  # with the same draws, as an image and its mask need
                    active_trace().ordinals = ordinals.copy()
                    results.append(call_once(each, arguments))
                return results if isinstance(results[0], DataNode) else list(map(list, zip(*results, strict=True)))

        @functools.wraps(function)
        def traced(*inputs: Any, **arguments: Any) -> Any:
            with calling(full_name), passing(passes or {}, arguments):
                arguments = checked(arguments)
                sets = len(input_sets(inputs, parameters))
            outputs = _count_outputs(returned, parameters, arguments)
            if sets > 1:
                outputs = sets if outputs is None else 0
            result = when_ready(full_name, call, inputs, arguments, outputs)
            return tuple(result) if outputs and get_origin(returned) is tuple and sets == 1 else result

        owner = entries[full_name].function.__module__ if full_name in entries else function.__module__
        if owner != function.__module__:
            raise ValueError(f"{function.__module__} cannot register the operator {full_name}: {owner} already has")
        entries[full_name] = Entry(full_name, traced, ("cpu", "gpu") if gpu else ("cpu",), mixes)
        return cast(F, traced)

    return register if function is None else register(function)


def _count_outputs(returned: Any, parameters: Collection[str], arguments: Mapping[str, Any]) -> int | None:
    """From a function's return annotation: None for a single node, and 0 if only calling it can tell."""
    if returned is DataNode or ("save_attrs" in parameters and not arguments.get("save_attrs")):
        return None
    if "function" in parameters and arguments.get("num_outputs", 1) == 1:
        return None
    return len(get_args(returned)) if get_origin(returned) is tuple and set(get_args(returned)) == {DataNode} else 0


def alias(function: Callable[..., Any], *names: str) -> None:
    """Let `fn` find an operator under other names too, such as DALI's `experimental.` ones."""
    aliases.update(dict.fromkeys(names, function))


def forwarding(*others: Callable[..., Any]) -> Callable[[F], F]:
    """Show the keywords, docstring entries and `hints` of other functions in place of a function's `**options`."""

    def adopt(function: Any) -> Any:
        signature = inspect.signature(function)
        parameters = {key: p for key, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        text = inspect.getdoc(function) or ""
        for other in others:
            keywords = inspect.signature(other).parameters.items()
            added = {key: p for key, p in keywords if p.kind is p.KEYWORD_ONLY and key not in parameters}
            parameters |= added
            for entry, key in _DOCUMENTED_ARGUMENT.findall(inspect.getdoc(other) or ""):
                if key in added:
                    text += f"\n{entry}" if "\nArgs:\n" in text else f"\n\nArgs:\n{entry}"
        function.__signature__, function.__doc__ = signature.replace(parameters=list(parameters.values())), text
        function.hints = [hint for other in others for hint in getattr(other, "hints", ())]
        return function

    return adopt


def refuse_unknown(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            advice = suggestion(name, known) or f". There are {', '.join(known)}"
            raise TypeError(f"the argument {name!r} is not supported{advice}")


@functools.cache
def load_plugins() -> dict[str, str]:
    """Import the packages that add operators. Returns why each broken one failed, by name."""
    from importlib.metadata import entry_points  # slow to import, and most programs never get here

    broken = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except (Exception, SystemExit) as error:
            broken[entry_point.name] = f"{type(error).__name__}: {error}"
            warnings.warn(f"the plugin {entry_point.name!r} failed to load: {broken[entry_point.name]}", stacklevel=2)
    return broken


class Namespace(ModuleType):
    """The operators whose names start with a prefix, as attributes."""

    def __init__(self, prefix: str) -> None:
        super().__init__(f"pipeflow.fn.{prefix}".rstrip("."))
        self._prefix = prefix

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        name = self._prefix + attribute
        if name in aliases:
            return aliases[name]
        if name in absent:
            raise AttributeError(f"pipeflow has no operator {name!r}. {absent[name]}")
        broken = {} if name in entries else load_plugins()
        if name in entries:
            return entries[name].function
        if any(other.startswith(f"{name}.") for other in (*entries, *aliases)):
            return Namespace(f"{name}.")
        notes = "".join(f" (the plugin {plugin!r} failed to load: {why})" for plugin, why in broken.items())
        raise AttributeError(f"pipeflow has no operator {name!r}{notes}{suggestion(name, entries)}")
