"""Where compiled kernels are kept between runs.

Numba's own cache notices an edit only in the kernel's file, not in its helpers', and trusts what it reads. So each
kernel gets a directory named by a hash of everything that it reaches, and its code is stored with a checksum.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

from pipeflow.core.cache import cache_root
from pipeflow.core.notices import log
from pipeflow.native.private import compiler_lock as compiler_lock

PATIENCE_SECONDS = 60.0  # with another process that is compiling the same kernel, and may have been stopped


class Entry:
    """The place of one version of a kernel in the cache."""

    def __init__(self, function: Callable[..., Any], *settings: object) -> None:
        digest = hashlib.sha256(repr((sys.version, numba.__version__, numba.config.BOUNDSCHECK, settings)).encode())
        reached: dict[FunctionType, int] = {}
        for ingredient in _ingredients(function, reached):
            digest.update(ingredient)
        self.key = digest.hexdigest()[:24]
        self.directory = cache_root() / "kernels" / f"{function.__name__}-{self.key}"
        self.effort = sum(len(each.__code__.co_code) for each in reached)  # a guess at the time that compiling takes

    def is_writable(self) -> bool:
        with contextlib.suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            return os.access(self.directory, os.W_OK)
        return False

    def read(self) -> bytes | None:
        """The code, if it is there and intact."""
        with contextlib.suppress(OSError):
            stored = (self.directory / "code").read_bytes()
            return stored[32:] if stored[:32] == self._checksum(stored[32:]) else None
        return None

    def write(self, code: bytes) -> None:
        partial = self.directory / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(self._checksum(code) + code)
            partial.replace(self.directory / "code")
        except OSError:  # a full disk costs only time
            announce_compilation(False)
            with contextlib.suppress(OSError):
                partial.unlink()

    @contextlib.contextmanager
    def claim(self, *, wait: bool) -> Iterator[bool]:
        """Gives whether no other process is compiling this kernel. The claim only saves work, so it may fail."""
        deadline, free = time.monotonic() + PATIENCE_SECONDS * wait, True
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                file = stack.enter_context((self.directory / "lock").open("ab"))
                while not (free := _lock(file)) and time.monotonic() < deadline:
                    time.sleep(0.02)
            yield free

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self.key.encode() + code).digest()


def _lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def kernel_directory(function: Callable[..., Any], *settings: object) -> Path | None:
    """The cache directory for this version of a kernel, or None if nothing can be written."""
    entry = Entry(function, *settings)
    return entry.directory if entry.is_writable() else None


def processor() -> tuple[str, str, str]:
    """What Numba compiles for."""
    if (features := numba.config.CPU_FEATURES) is None:
        features = f"avx={numba.config.ENABLE_AVX}"
        with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
            features += "," + llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), numba.config.CPU_NAME or llvm.get_host_cpu_name(), features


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


def _ingredients(value: object, seen: dict[FunctionType, int]) -> Iterator[bytes]:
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
    if function in seen:
        yield str(seen[function]).encode()
        return
    seen[function] = len(seen)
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
