"""The GPU: CuPy owns memory, streams and launches, and Numba-CUDA compiles the kernels. Both are imported lazily."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

_INSTALL = 'in the pipeflow checkout, run pip install ".[cuda12]" or ".[cuda13]"'


def obstacle() -> str | None:
    """Why no GPU can be used, or None if one can."""
    for module, package in (("cupy", "CuPy"), ("numba_cuda", "numba-cuda")):
        if importlib.util.find_spec(module) is None:
            return f"{package} is not installed ({_INSTALL})"
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no device"
    except Exception as error:
        return f"CUDA does not start ({str(error).strip().splitlines()[0]})"


def open_device(device_id: int | None) -> "Gpu":
    from pipeflow.cuda.device import Gpu

    return Gpu(device_id)
