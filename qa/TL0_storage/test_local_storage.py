"""Finding files, the index cache, and samples of several files."""

import os
import time

import numpy as np
import pytest

from pipeflow import DatasetError, GraphError, SampleError, fn
from pipeflow.core import notices
from pipeflow_operators.storage import Storage, cached_index, disk, file_indexes
from pipeflow_operators.storage.paths import expand_braces
from qa.support.files import finish, start_python, write_tree
from qa.support.stored import pipeline, read, read_bytes, salvage


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a-{008..011}.tar", "a-008.tar a-009.tar a-010.tar a-011.tar"),
        ("{9..11}", "9 10 11"),
        ("{0..10}", "0 1 2 3 4 5 6 7 8 9 10"),
        ("{2..0}", "2 1 0"),
        ("{a,b}/{0..1}{,x}", "a/0 a/0x a/1 a/1x b/0 b/0x b/1 b/1x"),
        ("{a}{}", "{a}{}"),
    ],
)
def test_braces_expand_as_in_bash(pattern, expected):
    assert list(expand_braces(pattern)) == expected.split()


def test_expanding_paths(tmp_path, monkeypatch):
    write_tree(tmp_path, dict.fromkeys(["b.x", "a.x", "a.y", "d/c.X", "d/.e.x", "odd[1]{a,b}/f.x"], ""))
    monkeypatch.chdir(tmp_path)

    def expand(*paths):
        return [os.path.relpath(path) for path in Storage().expand(paths, ["*.x"])]

    assert expand(".") == ["a.x", "b.x", "d/c.X", "odd[1]{a,b}/f.x"]
    assert expand("b.x", "a.*", f"file://{tmp_path}/d", "odd[1]{a,b}") == [
        "b.x",
        "a.x",
        "a.y",
        "d/c.X",
        "odd[1]{a,b}/f.x",
    ]
    assert expand("**/*.X") == ["d/c.X"]
    with pytest.raises(DatasetError, match=r"no file matches .*/\*\.z"):
        expand("a.x", "*.z")
    with pytest.raises(FileNotFoundError, match=r"c\.x"):
        expand("{a,b,c}.x")


class Counting:
    def __init__(self, path):
        self.path, self.builds = str(path), 0

    def build(self, path=None):
        self.builds += 1
        return {"bytes": np.fromfile(self.path, np.uint8), "names": np.array(["é"])}

    def __call__(self, kind="test"):
        (one,) = file_indexes(Storage(), kind, [self.path], self.build)
        for index in (one, cached_index(Storage(), kind, [self.path], self.build)):
            assert sorted(index) == ["bytes", "names"] and index["names"].tolist() == ["é"]
            assert index["bytes"].tobytes() == np.fromfile(self.path, np.uint8).tobytes()
        return self.builds // 2


@pytest.fixture
def indexing(tmp_path):
    return Counting(write_tree(tmp_path, {"file": "content"})[0])


