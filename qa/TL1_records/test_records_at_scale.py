import gc
import itertools
import os
import resource
import tarfile
import tracemalloc

import numpy as np
import pytest

from pipeflow import Loader, fn
from qa.support.files import write_tree
from qa.support.records import example, recordio, tfrecord, write_formats
from qa.support.stored import FORMATS, pipeline, read_bytes, samples_of

COUNT, SHARDS, KEY_BYTES = 5_000_000, 1000, 8


def retained(pipe):
    """The memory that building a pipeline leaves in use."""
    tracemalloc.start()
    try:
        pipe.build()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        pipe.close()


@pytest.mark.parametrize("suffix", ["tfrecord", "rec"])
def test_an_index_takes_at_most_32_bytes_a_sample(tmp_path, cache, suffix):
    records = [
        recordio(i, 0.0) if suffix == "rec" else tfrecord(example({"image/encoded": i})) for i in (b"x", b"x" * 5)
    ]
    paths = write_tree(tmp_path, {f"{n}.{suffix}": b"".join(records) * (COUNT // 20) for n in range(10)})
    try:
        with Loader(pipeline(FORMATS[suffix], tmp_path, random_shuffle=True)) as loader:
            assert len(loader) == COUNT // 64 and set(map(bytes, next(iter(loader))[0])) == {b"x", b"x" * 5}
        assert COUNT < sum(path.stat().st_size for path in (cache / "indexes").iterdir()) < 32 * COUNT
        assert COUNT < retained(pipeline(FORMATS[suffix], tmp_path)) < 32 * COUNT
    finally:
        for path in paths:
            path.unlink()


def test_a_webdatasets_index_takes_at_most_32_bytes_a_sample_and_its_name(tmp_path, cache):
    """One shard with holes for contents, of sizes as in real data, is listed many times: each is indexed alike."""
    largest = {"jpg": 500_000, "png": 100_000, "json": 3000, "txt": 300, "cls": 3}
    path, random, count = tmp_path / "a.tar", np.random.default_rng(0), COUNT // SHARDS
    with open(path, "wb") as file:
        for n, (extension, size) in itertools.product(range(count), largest.items()):
            info = tarfile.TarInfo(f"{n:0{KEY_BYTES}}.{extension}")
            info.size = int(random.integers(1, size + 1))
            file.write(info.tobuf())
            file.seek(-(-info.size // 512) * 512, os.SEEK_CUR)
        file.write(bytes(1024))
    try:
        pipeline(fn.readers.webdataset, paths=path, ext=["jpg", "txt", "cls"]).build()
        assert sum(each.stat().st_size for each in (cache / "indexes").iterdir()) < (32 + KEY_BYTES) * count
        pipeline(fn.readers.webdataset, paths=path, ext=list(largest)).build()  # indexing is slow when traced
        memory = retained(pipeline(fn.readers.webdataset, paths=[path] * SHARDS, ext=list(largest)))
        assert 16 * COUNT < memory < (32 + KEY_BYTES) * COUNT
    finally:
        path.unlink()


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_formats(folder, [b"%d" % n for n in range(5000)], np.zeros(5000), shards=5000)
    return folder


@pytest.mark.parametrize("suffix", FORMATS)
def test_5000_shards_are_read_with_few_descriptors(many_shards, suffix):
    read_bytes(FORMATS[suffix], many_shards / f"train-0.{suffix}")  # kernels are loaded before the limit
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [os.open(__file__, os.O_RDONLY) for _ in range(64)]  # the limit is on numbers, and other tests hold some
    for descriptor in free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(free) + 1, limits[1]))
    try:
        with Loader(
            pipeline(FORMATS[suffix], many_shards / f"*.{suffix}", random_shuffle=True, batch_size=500)
        ) as loader:
            assert sorted(int(image.tobytes()) for image, _ in samples_of(loader)) == list(range(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
