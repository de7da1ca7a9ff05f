"""Batches as TensorFlow tensors, and a loader as a `tf.data.Dataset`."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

import pipeflow
from pipeflow import types
from pipeflow.errors import import_extra
from pipeflow.pipeline import runner_of
from pipeflow_plugins.handover import require_gpu

tf = import_extra("tensorflow", extra="tensorflow")

_ALIGNMENT = 64  # TensorFlow accepts any address, and then aborts the process in the first kernel that reads it


class Loader(pipeflow.Loader):
    """A `pipeflow.Loader` that yields eager tensors, on the device where each output was made.

    Host memory that is aligned to 64 bytes is shared, and the rest is copied.
    """

    def __init__(self, pipe: pipeflow.Pipeline, *arguments: Any, **options: Any) -> None:
        super().__init__(pipe, *arguments, **options)
        require_gpu(pipe, "TensorFlow", lambda: len(tf.config.list_logical_devices("GPU")))
        self._lock = threading.Lock()  # tf.data may still be prefetching for one pass when it starts the next

    def convert(self, tensor: pipeflow.Tensor) -> Any:
        if (device_id := tensor.device_id()) is not None:
            # TensorFlow names no stream, so the pool could not tell when its kernels have finished with a buffer.
            with tf.device(f"/GPU:{device_id}"):
                shared = tf.experimental.dlpack.from_dlpack(tensor.__dlpack__(stream=-1))
                result = tf.raw_ops.DeepCopy(x=shared)
            tf.test.experimental.sync_devices()
            return result
        if tensor.data_ptr() % _ALIGNMENT:
            with tf.device("/CPU:0"):
                return tf.constant(np.asarray(tensor))
        return tf.experimental.dlpack.from_dlpack(tensor.__dlpack__())

    def as_dataset(self, output_signature: Any = None) -> Any:
        """A `tf.data.Dataset` of batches, in which each pass is an epoch. Keras's `fit` takes it.

        Args:
            output_signature: A `tf.TensorSpec` or `tf.RaggedTensorSpec` per output, arranged as the outputs are. By
                default, samples keep the shape that they have in the next batch, or are ragged if they differ there.
        """
        if output_signature is None:
            if not (batches := self.peek()):
                raise ValueError("the next batch has no sample to take the shapes from; give an output_signature")
            output_signature = runner_of(self.pipe).definition.structure([_spec(batch) for batch in batches])
        dataset = tf.data.Dataset.from_generator(
            lambda: self._elements(output_signature), output_signature=output_signature
        )
        if (steps := self._whole_epoch()) is not None:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # `info` and `state_dict` would run ahead
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF  # readers shard
        return dataset.with_options(options)

    def _whole_epoch(self) -> int | None:
        """The steps of every pass, unless they are unknown or the first pass is the rest of a restored epoch."""
        try:
            return None if self._restored is not None and self._position.step.position else len(self)
        except TypeError:
            return None

    def _elements(self, signature: Any) -> Iterator[Any]:
        with self._lock:
            batches = iter(self)
        while True:
            with self._lock:
                batch = next(batches, None)
            if batch is None:
                return
            if isinstance(batch, dict):
                yield {name: _element(value, signature[name]) for name, value in batch.items()}
            else:
                yield tuple(map(_element, batch, signature)) if isinstance(batch, tuple) else _element(batch, signature)


def _spec(batch: pipeflow.Batch) -> Any:
    dtype = tf.as_dtype(types.to_numpy_type(batch.dtype))
    if batch.is_dense_tensor():
        return tf.TensorSpec((None, *batch.shape()[0]), dtype)
    return tf.RaggedTensorSpec([None] * (1 + batch.ndim()), dtype, ragged_rank=batch.ndim())


def _element(value: Any, spec: Any) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        return _ragged([sample.numpy() for sample in value], spec)
    if isinstance(value, list):
        shapes = {tuple(sample.shape) for sample in value}
        if len(shapes) > 1:
            raise ValueError(f"samples have the shapes {shapes}; give as_dataset a tf.RaggedTensorSpec for this output")
        return tf.stack(value)
    return value


def _ragged(samples: list[Any], spec: Any) -> Any:
    rank, shapes = spec.ragged_rank, np.array([sample.shape for sample in samples], spec.row_splits_dtype.name)
    rows = [sample.reshape(np.prod(sample.shape[:rank]), *sample.shape[rank:]) for sample in samples]
    lengths = [np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)) for axis in range(rank)]
    return tf.RaggedTensor.from_nested_row_lengths(np.concatenate(rows), lengths, validate=False)
