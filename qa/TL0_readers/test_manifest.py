"""Tables that name files, and YOLO labels."""

import gzip
import io
import json

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeflow import DatasetError, GraphError, Loader, SampleError, StateError, fn, samplers
from qa.support.files import write_tree
from qa.support.reading import as_lists, as_texts, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401

NAMES = ["photo", "animal", "weight", "note", "split"]
ROWS = [
    ["a/1.jpg", "dog", 1.5, "x, y", "train"],
    ["b é.jpg", "none", 2, None, "train"],
    ["3.jpg", "cat", 3, "", "test"],
]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
CSV = 'photo,animal,weight,note,split\na/1.jpg,dog,1.5,"x, y",train\nb é.jpg,none,2,,train\n3.jpg,cat,3,,test\n'
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
pq.write_table(pa.Table.from_pylist(RECORDS), PARQUET := io.BytesIO())
TABLES = {
    "a.csv": CSV,
    "excel.csv": "\ufeffMy photos;;;;\r\n" + CSV.replace(",", ";").replace("x;", "x,").replace("1.5", "1,5"),
    "windows.csv": CSV.replace("/", "\\").replace("photo,animal", "Photo,ANIMAL").encode("utf-16"),
    "touched.csv": CSV.replace("\n", ",,,\r\n").replace(",", ",,", 1).replace("jpg,", "jpg,,") + ",,,,,,,,\r\n",
    "a.jsonl": JSONL,
    "a.jsonl.gz": gzip.compress(("\n" + JSONL.replace("\n", "\r\n")).encode()),
    "a.json": json.dumps(RECORDS, indent=2),
    "a.parquet": PARQUET.getvalue(),
}


@pytest.fixture
def table(tmp_path):
    write_tree(tmp_path, {name: name for name in [*(row[0] for row in ROWS), "007.jpg"]})

    def graph(content, name="a.csv", **arguments):
        (file,) = write_tree(tmp_path, {name: content})
        return lambda: fn.readers.manifest(file, **arguments)

    return graph


@pytest.mark.parametrize("name", TABLES)
def test_every_format_gives_the_same(table, name):
    graph = table(TABLES[name], name, path="photo", label="animal", where={"split": "train"})
    found = read(graph)
    assert list(found) == NAMES
    assert (as_texts(found["photo"]), as_texts(found["note"])) == (["a/1.jpg", "b é.jpg"], ["x, y", ""])
    assert (as_lists(found["animal"]), as_lists(found["weight"])) == ([1, 2], [1.5, 2])
    assert pipeline(graph).class_names == ["cat", "dog", "none"]  # of all splits


@pytest.mark.parametrize("remote", [False, True])
def test_a_hugging_face_folder(tmp_path, remote):
    rows = [
        {"file_name": "a.png", "mask_file_name": "b.png", "objects": {"bbox": [[1, 2, 3, 4]], "kinds": ["y"]}},
        {"file_name": "b.png", "mask_file_name": "a.png", "objects": {"bbox": [], "kinds": ["x", "y"]}, "text": "hi"},
    ]
    for path in write_tree(tmp_path, {"metadata.jsonl": "\n".join(map(json.dumps, rows)), "a.png": "A", "b.png": "B"}):
        fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    found = read(lambda: fn.readers.manifest(f"memory://{tmp_path}" if remote else tmp_path, label="objects.kinds"))
    assert [as_texts(found[name]) for name in ("file_name", "mask_file_name", "text")] == [[*"AB"], [*"BA"], ["", "hi"]]
    assert (as_lists(found["objects.bbox"]), as_lists(found["objects.kinds"])) == ([[[1, 2, 3, 4]], []], [[1], [0, 1]])


def test_patterns_numbers_and_defaults(table):
    found = read(table("id,label,fold\n007,10,1\n3,9.0,2\n3,0,3\n", path={"x": "{id}.jpg"}, where={"fold": [1, 2]}))
    assert as_texts(found.pop("x")) == ["007.jpg", "3.jpg"] and found["label"][0].dtype == np.int64
    assert {name: as_lists(values) for name, values in found.items()} == {
        "label": [10, 9],
        "id": [7, 3],
        "fold": [1, 2],
    }
    assert as_texts(read(table('{"id": 7}', "a.jsonl", path={"x": "{id:03}.jpg"}, columns=[]))["x"]) == ["007.jpg"]
    assert as_lists(read(table("path,label\n3.jpg,0.5\n"))["label"]) == [0.5]
    assert as_lists(read(table("3.jpg,b\n3.jpg,a\n", header=False, path="0", label="1"))["1"]) == [1, 0]
    assert as_lists(read(table("path,label\n3.jpg,a\n", class_names=["b", "a"]))["label"]) == [1]


