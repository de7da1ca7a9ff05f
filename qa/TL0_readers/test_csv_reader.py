"""The CSV reader, on tables as people and programs save them."""

import bz2
import gzip
import lzma
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from pipeflow import Loader, fn, types
from pipeflow.errors import DatasetError, GraphError
from pipeflow_operators.readers.tables import csv
from qa.support.conformance import assert_same
from qa.support.datasets.arrays import saved
from qa.support.reading import as_lists, as_texts, counted, epoch, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401

CLEAN = "a,b,c\n1,2.5,-3\n4,0.25,6\n7,8,900\n"
VALUES = [[1, 2.5, -3], [4, 0.25, 6], [7, 8, 900]]
BODY = CLEAN.partition("\n")[2]


def zipped(file, text):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", text)


def savetxt(**options):
    return saved(VALUES, lambda file, values: np.savetxt(file, values, **options))


WITH_NAMES = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "Excel's sep": "sep=|\n" + CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n \n"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "a title": "Mesures d'été, 2024\n\n".encode("cp1252") + CLEAN.encode(),
    "a padded title": "Results,,\n,,\n" + CLEAN,
    "comments": "# made by a, b, c\n# version 2\n" + CLEAN,
    "an index": ",a,b,c\n" + "".join(f"{n},{line}\n" for n, line in enumerate(BODY.split())),
    "R's row names": '"a" "b" "c"\n'
    + "".join(f'"{n}" {row.replace(",", " ")}\n' for n, row in enumerate(BODY.split())),
    "savetxt": savetxt(header="a b c"),
    "pyarrow": saved(pa.table(list(zip(*VALUES, strict=True)), list("abc")), lambda f, t: pa.csv.write_csv(t, f)),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of UTF-16": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": saved(CLEAN, zipped),
}
WITHOUT_NAMES = {
    "no header": BODY,
    "a title alone": "My data\n" + BODY,
    "savetxt": savetxt(delimiter=","),
    "aligned": savetxt(fmt="%8.2f"),
    "decimal commas": BODY.replace(",", ";").replace(".", ","),
    "DLIO's": ",0,1,2\n" + "".join(f"{n},{line}\n" for n, line in enumerate(BODY.split())),
}


