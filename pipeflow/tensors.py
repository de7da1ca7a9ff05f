"""Batches and tensors as users get them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from pipeflow.core import dlpack
from pipeflow.core.dtypes import Array, DALIDataType, DataType, as_dtype, to_dali_type
from pipeflow.core.ragged import Ragged, address
from pipeflow.cuda import copying
from pipeflow.runtime.delivery import BatchInfo

if TYPE_CHECKING:
    from pipeflow.cuda.export import Export


@dataclass(eq=False, repr=False)
class Tensor:
    """A dense array on the host or the GPU, which any framework takes through DLPack without a copy."""

    _array: Any
    _layout: str = ""
    _export: "Export | None" = None
    _source: str = ""

    @property
    def dtype(self) -> DALIDataType:
        return to_dali_type(self._array.dtype)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def ndim(self) -> int:
        return int(self._array.ndim)

    def layout(self) -> str:
        return self._layout

    def set_layout(self, layout: str | None) -> None:
        self._layout = _checked_layout(layout, self.ndim())

    def squeeze(self, dim: int | None = None) -> bool:
        """Remove the axes of size 1, or the one named, in place. Returns whether there were any."""
        shape = self.shape()
        if dim is not None and not -len(shape) <= dim < len(shape):
            raise IndexError(f"a tensor of shape {shape} has no axis {dim}")
        kept = [n for n, size in enumerate(shape) if size != 1 or (dim is not None and n != dim % len(shape))]
        self._array = self._array.reshape(tuple(shape[n] for n in kept))
        self._layout = self._layout and "".join(self._layout[n] for n in kept)
        return len(kept) < len(shape)

    def reinterpret(self, new_type: DataType) -> None:
        """Read the same bytes as another type of the same size, in place."""
        self._array = _reinterpreted(self._array, new_type)

    def device_id(self) -> int | None:
        """The GPU that holds the data, or None on the host."""
        return self._export.device.id if self._export else None

    def source_info(self) -> str:
        """The name of the sample, such as its file's path."""
        return self._source

    def data_ptr(self) -> int:
        """The address of the data. On the GPU, this waits until the data is complete."""
        if self._export:
            self._export.synchronize()
        return address(self._array)

    def as_cpu(self) -> "Tensor":
        return Tensor(self._export.download(self._array), self._layout, None, self._source) if self._export else self

    def copy_to(self, target: Any, **options: Unpack[copying.Conversion]) -> Any:
        """Write into any writable NumPy or DLPack tensor, and return it. The copy is complete on return.

        Values take the target's type, rounded and clamped if that is an integer.

        Args:
            scale: A factor, or one per channel of the target.
            offset: Added after scaling; likewise.
            reverse_channels: Turn RGB into BGR, before scaling.
            layout: The target's order of axes, such as "NCHW".
        """
        copying.to_tensor(self._array, self._layout, self._export, target, **options)
        return target

    def copy_to_external(
        self, ptr: Any, cuda_stream: Any = None, non_blocking: bool = False, use_copy_kernel: bool = False
    ) -> None:
        """Copy the bytes to an address, unchecked. `copy_to` is the safe way. `use_copy_kernel` is a hint."""
        copying.to_address(self._array, self._export, ptr, cuda_stream, wait=not non_blocking)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._export:
            raise AttributeError("this data is on the host")
        shape, code = tuple(self.shape()), self._array.dtype.str
        return {"version": 3, "shape": shape, "typestr": code, "data": (self.data_ptr(), False), "strides": None}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._export:
            raise TypeError("this data is on the GPU; call as_cpu() first")
        return np.array(self._array, dtype=dtype, copy=copy)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self._export:
            return self._export.dlpack(self._array, stream, **options)
        return dlpack.exported(self._array, stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, device_id = self._array.__dlpack_device__()
        return int(kind), int(device_id)

    def __repr__(self) -> str:
        return f"<Tensor {self._array.dtype} {self.shape()} on the {'GPU' if self._export else 'CPU'}>"


@dataclass(eq=False, repr=False)
class Batch:
    """The samples of one output, which may differ in shape. It never changes while anything refers to it."""

    _samples: Ragged
    _layout: str = ""
    _export: "Export | None" = None
    _info: BatchInfo | None = None

    @property
    def dtype(self) -> DALIDataType:
        return to_dali_type(self._samples.data.dtype)

    def shape(self) -> list[tuple[int, ...]]:
        return [tuple(shape) for shape in self._samples.shapes.tolist()]

    def ndim(self) -> int:
        return int(self._samples.shapes.shape[1])

    def layout(self) -> str:
        return self._layout

    def set_layout(self, layout: str | None) -> None:
        self._layout = _checked_layout(layout, self.ndim())

    def reinterpret(self, new_type: DataType) -> None:
        """Read the same bytes as another type of the same size, in place."""
        self._samples = self._samples.with_data(_reinterpreted(self._samples.data, new_type))

    def device_id(self) -> int | None:
        """The GPU that holds the data, or None on the host."""
        return self._flat().device_id()

    def data_ptr(self) -> int:
        """The address of the first sample, which the others follow without gaps."""
        return self._flat().data_ptr()

    def is_dense_tensor(self) -> bool:
        """Whether all samples have one shape."""
        return self._samples.is_uniform

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Tensor:
        per_sample = self._info and len(self._info.indices) == len(self)  # packed rows have several sources
        source = self._info.sources[index] if self._info and per_sample else ""
        return Tensor(self._samples[index], self._layout, self._export, source)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def at(self, index: int) -> Any:
        """One sample: a NumPy array on the host, a `Tensor` on the GPU."""
        return self[index] if self._export else self._samples[index]

    def as_tensor(self) -> Tensor:
        if not self.is_dense_tensor():
            shapes = list(dict.fromkeys(self.shape()))
            raise ValueError(
                f"the samples differ in shape, as {shapes[0]} and {shapes[1]} do; resize them or use at(i)"
            )
        return Tensor(self._samples.as_dense(), self._layout and f"N{self._layout}", self._export)

    def as_reshaped_tensor(self, shape: Sequence[int]) -> Tensor:
        """All samples end to end in any shape of that size, without a copy."""
        if math.prod(shape) != self._samples.data.size or min(shape, default=0) < 0:
            raise ValueError(f"the batch has {self._samples.data.size} elements, which do not make shape {list(shape)}")
        return Tensor(self._samples.data.reshape(tuple(shape)), "", self._export)

    def copy_to(self, target: Any, **options: Unpack[copying.Conversion]) -> Any:
        """`Tensor.copy_to` for a batch whose samples have one shape."""
        return self.as_tensor().copy_to(target, **options)

    def copy_to_external(
        self, ptr: Any, cuda_stream: Any = None, non_blocking: bool = False, use_copy_kernel: bool = False
    ) -> None:
        """`Tensor.copy_to_external` for all samples, end to end."""
        self._flat().copy_to_external(ptr, cuda_stream, non_blocking)

    def as_array(self) -> Array:
        return np.asarray(self.as_tensor())

    def as_cpu(self) -> "Batch":
        if not self._export:
            return self
        return Batch(self._samples.with_data(self._export.download(self._samples.data)), self._layout, None, self._info)

    def __repr__(self) -> str:
        shape = self.shape()[0] if self.is_dense_tensor() else "ragged"
        return f"<Batch of {len(self)} {self._samples.data.dtype} {shape} on the {'GPU' if self._export else 'CPU'}>"

    def _flat(self) -> Tensor:
        return Tensor(self._samples.data, "", self._export)


def _checked_layout(layout: str | None, ndim: int) -> str:
    if layout and len(layout) != ndim:
        raise ValueError(f"the layout {layout!r} does not fit {ndim}-d data")
    return layout or ""


def _reinterpreted(array: Any, new_type: DataType) -> Any:
    if (dtype := as_dtype(new_type)).itemsize != array.itemsize:
        raise ValueError(f"{array.dtype} cannot be read as {dtype}, which has another size")
    return array.view(dtype)
