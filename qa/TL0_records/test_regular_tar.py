"""The compiled way of indexing a tar gives what the general one does, or declines."""

import io
import random
import tarfile

import numpy as np
import pytest
import webdataset

from pipeflow_operators.readers.records import regular_tar, tar_index
from pipeflow_operators.readers.records.compressed import Plain
from pipeflow_operators.readers.records.tar_index import Components
from pipeflow_operators.storage import Storage
from qa.support.reading import counted
from qa.support.records import tar
from qa.support.stored import blobs

COMPONENTS = Components((("png", "jpg"), ("left.txt",)), False, "empty")
PAIR = [("a.jpg", b"a"), ("a.left.txt", b"b")]


def as_webdataset_writes():
    with webdataset.TarWriter(file := io.BytesIO(), encoder=False, mtime=1_700_000_000.1234567) as writer:
        for n, blob in enumerate(blobs(12, 900)):
            writer.write({"__key__": f"v1.0/{n}", ("JPG", "png")[n % 2]: blob, "json": b"{}", "left.txt": blob[:n]})
    return file.getvalue()


@pytest.fixture
def is_quick(tmp_path, monkeypatch):
    """Compares the two ways, and says whether the compiled one took the archive."""
    monkeypatch.setattr(regular_tar, "_READ", 5 * 512)
    general = counted(monkeypatch, Components, "_group")

    def index(content, threshold):
        monkeypatch.setattr(tar_index, "_WORTH_COMPILING", threshold)
        (path := tmp_path / "a.tar").write_bytes(content)
        found = dict(COMPONENTS.index(Storage(), str(path), Plain(str(path), len(content))))
        found["spelt"] = found.pop("spellings")[found["spelt"]]
        return found

    def compare(content):
        expected = index(content, 1 << 40)
        general.clear()
        np.testing.assert_equal(index(content, 0), expected)
        return not general

    return compare


def test_usual_archives_are_taken(is_quick):
    assert is_quick(as_webdataset_writes())
    for form in (tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT):
        assert is_quick(tar([("README", b"?"), ("._a.jpg", b"?"), ("a.png", b"first"), *PAIR], form))


@pytest.mark.parametrize(
    "content",
    [
        tar([*PAIR, ("b.jpg", b"lacks its text")]),
        tar([*PAIR, *PAIR]),
        tar([PAIR[0], ("b.jpg", b"c"), PAIR[1], ("b.left.txt", b"d")]),
        tar(PAIR) + tar([("b" + name, content) for name, content in PAIR]),
        tar(PAIR) + bytes(30720),
        tar([("README", b"?")]),
        *(tar([("x" * 60 + "/" + "y" * 60 + n, c) for n, c in PAIR], form) for form in range(3)),
        tar([("é" + name, content) for name, content in PAIR], tarfile.PAX_FORMAT),
    ],
    ids=range(10),
)
def test_others_are_declined(is_quick, content):
    assert not is_quick(content)


def test_damage_gives_the_same_index(is_quick):
    draw, sound = random.Random(0), as_webdataset_writes()
    for _ in range(100):
        at = draw.randrange(4096, len(sound))
        is_quick(sound[:at])
        is_quick(sound[:at] + bytes(len(sound) - at))
        is_quick(sound[:at] + draw.randbytes(1) + sound[at + 1 :])
