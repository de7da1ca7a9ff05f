import codecs
import itertools
import re
import unicodedata

import numpy as np
import pytest

from pipeflow import DatasetError, GraphError, Loader, SampleError, fn, pipeline_def
from pipeflow_operators.storage import local
from qa.support.files import write_tree


@pipeline_def(batch_size=100, num_threads=2)
def reading(**arguments):
    return fn.readers.file(**arguments)


def read(**arguments):
    batches = Loader(reading(**arguments))
    return [(bytes(data).decode(), int(label[0])) for batch in batches for data, label in zip(*batch, strict=True)]


def named_files(root, *names):
    """Files that hold their own names."""
    return write_tree(root, {name: name for name in names})


def test_class_folders_are_labelled_in_sorted_order_without_junk(tmp_path):
    junk = ".ipynb_checkpoints/a.jpg", "__MACOSX/cat/._a.jpg", ".DS_Store", "cat/._a.jpg", "cat/Thumbs.db"
    named_files(tmp_path, "dog/b.JPG", "dog/deep/a.png", "cat/a.jpg", "cat/.ipynb_checkpoints/a.jpg", *junk)
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    (tmp_path / "cow").mkdir()  # an empty class keeps its label, so that training and validation folders agree
    assert read(file_root=tmp_path) == [("cat/a.jpg", 0), ("dog/b.JPG", 2), ("dog/deep/a.png", 2)]


def test_filters(tmp_path):
    named_files(tmp_path, "a/1.txt", "a/2.TXT", "a/3.jpg", "b/4.txt")
    assert read(file_root=tmp_path, file_filters="*.txt") == [("a/1.txt", 0), ("a/2.TXT", 0), ("b/4.txt", 1)]
    assert read(file_root=tmp_path, file_filters=["*.TXT"], case_sensitive_filter=True) == [("a/2.TXT", 0)]
    assert read(file_root=tmp_path, file_filters="*.txt", dir_filters="b") == [("b/4.txt", 0)]


@pytest.mark.parametrize("names", [(), ("a/b.txt",), ("b.txt",)])
def test_an_empty_or_wrong_folder_fails_at_build(tmp_path, names):
    named_files(tmp_path, *names)
    with pytest.raises(DatasetError, match=rf"{re.escape(str(tmp_path))}.*\*\.jpg"):
        reading(file_root=tmp_path).build()


@pytest.mark.parametrize("argument", ["file_root", "file_list"])
def test_a_missing_path_fails_at_build(tmp_path, argument):
    with pytest.raises(DatasetError, match=r"readers\.file.*No such file.*absent"):
        reading(**{argument: tmp_path / "absent"}).build()


def test_files_of_any_size_arrive_whole(tmp_path):
    contents = {f"{n}.bin": chr(33 + n % 90) * (n * n * 37) for n in range(70)}
    assert read(files=write_tree(tmp_path, contents)) == [(text, n) for n, text in enumerate(contents.values())]


def test_a_folder_is_not_read_as_a_file(tmp_path):
    with pytest.raises(SampleError, match="not a regular file"):
        read(files=[__file__, tmp_path])


def test_changing_directory_after_build_does_not_matter(tmp_path, monkeypatch):
    named_files(tmp_path, "a/1.jpg")
    monkeypatch.chdir(tmp_path)
    pipe = reading(files=["1.jpg"], labels=[-7], file_root="a")
    pipe.build()
    monkeypatch.chdir("a")
    contents, labels = pipe.run()
    assert (bytes(contents.at(0)), labels.at(0).tolist(), labels.at(0).dtype) == (b"a/1.jpg", [-7], np.int32)


LISTED = [("cats/a 1.jpg", 0), ("cats/café.jpg", 12), ("dogs/b,2.jpg", -1)]
PLAIN = "".join(f"{name} {label}\n" for name, label in LISTED)
LISTS = {
    "plain": PLAIN,
    "a header": "filename,label\n" + PLAIN,
    "a title and a header": 'Training set, made 1/2/2024 at noon\n\n"File name";"Class ID"\n' + PLAIN,
    "bom and crlf": codecs.BOM_UTF8 + PLAIN.replace("\n", "\r\n").encode(),
    "cr, no final line end": PLAIN.replace("\n", "\r").strip(),
    "blank lines and padding": "\n" + PLAIN.replace("\n", " \t\n\n  "),
    "utf-16": PLAIN.encode("utf-16"),
    "windows code page": PLAIN.encode("cp1252"),
    "backslashes": PLAIN.replace("/", "\\"),
    "decomposed accents": unicodedata.normalize("NFD", PLAIN),
    "tabs": "".join(f"{name}\t{label}\n" for name, label in LISTED),
    "commas": "".join(f"{name},{label}\n" for name, label in LISTED),
    "commas and spaces": "".join(f"{name}, {label}\n" for name, label in LISTED),
    "semicolons": "".join(f"{name};{label}\n" for name, label in LISTED),
    "all quoted": "".join(f'"{name}","{label}"\n' for name, label in LISTED),
    "labels from a float column": "".join(f"{name} {label:.1f}\n" for name, label in LISTED),
    "labels from savetxt": "".join(f"{name} {label:.18e}\n" for name, label in LISTED),
    "empty cells": "sep=;\n" + "".join(f'{name};{label};"";\n;;;\n' for name, label in LISTED),
    "leading zeros": "".join(f"{name} {label:025}\n" for name, label in LISTED),
}


