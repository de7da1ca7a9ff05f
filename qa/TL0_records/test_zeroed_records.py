"""Zeros in place of data, members that `ext` nearly names, and damaged copies."""

import bz2
import gzip
import lzma
import os
import re
import subprocess
import warnings

import lmdb
import numpy as np
import pytest

from pipeflow import DatasetError, Loader, fn
from qa.support.files import write_tree
from qa.support.records import datum, tar, write_formats, write_lmdb, write_recordio_index
from qa.support.stored import FORMATS, blobs, pipeline, read_bytes, salvage, samples_of

IMAGES = [image + b"end" for image in blobs(24, 3000)]
webdataset = fn.readers.webdataset


def zeroed(content, start, end=None):
    return content[:start] + bytes(len(content[start:end])) + (content[end:] if end else b"")


@pytest.fixture(params=FORMATS)
def shard(tmp_path, request):
    write_formats(tmp_path, IMAGES, range(24))
    return tmp_path / f"train-0.{request.param}"


def reader(shard):
    return FORMATS[shard.suffix[1:]]


@pytest.mark.parametrize("victim", [0, 9])
def test_a_tail_of_zeros_is_a_cut(shard, victim):
    content = shard.read_bytes()
    shard.write_bytes(zeroed(content, content.index(IMAGES[victim]) + 100))
    whole = write_tree(shard.parent, {"whole": content})
    good, failures = salvage(reader(shard), [shard, *whole])
    assert good == IMAGES[:victim] + IMAGES and failures and all("cut short" in failure for failure in failures)


def test_a_file_of_zeros_costs_only_itself(shard):
    good, (failure,) = salvage(reader(shard), [*write_tree(shard.parent, {"zeros": bytes(1 << 16)}), shard])
    assert good == IMAGES and "only zeros" in failure


