"""For the bodies of kernels, and for kernels that serve one device."""

from pipeflow.cuda.kernel import gpu_kernel
from pipeflow.families.pixels import colour_at
from pipeflow.native.intrinsics import array_at, private_copy
from pipeflow.native.jit import Kernel, array_of, compiled, task
from pipeflow.native.maths import divided, exp, log, nearest, shifted
from pipeflow.native.tasks import Chain, Task
from pipeflow.native.values import converters, storage_type
from pipeflow.sampling.random import draw, normal

__all__ = [  # noqa: RUF022
    # Values
    "converters",
    "storage_type",
    "colour_at",
    "divided",
    "exp",
    "log",
    "nearest",
    "shifted",
    "draw",
    "normal",
    # CPU kernels
    "task",
    "compiled",
    "array_of",
    "Kernel",
    "Task",
    "Chain",
    "array_at",
    "private_copy",
    # Kernels for the GPU alone, which `ctx.gpu.launch` runs
    "gpu_kernel",
]
