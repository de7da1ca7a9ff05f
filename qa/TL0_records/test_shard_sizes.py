"""`shard_sizes=` in all its forms, and `pipeflow index`, which writes one."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest

from pipeflow import DatasetError, Loader, fn
from pipeflow.cli import main
from pipeflow.errors import DataWarning
from qa.support.files import write_tree
from qa.support.records import tar, write_formats
from qa.support.server import Server
from qa.support.stored import FORMATS, blobs, pipeline, read_bytes, salvage

SIZES = {"00000.tar": 3, "00001.tar": 1, "00002.tar": 2}
TEXTS = [f"{name} {n}".encode() for name, size in SIZES.items() for n in range(size)]
WIDS = [{"url": f"gs://elsewhere/{name}", "nsamples": size, "filesize": 10240} for name, size in SIZES.items()]
STATS = {f"{name[:5]}_stats.json": {"count": 9, "successes": size} for name, size in SIZES.items()}


def write(folder, sizes=SIZES):
    shards = {name: tar({f"{n}.txt": f"{name} {n}".encode() for n in range(size)}) for name, size in sizes.items()}
    write_tree(folder, shards)


def texts(paths, sizes, **options):
    return [text for (text,) in read_bytes(fn.readers.webdataset, paths=paths, ext="txt", shard_sizes=sizes, **options)]


@pytest.mark.parametrize("sizes", [[3, 1, 2], np.array([3, 1, 2]), (n for n in (3.0, 1, 2)), SIZES])
def test_numbers(tmp_path, sizes):
    write(tmp_path)
    assert texts(tmp_path, sizes) == TEXTS


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"sizes.json": {"val.tar": 7, **dict(reversed(SIZES.items()))}}, "sizes.json"),
        ({"sizes.json": {name: str(size) for name, size in SIZES.items()}}, ""),
        ({"index.json": {"wids_version": 1, "shardlist": WIDS[::-1]}}, "index.json"),
        ({"index.json": {"shardlist": WIDS[:1], "datasets": [{"shardlist": WIDS[1:]}]}}, "index.json"),
        (STATS, "*_stats.json"),
        (STATS, "{00000..00002}_stats.json"),
        (STATS, ""),
    ],
)
def test_other_tools_files(tmp_path, files, given):
    write(tmp_path)
    write_tree(tmp_path, {name: json.dumps(content) for name, content in files.items()})
    assert texts(tmp_path, f"{tmp_path}/{given}") == TEXTS
    with Server(tmp_path) as server:
        assert texts(f"{server.url}/{{00000..00002}}.tar?key=1", f"{server.url}/{given}") == TEXTS


def test_shards_of_one_name_are_told_apart_by_their_folders(tmp_path):
    write(tmp_path, {"a/0.tar": 1, "b/0.tar": 2})
    assert texts(tmp_path, {"old/b/0.tar": 2, "old/a/0.tar": 1}) == [b"a/0.tar 0", b"b/0.tar 0", b"b/0.tar 1"]
    with pytest.raises(DatasetError, match=r"no entry that is clearly for .*b/0\.tar"):
        texts(tmp_path, {"a/0.tar": 1})


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        (6, TypeError, "a number for each shard"),
        ([3, -1, 2], ValueError, "whole numbers of samples, not -1"),
        ([3, 1.5, 2], ValueError, "not 1.5"),
        ([3, 1], DatasetError, "3 shards, but shard_sizes has 2"),
        ([0, 0, 0], DatasetError, "no samples"),
        ({"00000.tar": 3}, DatasetError, "00001.tar and 1 more"),
        ("absent.json", DatasetError, "No such file"),
        ("cut.json", DatasetError, "cut.json does not give shard sizes"),
        ("odd_stats.json", DatasetError, "it lacks 'successes'"),
    ],
)
def test_bad_sizes(tmp_path, monkeypatch, sizes, error, message):
    write(tmp_path)
    write_tree(tmp_path, {"cut.json": '{"00000.tar": ', "odd_stats.json": '{"count": 3}'})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        texts(tmp_path, sizes)


def test_a_shard_said_to_be_empty_is_not_passed_over_in_silence(tmp_path):
    write(tmp_path)
    with pytest.warns(DataWarning, match="no samples in .*00001.tar"):
        assert texts(tmp_path, [3, 0, 2]) == TEXTS[:3] + TEXTS[4:]


@pytest.mark.parametrize("suffix", FORMATS)
def test_without_a_window_shards_are_indexed_on_first_use(tmp_path, suffix):
    write_formats(tmp_path, blobs(9), range(9), shards=3)
    (packed := tmp_path / f"train-1.{suffix}").write_bytes(gzip.compress(packed.read_bytes()))
    pattern, options = f"train-{{0..2}}.{suffix}", {"random_shuffle": True, "batch_size": 2}
    expected = read_bytes(FORMATS[suffix], tmp_path / pattern, **options)
    assert sorted(image for image, _ in expected) == sorted(blobs(9))
    with Server(tmp_path) as server:
        for root in (tmp_path, server.url):
            assert read_bytes(FORMATS[suffix], f"{root}/{pattern}", shard_sizes=[3] * 3, **options) == expected


def test_index_files_are_read_on_first_use(tmp_path):
    write_formats(tmp_path, blobs(2), range(2), shards=2)
    write_tree(tmp_path, {"0.idx": f"0 {(tmp_path / 'train-0.tfrecord').stat().st_size}\n"})
    options = {"index_path": tmp_path / "{0..1}.idx", "shard_sizes": [1, 1]}
    found, (failure,) = salvage(FORMATS["tfrecord"], tmp_path / "*.tfrecord", **options)
    assert found == blobs(1) and "1.idx" in failure


@pytest.mark.parametrize("store", ["web", "memory://nowhere"])
def test_a_billion_samples_take_no_request_and_little_memory(tmp_path, store):
    with Server(tmp_path) as server:
        paths = f"{server.url if store == 'web' else store}/{{00000..99999}}.tar"
        pipe = pipeline(fn.readers.webdataset, paths=paths, ext="txt", shard_sizes=np.full(100_000, 10_000))
        pipe.build()
        (dataset,) = pipe.program.datasets.values()
        tracemalloc.start()
        assert len(dataset) == 10**9 and dataset.fingerprint and not server.log
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20e6 and dataset.name(10**9 - 1).endswith("/99999.tar, sample 9999")
        pipe.close()


def test_a_state_is_refused_for_other_sizes(tmp_path):
    write(tmp_path)

    def loader(sizes):
        return Loader(pipeline(fn.readers.webdataset, paths=tmp_path, ext="txt", shard_sizes=sizes))

    with loader([3, 1, 2]) as first, loader(SIZES) as same, loader([2, 2, 2]) as other:
        same.load_state_dict(first.state_dict())
        with pytest.raises(ValueError, match="data set"):
            other.load_state_dict(first.state_dict())


@pytest.mark.parametrize("suffix", FORMATS)
def test_index_counts(tmp_path, suffix):
    write_formats(tmp_path, blobs(5), range(5), shards=2)
    assert main(["index", f"{tmp_path}/*.{suffix}"]) == 0
    assert json.loads((tmp_path / "sizes.json").read_text()) == {f"train-0.{suffix}": 3, f"train-1.{suffix}": 2}
    assert [image for image, _ in read_bytes(FORMATS[suffix], tmp_path / f"*.{suffix}", shard_sizes=tmp_path)] == blobs(
        5
    )


def test_index_of_remote_shards(tmp_path, monkeypatch, capsys):
    write(tmp_path / "data")
    write_tree(tmp_path / "data", {name: json.dumps(content) for name, content in STATS.items()})
    monkeypatch.chdir(tmp_path)
    with Server(tmp_path, fault=lambda path: "whole") as server:
        folder = f"{server.url}/data/"
        assert main(["index", folder, "--shard-sizes", folder, "-o", "merged.json"]) == 0 and not server.gets(".tar")
        assert main(["index", folder]) == 0 and len(server.gets(".tar")) == 3
        assert main(["index", folder]) == 1 and "sizes.json exists" in capsys.readouterr().err
    assert [json.loads((tmp_path / name).read_text()) for name in ("merged.json", "sizes.json")] == [SIZES] * 2


def test_index_names_what_is_wrong(tmp_path, capsys):
    write_tree(tmp_path, {"a.tar": tar({"0.txt": b"a", "0.cls": b"1", "1.txt": b"b"}), "b": b"?"})
    assert main(["index", str(tmp_path), "--ext", "txt", "cls"]) == 0 and "1 samples" in capsys.readouterr().out
    write_tree(tmp_path, {"cut.tar": tar({"0.txt": b"a", "1.txt": b"b" * 2000})[:2000]})
    for name, message in {"cut.tar": "cut short", "b": "--format", "absent.tar": "No such file"}.items():
        assert main(["index", str(tmp_path / name), "-o", str(tmp_path / "out.json")]) == 1
        assert message in capsys.readouterr().err