def test_a_hole_costs_the_samples_that_it_touches(shard):
    content = shard.read_bytes()
    shard.write_bytes(zeroed(content, content.index(IMAGES[3]) + 100, content.index(IMAGES[5]) + 100))
    good, failures = salvage(reader(shard), shard)
    assert good == IMAGES[:3] + IMAGES[6:] and failures


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, bz2.compress])
def test_zeros_in_a_compressed_shard_give_what_a_cut_gives(shard, pack):
    texts = [bytes(np.random.default_rng(n).integers(97, 105, 3000, np.uint8)) for n in range(24)]
    write_formats(shard.parent, texts, range(24))
    packed = pack(shard.read_bytes())
    cut, filled = write_tree(shard.parent, {"a": packed[: len(packed) // 2], "b": zeroed(packed, len(packed) // 2)})
    good, (failure,) = salvage(reader(shard), [shard, filled])
    assert good == salvage(reader(shard), [shard, cut])[0] == (texts * 2)[: len(good)] and "cut short" in failure


def test_zeros_are_noticed_with_an_index_file(tmp_path):
    write_formats(tmp_path, IMAGES, range(24))
    write_recordio_index(tmp_path / "train-0.rec")
    content = (tmp_path / "train-0.tar").read_bytes()
    lines = "".join(f"jpg {content.index(image)} {len(image)}\n" for image in IMAGES)
    write_tree(tmp_path, {"train-0.tar.idx": f"v1.1 24\n{lines}"})
    for path, function, options in (
        (tmp_path / "train-0.rec", fn.readers.mxnet, lambda p: {"path": p, "index_path": f"{p}.idx"}),
        (tmp_path / "train-0.tar", webdataset, lambda p: {"paths": p, "index_paths": f"{p}.idx", "ext": "jpg"}),
    ):
        content = path.read_bytes()
        path.write_bytes(zeroed(content, content.index(IMAGES[20]) + 100))
        good, failures = salvage(function, **options(path))
        assert good == IMAGES[:20] and len(failures) == 4


@pytest.mark.parametrize("end", [None, 12 * 1024])
def test_zeros_from_one_header_on_give_a_warning(tmp_path, end):
    content = tar({f"{n}.bin": b"x" for n in range(35)})
    (path,) = write_tree(tmp_path, {"a.tar": zeroed(content, 4096, end)})
    with pytest.warns(match="zeros in place of a header at byte 4,096"):
        assert len(read_bytes(webdataset, paths=path, ext="bin")) == (27 if end else 4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("blocks", "content"), [(1, bytes(30_000)), (20, bytes(30_000)), (128, b"x"), (2048, b"x")], ids=range(4)
)
def test_padding_is_no_damage(tmp_path, blocks, content):
    write_tree(tmp_path, {"a.bin": content})
    subprocess.run(["tar", "-b", str(blocks), "-cf", "a.tar", "a.bin"], cwd=tmp_path, check=True)
    (joined,) = write_tree(tmp_path, {"b.tar": (tmp_path / "a.tar").read_bytes() * 2})
    assert read_bytes(webdataset, paths=[tmp_path / "a.tar", joined], ext="bin") == [(content,)] * 3


def test_a_database_with_a_tail_of_zeros(tmp_path):
    images = blobs(6, 9000)
    path = write_lmdb(tmp_path, [datum(image, None) for image in images]) / "data.mdb"
    content = path.read_bytes()
    path.write_bytes(zeroed(content, content.index(images[3]) + 100))
    good, failures = salvage(fn.readers.caffe, path=path)
    assert good == images[:3] and len(failures) == 3 and "cut short" in failures[0]


@pytest.mark.parametrize("version", [0, 1])
def test_a_lost_page_of_a_database_costs_only_the_records_on_it(tmp_path, version):
    """Earlier transactions leave pages of deleted records, which must not come back."""
    images = blobs(80, 400)
    with lmdb.open(str(tmp_path), sync=False, lib_version=version) as database:
        for values in ([b"stale" * 90] * 90, images):
            with database.begin(write=True) as edit:
                edit.drop(database.open_db(txn=edit), delete=False)
                for n, value in enumerate(values):
                    edit.put(b"%08d" % n, datum(value, 1))
    content, reported = (path := tmp_path / "data.mdb").read_bytes(), 0
    for start in range(4096, len(content), 4096):  # the first page describes the last transaction
        path.write_bytes(zeroed(content, start, start + 4096))
        good, failures = salvage(fn.readers.caffe, path=path)
        assert good == [image for image in images if image in good or image not in content[start : start + 4096]]
        assert failures or good == images
        reported += bool(failures) and good == images
    assert reported == 2  # the other description, and the root


@pytest.mark.parametrize("page", [0, 1])
def test_a_database_of_one_transaction_survives_either_first_page(tmp_path, page):
    path = write_lmdb(tmp_path, [datum(image, 1) for image in IMAGES]) / "data.mdb"
    path.write_bytes(zeroed(path.read_bytes(), 4096 * page, 4096 * page + 4096))
    good, failures = salvage(fn.readers.caffe, path=path)
    assert good == IMAGES and "first pages is damaged" in failures[-1]


@pytest.mark.parametrize("missing", ["empty", "skip"])
def test_members_that_ext_nearly_names_are_counted(tmp_path, missing):
    reading = {"ext": "jpg", "missing_component_behavior": missing}
    cased, dotted, only = write_tree(
        tmp_path,
        {
            "a.tar": tar({"a.jpg": b"A", "b.JPG": b"B", "c.Jpg": b"C", "a.JPG": b"spare"}),
            "b.tar": tar({"a.jpg": b"A", "take 2.0.jpg": b"B"}),
            "c.tar": tar({"a.JPG": b"A"}),
        },
    )
    with pytest.warns(match=r"2 members are left out.*a\.tar.*JPG, Jpg\. Pass case_sensitive_extensions=False"):
        read_bytes(webdataset, paths=cased, **reading)
    with pytest.warns(match=r"1 member is left out.*0\.jpg.*first dot"):
        read_bytes(webdataset, paths=dotted, **reading)
    with pytest.raises(DatasetError, match="case_sensitive_extensions=False"):
        read_bytes(webdataset, paths=only, **reading)
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = read_bytes(webdataset, paths=cased, case_sensitive_extensions=False, **reading)
        assert found == [(b"A",), (b"B",), (b"C",)]
        assert read_bytes(webdataset, paths=dotted, ext="jpg;0.jpg") == [(b"A",), (b"B",)]


def test_a_sample_is_named_as_dali_names_its_first_member(tmp_path):
    members = dict.fromkeys(["d/a.jpg", "d/a.cls", "b.cls", "b.png", "c.cls"], b"abc")
    (path,) = write_tree(tmp_path, {"a.tar": tar(members)})
    with Loader(pipeline(webdataset, paths=path, ext=["jpg;png", "cls"])) as loader:
        samples_of(loader)
        assert list(loader.info.sources) == [f"{path}:512:d/a.jpg", f"{path}:3584:b.png", f"{path}:4608:c.cls"]


@pytest.mark.parametrize("damage", [lambda c: zeroed(c, 4096, 8192), lambda c: c[:5000], lambda c: b""], ids=range(3))
def test_a_damaged_copy_is_made_again(tmp_path, cache, caplog, damage):
    (path,) = write_tree(tmp_path, {"a.tgz": gzip.compress(tar({f"{n}.jpg": x for n, x in enumerate(IMAGES)}))})
    for _ in range(2):
        assert salvage(webdataset, paths=path, ext="jpg") == (IMAGES, [])
    (copy,) = cache.glob("copies/*/[!.]*")
    before = copy.stat()
    copy.write_bytes(damage(copy.read_bytes()))
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert salvage(webdataset, paths=path, ext="jpg") == (IMAGES, [])
    assert len(re.findall("is damaged, so it is made again", caplog.text)) == 1