@pytest.fixture
def table(tmp_path):
    """Writes files, and makes the graph that reads them."""

    def graph(*contents, **arguments):
        for n, content in enumerate(contents):
            (tmp_path / f"{n}.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return lambda: fn.readers.csv(file_root=tmp_path, **arguments)

    return graph


@pytest.mark.parametrize("way", WITH_NAMES)
def test_a_table_with_names_however_it_was_saved(table, way):
    assert_same(read(table(WITH_NAMES[way])), list(np.float32(VALUES)))
    assert as_lists(read(table(WITH_NAMES[way], columns={"x": ["c", "a"]}))["x"]) == [[-3, 1], [6, 4], [900, 7]]


@pytest.mark.parametrize("way", WITHOUT_NAMES)
def test_a_table_without_names_however_it_was_saved(table, way):
    assert as_lists(read(table(WITHOUT_NAMES[way]))) == VALUES
    assert as_lists(read(table(WITHOUT_NAMES[way], columns="1"))["1"]) == [2.5, 0.25, 8]


def test_one_column_and_one_row(table):
    for content, expected in [
        ("x\n1\n2\n", [[1], [2]]),
        ("1\n2\n", [[1], [2]]),
        ("4,5", [[4, 5]]),
        ("x,y\n4,5", [[4, 5]]),
    ]:
        assert as_lists(read(table(content))) == expected


def test_named_columns_take_their_types_from_their_values(table):
    content = 'id,name,w,ok\n9007199254740993,"Doe, ""J""\nJr",1.5,TRUE\n+2,é,NaN,false\n9223372036854775807,,1e3,1\n'
    found = read(table(content, columns=".*", dtype={"ok": types.BOOL}))
    assert_same(found["id"], list(np.int64([9007199254740993, 2, 9223372036854775807])))
    assert_same(found["w"], list(np.float32([1.5, np.nan, 1000])))
    assert_same(found["ok"], list(np.array([True, False, True])))
    assert as_texts(found["name"]) == ['Doe, "J"\nJr', "é", ""]
    with pytest.raises(GraphError, match="'name' holds text"):
        read(table(content))


def test_a_bad_row_costs_one_sample_and_names_its_line(table):
    content = 'a,b\n1,2\n\n3\n4,5,6\n7,x\n8,\n9,256\n10,1.5\n11,"1,234"\n12,13.0\n14,15\n16,17\n18,19\n'
    for text in (content, content.replace('"1,234"', "NA")):
        found, reasons = read_skipping(table(text, dtype=types.UINT8))
        assert as_lists(found) == [[1, 2], [12, 13], [14, 15], [16, 17], [18, 19]]
        assert [why.split(";")[0] for why in reasons.values()][:6] == [
            "line 4 has 1 fields, but the table has 2",
            "line 5 has 3 fields, but the table has 2",
            "line 6, column 'b': 'x' is not a number",
            "line 7, column 'b': the value is missing",
            "line 8, column 'b': '256' is not a value of uint8",
            "line 9, column 'b': '1.5' is not a value of uint8",
        ]
    assert as_lists(read(table("a,b\n1,\nNA,2\n", fill_value=-1))) == [[1, -1], [-1, 2]]


def test_what_is_ambiguous_is_not_guessed(table):
    for content in ("0,1,2\n" + BODY, "1,x,3\n" + BODY):
        with pytest.raises(DatasetError, match=r"line 1 may be a header or data.*header=True"):
            read(table(content))
        assert as_lists(read(table(content, header=True))) == VALUES
    assert as_lists(read(table("0,1,2\n" + BODY, header=False, index_column=True)))[:2] == [[1, 2], [2.5, -3]]
    found, reasons = read_skipping(table("a;b\n1,234;1\n5;2\n"))
    assert as_lists(found) == [[5, 2]] and "decimal=" in reasons["0.csv[0]"]
    assert as_lists(read(table("a;b\n1,250;1\n", decimal=","))) == [[1.25, 1]]
    assert as_lists(read(table("1:2:3\n" + CLEAN.replace(",", ":"), delimiter=":", skip_lines=1))) == VALUES


def test_files_may_differ_in_form_but_not_in_columns(table):
    others = ["c;a;b\n3;1;2\n", "", "a,b\n1,2\n", "a,b,d\n1,2,3\n", 'a,b,c\n1,2,3\n"4,5,6\n', WITH_NAMES["gzip"][:-12]]
    found, reasons = read_skipping(table(CLEAN, *others, b"\x89PNG\0\1"))
    assert as_lists(found) == [*VALUES, [1, 2, 3], [1, 2, 3]]
    expected = ["has 2 columns", "no column 'c'", "line 3 has a stray quot", "cannot be unpacked", "not text"]
    for why, words in zip(reasons.values(), expected, strict=True):
        assert words in why


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_shuffled_epoch_parses_each_block_once(monkeypatch, tmp_path, compress):
    monkeypatch.setattr(csv, "BLOCK_BYTES", 500)
    content = ("Title\r\nid,note\r\n" + "".join(f'{n},"row\r\n{n}"\r\n' for n in range(400))).encode()
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a.csv", compress(content))
    calls = counted(monkeypatch, csv.CsvReader, "decode")
    arguments = {"files": f"memory://{tmp_path}/a.csv", "columns": ".*", "random_shuffle": True, "memory_bytes": 0}
    with Loader(pipeline(lambda: fn.readers.csv(**arguments), batch_size=16)) as loader:
        indices, found = epoch(loader)
    assert sorted(indices) == list(range(400)) and as_lists(found["id"]) == indices
    assert as_texts(found["note"]) == [f"row\n{n}" for n in indices]
    assert 10 < len(calls) <= len(content) // 500 + 1


def test_files_of_different_widths(tmp_path):
    (tmp_path / "a.csv").write_text(",0,1\n0,1,2\n1,3,4\n")
    (tmp_path / "b.csv").write_text(",0,1,2\n0,5,6,7\n")
    assert as_lists(read(lambda: fn.readers.csv(file_root=tmp_path, ragged=True))) == [[1, 2], [3, 4], [5, 6, 7]]
