"""From a kernel's body to a cubin. The only module that imports numba-cuda, and it needs no GPU or driver."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np

from pipeflow.cuda.kernel import GpuKernel
from pipeflow.native.cache import announce_compilation, announce_fallback, compiler_lock, kernel_directory

ENTRY = "pipeflow_kernel"
Capability = tuple[int, int]


@contextlib.contextmanager
def cubin_file(kernel: GpuKernel, capability: Capability) -> Iterator[Path]:
    """The compiled kernel, from the cache if it is there. A cubin, since an older driver may refuse newer PTX."""
    directory = kernel_directory(
        kernel.body, kernel.dtypes, capability, version("numba-cuda"), Path(__file__).read_text()
    )
    if cached := [path for path in directory.glob("*.cubin") if _is_intact(path)] if directory else []:
        yield cached[0]
        return
    announce_compilation(directory is not None)
    cubin, _ = link(to_ptx(kernel, capability), capability)
    name = _file_name(cubin)  # CuPy remembers modules by path
    if directory:
        with contextlib.suppress(OSError):  # a full disk costs only time
            partial = directory / f"{os.getpid()}.partial"
            partial.write_bytes(cubin)
            partial.replace(directory / name)
    with tempfile.TemporaryDirectory() as temporary:
        (path := Path(temporary, name)).write_bytes(cubin)
        yield path


def to_ptx(kernel: GpuKernel, capability: Capability) -> str:
    with compiling(kernel, capability) as (cuda, function, signature):
        ptx: str = cuda.compile(function, signature, device=False, abi="numba", cc=capability)[0]
    (mangled,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return ptx.replace(mangled, ENTRY)


def link(ptx: str, capability: Capability) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch="sm_{}{}".format(*capability), verbose=True, no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()


@contextlib.contextmanager
def compiling(kernel: GpuKernel, capability: Capability) -> Iterator[tuple[Any, Any, Any]]:
    """numba-cuda, made ready to compile for `capability`; the kernel's entry function; and its signature."""
    with compiler_lock, contextlib.ExitStack() as patches:
        if "row_stack" not in vars(np):  # removed in NumPy 2.5, and still named by numba-cuda 0.30
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
            patches.callback(vars(np).pop, "row_stack")
        from numba import cuda

        # It would compile helpers for the current device, and to ask for that creates a context on device 0.
        try:
            from numba.cuda import dispatcher

            patches.callback(setattr, dispatcher, "get_current_device", dispatcher.get_current_device)
            dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        except (ImportError, AttributeError) as error:
            announce_fallback("compiling for the GPU may take memory on device 0", str(error))
        body = kernel.body

        def entry(arrays: Any) -> None:
            x, y, sample = cuda.grid(3)
            body(sample, y, x, *arrays)

        yield cuda, entry, (numba.types.Tuple([numba.from_dtype(dtype)[::1] for dtype in kernel.dtypes]),)


def _file_name(cubin: bytes) -> str:
    return f"{hashlib.sha256(cubin).hexdigest()[:32]}.cubin"


def _is_intact(path: Path) -> bool:
    return path.name == _file_name(path.read_bytes())
