import io
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import DatasetError, GraphError, Loader, SampleError, fn, types
from pipeflow_operators.readers.records.spans import Spans
from pipeflow_operators.readers.records.tar import members
from qa.support.files import write_tree
from qa.support.records import tar
from qa.support.stored import blobs, pipeline, read, read_bytes, salvage, samples_of

webdataset = fn.readers.webdataset


@pytest.fixture
def archive(tmp_path):
    return lambda content, **form: write_tree(tmp_path, {"a.tar": tar(content, **form)})[0]


def listed(content):
    return [(m.name, content[m.start : m.start + m.size]) for m in members(io.BytesIO(content), len(content))]


parts = st.text("ab .=\né猫", min_size=1, max_size=60)
names = st.lists(parts, min_size=1, max_size=5).map("/".join)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(names, st.sampled_from([0, 1, 511, 512, 513]).map(lambda size: b"x" * size)), max_size=4),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]),
)
def test_members_are_those_that_tarfile_wrote(files, form):
    if form == tarfile.USTAR_FORMAT:  # it has room for 155 bytes of folder and 100 of name
        files = [("folder" * 20 + "/" + name.replace("/", "")[:30], content) for name, content in files]
    assert listed(tar(files, form)) == files
    assert not files or listed(tar(files, form) * 2) == files * 2  # empty ones, joined, are a file of zeros


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_of_more_than_8_gigabytes(tmp_path, form):
    info = tarfile.TarInfo("huge.bin")
    info.size = 9 << 30
    with open(tmp_path / "a.tar", "w+b") as file:
        file.seek(file.write(info.tobuf(form)) + info.size)
        size = file.tell() + file.write(tar({"next.txt": b"after"}))
        assert [(m.name, m.size) for m in members(file, size)] == [("huge.bin", 9 << 30), ("next.txt", 5)]
    assert read_bytes(webdataset, paths=tmp_path / "a.tar", ext="txt") == [(b"",), (b"after",)]


def test_no_damaged_header_goes_unnoticed_or_spreads(archive):
    files = {f"{'long' * 30}{n}.{ext}": f"{n}{ext}".encode() for n in range(3) for ext in ("jpg", "cls")}
    path = archive(files, form=tarfile.PAX_FORMAT)
    content = path.read_bytes()
    for block in (8, 10, 12, 14):  # the middle sample's extended and plain headers
        for damage in (b"?" * 512, bytes(512)):
            path.write_bytes(content[: block * 512] + damage + content[block * 512 + 512 :])
            good, failures = salvage(webdataset, paths=path, ext=["jpg", "cls"])
            assert good == [b"0jpg", b"2jpg"] and len(failures) == 1, (block, damage[0])


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_what_the_tar_program_writes(tmp_path, form):
    key = "deep/" * 30 + "é"
    files = {"b.cls": "2", f"{key}.jpg": "long", "a.jpg": "A", "b.jpg": "B", "a.cls": "1", f"{key}.cls": "3"}
    write_tree(tmp_path / "in", files | {"._a.jpg": "junk", "README": "junk", "c.jpg": "C"})
    os.link(tmp_path / "in" / f"{key}.cls", tmp_path / "in/c.cls")
    command = ["tar", f"--format={form}", "-czf", tmp_path / "a.tgz", "-C", tmp_path / "in"]
    subprocess.run([*command, *files, "._a.jpg", "README", "c.jpg", "c.cls"], check=True)
    found = read_bytes(webdataset, paths=tmp_path / "a.tgz", ext=["jpg", "cls"])
    assert found == [(b"B", b"2"), (b"long", b"3"), (b"A", b"1"), (b"C", b"3")]


def test_a_sparse_member_fails_its_sample(tmp_path):
    write_tree(tmp_path, {"a.bin": "whole", "b.bin": "holed"})
    os.truncate(tmp_path / "b.bin", 1 << 20)
    subprocess.run(["tar", "--sparse", "-cf", "a.tar", "a.bin", "b.bin"], cwd=tmp_path, check=True)
    if not tarfile.open(tmp_path / "a.tar").getmember("b.bin").issparse():  # noqa: SIM115
        pytest.skip("this file system has no holes")
    good, (failure,) = salvage(webdataset, paths=tmp_path / "a.tar", ext="bin")
    assert good == [b"whole"] and ":b.bin" in failure and "sparse" in failure


def test_missing_components(archive):
    path = archive({"a.jpg": b"A", "a.cls": b"1", "b.jpg": b"B", "c.cls": b"3", "d.txt": b"?"})
    reading = {"paths": path, "ext": ["jpg", "cls"]}
    assert read_bytes(webdataset, **reading) == [(b"A", b"1"), (b"B", b""), (b"", b"3"), (b"", b"")]
    assert read_bytes(webdataset, **reading, missing_component_behavior="SKIP") == [(b"A", b"1")]
    with pytest.raises(SampleError, match=r"a\.tar:2560:b\.jpg.*no cls component"):
        read(webdataset, **reading, missing_component_behavior="error")
    with pytest.raises(DatasetError, match=r"no sample has any of jpeg\. .*a\.tar has cls, jpg, txt"):
        read(webdataset, paths=path, ext="jpeg")
    with pytest.warns(match=r"no sample has any of jpeg\. "):
        assert read_bytes(webdataset, paths=path, ext=["cls", "jpeg"])[0] == (b"1", b"")


