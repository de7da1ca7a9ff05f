"""Valid files that are saved in less usual ways."""

import bz2
import re
import subprocess
import warnings
from datetime import date, datetime, time
from decimal import Decimal

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeflow import fn
from pipeflow.errors import DatasetError, DataWarning
from qa.support.files import write_tree
from qa.support.reading import as_lists, as_texts, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401


@pytest.mark.parametrize("level", [1, 5, 9])
def test_a_table_in_bzip2_of_any_level(tmp_path, level):
    (path := tmp_path / "a.csv.bz2").write_bytes(bz2.compress(b"1,2\n3,4\n", level))
    assert as_lists(read(lambda: fn.readers.csv(files=path))) == [[1, 2], [3, 4]]


@pytest.fixture
def linked(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["y"] = np.arange(6, 12).reshape(3, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a/x"] = np.arange(6).reshape(3, 2)
        file["b/hard"], file["b/soft"], file["group"] = file["a/x"], h5py.SoftLink("/a/x"), h5py.SoftLink("/a")
        file["b/external"], file["b/broken"] = h5py.ExternalLink("other.h5", "y"), h5py.SoftLink("/nothing")
    return tmp_path / "a.h5"


@pytest.mark.parametrize("key", ["b/hard", "b/soft", "b/external", "group/x"])
def test_an_hdf5_data_set_is_read_by_the_name_of_a_link(linked, key):
    with h5py.File(linked) as file:
        expected = file[key][...].tolist()
    assert as_lists(read(lambda: fn.readers.hdf5(files=linked, keys=key, sample_axis=0))[key]) == expected


def test_links_in_groups_are_not_read_unasked(linked):
    assert list(read(lambda: fn.readers.hdf5(files=linked))) == ["a/x"]


@pytest.mark.parametrize("key", ["b/broken", "group", "a/x/.*", ""])
def test_a_name_that_leads_to_no_data_set_is_refused(linked, key):
    with pytest.raises(DatasetError, match="no array matches"):
        read(lambda: fn.readers.hdf5(files=linked, keys=key))


@pytest.mark.parametrize(
    ("kind", "fill", "padding"), [("uint8", -1, 0), ("int64", np.nan, 0), ("uint8", 255, 255), ("float32", -1, -1)]
)
def test_padding_that_is_not_the_fill_value_is_reported(tmp_path, kind, fill, padding):
    numbers = pa.array([[[1, 2], [3]]], pa.list_(pa.list_(pa.type_for_alias(kind))))
    pq.write_table(pa.table({"x": numbers, "words": [["ab", "c"]]}), path := tmp_path / "a.parquet")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert as_lists(read(lambda: fn.readers.parquet(files=path, fill_value=fill))["x"]) == [[[1, 2], [3, padding]]]
    reported = {str(each.message).partition(",")[0] for each in caught if each.category is DataWarning}
    assert reported == (set() if padding == fill else {"the column 'x' is padded with 0"})


def two_files(folder, first, second):
    for n, values in enumerate((first, second)):
        pq.write_table(pa.table({"x": values}), folder / f"{n}.parquet")
    name = "x.a" if "struct" in str(pa.array(first).type) else "x"
    return read_skipping(lambda: fn.readers.parquet(files=folder, columns=name, fill_value=-1))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([True], [5]),
        ([[True]], [[0, 5]]),
        ([{"a": True}], [{"a": 0.5}]),
        (np.float32([1]), [0.1]),
        (np.float32([1]), [1e300]),
        (np.float32([1]), [2**24 + 1]),
        (np.float16([1]), [2049]),
        ([1], ["007"]),
        ([date(2020, 1, 1)], [datetime(2020, 1, 1, 3)]),
        ([time(1)], [datetime(2020, 1, 1, 3)]),
        (pa.array([1], pa.timestamp("ms")), pa.array([2001], pa.timestamp("us"))),
    ],
    ids=range(11),
)
def test_a_later_file_is_refused_if_the_first_type_would_change_its_values(tmp_path, first, second):
    _, reasons = two_files(tmp_path, first, second)
    assert list(reasons) == ["1.parquet[0]"]
    assert re.search(r"the column 'x.*first in files=", reasons["1.parquet[0]"])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([True], [0, 1], [False, True]),
        (np.float32([1]), [0.5, np.nan, None, np.inf], [0.5, np.nan, -1, np.inf]),
        ([1], ["7"], [7]),
        ([date(2020, 1, 1)], [datetime(1970, 1, 3)], [2]),
        ([Decimal("1.25")], [1.234], [1.234]),
        ([[{"a": 1}]], [[]], [[]]),
        ([{"a": 1, "b": 1}], [{"a": 2.0, "b": "left out"}], [2]),
    ],
    ids=range(7),
)
def test_a_later_file_of_another_type_keeps_its_values(tmp_path, first, second, expected):
    found, reasons = two_files(tmp_path, first, second)
    assert not reasons
    np.testing.assert_equal(as_lists(found.get("x") or found["x.a"])[1:], expected)