def test_an_index_is_built_once_for_each_version_of_the_file_and_of_its_kind(indexing, tmp_path, cache):
    assert [indexing(), indexing()] == [1, 1]
    before = os.stat(indexing.path)
    time.sleep(0.02)
    write_tree(tmp_path, {"file": "CONTENT"})
    os.utime(indexing.path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and `rsync` do
    assert [indexing(), indexing()] == [2, 2] and len(list((cache / "indexes").iterdir())) == 2
    assert indexing(("test", 2)) == 3


def test_a_damaged_index_is_never_believed(indexing, cache):
    indexing()
    sound = {path: path.read_bytes() for path in (cache / "indexes").iterdir()}
    for place in range(0, 900, 13):
        for path, content in sound.items():
            path.write_bytes(content[:place] + b"\xff" + content[place + 1 :] * (place % 2))
        indexing()
    assert indexing() > 35


def test_an_index_is_never_unpickled(indexing, cache, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    indexing()
    for path in (cache / "indexes").iterdir():
        np.savez(path, **dict(np.load(path)) | {"bytes": np.array([Planted()])})
    assert indexing() == 2 and not (tmp_path / "unpickled").exists()


def test_a_cache_that_cannot_be_written_costs_only_time(indexing, monkeypatch, caplog):
    monkeypatch.setattr(disk, "cache_root", lambda: disk.Path(indexing.path) / "under a file")
    assert [indexing(), indexing()] == [1, 1]
    assert caplog.text.count("PIPEFLOW_CACHE_DIR") == 1


def test_slow_indexing_shows_progress(tmp_path, monkeypatch, caplog):
    paths = list(map(str, write_tree(tmp_path, dict.fromkeys(["a\x1b", "b", "c"], ""))))
    monkeypatch.setattr(notices, "QUIET_SECONDS", 600 * notices.QUIET_SECONDS)  # quick, even on a busy machine
    file_indexes(Storage(), "quick", paths, lambda path: {})
    assert not [record for record in caplog.records if record.name == "pipeflow"]
    monkeypatch.setattr(notices, "QUIET_SECONDS", 0)
    file_indexes(Storage(), "slow", paths, lambda path: {})
    assert f"indexing {tmp_path}/a\\x1b and 2 more for first use: 100% 3/3" in caplog.text


def test_ranks_that_start_together_index_each_file_once(tmp_path, cache):
    write_tree(tmp_path, {f"data/{n}": "x" * n for n in range(12)})
    code = f"""
        import os, time, numpy as np
        from pipeflow_operators.storage import Storage, file_indexes
        def meet(place, ranks):
            os.makedirs(f"{tmp_path}/{{place}}/{{os.getpid()}}", exist_ok=True)
            deadline = time.monotonic() + 150
            while len(os.listdir(f"{tmp_path}/{{place}}")) < ranks:
                assert time.monotonic() < deadline
                time.sleep(0.02)
        meet("ready", 8)
        def build(path):
            meet("building", 2)
            print("built")
            time.sleep(0.1)
            return {{"size": np.array(os.path.getsize(path))}}
        indexes = file_indexes(Storage(), "test", Storage().expand(["{tmp_path}/data/{{0..11}}"]), build)
        assert [index["size"] for index in indexes] == list(range(12))
    """
    ranks = [start_python(code, PIPEFLOW_CACHE_DIR=cache) for _ in range(8)]
    built = [finish(rank)[0].count("built") for rank in ranks]
    assert sum(built) == 12 and max(built) < 12
    assert [path.suffix for path in (cache / "indexes").iterdir()] == [".npz"] * 12


@pytest.fixture
def pairs(tmp_path):
    names = ["images/a.jpg", "images/b.1.jpg", "masks/a.png", "masks/b.1.png", "images/a.jpg.txt", "images/b.1.jpg.txt"]
    write_tree(tmp_path, {name: name for name in names})
    return [(b"images/a.jpg", b"masks/a.png"), (b"images/b.1.jpg", b"masks/b.1.png")]


def test_several_files_per_sample(tmp_path, pairs):
    def contents(**arguments):
        return [sample[:-1] for sample in read_bytes(fn.readers.file, file_root=tmp_path, **arguments)]

    assert contents(files=[tuple(map(bytes.decode, pair)) for pair in pairs]) == pairs
    assert contents(dir_filters="images", companions="masks/{stem}.png") == pairs
    rules = [lambda name: name.replace("images", "masks")[:-3] + "png", "{folder}/{name}.txt"]
    assert contents(dir_filters="images", companions=rules) == [(*pair, pair[0] + b".txt") for pair in pairs]
    labelled = read(fn.readers.file, file_root=tmp_path, files=[["masks/a.png"] * 2], labels=7)
    assert labelled[0][2].tolist() == [7]


def test_a_missing_companion_fails_its_sample(tmp_path, pairs):
    (tmp_path / "masks/a.png").unlink()
    good, (failure,) = salvage(fn.readers.file, file_root=tmp_path, dir_filters="images", companions="masks/{stem}.png")
    assert good == [pairs[1][0]] and f"images/a.jpg + {tmp_path}/masks/a.png" in failure and "No such file" in failure


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": [("a", "b"), ("c",)]}, "same number"),
        ({"files": [("a", "b"), "cd"]}, "same number"),
        ({"files": [()]}, "at least one"),
        ({"files": "a", "companions": "{base}.png"}, "may use"),
    ],
)
def test_bad_groups_fail_while_tracing(arguments, message):
    with pytest.raises(GraphError, match=message):
        pipeline(fn.readers.file, **arguments)


def test_the_size_of_a_sample_is_limited():
    with pytest.raises(SampleError, match="max_file_bytes, is 100"):
        read(fn.readers.file, files=__file__, max_file_bytes=100)