def test_extensions(archive):
    path = archive([("v1.0/a.left.PNG", b"A"), ("v1.0/a.jpg", b"B"), ("b.jpg", b"C"), ("b.jpg", b"again")])
    assert read_bytes(webdataset, paths=path, ext="jpg;left.png") == [(b"B",), (b"C",), (b"again",)]
    found = read_bytes(webdataset, paths=path, ext=["JPG;left.png", "jpg"], case_sensitive_extensions=False)
    assert found[:2] == [(b"A", b"B"), (b"C", b"C")]


def test_dtypes(archive):
    path = archive({"a.t": b"odd", "a.f": np.float32([1, 2]).tobytes(), "b.t": b"x", "b.f": b"12345"})
    reading = {"paths": path, "ext": ["f", "t"], "dtypes": [types.FLOAT, types.UINT8]}
    good, (failure,) = salvage(webdataset, **reading)
    assert good == [np.float32([1, 2]).tobytes()] and "[5, 1] bytes do not divide" in failure
    ((floats, text),) = read(webdataset, **reading, num_shards=2)
    assert (floats.dtype, floats.tolist(), text.tobytes()) == (np.float32, [1, 2], b"odd")


def test_a_large_component_between_the_wanted_ones_is_not_read(archive):
    path = archive({"a.cls": b"1", "a.mp4": bytes(100_000), "a.txt": b"caption"})
    assert read_bytes(webdataset, paths=path, ext=["txt", "cls"], max_file_bytes=1000) == [(b"caption", b"1")]


def test_an_archive_cut_between_a_samples_members(archive):
    path = archive({"a.jpg": b"A", "a.cls": b"1", "b.jpg": b"B", "b.cls": b"2"})
    os.truncate(path, 8 * 512)  # only the closing blocks are gone, as when a writer is never closed
    with pytest.warns(match=r"a\.tar has no end marker.*samples may be missing"):
        assert salvage(webdataset, paths=path, ext=["jpg", "cls"]) == ([b"A", b"B"], [])
    os.truncate(path, 6 * 512)
    with pytest.warns(match="no end marker"):
        good, (failure,) = salvage(webdataset, paths=path, ext=["jpg", "cls"])
    assert good == [b"A"] and ":b.jpg" in failure and "cut short" in failure


@given(st.lists(st.tuples(*[st.integers(0, 2**60) | st.sampled_from([0, 512, 1024])] * 4), min_size=1, max_size=5))
def test_spans_give_back_any_starts_and_sizes(rows):
    starts, sizes = np.array(rows).reshape(-1, 2, 2).transpose(1, 0, 2)
    backwards = np.arange(len(rows))[::-1]
    np.testing.assert_array_equal(Spans(starts, sizes)[backwards], (starts[::-1], sizes[::-1]))


def test_index_files(archive, tmp_path):
    path = archive({"a b.jpg": b"AA", "a b.cls": b"1", "c.jpg": b"C"})

    def with_index(text):
        return {"paths": path, "ext": ["jpg", "cls"], "index_paths": write_tree(tmp_path, {"a.idx": text})}

    named = "v1.2 2\njpg 512 2 a b.jpg cls 1536 1 a b.cls\njpg 2560 1 c.jpg\n"
    for text in (named, "\ufeffv1.1 2\r\njpg 512 2 cls 1536 1\r\n\r\njpg 2560 1"):
        assert read_bytes(webdataset, **with_index(text)) == [(b"AA", b"1"), (b"C", b"")]
    with Loader(pipeline(webdataset, **with_index(named))) as loader:
        samples_of(loader)
        assert loader.info.sources[0] == f"{path}:512:a b.jpg"
    assert "cut short" in salvage(webdataset, **with_index(named.replace("2560 1", f"2560 {2**50}")))[1][0]
    broken = {"0 512\n": "not an index", "v1.2 3\n": "promises 3 samples but lists 0", "v1.1 1\njpg 5 x": "line 2"}
    for text, message in broken.items():
        with pytest.raises(DatasetError, match=message):
            read(webdataset, **with_index(text))


@pytest.mark.filterwarnings("ignore:.*does not fit its index file")
@pytest.mark.parametrize("version", ["v1.1", "v1.2"])
def test_real_index_files(data, tmp_path, version):
    """Their archive is not to be had, so one of the same size stands in."""
    index = data / f"records/webdataset/index_samples/{version}.idx"
    rows = [line.split() for line in index.read_text().splitlines()[1:]]
    ranges = [tuple(map(int, row[row.index("jpg") + 1 :][:2])) for row in rows]
    (content,) = blobs(1, sum(ranges[-1]) + 4096)
    found = read_bytes(webdataset, paths=write_tree(tmp_path, {"a.tar": content}), ext="jpg", index_paths=index)
    assert len(found) == 47 and found == [(content[start : start + size],) for start, size in ranges]


@pytest.mark.parametrize(
    ("name", "ext"), [("train-0.tar", ["jpg", "cls"]), ("sample.tgz", ["png", "cls"]), ("compressed.tar", ["txt.gz"])]
)
def test_real_archives_read_as_tarfile_reads_them(data, name, ext):
    path = data / "records/webdataset" / name
    with tarfile.open(path) as file:
        columns = [[file.extractfile(m).read() for m in file if m.name.endswith(f".{each}")] for each in ext]
    assert columns[0] and read_bytes(webdataset, paths=path, ext=ext) == list(zip(*columns, strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ext": []}, "ext must be"),
        ({"dtypes": [types.UINT8] * 2}, "2 dtypes"),
        ({"missing_component_behavior": "x"}, "skip"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(GraphError, match=message):
        pipeline(webdataset, **{"paths": "a.tar", "ext": "jpg"} | arguments)
