"""What a result owes to code: whose a function is, what it refers to, and which versions are installed."""

import builtins
import contextlib
import dis
import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pipeflow
import pipeflow_operators

_OURS = ("pipeflow", "pipeflow_operators")
# What the user's code may call on, since it reads no files.
_OUR_BASICS = ("pipeflow.core.", "pipeflow.errors", "pipeflow.families.", "pipeflow.graph.", "pipeflow.runtime.source")
# Libraries whose results follow from their arguments, except for the names below.
_PURE = {
    *("abc", "base64", "binascii", "bisect", "builtins", "cmath", "collections", "copy", "dataclasses", "enum"),
    *("functools", "hashlib", "heapq", "itertools", "json", "math", "ml_dtypes", "numpy", "operator", "re"),
    *("statistics", "string", "struct", "typing", "unicodedata", "zlib"),
}
_IMPURE = {
    *("builtins.__import__", "builtins.breakpoint", "builtins.eval", "builtins.exec", "builtins.globals"),
    *("builtins.hash", "builtins.id", "builtins.input", "builtins.open", "numpy.DataSource", "numpy.datetime64"),
    *("numpy.fromfile", "numpy.fromregex", "numpy.genfromtxt", "numpy.load", "numpy.loadtxt", "numpy.memmap"),
    "numpy.open_memmap",
}
_HARMLESS = {"io.BytesIO", "io.StringIO", "posixpath.basename", "posixpath.dirname", "posixpath.splitext"}
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def is_ours(module: str, for_user: bool) -> bool:
    """Whether `environment` accounts for a module's code."""
    return module.startswith(_OUR_BASICS) if for_user else module.partition(".")[0] in _OURS


def is_pure(thing: Any) -> bool:
    """Whether a library's function or class is known to read nothing but its arguments."""
    module = str(getattr(thing, "__module__", ""))
    package = module.partition(".")[0].lstrip("_")
    name = f"{package}.{getattr(thing, '__name__', '')}"
    impure = name in _IMPURE or module.startswith(("numpy.random", "numpy.ctypeslib")) or is_users(thing)
    return name in _HARMLESS or (package in _PURE and not impure)


def is_users(thing: Any) -> bool:
    """Whether a function or class is neither pipeflow's, nor Python's, nor from an installed library."""
    if isinstance(thing, FunctionType):  # a wrapper may have taken the name of what it wraps
        module, file = thing.__globals__.get("__name__", ""), thing.__globals__.get("__file__")
    else:
        module = str(getattr(thing, "__module__", None) or "builtins")
        file = getattr(sys.modules.get(module), "__file__", None)
    if (package := module.partition(".")[0]) in _OURS:
        return False
    if file is None:
        return package not in sys.stdlib_module_names and package not in _PURE
    return not (file.startswith(sysconfig.get_path("stdlib")) or set(_LIBRARY_FOLDERS) & set(Path(file).parts))


def instructions(code: CodeType) -> list[Any]:
    """All that decides what code does, without its file and its lines."""
    constants = [instructions(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return [code.co_code, code.co_exceptiontable, constants, code.co_names, code.co_varnames, code.co_freevars, counts]


def closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def references(function: FunctionType) -> list[tuple[str, Any]]:
    """The values that a function takes from outside. Of a module, they are the attributes that it names."""
    cells = closure(function)
    modules = {name: value for name, value in cells.items() if isinstance(value, ModuleType)}
    found = [(name, value) for name, value in cells.items() if name not in modules]
    return found + list(_named(function.__code__, vars(builtins) | function.__globals__, modules))


def _named(code: CodeType, names: dict[str, Any], modules: dict[str, ModuleType]) -> Iterator[tuple[str, Any]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for n, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield step.argval, ModuleType(step.argval)
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        scope = names if is_global else modules if step.opname.endswith("DEREF") else {}
        if scope and step.argval in scope:
            name, value = step.argval, scope[step.argval]
            for after in steps[n + 1 :]:
                if not isinstance(value, ModuleType) or after.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    break
                name, value = f"{name}.{after.argval}", getattr(value, after.argval, None)
            yield name, value
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _named(inner, names, modules)


def environment() -> list[Any]:
    """Python, pipeflow and every installed library: a codec's result may change with its version."""
    installed: set[str] = set()
    for folder in sys.path:
        if not folder.endswith("_vendor"):  # setuptools adds its own when it is imported
            with contextlib.suppress(OSError):
                installed |= {name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))}
    return [sys.version, pipeflow.__version__, _own_source(), sorted(installed)]


@functools.cache
def _own_source() -> bytes:
    """A checkout changes while its version number stays."""
    digest = hashlib.blake2b()
    for package in (pipeflow, pipeflow_operators):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
