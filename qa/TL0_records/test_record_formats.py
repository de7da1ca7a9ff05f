"""What TFRecord, RecordIO and WebDataset have in common."""

import bz2
import gc
import gzip
import lzma
import os
import re
import threading
import zlib
from collections import Counter

import numpy as np
import pytest

from pipeflow import DatasetError, Loader, SampleError, StateError, fn
from pipeflow_operators.readers.records import compressed
from qa.support.files import jpeg, write_tree
from qa.support.records import write_formats
from qa.support.stored import FORMATS, blobs, pipeline, read, read_bytes, salvage, samples_of

pytestmark = pytest.mark.parametrize("suffix", FORMATS)
IMAGES = blobs(12)
PACKERS = {
    "gz": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "joined.gz": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]) + bytes(40),
    "padded.gz": lambda data: gzip.compress(data[:999]) + bytes(2500) + gzip.compress(data[999:]),
}


@pytest.fixture
def shard(tmp_path, suffix):
    write_formats(tmp_path, IMAGES, range(12))
    return tmp_path / f"train-0.{suffix}"


def images(suffix, path, **options):
    return [image for image, _ in read_bytes(FORMATS[suffix], path, **options)]


def names(message, shard, number):
    return re.match(rf"{re.escape(str(shard))}(, record {number} at byte |:\d+:{number:05}\.jpg)", message)


def test_shards_by_list_glob_braces_and_folder(tmp_path, suffix):
    write_formats(tmp_path, IMAGES, range(12), shards=3)
    paths = sorted(tmp_path.glob(f"*.{suffix}"))
    write_tree(tmp_path / "only", {path.name: path.read_bytes() for path in paths} | {"a.idx": "0 1", "._x": "junk"})
    for given in (paths, tmp_path / f"*.{suffix}", f"{tmp_path}/train-{{0..2}}.{suffix}", tmp_path / "only"):
        assert images(suffix, given) == IMAGES


def test_one_shard_is_split_by_sample_over_two_ranks(shard, suffix):
    assert [images(suffix, shard, shard_id=rank, num_shards=2) for rank in (0, 1)] == [IMAGES[::2], IMAGES[1::2]]


