"""Batches as JAX arrays."""

from typing import Any

import numpy as np

import pipeflow
from pipeflow.errors import import_extra
from pipeflow_plugins.handover import require_gpu

jax = import_extra("jax", extra="jax")


class Loader(pipeflow.Loader):
    """A `pipeflow.Loader` that yields JAX arrays.

    GPU outputs stay on the pipeline's GPU, and host outputs go to JAX's default device. If that is the CPU, JAX shares
    memory that is aligned to 64 bytes and copies the rest. 64-bit types narrow unless `jax_enable_x64` is set.
    """

    def __init__(self, pipe: pipeflow.Pipeline, *arguments: Any, **options: Any) -> None:
        super().__init__(pipe, *arguments, **options)
        require_gpu(pipe, "JAX", lambda: 1 + max((d.local_hardware_id for d in _gpus()), default=-1))

    def convert(self, tensor: pipeflow.Tensor) -> Any:
        if tensor.device_id() is not None:
            return jax.dlpack.from_dlpack(tensor)
        array = np.asarray(tensor)
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and narrow != array.dtype and (array.astype(narrow) != array).any():
            raise OverflowError(f"JAX would wrap {array.dtype} values that do not fit {narrow}; set jax_enable_x64")
        # from_dlpack would commit the array to the CPU, and every computation on it with it.
        return jax.device_put(array, may_alias=True)


def _gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]
