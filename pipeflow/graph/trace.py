"""Recording operator calls as nodes."""

import contextlib
import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pipeflow import cuda
from pipeflow.core.dtypes import CPU_ONLY_DEVICE_ID, Array, DataType, as_dtype, saturated
from pipeflow.errors import DeviceError, GraphError, PipeflowError
from pipeflow.graph.builtin import Constant, Merge, SourceNames, Transfer
from pipeflow.graph.flow import Interleave
from pipeflow.graph.node import DataNode, DeviceName, Node, Origin, Place
from pipeflow.graph.operator import Operator

T = TypeVar("T")
PerSample: TypeAlias = T | DataNode | Array  # a constant, or a node that gives each sample its own value
Numbers: TypeAlias = float | Sequence[float]

_OWN_PACKAGES = ("pipeflow", "pipeflow_operators", "pipeflow_plugins", "contextlib")


@dataclass
class Trace:
    """What is remembered while one pipeline is being defined."""

    device_id: int | None = None
    ordinals: Counter[str] = field(default_factory=Counter)
    waiting: list[Any] = field(default_factory=list)  # see deferred.py


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)
_current_call: ContextVar[Origin | None] = ContextVar("current_call", default=None)
_current_guard: ContextVar[DataNode | None] = ContextVar("current_guard", default=None)
_written_at: ContextVar[str | None] = ContextVar("written_at", default=None)


@contextlib.contextmanager
def calling(name: str | Origin) -> Iterator[Origin]:
    """Attribute nodes and mistakes to the outermost operator call, which is the one that the user wrote."""
    if outer := _current_call.get():
        yield outer
        return
    origin = name if isinstance(name, Origin) else Origin(name, _written_at.get() or _users_line())
    token = _current_call.set(origin)
    try:
        yield origin
    except (ValueError, TypeError, OverflowError, DeviceError) as error:
        kind = type(error) if isinstance(error, PipeflowError) else GraphError
        raise kind(f"{origin}: {str(error).removeprefix(f'{origin}: ')}").with_traceback(error.__traceback__) from None
    finally:
        _current_call.reset(token)


@contextlib.contextmanager
def guarded(guard: DataNode | None, origin: Origin | None) -> Iterator[None]:
    """Put new nodes into a branch, and attribute them to `origin` or else each to its own call."""
    tokens = _current_guard.set(guard), _current_call.set(origin)
    try:
        yield
    finally:
        _current_guard.reset(tokens[0])
        _current_call.reset(tokens[1])


def current_guard() -> DataNode | None:
    """The branch that new nodes go into."""
    return _current_guard.get()


def is_inside_call() -> bool:
    return _current_call.get() is not None


def as_written_here(function: Callable[[], T]) -> Callable[[], T]:
    """Whenever it is called, its nodes belong to this line, branch and trace."""
    captured, guard, line = copy_context(), _current_guard.get(), _users_line()

    def run() -> T:
        for variable, value in captured.items():
            variable.set(value)
        _written_at.set(line)
        with guarded(guard, None):
            return function()

    return lambda: copy_context().run(run)


def emit(primitive: Operator, /, *inputs: DataNode, **options: Any) -> DataNode:
    """Add a node with one output. See `emit_all`."""
    (output,) = emit_all(primitive, *inputs, **options)
    return output


def emit_all(
    primitive: Operator,
    /,
    *inputs: DataNode,
    device: DeviceName | None = None,
    name: str | None = None,
    seed: int | None = None,
    **arguments: Any,
) -> tuple[DataNode, ...]:
    """Add a node that runs where `device` says, or else where its inputs are. Arguments that are None are left out."""
    with calling(type(primitive).__name__):
        nodes = [as_node(value) for value in inputs]
        place = place_for(primitive, nodes, device)
        return add_node(primitive, tuple(transfer(v, place) for v in nodes), place, name=name, seed=seed, **arguments)


def place_for(primitive: Operator, inputs: Sequence[DataNode], device: DeviceName | None) -> Place:
    on_gpu = any(value.device == "gpu" for value in inputs)
    host_only = type(primitive).run_gpu is Operator.run_gpu
    if device == "mixed":
        raise ValueError('device="mixed" is for decoders; use "gpu"')
    if device is None or (device == "auto" and (on_gpu or host_only)):
        device = "gpu" if on_gpu else "cpu"
    if device == "gpu" and host_only:
        raise ValueError("it has no GPU form. Run it before the data moves to the GPU, or call .cpu() on its input")
    if device == "cpu" and on_gpu:
        raise ValueError('device="cpu" was given, but the input is on the GPU. Call .cpu() on it first')
    return resolve_device(device)


def add_node(
    primitive: Operator,
    inputs: tuple[DataNode, ...],
    device: DeviceName,
    /,
    *,
    name: str | None = None,
    seed: int | None = None,
    **arguments: Any,
) -> tuple[DataNode, ...]:
    """Add a node whose outputs are on `device`, and leave its inputs where they are."""
    with calling(type(primitive).__name__) as origin:
        place, inputs = resolve_device(device), tuple(map(as_node, inputs))
        given = {key: _argument(primitive, key, value) for key, value in arguments.items() if value is not None}
        inferred = primitive.infer(*(value.spec for value in inputs))
        specs = inferred if isinstance(inferred, tuple) else (inferred,)
        seed = as_seed(seed)
        key = _random_key(f"{origin.operator}/{type(primitive).__name__}", name, seed)
        guard = None if isinstance(primitive, Constant) else _current_guard.get()
        node = Node(primitive, inputs, MappingProxyType(given), specs, place, origin, key, name, seed, guard)
        for value in () if isinstance(primitive, Merge) else node.dependencies:
            value.check_visible(guard)
        node = replace(node, extents=tuple(primitive.known_shape(node, index) for index in range(len(specs))))
        return tuple(DataNode(node, index) for index in range(len(specs)))


