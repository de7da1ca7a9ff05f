import gc
import resource
import tracemalloc

import numpy as np
import pytest

from pipeflow import Loader
from qa.support.records import example, recordio, tar, tfrecord, write_formats
from qa.support.stored import FORMATS, pipeline, read_bytes, samples_of

# A tar takes 2 kB a sample, and all of its costs are per shard, so fewer show as much.
SAMPLES = {"tfrecord": 5_000_000, "rec": 5_000_000, "tar": 100_000}
KEY_BYTES = {"tar": 8}


def shard(suffix, count):
    if suffix == "tar":
        return tar([(f"{n:08}.{ext}", b"x") for n in range(count) for ext in ("jpg", "cls")])
    return (recordio(b"x", 0.0) if suffix == "rec" else tfrecord(example({"image/encoded": b"x"}))) * count


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_index_takes_at_most_32_bytes_a_sample(tmp_path, cache, suffix):
    count, content = SAMPLES[suffix], shard(suffix, SAMPLES[suffix] // 10)
    for n in range(10):
        (tmp_path / f"{n}.{suffix}").write_bytes(content)
    budget = count * (32 + KEY_BYTES.get(suffix, 0))
    with Loader(pipeline(FORMATS[suffix], tmp_path, random_shuffle=True)) as loader:
        assert len(loader) == -(-count // 64) and {bytes(image) for image in next(iter(loader))[0]} == {b"x"}
    assert count * 8 < sum(path.stat().st_size for path in (cache / "indexes").iterdir()) < budget
    tracemalloc.start()
    try:
        (pipe := pipeline(FORMATS[suffix], tmp_path)).build()
        gc.collect()
        assert count * 8 < tracemalloc.get_traced_memory()[0] < budget
        pipe.close()
    finally:
        tracemalloc.stop()
        for path in tmp_path.iterdir():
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
    with open(__file__) as probe:
        resource.setrlimit(resource.RLIMIT_NOFILE, (probe.fileno() + 64, limits[1]))
    try:
        with Loader(
            pipeline(FORMATS[suffix], many_shards / f"*.{suffix}", random_shuffle=True, batch_size=500)
        ) as loader:
            assert sorted(int(image.tobytes()) for image, _ in samples_of(loader)) == list(range(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
