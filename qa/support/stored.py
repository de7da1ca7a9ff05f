"""Running a reader by itself."""

import warnings

import numpy as np
import pytest

from pipeflow import Loader, Pipeline, SampleWarning, fn, tfrecord
from pipeflow_operators.storage import disk

IMAGE_FEATURES = {
    "image/encoded": tfrecord.FixedLenFeature((), tfrecord.string, ""),
    "image/class/label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
}
# How to read what `write_formats` writes, by suffix.
FORMATS = {
    "tfrecord": lambda path, **options: fn.readers.tfrecord(path=path, features=IMAGE_FEATURES, **options),
    "rec": lambda path, **options: fn.readers.mxnet(path=path, **options),
    "tar": lambda path, **options: fn.readers.webdataset(paths=path, ext=["jpg", "cls"], **options),
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache directory for indexes, copies and samples. Kernels stay where they are."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(disk, "cache_root", lambda: folder)
    return folder


def pipeline(reader, *arguments, batch_size=64, on_error="raise", depth=2, **options):
    with Pipeline(batch_size, 2, seed=3, prefetch_queue_depth=depth, on_error=on_error, error_budget=1000) as pipe:
        outputs = reader(*arguments, **options)
        outputs = tuple(outputs.values()) if isinstance(outputs, dict) else outputs
        pipe.set_outputs(*(outputs if isinstance(outputs, tuple) else [outputs]))
    return pipe


def samples_of(loader):
    """One epoch, as a tuple of arrays for each sample."""
    batches = (batch if isinstance(batch, tuple) else (batch,) for batch in loader)
    return [tuple(map(np.array, sample)) for batch in batches for sample in zip(*batch, strict=True)]


def read(reader, *arguments, **options):
    with Loader(pipeline(reader, *arguments, **options)) as loader:
        return samples_of(loader)


def read_bytes(reader, *arguments, **options):
    return [tuple(output.tobytes() for output in sample) for sample in read(reader, *arguments, **options)]


def salvage(reader, *arguments, **options):
    """The first output's bytes for the samples that can be read, and the messages of the others."""
    pipe = pipeline(reader, *arguments, on_error="skip", **options)
    with Loader(pipe) as loader, warnings.catch_warnings(action="ignore", category=SampleWarning):
        return [sample[0].tobytes() for sample in samples_of(loader)], [str(error) for error in pipe.failures]


def blobs(count, size=300):
    """Random contents of different lengths, which do not compress."""
    return [np.random.default_rng(n).bytes(size + 7 * (n % 50)) for n in range(count)]
