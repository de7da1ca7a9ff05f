"""Text files in other encodings than UTF-8 are read correctly, or there is a warning."""

import gzip
import json
import os

import pytest

from pipeflow import fn
from pipeflow.errors import DatasetError, GraphError
from pipeflow_operators.readers import encodings
from qa.support.reading import as_lists, as_texts, read
from qa.support.stored import cache  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:.*encoding=")

CAT = "кошка"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "±±§§,1", "€é,½¾", "# coding: cp1252\né", "a 1\n" * 999 + "\x1b°"], ids=len)
def test_short_and_odd_texts(text, encoding):
    assert encodings.decode(text.encode(encoding), None) == (text, encoding == "cp1252")


def table(path, content, **arguments):
    path.write_bytes(content)
    return read(lambda: fn.readers.csv(files=path, columns=".*", **arguments))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-be", "utf-32", "utf-8-sig"])
def test_a_table_in_a_named_encoding(tmp_path, encoding, pack):
    found = table(tmp_path / "a.csv", pack(f"имя,n\n{CAT},1\n".encode(encoding)), encoding=encoding)
    assert as_texts(found["имя"]) == [CAT]


def test_a_table_in_a_guessed_or_a_wrong_encoding(tmp_path):
    content = "name,n\ncafé,1\n".encode("cp1252")
    with pytest.warns(UserWarning, match=r"a\.csv .*encoding="):
        assert as_texts(table(tmp_path / "a.csv", content)["name"]) == ["café"]
    with pytest.raises(DatasetError, match="is encoding= right"):
        table(tmp_path / "a.csv", content, encoding="utf-8")
    with pytest.raises(GraphError, match="must name a text encoding"):
        table(tmp_path / "a.csv", content, encoding="klingon")


@pytest.mark.parametrize("gap", [",", " ; ", " \t  ", "§"])
@pytest.mark.parametrize("end", ["", "\n\n"])
def test_a_table_with_enough_rows_for_arrow(tmp_path, gap, end):
    long = "x" * 140_000
    rows = [("name", "a", "b"), (long, 0, 0), *((f"é{n}", n, -n) for n in range(1, 99))]
    content = "\n".join(gap.join(map(str, row)) + end for row in rows).encode()
    found = table(tmp_path / "a.csv", content, delimiter=gap.strip() or " ")
    assert list(zip(as_texts(found["name"]), as_lists(found["a"]), as_lists(found["b"]), strict=True)) == rows[1:]


@pytest.mark.parametrize("kind", ["file", "coco"])
def test_names_in_a_code_page(tmp_path, kind):
    (tmp_path / f"{CAT}.jpg").write_text("cat")
    (tmp_path / "a.jpg").write_text("a")
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": f"{CAT}.jpg"}]
    text = f"a.jpg 0\n{CAT}.jpg 1" if kind == "file" else json.dumps({"images": images}, ensure_ascii=False)
    (path := tmp_path / "list").write_bytes(text.encode("cp1251"))
    reader, source = getattr(fn.readers, kind), {"file_list" if kind == "file" else "annotations_file": path}
    for _ in range(2):  # the second time, the index is cached
        with pytest.warns(UserWarning, match="encoding="), pytest.raises(Exception, match="êîøêà"):
            read(lambda: reader(**source))
        assert as_texts(read(lambda: reader(**source, encoding="cp1251"))[0]) == ["a", "cat"]


def test_names_that_are_not_text(tmp_path):
    names = [b"\xff\x81.jpg", "сон.jpg".encode(), b"caf\xe9.jpg"]
    for n, name in enumerate(names):
        (tmp_path / os.fsdecode(name)).write_text(str(n))
    (path := tmp_path / "list").write_bytes(b"".join(name + b" 0\n" for name in names))
    with pytest.warns(UserWarning, match="encoding="):
        assert as_texts(read(lambda: fn.readers.file(file_list=path))[0]) == ["0", "1", "2"]
    assert as_texts(read(lambda: fn.readers.file(file_list=path, encoding="utf-8"))[0]) == ["0", "1", "2"]
