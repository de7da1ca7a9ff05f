import contextlib
import io
import os
import struct

import lmdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeflow import DatasetError, GraphError, SampleError, fn, types
from pipeflow_operators.readers.records.lmdb import Tree
from qa.support.files import write_tree
from qa.support.records import RECORDIO_MAGIC, datum, recordio, tensor_protos, write_lmdb
from qa.support.stored import blobs, read, read_bytes, salvage

LMDB_VERSIONS = [{"lib_version": 0}, {"lib_version": 1}] if hasattr(lmdb.Environment, "lib_version") else [{}]
contents = st.lists(st.just(RECORDIO_MAGIC) | st.binary(min_size=4, max_size=4) | st.binary(max_size=5)).map(b"".join)
labels = st.floats(-9, 9, width=32)


@settings(max_examples=30)
@given(st.lists(st.tuples(contents, labels | st.lists(labels, min_size=1, max_size=4)), min_size=1, max_size=6))
def test_records_of_several_parts_and_labels(tmp_path_factory, records):
    (path,) = write_tree(tmp_path_factory.mktemp("rec"), {"a.rec": b"".join(recordio(*r) for r in records)})
    found = [(image.tobytes(), label.tolist()) for image, label in read(fn.readers.mxnet, path=path)]
    assert found == [(image, np.atleast_1d(label).tolist()) for image, label in records]


def test_any_damaged_byte_spares_the_other_records(tmp_path):
    images = [b"first", b"abcd" + RECORDIO_MAGIC + b"efgh" + RECORDIO_MAGIC, b"third", bytes(300)]
    first, middle, *rest = (recordio(image, [1.0, 2.0]) for image in images)
    spared = 0
    for place in range(len(middle)):
        damaged = bytearray(middle)
        damaged[place] ^= 0x41
        (path,) = write_tree(tmp_path, {f"{place}.rec": first + damaged + b"".join(rest)})
        good, failures = salvage(fn.readers.mxnet, path=path)
        assert good[0] == images[0] and good[-1] == images[3], place
        assert failures or len(good) == 4, place  # the format has no checksum, so wrong content passes
        spared += images[2] in good
    assert spared == len(middle) - 1  # one length happens to end exactly where the third record does


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("flag", [1, 2, 3])
def test_a_record_whose_flag_is_damaged_is_not_taken_for_a_part_of_another(tmp_path, victim, flag):
    images = blobs(3, 9000)
    records = [bytearray(recordio(image, 0.0)) for image in images]
    records[victim][7] |= flag << 5
    good, (failure,) = salvage(fn.readers.mxnet, path=write_tree(tmp_path, {"a.rec": b"".join(records)}))
    assert good == images[:victim] + images[victim + 1 :] and f"record {victim} at" in failure


def test_a_record_of_many_long_parts(tmp_path):
    images = [RECORDIO_MAGIC.join([bytes(30_000)] * 50), b"next"]
    path = write_tree(tmp_path, {"a.rec": b"".join(recordio(image, 0.0) for image in images)})
    assert salvage(fn.readers.mxnet, path=path) == (images, [])


def test_recordio_index_files(tmp_path):
    images = blobs(4)
    records = [recordio(image, 0.0) for image in images]
    a, b, c, _ = map(len, records)
    paths = write_tree(tmp_path, {"a.rec": b"".join(records[:2]), "b.rec": b"".join(records[2:])})

    def with_indexes(*texts):
        indexes = write_tree(tmp_path, {f"{n}.idx": text for n, text in enumerate(texts)})
        return salvage(fn.readers.mxnet, path=paths, index_path=indexes)

    assert with_indexes(f"7\t{a + b}\n3\t0\n9\t{a}\n1\t{a + b + c}\n") == (images, [])
    assert with_indexes(f"0\t0\n1\t{a}\n", "0\t0\n") == (images[:3], [])
    good, (astray, beyond) = with_indexes(f"0\t4\n1\t{a}\n", f"0\t0\n1\t{2**50}\n")
    assert good == images[1:3] and "index is another's" in astray and "cut short" in beyond
    with pytest.raises(DatasetError, match="offset 0 more than once"):
        with_indexes("0\t0\n1\t0\n")


