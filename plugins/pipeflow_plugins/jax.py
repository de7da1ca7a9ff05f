"""Batches as JAX arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pipeflow
from pipeflow.errors import import_extra
from pipeflow_plugins import iterators
from pipeflow_plugins.handover import require_gpu
from pipeflow_plugins.iterators import LastBatchPolicy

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
        return _to_jax(self.pipe, tensor)


def _to_jax(pipe: pipeflow.Pipeline, tensor: pipeflow.Tensor) -> Any:
    if tensor.device_id() is not None:
        return jax.dlpack.from_dlpack(tensor)
    array = np.asarray(tensor)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype and (array.astype(narrow) != array).any():
        raise OverflowError(f"JAX would wrap {array.dtype} values that do not fit {narrow}; set jax_enable_x64")
    # from_dlpack would commit the array to the CPU, and every computation on it with it.
    return jax.device_put(array, may_alias=True)


class DALIGenericIterator(iterators.GenericIterator):
    """Yields one dict of JAX arrays for all the pipelines. The other arguments are those of PyTorch's iterator.

    Args:
        sharding: How to spread each batch, which joins those of all processes' pipelines. There is one pipeline for
            each part of the first axis that this process holds.
        pmap_compatible: Without a `sharding`, give a first axis for the pipelines even if there is only one.
    """

    convert = staticmethod(_to_jax)
    loader_type = Loader

    def __init__(
        self,
        pipelines: pipeflow.Pipeline | Sequence[pipeflow.Pipeline],
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: bool | str | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        sharding: Any = None,
        pmap_compatible: bool | None = None,
    ) -> None:
        if last_batch_policy is LastBatchPolicy.PARTIAL:
            raise ValueError("JAX needs batches of one size, so last_batch_policy must be FILL or DROP")
        ending = last_batch_padded, last_batch_policy, prepare_first_batch
        super().__init__(pipelines, output_map, size, reader_name, auto_reset, None, False, *ending)
        self._stacks = sharding is None and (len(self._pipes) > 1 or bool(pmap_compatible))
        self._sharding = _over(self._devices()) if self._stacks else sharding
        if self._sharding is not None and len(held := _shards(self._sharding)[0]) != len(self._pipes):
            raise ValueError(f"this process holds {len(held)} shards, but has {len(self._pipes)} pipelines")

    def __next__(self) -> dict[str, Any]:  # type: ignore[override]
        outputs = super().__next__()
        if self._sharding is None:
            return outputs[0]
        return {name: self._joined(name, [each[name] for each in outputs]) for name in self.output_map}

    def _devices(self) -> list[Any]:
        gpus, ids = {gpu.local_hardware_id: gpu for gpu in _gpus()}, [pipe.device_id for pipe in self._pipes]
        own_gpus = len(set(ids)) == len(ids) and set(ids) <= gpus.keys()
        return [gpus[n] for n in ids] if own_gpus else jax.local_devices()[: len(ids)]

    def _joined(self, name: str, parts: list[Any]) -> Any:
        if any(isinstance(part, list) or part.shape != parts[0].shape for part in parts):
            raise ValueError(f"the samples or batches of {name!r} differ in shape, so they cannot be one array")
        parts = [part[None] for part in parts] if self._stacks else parts
        (held, count), (rows, *rest) = _shards(self._sharding), parts[0].shape
        by_start = {shard * rows: part for shard, part in zip(held, parts, strict=True)}
        shape = count * rows, *rest
        return jax.make_array_from_callback(shape, self._sharding, lambda at: by_start[at[0].start or 0][:, *at[1:]])


def data_iterator(
    pipeline_fn: Callable[..., Any] | None = None, output_map: Sequence[str] = (), **options: Any
) -> Callable[..., Any]:
    """Turn a function that returns nodes into one that returns a `DALIGenericIterator`.

    With `sharding=`, or `devices=` for `pmap`, it makes a pipeline for each shard, and the function must take
    `shard_id` and `num_shards`. `batch_size` is then that of all shards together. The call may give `checkpoints=`.
    """
    if pipeline_fn is None:
        return functools.partial(data_iterator, output_map=output_map, **options)
    sharding, devices = options.get("sharding"), options.pop("devices", None)
    if sharding is not None and devices is not None:
        raise ValueError("give sharding or devices, not both")
    if devices is not None and options.get("pmap_compatible") is None:
        options["pmap_compatible"] = True

    def create(*arguments: Any, checkpoints: Sequence[bytes] | None = None, **keywords: Any) -> DALIGenericIterator:
        each = [keywords]
        if sharding is not None or devices is not None:
            held, count = _shards(sharding or _over(devices))
            if (batch_size := keywords.get("batch_size", 0)) % count:
                raise ValueError(f"batch_size is that of all {count} shards, so it cannot be {batch_size}")
            keywords |= {"batch_size": batch_size // count, "num_shards": count}
            gpus = {n: device.local_hardware_id if device.platform == "gpu" else None for n, device in held.items()}
            each = [keywords | {"shard_id": shard, "device_id": gpu} for shard, gpu in gpus.items()]
        saved = [{"checkpoint": checkpoint} for checkpoint in checkpoints] if checkpoints else [{}] * len(each)
        define = pipeflow.pipeline_def(pipeline_fn)
        pipes = [define(*arguments, **own | more) for own, more in zip(each, saved, strict=True)]
        iterator = DALIGenericIterator(pipes, output_map, **options)
        if devices is not None and iterator._stacks:
            iterator._sharding = _over([device for device in devices if device in jax.local_devices()])
        return iterator

    return functools.wraps(pipeline_fn)(create)


def _over(devices: Sequence[Any]) -> Any:
    return jax.sharding.NamedSharding(
        jax.sharding.Mesh(np.array(devices), "shards"), jax.sharding.PartitionSpec("shards")
    )


@functools.cache
def _shards(sharding: Any) -> tuple[dict[int, Any], int]:
    """A device for each part of the first axis that this process holds, and the number of all parts."""
    size = len(sharding.device_set)
    places = sharding.devices_indices_map((size,) * max(len(sharding.spec), 1))
    starts = sorted({place[0].start or 0 for place in places.values()})
    held = {starts.index(places[device][0].start or 0): device for device in sharding.addressable_devices}
    return dict(sorted(held.items())), len(starts)


def _gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]