@pytest.mark.parametrize("reader", [lambda path: fn.readers.parquet(files=path), fn.readers.manifest], ids=range(2))
@pytest.mark.parametrize(
    "columns",
    [
        [("a", {"b": 1, "c": 3}), ("a.b", 2)],
        [("a.b", 1), ("a.c", 3), ("a", {"b": 2})],
        [("a.b", 1), ("a.b", 2), ("a.c", 3)],
    ],
    ids=range(3),
)
def test_columns_of_one_name_are_reported(tmp_path, reader, columns):
    names, values = zip(("file", "a.parquet"), *columns, strict=True)
    pq.write_table(pa.table([[value] for value in values], names), path := tmp_path / "a.parquet")
    with pytest.warns(DataWarning, match="named 'a.b', and only the last is read"):
        found = read(lambda: reader(path))
    assert as_lists(found["a.b"] + found["a.c"]) == [2, 3]


@pytest.mark.parametrize("neighbour", ["1", "NA"])  # a missing value has the whole block parsed another way
@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("0x10", np.int64, [16]),
        ("0XFF", np.uint8, [255]),
        ("0xff", np.int8, []),
        ("0x10", np.float32, []),
        ("-nan(ind)", np.float32, [np.nan]),
        ("1.00000005960464477539063", np.float32, [1 + 2**-23]),  # just above 1 + 2**-24, which is half way
    ],
)
def test_a_number_in_csv_does_not_depend_on_its_neighbours(tmp_path, neighbour, text, dtype, expected):
    (path := tmp_path / "a.csv").write_text(f"x\n1\n{neighbour}\n{text}\n")
    found, _ = read_skipping(lambda: fn.readers.csv(files=path, columns="x", dtype=dtype, fill_value=1))
    np.testing.assert_equal(as_lists(found["x"]), [1, 1, *expected])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("blocks", "size"), [(126, 1), (126, 600_000), (63, 1), (250, 260_000)])
def test_a_tar_with_an_unusual_blocking_factor(tmp_path, blocks, size):
    (tmp_path / "a.bin").write_bytes(b"x" * size)
    subprocess.run(["tar", "-b", str(blocks), "-cf", "a.tar", "a.bin"], cwd=tmp_path, check=True)
    assert as_texts(read(lambda: fn.readers.webdataset(paths=tmp_path / "a.tar", ext="bin"))) == ["x" * size]


@pytest.fixture
def listed(tmp_path):
    write_tree(tmp_path, {"16777216": b"even", "16777217": b"odd"})
    rows = "file,label,id,score,score.1\n16777216,16777217,16777216.0,0.1,7\n16777217,16777216,16777217.0,0.2,8\n"
    (path := tmp_path / "a.csv").write_text(rows)
    return lambda **options: read(lambda: fn.readers.manifest(path, **options))


def test_a_manifest_whose_labels_are_files(listed):
    assert as_texts(listed(path=["file", "label"])["label"]) == ["odd", "even"]
    with pytest.raises(DatasetError, match="both path= and label="):
        listed(path=["file", "label"], label="label")


def test_a_manifest_column_whose_name_begins_that_of_another(listed):
    found = listed(columns="score")
    assert list(found) == ["file", "score"] and as_lists(found["score"]) == np.float32([0.1, 0.2]).tolist()


def test_a_manifest_chooses_and_labels_by_numbers_as_they_are_written(listed):
    found = listed(label="id", where={"score": 0.2})
    assert as_texts(found["file"]) == ["odd"] and as_lists(found["id"]) == [16777217]


@pytest.mark.parametrize(
    ("reader", "argument"), [("sequence", "file_root"), ("video", "file_root"), ("video", "file_list")]
)
def test_further_paths_are_not_dropped_in_silence(reader, argument):
    with pytest.warns(DataWarning, match=f"{argument} takes one path, so only a is read"):
        pipeline(lambda: getattr(fn.readers, reader)(sequence_length=2, **{argument: ["a", "b"]}))
