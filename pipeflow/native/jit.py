"""Decorators for compiled code. Each kernel has one signature and is compiled on first use, or by `load()`."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from pipeflow.native.cache import (
    announce_compilation,
    announce_fallback,
    caching_in,
    compiler_lock,
    kernel_directory,
    obstacle,
    processor,
)

Row: TypeAlias = Any  # one record of a descriptor table, whose fields are attributes in compiled code
F = TypeVar("F", bound=Callable[..., Any])

# Fused multiply-add is allowed. Assuming that there are no NaNs is not: float images may hold them.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "_nrt": False}

# A child forked while another thread compiles would wait for that thread's lock for ever.
os.register_at_fork(
    before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
)


class Kernel:
    """A function that Numba compiles. It cannot allocate: the caller provides all memory."""

    def __init__(self, function: Callable[..., Any], compiler: Callable[..., Any], signature: Any, **options: Any):
        self.function = function
        self._decorator = partial(compiler, signature, **_OPTIONS, **options)
        self._settings = (str(signature), options)
        self._compiled: Any = None

    def load(self) -> Any:
        if self._compiled is None:
            with compiler_lock:
                self._compiled = self._compiled or self._build()
        return self._compiled

    def __call__(self, *arguments: Any) -> Any:
        return self.load()(*arguments)

    @property
    def address(self) -> int:
        """The C function pointer of a task or a callback."""
        return int(self.load().address)

    def _build(self) -> Any:
        if obstacle:
            announce_fallback("kernels are compiled anew in every run", obstacle)
            return self._decorator(cache=False)(self.function)
        # Numba numbers a kernel's variants without a lock, so unlike machines that share a folder could swap theirs.
        directory = kernel_directory(self.function, self._settings, processor())
        if directory is None:
            announce_compilation(False)
        elif not any(directory.glob("*")):
            announce_compilation(True)
        if directory is not None and Path(self.function.__code__.co_filename).exists():
            try:
                with caching_in(directory):
                    return self._decorator(cache=True)(self.function)
            except numba.errors.NumbaError:
                raise
            except Exception:  # a damaged cache file costs only time, and only once
                if not any(directory.rglob("*.nbi")):  # then there was no room for Numba's own folder
                    announce_compilation(False)
                shutil.rmtree(directory, ignore_errors=True)
        return self._decorator(cache=False)(self.function)


def compiled(*parameters: Any, nogil: bool = False) -> Callable[[Callable[..., Any]], Kernel]:
    """A kernel called from Python. Short ones should keep the GIL: taking it back can cost 5 ms."""
    return lambda function: Kernel(function, numba.njit, parameters, nogil=nogil)


def callback(*parameters: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """A kernel called through a C function pointer, with scalars and records of these dtypes. It returns an int64."""
    signature = types.int64(*(numba.from_dtype(np.dtype(parameter)) for parameter in parameters))
    return lambda function: Kernel(function, numba.cfunc, signature)


def task(row: np.dtype[Any]) -> Callable[[Callable[..., bool]], Kernel]:
    """A kernel `(row, scratch address) -> succeeded` that the workers run once per sample, without the GIL."""
    return callback(row, np.int64)


def helper(function: F) -> F:
    """A function that CPU and GPU kernels can both call. It is always inlined."""
    return cast(F, register_jitable(forceinline=True)(function))


def array_of(dtype: Any, ndim: int = 1, *, writable: bool = False) -> Any:
    """The type of an array parameter. One that is only read accepts any strides, so it never compiles twice."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C" if writable else "A", readonly=not writable)


def record(**fields: Any) -> np.dtype[Any]:
    """A record type laid out as C would."""
    return np.dtype(list(fields.items()), align=True)