def test_a_record_without_an_image_header(tmp_path):
    short = RECORDIO_MAGIC + struct.pack("<I", 4) + b"text"
    lying = RECORDIO_MAGIC + struct.pack("<IIfQQ", 24, 2**32 - 1, 0, 0, 0)
    good, failures = salvage(fn.readers.mxnet, path=write_tree(tmp_path, {"a": short + lying + recordio(b"x", 1.0)}))
    assert good == [b"x"] and ["too short" in failure for failure in failures] == [True, True]


def test_a_real_recordio_file(data):
    ((image, label),) = read(fn.readers.mxnet, path=data / "records/recordio")
    content = (data / "records/recordio/test_image_0.rec").read_bytes()
    Image.open(io.BytesIO(image)).load()
    assert content[32:].startswith(image.tobytes()) and len(content) - 32 - len(image) < 4
    assert label.tobytes() == content[12:16]


def walk(content):
    found = Tree(io.BytesIO(content), len(content), "data.mdb").values()
    return [None if reason else content[start : start + size] for start, size, reason in found]


@pytest.mark.parametrize("version", LMDB_VERSIONS, ids=str)
@settings(max_examples=12)
@given(st.integers(0, 2**32), st.lists(st.sampled_from([0, 1, 30, 900]), min_size=1, max_size=3))
def test_the_tree_is_walked_as_lmdb_walks_it(tmp_path_factory, version, seed, transactions):
    path, random = tmp_path_factory.mktemp("lmdb"), np.random.default_rng(seed)
    with lmdb.open(str(path), map_size=1 << 28, sync=False, **version) as database:
        for count in transactions:
            with database.begin(write=True) as edit:
                for key in [key for key, _ in edit.cursor() if random.random() < 0.3]:
                    edit.delete(key)
                for size in random.choice([0, 3, 100, 2000, 2100, 9000], count):
                    edit.put(random.bytes(random.integers(1, 500)), random.bytes(size))
        with database.begin() as view:
            expected = [value for _, value in view.cursor()]
    assert walk((path / "data.mdb").read_bytes()) == expected