def test_a_bad_row_costs_one_sample_and_makes_no_class(table):
    content = "path,label,x\n3.jpg,a,1\n,a,2\n3.jpg,,3\n3.jpg,b,\n3.jpg,z,5,6\ngone.jpg,a,7\n3.jpg,b,8\n"
    with Loader(pipeline(table(content), on_error="skip", batch_size=7)) as loader, pytest.warns():
        assert next(iter(loader))["x"].tolist() == [1, 8] and loader.pipe.class_names == ["a", "b"]
        expected = ["3: the column 'path'", "4: the column 'label' has no", "5: the column 'x'", "6 has 4", "No such"]
        assert all(words in error.reason for words, error in zip(expected, loader.pipe.failures, strict=True))
    found, reasons = read_skipping(table(JSONL + '{"photo": "3.j\0\0\0\0', "a.jsonl", path="photo"))
    assert len(found["photo"]) == 3 and "line 4 is not a JSON object" in "".join(reasons.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give path=.*photo, animal"),
        ({"path": "foto"}, "no column 'foto'"),
        ({"path": "animal"}, "none of its files exists.*file_root"),
        ({"path": "photo", "label": "weight"}, "neither words nor integers"),
        ({"path": "photo", "where": {"split": "val"}}, "no row has split='val'; the values are 'test', 'train'"),
        ({"path": "photo", "where": {"split": "test", "animal": "dog"}}, "no row has all of"),
    ],
)
def test_mistakes_are_named(table, arguments, message):
    with pytest.raises(DatasetError, match=rf"a\.csv: .*{message}"):
        read(table(CSV, **arguments))


def test_where_is_no_query(table):
    with pytest.raises(GraphError, match="where must be a dict such as"):
        read(table(CSV, path="photo", where="split == 'train'"))


@pytest.mark.parametrize(("name", "path", "root"), [("a.csv", "1.jpg", "a"), ("tables/a.csv", "a/1.jpg", "")])
def test_the_folder_that_has_the_files_is_named(table, tmp_path, name, path, root):
    with pytest.raises(DatasetError, match=f"such a file with file_root='{tmp_path / root}'"):
        read(table(f"path\n{path}\n", name))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("3.jpg,Cat,train\n3.jpg,cat,train", "both 'cat' and 'Cat', which is another class"),
        ("3.jpg,cat,train\n3.jpg,cat,Train", "both 'train' and 'Train', which is left out"),
        ("3.jpg,cat.,train\n3.jpg,cat,train", "another class"),
        ("3.jpg,1,train\n" * 20 + "3.jpg,l,train", "read as text.*line 22 has 'l'"),
        ("3.jpg,1,train\nTotal,1,", "look like totals"),
    ],
)
def test_slips_of_the_hand_are_reported(table, rows, message):
    with pytest.warns(UserWarning, match=message):
        read(table(f"path,label,split\n{rows}", where={"split": "train"}))


def test_samplers_and_states_know_the_labels(table):
    content = "path,label\n" + "3.jpg,a\n" * 9 + "007.jpg,b\n"
    assert sum(read(table(content, sampler=samplers.ClassBalanced()))["label"]) == 5
    state = Loader(pipeline(table(content))).state_dict()
    with pytest.raises(StateError, match="different data set"):
        Loader(pipeline(table(content.replace(",b", ",a")))).load_state_dict(state)


@pytest.fixture
def objects(tmp_path):
    def graph(text, **arguments):
        files = {"images/train/a.jpg": "A", "images/train/deep/b.avif": "B", "labels/train/classes.txt": "cat\ndog\n"}
        write_tree(tmp_path, files | {"labels/train/a.txt": text, "train.txt": "./images/train/a.jpg"})
        return lambda: fn.readers.yolo(**{"file_root": tmp_path / "images/train"} | arguments)

    return graph


def test_yolo_class_names_in_a_named_encoding(objects, tmp_path):
    graph = objects("0 0.5 0.5 1 1", encoding="cp1251")
    (tmp_path / "labels/train/classes.txt").write_text("кошка", encoding="cp1251")
    assert pipeline(graph).class_names == ["кошка"]


def test_yolo_labels(objects, tmp_path):
    text = "\ufeff1 0.5 0.25 0.5 0.25\r\n\r\n0.0\t0.5 0.5 1 1"
    images, boxes, labels = read(graph := objects(text))
    assert (as_texts(images), as_lists(labels), pipeline(graph).class_names) == (
        ["A", "B"],
        [[1, 0], []],
        ["cat", "dog"],
    )
    assert boxes[0].tolist() == [[0.25, 0.125, 0.75, 0.375], [0, 0, 1, 1]] and boxes[1].shape == (0, 4)
    listed = objects(text, file_root=None, file_list=tmp_path / "train.txt", ltrb=False)
    assert as_lists(read(listed)[1]) == [[[0.25, 0.125, 0.5, 0.25], [0, 0, 1, 1]]]
    assert read(objects("0 0.5 0 1 0.5 0.25 0.75", polygons=True))[1][0].tolist() == [[0.25, 0, 1, 0.75]]
    write_tree(tmp_path, {"other/deep/b.txt": "7 0.5 0.5 1 1"})
    assert as_lists(read(objects(text, label_root=tmp_path / "other"))[2]) == [[], [7]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 120 80 40 40", "shares of the image"),
        ("0 0.5 0.5 nan 1", "shares of the image"),
        ("0 0.5 0.5 1", "expected a class"),
        ("0 0.5 0 1 0.5 0.25 0.75", "polygons=True"),
        ("0.5 0.5 0.5 1 1", "whole number"),
        ("cat 0.5 0.5 1 1", "'cat'"),
    ],
)
def test_a_bad_yolo_line_is_named(objects, line, message):
    with pytest.raises(SampleError, match=rf"a\.txt.*line 2 of its labels.*{message}"):
        read(objects(f"0 0.5 0.5 1 1\n{line}"))
