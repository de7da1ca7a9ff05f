"""Where compiled kernels are kept between runs.

Numba's own cache notices an edit only in the kernel's file, not in its helpers'. So each kernel gets a directory
named by a hash of everything that it reaches.
"""

import contextlib
import functools
import hashlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

from pipeflow.core.cache import cache_root
from pipeflow.core.notices import log

obstacle: str | None = None  # why this Numba's kernels cannot be cached
try:  # these are private to Numba
    from numba.core import caching
    from numba.core.compiler_lock import global_compiler_lock

    class Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
        """The directory names the code, so the same kernel serves wherever its source is installed."""

        @classmethod
        def get_suitable_cache_subpath(cls, source: str) -> str:
            return "code"

    compiler_lock = global_compiler_lock
    _index_key, _save, _ = caching.Cache._index_key, caching.Cache.save_overload, numba.config.CACHE_LOCATOR_CLASSES
except (ImportError, AttributeError) as error:
    obstacle, compiler_lock = str(error), threading.RLock()


def kernel_directory(function: Callable[..., Any], *settings: object) -> Path | None:
    """The cache directory for this version of a kernel, or None if nothing can be written."""
    digest = hashlib.sha256(repr((sys.version, numba.__version__, numba.config.BOUNDSCHECK, settings)).encode())
    for ingredient in _ingredients(function, {}):
        digest.update(ingredient)
    directory = cache_root() / "kernels" / f"{function.__name__}-{digest.hexdigest()[:24]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return directory if os.access(directory, os.W_OK) else None


def processor() -> tuple[str, str, str]:
    """What Numba compiles for."""
    features = numba.config.CPU_FEATURES or ""
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
        features = features or llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), numba.config.CPU_NAME or llvm.get_host_cpu_name(), features


@contextlib.contextmanager
def caching_in(directory: Path) -> Iterator[None]:
    """Point Numba's cache at a kernel's directory. Hold the compiler's lock."""

    def save_if_there_is_room(*arguments: Any) -> None:
        try:
            _save(*arguments)
        except OSError:
            announce_compilation(False)

    changes = [
        (numba.config, "CACHE_DIR", str(directory)),
        # Numba would also key on a pickle of the closure. That differs between runs, and the directory covers it.
        (caching.Cache, "_index_key", lambda *arguments: _index_key(*arguments)[:2]),
        # So it must never turn to `__pycache__`, as it would on a full disk: closures would get each other's code.
        (numba.config, "CACHE_LOCATOR_CLASSES", f"{__name__}.{Locator.__name__}"),
        (caching.Cache, "save_overload", save_if_there_is_room),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@functools.cache
def announce_compilation(cached: bool, /) -> None:
    """Explain the pause, once per process."""
    root = cache_root()
    remedy = f"{root} is full or not writable; set PIPEFLOW_CACHE_DIR to keep them"
    fate = f"they are cached in {root}" if cached else remedy
    log.log(logging.INFO if cached else logging.WARNING, "compiling kernels for first use; %s", fate)


@functools.cache
def announce_fallback(cost: str, reason: str, /) -> None:
    """Say once what it costs that a private part of Numba has changed."""
    advice = "Update pipeflow, or install an earlier release"
    log.warning("%s, because this release of Numba is not as expected (%s). %s", cost, reason, advice)


def _ingredients(value: object, seen: dict[int, int]) -> Iterator[bytes]:
    """The source files of the functions that `value` reaches, and the constants that they read."""
    if isinstance(value, int | float | str | np.dtype | np.generic | type | numba.types.Type):
        yield repr(value).encode()
        return
    if isinstance(value, tuple):
        for item in value:
            yield from _ingredients(item if isinstance(_definition(item), FunctionType) else repr(item), seen)
    if isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape)).encode() + value.tobytes()
    function = _definition(value)
    if not isinstance(function, FunctionType):
        return
    if id(function) in seen:
        yield str(seen[id(function)]).encode()
        return
    seen[id(function)] = len(seen)
    code = function.__code__
    yield function.__qualname__.encode() + _source(code.co_filename)
    for part in _code_objects(code):  # the file may have been edited since it was imported, or may not exist
        yield part.co_code + repr([c for c in part.co_consts if not isinstance(c, CodeType | frozenset)]).encode()
    for cell in function.__closure__ or ():
        held = cell.cell_contents
        known = isinstance(_definition(held), FunctionType | np.ndarray | tuple)
        yield from _ingredients(held if known else repr(held), seen)
    names = [name for part in _code_objects(code) for name in part.co_names]
    for used in _named(function.__globals__, names, ""):
        yield from _ingredients(used, seen)


def _definition(value: object) -> object:
    """Intrinsics and `njit` wrap the function that defines them."""
    return getattr(value, "_defn", getattr(value, "py_func", value))


def _named(namespace: dict[str, Any], names: list[str], package: str) -> Iterator[object]:
    """What code with these names may mean, in a namespace and in the modules and sub-modules that it holds."""
    for found in map(namespace.get, names):
        if not isinstance(found, ModuleType):
            yield found
        elif found.__name__.startswith(package):
            yield from _named(vars(found), names, f"{found.__name__}.")


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


@functools.cache
def _source(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:  # typed into a notebook or a prompt
        return b""
