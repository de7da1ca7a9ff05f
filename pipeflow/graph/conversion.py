"""`enable_conditionals=True`: finding a function's source, and making a function of its rewritten form."""

import __future__

import ast
import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

from pipeflow.graph import control
from pipeflow.graph.rewriting import CONTROL, CONVERT, rewritten

F = TypeVar("F", bound=Callable[..., Any])

_OWN_PACKAGES = ("pipeflow", "pipeflow_operators", "pipeflow_plugins")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def do_not_convert(function: F) -> F:
    """Keep `enable_conditionals=True` from rewriting a function, and so those that it calls."""
    vars(function)["_is_not_converted"] = True
    return function


def converted(function: F) -> F:
    """The function with conditions that may be nodes. One whose source cannot be found is returned as it is."""
    result: Any = function
    if isinstance(function, MethodType):
        result = MethodType(converted(function.__func__), function.__self__)
    elif isinstance(function, functools.partial):
        result = functools.partial(converted(function.func), *function.args, **function.keywords)
    elif not isinstance(function, FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        result = MethodType(converted(method), function) if isinstance(method, FunctionType) else function
    elif _is_users(function) and (code := _converted_code(function.__code__, function.__code__.co_filename)):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells |= {CONTROL: CellType(control), CONVERT: CellType(converted)}
        closure = tuple(cells[name] for name in code.co_freevars)
        result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
        result.__kwdefaults__ = function.__kwdefaults__
    return cast(F, result)


def _is_users(function: FunctionType) -> bool:
    """An installed module counts only if it imports pipeflow."""
    code, names = function.__code__, function.__globals__
    if "_is_not_converted" in vars(function) or code.co_flags & _SUSPENDS or {CONTROL, CONVERT} & {*code.co_freevars}:
        return False
    package = names.get("__name__", "").partition(".")[0]
    if package in _OWN_PACKAGES:
        return False
    if not code.co_filename.startswith((*_INSTALLED, "<frozen")):
        return True
    imported = (
        v.__name__ if type(v) is ModuleType else v.__module__
        for v in list(names.values())
        if type(v) in (ModuleType, FunctionType, type)
    )
    return package not in sys.stdlib_module_names and any(str(m).partition(".")[0] in _OWN_PACKAGES for m in imported)


@functools.lru_cache(maxsize=1024)
def _converted_code(code: CodeType, filename: str) -> CodeType | None:
    """The file's name is part of the key, because code objects compare equal without it."""
    if (definition := _definition(code)) is None:
        return None
    # Never run: the wrappers only make the same names free, and mangle private ones as the function's class does.
    owners = code.co_qualname.split(".")[:-1]
    classes = [name for name, inner in zip(owners, [*owners[1:], ""], strict=False) if "<locals>" not in (name, inner)]
    names = ", ".join((CONTROL, CONVERT, *code.co_freevars))
    module: Any = ast.parse(f"class {classes[-1] if classes else '_'}:\n def wrapper({names}): pass")
    wrapper = module.body[0].body[0]
    wrapper.body = [rewritten(definition)]
    if not isinstance(definition, ast.Lambda) and definition.name not in code.co_freevars:
        wrapper.body.insert(0, ast.Global([definition.name]))  # for a function that calls itself
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled: CodeType = compile(ast.fix_missing_locations(module), filename, "exec", flags, dont_inherit=True)
    for _ in ("class", "wrapper", "function"):
        *_, compiled = (constant for constant in compiled.co_consts if isinstance(constant, CodeType))
    return compiled.replace(co_qualname=code.co_qualname)


def _definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # such as a notebook's cell with magic in it
        return None
    found = list(_candidates(tree, code))
    return found[0] if len(found) == 1 else None


def _candidates(tree: ast.AST, code: CodeType) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            parameters = tuple(parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args))
            name = getattr(node, "name", "<lambda>")
            if (name, first_line, len(parameters)) == (code.co_name, code.co_firstlineno, code.co_argcount):
                yield node
