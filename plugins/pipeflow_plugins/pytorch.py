"""Batches as PyTorch tensors."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import pipeflow
from pipeflow.cuda.copying import handle
from pipeflow.errors import import_extra
from pipeflow_plugins import iterators
from pipeflow_plugins.handover import is_page_locked, require_gpu

torch = import_extra("torch", extra="torch")


class Loader(pipeflow.Loader):
    """A `pipeflow.Loader` that yields torch tensors, on the device where each output was made, without a copy.

    Args:
        pin_memory: Copy host outputs to page-locked memory, for `.to(device, non_blocking=True)`. Without CUDA it
            warns and has no effect, as in torch's `DataLoader`.
    """

    batch_sampler = None  # Lightning expects one beside `sampler`

    def __init__(self, pipe: pipeflow.Pipeline, *arguments: Any, pin_memory: bool = False, **options: Any) -> None:
        super().__init__(pipe, *arguments, **options)
        require_gpu(pipe, "PyTorch", torch.cuda.device_count)
        self.pin_memory = pin_memory and torch.cuda.is_available()
        if pin_memory and not self.pin_memory:
            warnings.warn("pin_memory=True has no effect, because PyTorch finds no GPU", stacklevel=2)

    def convert(self, tensor: pipeflow.Tensor) -> Any:
        if not self.pin_memory or tensor.device_id() is not None:
            return _to_torch(self.pipe, tensor)
        source = torch.from_dlpack(tensor)
        with torch.cuda.device(self.pipe.device_id):  # or every rank would start a context on GPU 0
            # torch's own allocator knows when an upload has finished with a block.
            return torch.empty_like(source, pin_memory=True).copy_(source)

    @property
    def sampler(self) -> SimpleNamespace | None:
        """For Lightning, and for scripts that call `loader.sampler.set_epoch(epoch)`."""
        # Lightning takes a batch from a loader without a length before it sets the epoch, which would end that loop.
        return SimpleNamespace(set_epoch=self.set_epoch) if self.pipe.program.sources else None

    def __iter__(self) -> Iterator[Any]:
        # The loop begins at its first batch, because Lightning calls iter() before it sets the epoch.
        return itertools.chain.from_iterable(map(pipeflow.Loader.__iter__, [self]))


def _to_torch(pipe: pipeflow.Pipeline, tensor: pipeflow.Tensor) -> Any:
    result = torch.from_dlpack(tensor)
    return result.clone() if is_page_locked(pipe) and tensor.device_id() is None else result


class DALIGenericIterator(iterators.GenericIterator):
    __doc__ = iterators.GenericIterator.__doc__
    convert = staticmethod(_to_torch)
    loader_type = Loader


class DALIClassificationIterator(iterators.ClassificationIterator, DALIGenericIterator):
    __doc__ = iterators.ClassificationIterator.__doc__


class DALIRaggedIterator(DALIGenericIterator):
    """A `DALIGenericIterator` that gives each output in a fixed form, whatever its samples' shapes.

    Args:
        output_types: For each output: `DENSE_TAG` (the default) for one tensor, `SPARSE_LIST_TAG` for a list of
            samples, or `SPARSE_COO_TAG` for a sparse tensor that is as large as the largest sample.
    """

    DENSE_TAG, SPARSE_LIST_TAG, SPARSE_COO_TAG = _TAGS = "dense", "sparse_list", "sparse_coo"

    def __init__(
        self,
        pipelines: pipeflow.Pipeline | Sequence[pipeflow.Pipeline],
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        output_types: Sequence[str] | None = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        tags = [self.DENSE_TAG] * len(output_map) if output_types is None else output_types
        if len(tags) != len(output_map) or not set(tags) <= set(self._TAGS):
            raise ValueError(f"output_types must be one of {self._TAGS} for each output, not {output_types!r}")
        self._tags = dict(zip(output_map, tags, strict=True))
        super().__init__(pipelines, output_map, size, reader_name, *arguments, **options)

    def _named(self, outputs: Any) -> dict[str, Any]:
        return {name: self._formed(name, batch) for name, batch in super()._named(outputs).items()}

    def _formed(self, name: str, batch: Any) -> Any:
        if self._tags[name] != self.DENSE_TAG:
            return list(batch) if self._tags[name] == self.SPARSE_LIST_TAG else _sparse(list(batch))
        if isinstance(batch, list):
            raise ValueError(f"the samples of {name!r} differ in shape, so output_types must give it a sparse tag")
        return batch


def _sparse(samples: list[Any]) -> Any:
    places = [torch.ones_like(sample, dtype=torch.bool).nonzero() for sample in samples]
    indices = torch.cat([torch.nn.functional.pad(place, (1, 0), value=row) for row, place in enumerate(places)])
    values = torch.cat([sample.reshape(-1) for sample in samples])
    shape = len(samples), *map(max, zip(*(sample.shape for sample in samples), strict=True))
    return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=False)


def feed_ndarray(dali_tensor: pipeflow.Tensor | pipeflow.Batch, arr: Any, cuda_stream: Any = None) -> Any:
    """Copy into a torch tensor of the same shape and type, on `cuda_stream` or the current stream, and return it."""
    tensor = dali_tensor.as_tensor() if isinstance(dali_tensor, pipeflow.Batch) else dali_tensor
    pointer = handle(cuda_stream) if arr.is_cuda else 0
    with torch.cuda.stream(torch.cuda.ExternalStream(pointer, arr.device)) if pointer else contextlib.nullcontext():
        source = torch.from_dlpack(tensor)
        iterators.check_target(source, arr)
        arr.detach().copy_(source)
    return arr