def test_records_sorted_by_class_are_mixed_globally(tmp_path, suffix):
    write_formats(tmp_path, [b"%d" % n for n in range(4000)], np.arange(4000) // 400, shards=4)
    order = np.array(list(map(int, images(suffix, tmp_path / f"*.{suffix}", random_shuffle=True, batch_size=500))))
    assert sorted(order) == list(range(4000))
    assert all(len(set(batch // 400)) == 10 for batch in order.reshape(-1, 200))
    assert abs(np.corrcoef(order, np.arange(4000))[0, 1]) < 0.06  # four standard deviations


@pytest.mark.parametrize("packer", PACKERS)
def test_a_compressed_shard_is_unpacked_once(shard, suffix, packer, monkeypatch):
    (path,) = write_tree(shard.parent, {f"packed.{packer}": PACKERS[packer](shard.read_bytes())})
    monkeypatch.setattr(compressed, "_INPUT_CHUNK", 1000)
    monkeypatch.setattr(compressed, "_OUTPUT_CHUNK", 300)
    passes, unpack = [], compressed._unpack
    monkeypatch.setattr(compressed, "_unpack", lambda file: passes.append(1) or unpack(file))
    assert images(suffix, path) == IMAGES
    with Loader(pipeline(FORMATS[suffix], path, random_shuffle=True, batch_size=1)) as loader:
        assert sorted(image.tobytes() for image, _ in samples_of(loader)) == sorted(IMAGES)
        assert loader.info.sources[0].startswith((f"{path}, ", f"{path}:"))
    assert passes == [1]


def test_an_unpacked_copy_is_made_again_if_deleted_and_is_limited(shard, suffix, cache):
    (path,) = write_tree(shard.parent, {"packed.gz": gzip.compress(shard.read_bytes())})
    images(suffix, path)
    (copy,) = cache.glob("copies/*/*")
    copy.unlink()
    with pytest.raises(DatasetError, match="max_file_bytes, is 2,000"):
        images(suffix, path, max_file_bytes=2000)
    assert not list(copy.parent.iterdir())
    assert images(suffix, path) == IMAGES


def test_unpacked_copies_keep_to_a_budget_and_those_in_use_stay(shard, suffix, cache):
    old, new = write_tree(shard.parent, dict.fromkeys(["old.gz", "new.gz"], gzip.compress(shard.read_bytes())))
    budget = shard.stat().st_size * 3 // 2
    with Loader(pipeline(FORMATS[suffix], old, copy_bytes=budget)) as loader:
        len(loader)
        with pytest.raises(DatasetError, match="copy_bytes"):
            images(suffix, new, copy_bytes=budget)
        assert [image.tobytes() for image, _ in samples_of(loader)] == IMAGES
    del loader
    gc.collect()
    assert images(suffix, new, copy_bytes=budget) == IMAGES
    assert sum(path.stat().st_size for path in cache.glob("copies/*/*")) <= budget


def test_a_compressed_shard_that_is_cut_or_damaged_says_so(shard, suffix):
    packed = gzip.compress(shard.read_bytes())
    cut, no_trailer = write_tree(shard.parent, {"cut.gz": packed[: len(packed) // 2], "end.gz": packed[:-3]})
    good, (failure,) = salvage(FORMATS[suffix], cut)
    assert 3 < len(good) < 9 and good == IMAGES[: len(good)] and "cut.gz" in failure and "cut short" in failure
    good, (failure,) = salvage(FORMATS[suffix], no_trailer)
    assert good == IMAGES and "compressed stream is cut short" in failure
    (bad,) = write_tree(shard.parent, {"bad.gz": packed[:-8] + bytes(8)})
    good, (failure,) = salvage(FORMATS[suffix], [shard, bad])
    assert good[:12] == IMAGES and "bad.gz" in failure and "compressed stream is damaged" in failure


def test_a_truncated_shard_loses_only_what_was_cut(shard, suffix):
    content = shard.read_bytes()
    shard.write_bytes(content[: content.index(IMAGES[9]) + 100])
    good, (failure,) = salvage(FORMATS[suffix], shard)
    assert good == IMAGES[:9] and names(failure, shard, 9) and "cut short" in failure
    with pytest.raises(SampleError, match="cut short"):
        read(FORMATS[suffix], shard)


def test_truncation_after_indexing_follows_on_error(shard, suffix):
    pipe = pipeline(FORMATS[suffix], shard)
    pipe.build()
    os.truncate(shard, shard.read_bytes().index(IMAGES[11]))
    with Loader(pipe) as loader, pytest.raises(SampleError, match=r"11( at byte|\.jpg).*cut short"):
        samples_of(loader)


@pytest.mark.parametrize("victim", [0, 5, 11])
def test_a_damaged_header_costs_one_sample(shard, suffix, victim):
    with Loader(pipeline(FORMATS[suffix], shard)) as loader:
        samples_of(loader)
        position = int(re.search(r"(?:byte |tar:)(\d+)", loader.info.sources[victim])[1])
        position -= 1536 * (suffix == "tar")  # the label's header
    content = bytearray(shard.read_bytes())
    content[position : position + 8] = b"\xff" * 7 + b"\x0f"  # as a length, far beyond the file
    shard.write_bytes(content)
    good, (failure,) = salvage(FORMATS[suffix], shard)
    assert good == IMAGES[:victim] + IMAGES[victim + 1 :]
    assert names(failure, shard, victim) and "header is damaged" in failure


@pytest.mark.filterwarnings("ignore:.*has no end marker")
def test_what_is_not_a_shard_is_named_at_build(shard, suffix):
    page, empty, zstd = write_tree(shard.parent, {"page": "<html>" * 999, "empty": "", "z": b"\x28\xb5\x2f\xfd" * 9})
    for path, message in ((page, "page is not a"), (zstd, "Zstandard"), (shard.parent / "gone", "No such file.*gone")):
        with pytest.raises(DatasetError, match=message):
            images(suffix, [shard, path])
    with pytest.raises(DatasetError, match="no samples"):
        images(suffix, empty)
    assert images(suffix, [empty, shard, empty]) == IMAGES


def test_a_state_is_refused_once_the_records_differ(shard, suffix):
    with Loader(pipeline(FORMATS[suffix], shard)) as loader:
        state = loader.state_dict()
    write_formats(shard.parent, IMAGES[:11], range(11))
    with Loader(pipeline(FORMATS[suffix], shard)) as loader, pytest.raises(StateError):
        loader.load_state_dict(state)


def test_jpegs_are_decoded_as_from_files_with_no_python_per_sample(tmp_path, suffix):
    def decoded(reader, *arguments, **options):
        outputs = reader(*arguments, **options)
        encoded = next(iter(outputs.values() if isinstance(outputs, dict) else outputs))
        return fn.resize(fn.decoders.image(encoded), size=(8, 8))

    pictures = [jpeg(n, (16, 24)) for n in range(3)]
    expected = read(decoded, fn.readers.file, files=write_tree(tmp_path, dict(zip("abc", pictures, strict=True))))
    write_formats(tmp_path, pictures * 100, range(300))
    calls = Counter()
    threading.setprofile(lambda frame, event, _: calls.update([frame.f_code] * (event == "call")))
    gc.disable()  # or a worker may run the finalizers of other tests' garbage
    try:
        samples = read(decoded, FORMATS[suffix], tmp_path / f"*.{suffix}", batch_size=300)
    finally:
        gc.enable()
        threading.setprofile(None)
    np.testing.assert_array_equal(samples, expected * 100)
    assert 0 < max(calls.values()) < 300