@pytest.mark.parametrize("form", LISTS)
def test_file_lists_as_people_save_them(tmp_path, form):
    named_files(tmp_path, *dict(LISTED))
    (path,) = write_tree(tmp_path, {"list.txt": LISTS[form]})
    assert read(file_list=path) == LISTED


def test_a_name_that_exists_as_written_is_never_respelled(tmp_path):
    named_files(tmp_path, "a\\b.jpg", "a/b.jpg")
    (path,) = write_tree(tmp_path, {"lists/list.txt": f"a\\b.jpg 1\n{tmp_path}/a/b.jpg 2\n"})
    assert read(file_list=path, file_root=tmp_path) == [("a\\b.jpg", 1), ("a/b.jpg", 2)]


@pytest.mark.parametrize(
    "line",
    ["b.jpg", "7", "b.jpg cat", "b.jpg 1.5", "b.jpg 2147483648", "b\0.jpg 1", "b.jpg\tcat\t1", "b.jpg " + "9" * 5000],
    ids=lambda line: repr(line[:20]),
)
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line):
    (path,) = write_tree(tmp_path, {"list.txt": f"a.jpg 0\r\n\r\n{line}\r\n"})
    with pytest.raises(DatasetError, match=r"list\.txt, line 3: "):
        reading(file_list=path).build()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,cat\na.jpg,0", "line 1: .*readers.manifest.*title or a header, remove it"),
        ("a.jpg,0\nfile,label", "line 2: expected a file name and an integer"),
        ("a.jpg,0\nb.jpg,cat,1", "line 2: expected only a file name and a label"),
        ("a.jpg 640 480", "line 1: expected only a file name and a label"),
    ],
)
def test_a_word_for_a_label_or_a_further_column_is_named(tmp_path, text, message):
    path, _ = write_tree(tmp_path, {"list.txt": text, "a.jpg": ""})
    with pytest.raises(DatasetError, match=message):
        reading(file_list=path).build()


def test_a_name_may_go_on_after_a_dot(tmp_path):
    named_files(tmp_path, "St.Louis 2")
    (path,) = write_tree(tmp_path, {"list.txt": "St.Louis 2 1\nSt.Louis 3/gone 0\nSt.Louis 4.jpg 0"})
    assert len(Loader(reading(file_list=path, batch_size=1))) == 3


def test_a_list_without_files_fails_at_build(tmp_path):
    empty, astray = write_tree(tmp_path, {"empty.txt": "\n", "astray.txt": PLAIN})
    with pytest.raises(DatasetError, match="lists no files"):
        reading(file_list=empty).build()
    with pytest.raises(DatasetError, match=r"astray\.txt.*cats/a 1\.jpg.*file_root"):
        reading(file_list=astray).build()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give file_root"),
        ({"files": []}, "one or more names"),
        ({"files": ["a"], "file_list": "b"}, "not both"),
        ({"files": ["a"], "labels": [1, 2]}, "1 files"),
        ({"files": ["a"], "labels": [2**31]}, "32 bits"),
        ({"files": ["a"], "labels": [0.5]}, "integers"),
        ({"file_root": "a", "labels": [1]}, "go with files"),
        ({"file_root": "a", "shard_id": 2, "num_shards": 2}, "shard_id"),
        ({"file_root": "a", "shard_id": "0"}, "shard_id must be a number"),
    ],
)
def test_bad_arguments_fail_while_tracing(arguments, message):
    with pytest.raises(GraphError, match=message):
        reading(**arguments)


def test_a_real_folder_is_listed_as_glob_lists_it(data):
    paths = sorted(path for path in (data / "imagenet").glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    classes = sorted(path for path in (data / "imagenet").iterdir() if path.is_dir())
    loader = Loader(reading(file_root=data / "imagenet"))
    found = [row for files, labels in loader for row in zip(loader.info.sources, map(len, files), labels, strict=True)]
    assert paths and found == [(str(path), path.stat().st_size, classes.index(path.parent)) for path in paths]


def rewritten_after_measuring(monkeypatch, path, contents):
    """A pipeline over one file, which gets the next of `contents` whenever its size has been taken."""
    measure = local.measure

    def measure_and_rewrite(*arguments):
        sizes = measure(*arguments)
        path.write_bytes(next(contents))
        return sizes

    path.write_bytes(b"old text")
    monkeypatch.setattr(local, "measure", measure_and_rewrite)
    return reading(files=[path], batch_size=1, prefetch_queue_depth=0, on_error="raise")


@pytest.mark.parametrize("content", [b"new", b"a much longer text"])
def test_a_file_that_is_replaced_during_the_read_comes_whole(tmp_path, monkeypatch, content):
    pipe = rewritten_after_measuring(monkeypatch, tmp_path / "a.jpg", itertools.repeat(content))
    assert bytes(pipe.run()[0].at(0)) == content


def test_a_file_that_keeps_growing_fails(tmp_path, monkeypatch):
    pipe = rewritten_after_measuring(monkeypatch, tmp_path / "a.jpg", map(bytes, itertools.count(20)))
    with pytest.raises(SampleError, match="keeps changing"):
        pipe.run()
