"""From the values that users' code gives to arrays, and from those to batches."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pipeflow import cuda
from pipeflow.core import dlpack
from pipeflow.core.dtypes import Array, as_dtype, is_bfloat16
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Spec
from pipeflow.cuda.copying import handle
from pipeflow.runtime.context import Context


@dataclass(frozen=True)
class Converter:
    """Makes NumPy arrays of host values, and CuPy arrays of CUDA tensors."""

    copy: bool = True  # False if the giver promises to leave its memory alone
    gpu: bool = False  # whether CUDA tensors are welcome
    cuda_stream: int | None = None  # one that may still be writing them

    def sample(self, value: Any, dtype: np.dtype[Any] | None = None) -> Any:
        """Python numbers and lists take `dtype` if it can hold them. Nothing else is ever cast."""
        if isinstance(value, str | os.PathLike):  # a file's name need not be valid text
            value = os.fsdecode(value).encode(errors="surrogateescape")
        if isinstance(value, bytes | bytearray):
            return np.frombuffer(bytes(value), np.uint8)
        if isinstance(value, Image.Image):
            value = np.atleast_3d(np.asarray(value))
        elif not isinstance(value, np.ndarray) and (producer := dlpack.producer_of(value)) is not None:
            if dlpack.is_on_gpu(producer):
                return self._on_gpu(producer)
            value = dlpack.view(producer)
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" and not is_bfloat16(array.dtype):
            raise TypeError(f"a sample must be real numbers, bytes or a string, not {_describe(value, array)}")
        plain = type(value) in (int, float, bool, list, tuple)
        if plain and dtype is not None and (dtype.kind not in "biu" or (array.astype(dtype) == array).all()):
            return array.astype(dtype)
        # NumPy ignores the strides of size-1 axes, so only what is truly strided is copied for being so.
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return np.array(array, as_dtype(native), copy=self.copy or None, order="C")

    def batch(self, value: Any, dtype: np.dtype[Any] | None = None) -> Any:
        """An `[N, ...]` host array, or a list of samples."""
        holds_objects = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
        if dlpack.producer_of(value) is not None and not holds_objects:
            if (array := self.sample(value, dtype)).ndim:
                return array if isinstance(array, np.ndarray) else [array[n] for n in range(len(array))]
        elif isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
            return [self.sample(sample, dtype) for sample in value]
        raise TypeError(f"a batch must be a list of samples or an array with an axis for them, not {value!r:.60}")

    def _on_gpu(self, producer: Any) -> Any:
        if not self.gpu:
            raise ValueError('the tensor is on the GPU, which needs device="gpu" and rules out parallel=True')
        device = cuda.open_device(int(producer.__dlpack_device__()[1]))
        with device.selected():
            if self.cuda_stream is not None:
                device.record(self.cuda_stream).synchronize()
            array = device.from_dlpack(producer)
            as_dtype(array.dtype)
            array = device.xp.array(array) if self.copy else array
            device.xp.cuda.get_current_stream().synchronize()  # any lane may read it, each on a stream of its own
        return array


def stream_handle(cuda_stream: Any) -> int | None:
    """A user's `cuda_stream` argument as a raw handle, or None if there is nothing to wait for."""
    return None if cuda_stream is None or (raw := handle(cuda_stream)) == -1 else raw


def split_outputs(value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or len(value) != count:
        given = f"{len(value)} values" if isinstance(value, tuple | list) else f"one {type(value).__name__}"
        raise ValueError(f"num_outputs is {count}, so a tuple of that many is expected, not {given}")
    return value


def spec_of(sample: Any, layout: str = "") -> Spec:
    if layout and len(layout) != sample.ndim:
        raise ValueError(f"the layout {layout!r} does not fit a sample of shape {sample.shape}")
    return Spec(sample.dtype, sample.ndim, layout)


def gather(ctx: Context, samples: Sequence[Any], output: int) -> Ragged:
    """A batch on the node's device. A sample that does not fit the output's spec fails, and None has failed already."""
    spec, fitting = ctx.node.specs[output], []
    for row, sample in enumerate(samples):
        try:
            fitting.append(None if sample is None else _fitted(sample, spec))
        except ValueError as error:
            fitting.append(None)
            ctx.fail(row, ValueError(f"output {output} {error}"))
    places = {hasattr(sample, "__cuda_array_interface__") for sample in fitting if sample is not None}
    if True in places and (False in places or ctx.node.device != "gpu"):
        raise ValueError('tensors on the GPU need device="gpu", and cannot share a batch with host arrays')
    return placed(ctx, ctx.stack(fitting, output))


def placed(ctx: Context, batch: Ragged) -> Ragged:
    """The batch on the node's device."""
    uploads = ctx.node.device == "gpu" and isinstance(batch.data, np.ndarray)
    return batch.with_data(ctx.gpu.upload(batch.data)) if uploads else batch


def _fitted(sample: Any, spec: Spec) -> Any:
    int_among_floats = sample.dtype == np.int64 and spec.dtype == np.float64  # as Python's numbers may be
    if sample.ndim == spec.ndim and (sample.dtype == spec.dtype or int_among_floats):
        return sample
    if sample.shape == (0,) and spec.ndim:  # an empty list says nothing of type or rank
        return np.empty((0,) * spec.ndim, spec.dtype)
    raise ValueError(
        f"is {Spec(sample.dtype, sample.ndim)}, but must be {Spec(spec.dtype, spec.ndim)} for every sample"
    )


def _describe(value: Any, array: Array) -> str:
    return f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.60}"