def test_damage_anywhere_in_a_tree_is_survived(tmp_path):
    content = (write_lmdb(tmp_path, blobs(40, 200)) / "data.mdb").read_bytes()
    random, reported = np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(content)
        page = random.integers(len(content) // 4096) * 4096
        damaged[page + random.choice([random.integers(160), random.integers(4050, 4096)])] = random.integers(256)
        with contextlib.suppress(DatasetError):
            reported += None in walk(bytes(damaged))
    assert reported


def test_a_page_that_hides_some_of_its_entries_is_noticed(tmp_path):
    path = write_lmdb(tmp_path, [datum(image, 0) for image in blobs(5, 20)]) / "data.mdb"
    content = bytearray(path.read_bytes())
    header = content.index(0xBEEFC0DE.to_bytes(4, "little"))
    content[content.index(blobs(1, 20)[0]) // 4096 * 4096 + header - 4] -= 4  # two bytes for each entry
    path.write_bytes(content)
    good, (failure,) = salvage(fn.readers.caffe, path=path)
    assert good == blobs(3, 20) and "should have 5 records, but 3 are found" in failure


def test_a_truncated_database_loses_only_what_was_cut(tmp_path):
    images = blobs(6, 9000)
    path = write_lmdb(tmp_path / "db", [datum(image, 0) for image in images]) / "data.mdb"
    os.truncate(path, path.read_bytes().index(images[5]) + 10)
    good, (failure,) = salvage(fn.readers.caffe, path=path.parent)
    assert good == images[:5] and "data.mdb, record 5 at byte" in failure and "cut short" in failure
    path.write_bytes(b"<html>" * 2000)
    with pytest.raises(DatasetError, match="is not a 64-bit LMDB"):
        read(fn.readers.caffe, path=path.parent)


def test_caffe(tmp_path):
    first = write_lmdb(tmp_path / "a_lmdb", [datum(b"one", -1), datum(b"two", None)])
    second = write_lmdb(tmp_path / "b_lmdb", [datum(b"three", 7)])
    for path in ([first, second / "data.mdb"], tmp_path / "*_lmdb", tmp_path, tmp_path / "*/*.mdb"):
        found = [(image.tobytes(), label.tolist()) for image, label in read(fn.readers.caffe, path=path)]
        assert found == [(b"one", [-1]), (b"two", []), (b"three", [7])]
    assert read_bytes(fn.readers.caffe, path=second, label_available=False) == [(b"three",)]
    assert read_bytes(fn.readers.caffe, path=second, image_available=False) == [(np.int32(7).tobytes(),)]
    with pytest.raises(GraphError, match="no output"):
        read(fn.readers.caffe, path=second, image_available=False, label_available=False)


def test_raw_caffe_records(tmp_path):
    planes = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
    records = [datum(planes.tobytes(), 0, planes.shape), datum(planes.ravel() / 2, 0, planes.shape)]
    path = write_lmdb(tmp_path, [*records, datum(b"jpeg", 0), datum(b"abc", 0, (2, 2, 2)), b"\xff\xff"])
    assert salvage(fn.readers.caffe, path=path)[0] == [planes.tobytes(), b"jpeg", b"abc"]
    good, failures = salvage(fn.readers.caffe, path=path, raw=True)
    assert good == [planes.transpose(1, 2, 0).tobytes()]
    for failure, words in zip(failures, ("types.FLOAT", "encoded image", "3 values", "not a Datum"), strict=True):
        assert words in failure
    ((image, _),) = read(fn.readers.caffe, path=write_lmdb(tmp_path / "f", records[1:]), raw=True, dtype=types.FLOAT)
    np.testing.assert_array_equal(image, planes.transpose(1, 2, 0).astype(np.float32) / 2, strict=True)


i, f, ENCODED, PIXELS = np.int32, np.float32, np.uint8([120]), np.arange(12, dtype=np.uint8).reshape(2, 2, 3)


@pytest.mark.parametrize(
    ("tensors", "options", "expected"),
    [
        ((b"x", i([3])), {}, (ENCODED, i([3]))),
        ((PIXELS, f([3])), {}, (PIXELS, f([3]))),
        ((PIXELS[0],), {"label_type": 4}, (PIXELS[0, :, :, None],)),
        ((i([1, 3]),), {"image_available": False, "label_type": 1, "num_labels": 4}, (i([0, 1, 0, 1]),)),
        ((b"x", f([1, 3])), {"label_type": 2}, (ENCODED, f([1, 3]))),
        ((b"x", i([2, 0]), f([0.5, 2])), {"label_type": 3, "num_labels": 3}, (ENCODED, f([2, 0, 0.5]))),
        (
            (b"x", i([3]), np.int64([[-1], [2]]), i([1, 2, 3, 4])),
            {"additional_inputs": 1, "bbox": True},
            (ENCODED, i([3]), np.int64([-1, 2]), i([1, 2, 3, 4])),
        ),
    ],
)
def test_caffe2(tmp_path, tensors, options, expected):
    (sample,) = read(fn.readers.caffe2, path=write_lmdb(tmp_path, [tensor_protos(*tensors)]), **options)
    for ours, theirs in zip(sample, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_bad_caffe2_records(tmp_path):
    records = [(b"a",), (b"b", i([1])), (b"c", f([1])), (b"d", i([1, 2])), (PIXELS, i([1]))]
    path = write_lmdb(tmp_path, [tensor_protos(*tensors) for tensors in records])
    good, failures = salvage(fn.readers.caffe2, path=path)
    assert good == [b"b"]
    for failure, words in zip(failures, ("1 tensors", "is 1-d float32", "2 labels", "is 3-d uint8"), strict=True):
        assert words in failure
    with pytest.raises(SampleError, match="1 tensors"):
        read(fn.readers.caffe2, path=path)
    with pytest.raises(DatasetError, match="from 0 to num_labels - 1"):
        read(fn.readers.caffe2, path=path, label_type=1)
    with pytest.raises(DatasetError, match="No such file"):
        read(fn.readers.caffe2, path=tmp_path / "absent")
