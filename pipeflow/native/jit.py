"""Decorators for compiled code. Each kernel has one signature and is compiled on first use, or by `load()`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from pipeflow.core.notices import progress
from pipeflow.native import half, private
from pipeflow.native.cache import Entry, announce_compilation, announce_fallback, processor
from pipeflow.native.forks import forked
from pipeflow.native.private import compiler_lock

Row: TypeAlias = Any  # one record of a descriptor table, whose fields are attributes in compiled code
F = TypeVar("F", bound=Callable[..., Any])

# Fused multiply-add is allowed. Assuming that there are no NaNs is not: float images may hold them.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "_nrt": False}
_MOST_PROCESSES = 8  # the largest kernel takes longer than all others would on so many

# A child forked while another thread compiles would wait for that thread's lock for ever.
os.register_at_fork(
    before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
)


class Kernel:
    """A function that Numba compiles. It cannot allocate: the caller provides all memory.

    With a tuple of types as its signature it is called from Python, and otherwise through its address.
    """

    def __init__(self, function: Callable[..., Any], signature: Any, **options: Any):
        self.function = function
        self._signature = signature
        self._options = _OPTIONS | options
        self._compiled: Any = None

    def load(self) -> None:
        """Have the kernel ready: now, or by the end of the `compiling_together` that this is called in."""
        if self._compiled is None:
            if (backlog := _backlog.get()) and self._is_missing():
                backlog.kernels.add(self)
            else:
                self._build(wait=True)

    @property
    def compiled(self) -> Any:
        """Numba's object."""
        if self._compiled is None:
            self.load()
            if self._compiled is None and (backlog := _backlog.get()):
                backlog.work_off()
        return self._compiled

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    @property
    def address(self) -> int:
        """The C function pointer of a task or a callback."""
        return int(self.compiled.address)

    @cached_property
    def _entry(self) -> Entry:
        return Entry(self.function, self.function.__module__, str(self._signature), self._options, processor())

    @property
    def _is_cacheable(self) -> bool:
        return not private.obstacle and Path(self.function.__code__.co_filename).exists()

    def _is_missing(self) -> bool:
        """Whether it must be compiled, and another process could do that for this one."""
        return self._is_cacheable and self._entry.read() is None and self._entry.is_writable()

    def _build(self, *, wait: bool) -> None:
        """Without `wait`, only compile what is missing, and leave alone what another process is compiling."""
        with compiler_lock:
            if self._compiled is not None:
                return
            half.provide_conversions()
            if private.obstacle:
                announce_fallback("kernels are compiled anew in every run", private.obstacle)
                compiler = numba.njit if isinstance(self._signature, tuple) else numba.cfunc
                self._compiled = compiler(self._signature, **self._options)(self.function)
                return
            if (code := self._entry.read()) is None:
                announce_compilation(self._entry.is_writable())
                with self._entry.claim(wait=wait) as free:
                    if (code := self._entry.read()) is None and (free or wait):
                        self._make(None)
            if code and wait:
                self._make(code)

    def _make(self, code: bytes | None) -> None:
        # Numba tells a closure's variants apart by a counter, which those made in other processes may share.
        old = cast(FunctionType, self.function)
        function = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        function.__qualname__ = f"{old.__qualname__}_{self._entry.key}"
        save = self._entry.write if self._is_cacheable else None
        self._compiled = private.build(function, self._signature, self._options, code, save)


class _Backlog:
    """Kernels that are wanted soon. Processes claim them one by one, and hand them over through the cache."""

    def __init__(self, processes: int) -> None:
        self.kernels: set[Kernel] = set()
        self.trials: list[Callable[[], object]] = []
        self._processes = min(processes, _MOST_PROCESSES) if sys.platform == "linux" else 1

    def work_off(self) -> None:
        kernels = sorted(self.kernels, key=lambda kernel: -kernel._entry.effort)
        self.kernels.clear()
        if len(kernels) < 2:
            for kernel in kernels:
                kernel._build(wait=True)
            return
        announce_compilation(True)
        with compiler_lock:
            private.start_compiler()
        helpers = min(self._processes, len(kernels)) - 1
        with (
            forked(helpers, lambda kernel: kernel._build(wait=False), kernels[1:]),
            progress(f"compiling {len(kernels)} kernels", len(kernels), "kernels") as bar,
        ):
            for wait in (False, True):
                for kernel in kernels:
                    kernel._build(wait=wait)
                    bar.update(sum(not other._is_missing() for other in kernels) - bar.n)


_backlog: ContextVar[_Backlog | None] = ContextVar("backlog", default=None)


@contextlib.contextmanager
def compiling_together(processes: int) -> Iterator[None]:
    """Put off `Kernel.load` until the block ends or a kernel is used, and then compile on so many processes at once."""
    token = _backlog.set(backlog := _Backlog(processes))
    try:
        yield
    finally:
        _backlog.reset(token)
    backlog.work_off()
    for trial in backlog.trials:
        trial()


def once_compiled(trial: Callable[[], object]) -> None:
    """Put off something that uses kernels until all that are wanted have been compiled together."""
    if backlog := _backlog.get():
        backlog.trials.append(trial)
    else:
        trial()


def compiled(*parameters: Any, nogil: bool = False) -> Callable[[Callable[..., Any]], Kernel]:
    """A kernel called from Python. Short ones should keep the GIL: taking it back can cost 5 ms."""
    return lambda function: Kernel(function, parameters, nogil=nogil)


def callback(*parameters: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """A kernel called through a C function pointer, with scalars and records of these dtypes. It returns an int64."""
    signature = types.int64(*(numba.from_dtype(np.dtype(parameter)) for parameter in parameters))
    return lambda function: Kernel(function, signature)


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
