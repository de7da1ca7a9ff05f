"""Batches and tensors as users get them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.runtime.delivery import BatchInfo
from pipeflow.runtime.ragged import Ragged, address
from pipeflow.types import Array, DALIDataType, to_dali_type

if TYPE_CHECKING:
    from pipeflow.cuda.export import Export


@dataclass(frozen=True, eq=False, repr=False)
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._export:
            raise TypeError("this data is on the GPU; call as_cpu() first")
        return np.array(self._array, dtype=dtype, copy=copy)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self._export:
            return self._export.dlpack(self._array, stream, **options)
        return self._array.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, device_id = self._array.__dlpack_device__()
        return int(kind), int(device_id)

    def __repr__(self) -> str:
        return f"<Tensor {self._array.dtype} {self.shape()} on the {'GPU' if self._export else 'CPU'}>"


@dataclass(frozen=True, eq=False, repr=False)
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

    def is_dense_tensor(self) -> bool:
        """Whether all samples have one shape."""
        return self._samples.is_uniform

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Tensor:
        source = self._info.sources[index] if self._info else ""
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

    def as_array(self) -> Array:
        return np.asarray(self.as_tensor())

    def as_cpu(self) -> "Batch":
        if not self._export:
            return self
        return Batch(self._samples.with_data(self._export.download(self._samples.data)), self._layout, None, self._info)

    def __repr__(self) -> str:
        shape = self.shape()[0] if self.is_dense_tensor() else "ragged"
        return f"<Batch of {len(self)} {self._samples.data.dtype} {shape} on the {'GPU' if self._export else 'CPU'}>"
