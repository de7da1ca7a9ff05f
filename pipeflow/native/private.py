"""All that we ask of Numba's private parts: a cache file of our own, and less work for each helper.

If a release lacks one of them, `obstacle` says so, and kernels are compiled through the public API in every run.
"""

import contextlib
import gc
import pickle
import re
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

Save: TypeAlias = Callable[[bytes], None] | None

_NEEDS_COMPILER = rb"NRT_|_hashsecret"  # symbols that Numba only provides once it has started
_LINKED_LATE = b".numba.unresolved$"  # a call between mutually recursive functions, which would crash once loaded

obstacle: str | None = None
try:
    from numba.core import serialize
    from numba.core.caching import NullCache
    from numba.core.ccallback import CFunc
    from numba.core.codegen import CPUCodeLibrary, JITCPUCodegen
    from numba.core.compiler import CompileResult
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.cpu import CPUContext
    from numba.core.registry import CPUDispatcher, cpu_target
    from numba.core.targetconfig import ConfigStack

    compiler_lock = global_compiler_lock
    _reduce, _rebuild, _dumps = CompileResult._reduce, CompileResult._rebuild, serialize.dumps
    _create_wrapper, _set_env = CPUContext.create_cfunc_wrapper, JITCPUCodegen.set_env
    _optimize_functions, _emit = CPUCodeLibrary._optimize_functions, CPUCodeLibrary._finalize_final_module
    _ = NullCache.load_overload, NullCache.save_overload, CPUCodeLibrary._finalize_dynamic_globals
except (ImportError, AttributeError) as error:
    obstacle, compiler_lock = str(error), threading.RLock()


class _Cache:
    """Stands in for Numba's cache of one function."""

    cache_path = None  # for its statistics

    def __init__(self, code: bytes | None, save: Save) -> None:
        self._code, self._save = code, save

    def load_overload(self, signature: Any, context: Any) -> Any:
        code, self._code = self._code, None
        return code and _rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._save or result.library.has_dynamic_globals:  # addresses, which hold in this process only
            return
        if _LINKED_LATE not in (code := _dumps(_reduce(result))):
            self._save(code)


def start_compiler() -> None:
    """Have Numba import its implementations, which takes a good part of a second."""
    with _without_collections():
        cpu_target.target_context.refresh()


def build(function: Callable[..., Any], signature: Any, options: dict[str, Any], code: bytes | None, save: Save) -> Any:
    """A kernel from `code`, or else compiled and its code given to `save`. A tuple as the signature means `njit`."""
    if not code or re.search(_NEEDS_COMPILER, code):
        start_compiler()
    with _without_collections(), contextlib.nullcontext() if code else _lean_helpers(function.__qualname__):
        if isinstance(signature, tuple):
            kernel = CPUDispatcher(function, {}, {"nopython": True, **options})
            kernel._cache = _Cache(code, save)
            kernel.compile(signature)
            kernel.disable_compile()
        else:
            kernel = CFunc(function, (signature.args, signature.return_type), {}, options)
            kernel._cache = _Cache(code, save)
            kernel.compile()
    return kernel


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Numba makes millions of lasting objects, and the collector would go through them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _lean_helpers(kernel: str) -> Iterator[None]:
    """A helper is only ever linked into kernels, so it needs no wrapper and no machine code of its own."""

    def create_wrapper(context: Any, library: Any, description: Any, *more: Any) -> None:
        if description.qualname == kernel or not ConfigStack().top().no_cpython_wrapper:
            _create_wrapper(context, library, description, *more)
        else:
            library.only_linked = True

    def emit(library: Any) -> None:
        if hasattr(library, "only_linked"):
            library._finalize_dynamic_globals()
            library._finalized = True
        else:
            _emit(library)

    def set_env(codegen: Any, name: str, environment: Any) -> None:
        if codegen._engine.get_global_value_address(name):
            _set_env(codegen, name, environment)

    def optimize_functions(library: Any, module: Any) -> None:
        """Numba would also set up its passes for each function that is only declared."""
        module.data_layout = library.codegen._data_layout
        _optimize_functions(library, SimpleNamespace(functions=[f for f in module.functions if not f.is_declaration]))

    with contextlib.ExitStack() as undo:
        for owner, name, value in [
            (CPUContext, "create_cfunc_wrapper", create_wrapper),
            (CPUCodeLibrary, "_finalize_final_module", emit),
            (JITCPUCodegen, "set_env", set_env),
            (CPUCodeLibrary, "_optimize_functions", optimize_functions),
        ]:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
