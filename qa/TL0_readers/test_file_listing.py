"""What readers.file finds, what it says of the rest, and long lists."""

import ast
import hashlib
import os
import re
import warnings

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import DatasetError, SampleError, fn
from pipeflow_operators.readers import file_list, listing
from pipeflow_operators.readers.file import Files
from pipeflow_operators.storage import FileSet, Storage, display, files, join
from qa.support.files import write_tree
from qa.support.reading import as_lists, as_texts, pipeline, read
from qa.support.stored import cache  # noqa: F401


def named_files(root, *names):
    return write_tree(root, {name: name for name in names})


def found(**arguments):
    *contents, labels = read(lambda: fn.readers.file(**arguments))
    return *map(as_texts, contents), [label.item() for label in labels]


def test_other_endings_are_reported_with_patterns_that_read_them(tmp_path):
    photos = ["cat/1.jpg", "cat/2.JFIF", "cat/3.mpo", "dog/1.avif", "dog/2.heic"]
    named_files(tmp_path, *photos, "cat/1.xml", "dog/Thumbs.db", "dog/README")
    with pytest.warns(UserWarning, match=r"^4 files.*1 \*\.avif") as caught:
        assert found(file_root=tmp_path) == (photos[:1], [0])  # the data set that earlier states name
    everything, quiet = map(ast.literal_eval, re.findall(r"file_filters=(\[.*?\])", str(caught[0].message)))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert found(file_root=tmp_path, file_filters=everything) == (photos, [0, 0, 0, 1, 1])
        assert found(file_root=tmp_path, file_filters=quiet) == (photos[:1], [0])
        (tmp_path / photos[0]).unlink()
        assert found(file_root=tmp_path) == (photos[1:], [0, 0, 1, 1])


def test_flat_folders(tmp_path):
    named_files(tmp_path, "b.jpg", "a.png", "notes/a.txt")
    assert found(file_root=tmp_path) == (["a.png", "b.jpg"], [0, 0])
    named_files(tmp_path, "masks/a.png")
    with pytest.warns(UserWarning, match=r'^2 files.*no class folder.*dir_filters="\."'):
        assert found(file_root=tmp_path) == (["masks/a.png"], [0])
    assert found(file_root=tmp_path, dir_filters=".") == (["a.png", "b.jpg"], [0, 0])
    with pytest.raises(DatasetError, match="sub-folders cats of"):
        found(file_root=tmp_path, dir_filters="cats")


@pytest.mark.parametrize("remote", [False, True])
def test_optional_companions(tmp_path, remote):
    for path in named_files(tmp_path, "a.jpg", "b.jpg", "b.txt", "a.json", "b.json"):
        fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    job = {"file_root": f"memory://{tmp_path}" if remote else tmp_path, "file_filters": "*.jpg"}
    assert found(**job, optional_companions="{stem}.txt", companions="{stem}.json")[1:3] == (
        ["a.json", "b.json"],
        ["", "b.txt"],
    )
    with pytest.raises(SampleError, match=r"a\.txt"):
        found(**job, companions="{stem}.txt", optional_companions="{stem}.json")
    with pytest.warns(UserWarning, match=r"none of 2 optional files.*a\.text"):
        assert found(**job, optional_companions="{stem}.text")[1] == ["", ""]


def test_a_list_of_names_with_a_header(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    (path,) = write_tree(tmp_path, {"list.csv": "file name\na.npy\n"})
    assert as_lists(read(lambda: fn.readers.numpy(file_list=path))) == [[1]]


PARTS = st.sampled_from([*'a7.,; \t-"\\é/', ".jpg", "12", ", ", "2147483648", "\x1c"])


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(st.lists(PARTS, max_size=6), st.sampled_from(["", " 5", ",-12", ", 0", "\t007"])), min_size=1)
)
def test_a_line_that_is_taken_for_ordinary_reads_as_the_pattern_says(parts):
    lines = ["".join(name) + label for name, label in parts]
    ordinary, names, bounds, labels = file_list._split("".join(f"{line}\n" for line in lines).encode())
    assert len(ordinary) == len(lines)
    for n in np.flatnonzero(ordinary):
        match = file_list._LINE.fullmatch(listing.cleaned(2, lines[n].strip()))
        assert (names[bounds[n] : bounds[n + 1]].tobytes(), labels[n]) == (f"{match[1]}\0".encode(), int(match[3]))
        assert not listing.has_more_cells(match[1])


def test_usual_lines_need_no_python():
    assert file_list._split(b"a/b.JPEG 1\na b/c,d.jpg,-20\n/x.png, 3\nx\t4\ns3://a/b.c;5\n")[0].all()


def test_a_list_of_many_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(file_list, "_PIECE", 50)
    names = [f"{'é' * (n % 7 == 3)}{'x' * (n % 5)}{n}.jpg" for n in range(60)]
    named_files(tmp_path, *names)
    prefixes = ["", f"{tmp_path}/", "", ""]
    for third in ("", f"file://{tmp_path}/"):
        prefixes[2] = third
        text = "".join(f"{prefixes[n % 4]}{name} {n - 9}\r\n" for n, name in enumerate(names))
        path, bad = write_tree(tmp_path, {"list.txt": text, "bad.txt": text + "\nx.jpg"})
        assert found(file_list=path) == (names, list(range(-9, 51)))
    with pytest.raises(DatasetError, match="line 62"):
        pipeline(lambda: fn.readers.file(file_list=bad)).build()


@pytest.mark.parametrize("root", ["/data", "/data/", "memory://a/b"])
@pytest.mark.parametrize(
    "names",
    [
        ["a"],
        ["a/b/1", "a/b/2", "a/bc/3"],
        ["a/1", "b/é"],
        ["a/1", "/data/a/2"],
        ["a", "/else/b"],
        ["a", "memory://u:p@c/d"],
    ],
    ids=str,
)
def test_the_fingerprint_is_of_the_names_below_their_common_folder(monkeypatch, root, names):
    monkeypatch.setattr(files, "_PIECE", 4)
    paths = [display(join(root, name)) for name in names]
    folder = os.path.commonprefix(paths).rpartition("/")[0] + "/"  # noqa: RUF071
    expected = "\0".join(["", *(path.removeprefix(folder) for path in paths), ""]).encode() + bytes(4 * len(names))
    dataset = Files(FileSet(Storage(), names, root), [0] * len(names))
    assert dataset.identity() == expected
    assert dataset.fingerprint == hashlib.blake2b(expected, digest_size=12).hexdigest()