def constant(
    value: Any,
    *,
    dtype: DataType | None = None,
    shape: Any = None,
    layout: str | None = None,
    device: str | None = None,
    name: str | None = None,
) -> DataNode:
    with calling("types.Constant"):
        if isinstance(value, str | bytes | bytearray):  # as in the samples of an external source
            value = np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
        array = np.array(value, order="C")
        as_dtype(array.dtype)
        if dtype is not None:
            array = np.asarray(saturated(np, array, as_dtype(dtype)))
        elif array.dtype == np.float64:
            array = np.asarray(saturated(np, array, np.dtype(np.float32)))
        elif array.dtype.kind == "i" and not isinstance(value, np.ndarray | np.generic):
            array = np.array(value, np.int32)
        elif array.dtype.itemsize == 8 and isinstance(value, np.ndarray):
            narrow = array.astype(f"{array.dtype.kind}4")
            array = narrow if (narrow == array).all() else array
        if shape is not None:
            array = np.full(shape, array.item(), array.dtype) if array.size == 1 else array.reshape(shape)
        return transfer(emit(Constant(array, layout or ""), name=name), resolve_device(device or "cpu"))


def as_node(value: Any) -> DataNode:
    """A node as it is, and numbers or an array as a constant one."""
    if (
        isinstance(value, int | float | list | tuple | np.ndarray | np.generic)
        and np.asarray(value).dtype.kind in "biuf"
    ):
        return constant(value)
    require_nodes(value)
    node: DataNode = value
    return node


def transfer(value: DataNode, device: DeviceName) -> DataNode:
    if value.device == device:
        return value
    with calling(f".{device}()"):
        place = resolve_device(device)
        return value if value.device == place else add_node(Transfer(), (value,), place)[0]


def source_names(data: DataNode, name: str | None = None) -> DataNode:
    """What the reader behind a node calls each sample, as UTF-8 bytes on the host."""
    while data.node.inputs and (origin := data.node.inputs[0]).node.guard is data.node.guard:
        if isinstance(data.node.operator, Interleave):
            break
        data = origin  # a second use of the data itself would keep its stages from fusing
    return add_node(SourceNames(), (data,), "cpu", name=name)[0]


def resolve_device(device: str) -> Place:
    """Where a `device` argument puts the outputs."""
    if device not in ("cpu", "gpu", "mixed", "auto"):
        raise ValueError(f'device must be "cpu", "gpu", "mixed" or "auto", not {device!r}')
    if device == "cpu":
        return "cpu"
    cpu_only = active_trace().device_id == CPU_ONLY_DEVICE_ID
    obstacle = "device_id is CPU_ONLY_DEVICE_ID" if cpu_only else cuda.obstacle()
    if obstacle and device != "auto":
        raise DeviceError(f'no GPU is usable: {obstacle}. With device="auto" the pipeline runs on the CPU instead')
    return "cpu" if obstacle else "gpu"


def require_nodes(*inputs: object) -> None:
    """Refuse anything but nodes, with advice."""
    for value in inputs:
        if not isinstance(value, DataNode):
            raise TypeError(f"an input must be the output of an operator, not {type(value).__name__}. {_advice(value)}")


def _advice(value: Any) -> str:
    if isinstance(value, dict):
        return f"Choose one of its keys {list(value)}"
    if isinstance(value, tuple | list) and value and isinstance(value[0], DataNode):
        return "Unpack it, as in jpegs, labels = fn.readers.file(...)"
    if isinstance(value, str | os.PathLike):
        return "To read a file, use fn.readers.file(files=[path])"
    if isinstance(value, bytes | bytearray | int | float | tuple | list) or hasattr(value, "__array__"):
        return "Wrap it in types.Constant"
    return "For data from Python, use fn.external_source or fn.readers.dataset"


def as_seed(seed: int | None) -> int | None:
    """A seed as a plain integer, or None for DALI's ways of giving none."""
    if seed is not None and not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    return None if seed is None or seed == -1 else operator.index(seed)


def _argument(primitive: Operator, name: str, value: Any) -> DataNode | Array:
    if isinstance(value, DataNode):
        if value.device == "gpu":
            raise ValueError(f"{name} is on the GPU, but arguments are read on the host. Call .cpu() on it")
        if isinstance(value.node.operator, Constant):
            _argument(primitive, name, value.node.operator.value)
        return value
    constant = np.array(value)
    if constant.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be numbers or one node, not {value!r}")
    if (rule := primitive.rules.get(name)) and not rule.accepts(rule.shaped(name, constant[None]))[0]:
        raise ValueError(rule.complaint(name, constant))
    constant.flags.writeable = False
    return constant


def _random_key(kind: str, name: str | None, seed: int | None) -> str:
    if seed is not None:
        return f"seed:{seed}"
    if name is not None:
        return f"name:{name}"
    ordinals = active_trace().ordinals
    ordinals[kind] += 1
    return f"{kind}:{ordinals[kind]}"


def active_trace() -> Trace:
    """The current trace. Nodes made outside any pipeline share one until `set_outputs` takes them."""
    trace = current_trace.get() or Trace()
    current_trace.set(trace)
    return trace


def _users_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
