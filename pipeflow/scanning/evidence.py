"""A digest of all that a scan's result depends on.

It goes through the objects themselves: the graph, the opened data sets and their files, and the user's functions with
all that they refer to. So no reader or operator has to list its settings, or can forget one. What it does not
understand becomes a doubt, and never passes in silence.
"""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import threading
from collections.abc import Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from pipeflow.external.dataset import DatasetReader
from pipeflow.external.function import Call
from pipeflow.external.processes import Processes
from pipeflow.graph.node import Graph, Node
from pipeflow.runtime.source import Dataset
from pipeflow.scanning import code
from pipeflow_operators.storage import FileSet, Storage
from pipeflow_operators.storage.versions import Versions, versions

_ATOMS = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
_MACHINERY = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.local, Processes)
_HOLD_ONLY_DATA = ("tokenizers", "sentencepiece", "pyarrow.lib", "pyarrow._parquet", "contextlib")
_BOOKKEEPING = {  # of a class
    *("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__firstlineno__", "__slotnames__"),
    *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__", "_abc_impl"),
    *("__annotate_func__", "__annotations_cache__"),  # Python 3.14
}


class Evidence:
    """`key` changes if the result of a graph may, unless there are `doubts`."""

    def __init__(self, graph: Graph, datasets: Mapping[Node, Dataset], settings: object) -> None:
        self.doubts: list[str] = []
        self.files: list[tuple[FileSet, Versions]] = []
        self._datasets = datasets
        self._known: dict[tuple[int, bool], tuple[Any, bytes]] = {}  # the value is kept, so that its id stays its own
        parts = []
        for node in graph.nodes:  # in order, so that the recursion stays shallow
            self._origin, seen = node.origin, len(self.files)
            try:
                parts.append(self._digest(node, False))
            except RecursionError:
                self._doubt("values that are nested too deeply")
            if (
                node.operator.phase == "read"
                and len(self.files) == seen
                and not isinstance(node.operator, DatasetReader)
            ):
                self._doubt("data that is found only as it runs")
        self.key = self._digest([parts, graph.outputs, settings, code.environment()], False).hex()
        self._known.clear()

    def files_have_changed(self) -> bool:
        return any(versions(files).digest != before.digest for files, before in self.files)

    def _digest(self, value: Any, theirs: bool) -> bytes:
        """`theirs` says that the user's code has the value, and may do anything with it."""
        if type(value) in _ATOMS:
            return _hashed(repr(value).encode())
        if (key := (id(value), theirs)) not in self._known:
            self._known[key] = value, _hashed(b"cycle %d" % len(self._known))
            self._known[key] = value, _hashed(type(value).__qualname__.encode(), self._contents(value, theirs))
        return self._known[key][1]

    def _contents(self, value: Any, theirs: bool) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            if _ATOMS.issuperset(map(type, value)):
                return repr(value).encode()
            return b"".join([self._digest(item, theirs) for item in value])
        if kind in (set, frozenset):
            return b"".join(sorted(self._digest(item, theirs) for item in value))
        if kind is bytearray:
            return value
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            flat = np.ascontiguousarray(value).reshape(-1)
            return _hashed(repr((value.dtype, value.shape)).encode(), flat.view(np.uint8) if flat.nbytes else b"")
        theirs = theirs or code.is_users(value if isinstance(value, type | FunctionType) else kind)
        return self._digest(self._parts(value, theirs), theirs)

    def _parts(self, value: Any, theirs: bool) -> Any:
        """Simpler values that say all about this one."""
        if type(value) in (dict, MappingProxyType):
            return list(value), list(value.values())
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, Call):
            handed_over = {"function": value.function, "constants": value.constants}
            return vars(value) | {name: self._digest(each, True) for name, each in handed_over.items()}
        if isinstance(value, FileSet) and not theirs:
            self.files.append((value, found := versions(value)))
            self.doubts += [found.doubt] * bool(found.doubt)
            return found.digest, value._storage
        if isinstance(value, Storage) and not theirs:  # its other settings decide only how quickly bytes come
            return value.max_file_bytes
        if isinstance(value, _MACHINERY) and not (theirs and isinstance(value, threading.local)):
            return None
        if isinstance(value, PurePath) and not theirs:
            return str(value)
        if isinstance(value, ModuleType):
            return self._doubt(f"the module {value.__name__}")
        if isinstance(value, FunctionType):
            return self._function(value, theirs)
        if isinstance(value, type):
            return self._class(value, theirs)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, BuiltinFunctionType):
            is_method = not isinstance(value.__self__, ModuleType | None)
            return (value.__name__, value.__self__) if is_method else self._name(value, theirs)
        if isinstance(value, np.ufunc) and vars(np).get(name := value.__name__) is value:
            return name
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, property | functools.cached_property):
            return value.fget if isinstance(value, property) else value.func
        return self._instance(value, theirs)

    def _node(self, node: Node) -> Any:
        work = self._datasets.get(node, node.operator)  # a reader's settings have done their part once it is open
        return work, node.inputs, node.arguments, node.guard, node.specs, node.device, node.key, node.seed

    def _function(self, function: FunctionType, theirs: bool) -> Any:
        given = function.__defaults__, function.__kwdefaults__
        if code.is_users(function):
            attributes = {name: value for name, value in vars(function).items() if name != "__signature__"}
            return code.instructions(function.__code__), code.references(function), given, attributes
        if code.is_ours(function.__globals__.get("__name__", ""), theirs):
            return (
                function.__module__,
                function.__qualname__,
                function.__code__.co_firstlineno,
                code.closure(function),
                given,
            )
        return self._name(function, theirs), code.is_pure(function) and code.closure(function)

    def _class(self, kind: type, theirs: bool) -> Any:
        if not code.is_users(kind):
            return self._name(kind, theirs)
        members = {name: value for name, value in vars(kind).items() if name not in _BOOKKEEPING}
        for name in ("__hash__", "__repr__") if dataclasses.is_dataclass(kind) else ():
            written = getattr(inspect.unwrap(members.get(name, len)), "__code__", None)
            if written and written.co_filename == "<string>":  # by dataclasses, with the harmless help of hash and id
                del members[name]
        return kind.__qualname__, kind.__bases__, type(kind), members

    def _instance(self, value: Any, theirs: bool) -> Any:
        kind = type(value)
        module, is_users = kind.__module__, code.is_users(kind)
        is_data = module.startswith(_HOLD_ONLY_DATA) or (module.startswith("transformers.") and "tokeniz" in module)
        if not (is_users or is_data or code.is_pure(kind) or code.is_ours(module, theirs)):
            return self._doubt(f"a {module}.{kind.__qualname__}")
        if module == "tokenizers" and any(getattr(getattr(value, "model", None), n, 0) for n in ("dropout", "alpha")):
            self._doubt("a tokenizer that samples")
        if isinstance(value, enum.Enum):
            return kind, value.value
        try:
            reduce = copyreg.dispatch_table.get(kind)  # as pickle does, which knows the state of objects written in C
            reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            return self._doubt(f"a {module}.{kind.__qualname__} that cannot be pickled")
        if isinstance(reduced, str):
            return self._name(value, theirs)
        arguments, state, items, entries = [*reduced, (), (), ()][1:5]
        state = [[a for a in arguments if a is not kind], state, list(items or ()), list(entries or ())]
        if is_users:  # its own `__getstate__` may leave something out
            return kind, state, object.__getstate__(value)
        return module, state, getattr(value, "encode_special_tokens", None)  # which a tokenizer's state lacks

    def _name(self, thing: Any, theirs: bool) -> str:
        name = f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', getattr(thing, '__name__', ''))}"
        return name if code.is_pure(thing) or code.is_ours(name, theirs) else self._doubt(name.lstrip("_"))

    def _doubt(self, what: str) -> str:
        self.doubts.append(f"{self._origin} uses {what}")
        return what


def _hashed(*pieces: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for piece in pieces:
        digest.update(piece)
        digest.update(b"\0")
    return digest.digest()
