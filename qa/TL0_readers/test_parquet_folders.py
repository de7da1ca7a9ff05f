"""Folders of Parquet files give what `pyarrow.dataset` gives."""

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from pipeflow import SampleError, fn, samplers
from qa.support.files import jpeg, write_tree
from qa.support.reading import as_lists, as_texts, read
from qa.support.stored import cache  # noqa: F401


def write(root, files):
    for name, columns in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), root / name)
    return root


def test_which_files_are_data(tmp_path):
    data = ["y=1/a.parquet", "y=1/b.parquet.gzip", "y=2/000000_0", "y=2/deep/c_d.parquet"]
    others = ["_delta_log/0.checkpoint.parquet", "_change_data/y=1/a.parquet", "y=1/_a.parquet", "_metadata"]
    root = write(tmp_path / "run=1/_table", {name: {"x": [n]} for n, name in enumerate(data + others)})
    expected = pa.dataset.dataset(root, partitioning="hive").to_table().to_pydict()
    write_tree(root, {"LICENSE": "text", "_SUCCESS": ""})
    for job in ({"file_root": root}, {"files": root}):
        assert {k: as_lists(v) for k, v in read(lambda job=job: fn.readers.parquet(**job)).items()} == expected
    assert as_lists(read(lambda: fn.readers.parquet(files=f"{root}/**/*.parquet"))["x"]) == [0, 3]
    assert as_lists(read(lambda: fn.readers.parquet(files=[root / "_change_data", root / others[2]]))["x"]) == [5, 6]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], [None]),
        ([[1]], [[]]),
        ([1], [2.0]),
        ([1.5], pa.array([2], pa.int8())),
        ([[1.5]], [[2, 3]]),
        (pa.array([1], pa.timestamp("ms")), pa.array([2000], pa.timestamp("us"))),
    ],
    ids=str,
)
def test_a_later_file_takes_the_types_of_the_first(tmp_path, first, second):
    write(tmp_path, {"0.parquet": {"x": first}, "1.parquet": {"x": second}})
    column = pa.dataset.dataset(tmp_path).to_table()["x"]
    column = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
    expected = [-1 if value is None else value for value in column.to_pylist()]
    assert as_lists(read(lambda: fn.readers.parquet(files=tmp_path, fill_value=-1))["x"]) == expected


def test_columns_without_values(tmp_path):
    empty = {"n": [None], "s": [None], "objects": [[]], "never": [[]], "gone": [1]}
    full = {"n": [2**60 + 1], "s": ["a"], "objects": [[{"box": [1, 2]}]], "never": [[]]}
    write(tmp_path, {"0.parquet": empty, "1.parquet": full})
    found = read(lambda: fn.readers.parquet(files=tmp_path, fill_value=-1))
    assert {name: as_lists(values) for name, values in found.items()} == {
        "n": [-1, 2**60 + 1],
        "s": [[], [97]],
        "objects.box": [[], [[1, 2]]],
        "never": [[], []],
        "gone": [1, -1],
    }


def test_the_advice_for_a_cell_with_only_a_path(tmp_path):
    paths = write_tree(tmp_path, {"a.jpg": "first", "b.jpg": "second"})
    table = write(tmp_path, {"t.parquet": {"image": [{"bytes": None, "path": str(p)} for p in paths]}}) / "t.parquet"
    with pytest.raises(SampleError, match=r'Name "image.path" in columns=.*fn.io.file.read.*path="image.path"'):
        read(lambda: fn.readers.parquet(files=table))
    found = read(lambda: fn.io.file.read(fn.readers.parquet(files=table, columns="image.path")["image.path"]))
    assert as_texts(found) == ["first", "second"]
    write(tmp_path, {"t.parquet": {"image": [{"bytes": None, "path": path.name} for path in paths]}})
    for path in ("image.path", "image"):
        assert as_texts(read(lambda path=path: fn.readers.manifest(table, path=path))[path]) == ["first", "second"]


def test_what_the_datasets_library_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    import datasets

    contents = [jpeg(n) for n in range(2)]
    columns = {"image": [{"bytes": data, "path": None} for data in contents], "label": ["b", "a"], "ids": [[], []]}
    table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).class_encode_column("label")
    table.to_parquet(tmp_path / "data/train.parquet")
    found = read(lambda: fn.readers.parquet(files=tmp_path / "data"))
    assert [cell.tobytes() for cell in found["image"]] == contents
    assert (as_lists(found["label"]), as_lists(found["ids"])) == ([1, 0], [[], []])


@pytest.mark.parametrize("memory", [1 << 20, 0])
def test_a_batch_from_blocks_that_are_held_in_different_ways(tmp_path, memory):
    """Lists of a fixed size stay in their columns, and others are packed by row."""
    rows = [[n, -n] for n in range(12)] + [[n] * (n % 3) for n in range(12, 16)]
    fixed = pa.array(rows[:12], pa.list_(pa.int64(), 2))
    parts = [fixed[:4], fixed[4:8], fixed[8:], rows[12:]]
    write(tmp_path, {f"{n}.parquet": {"x": x, "n": range(4 * n, 4 * n + 4)} for n, x in enumerate(parts)})
    for sampler in (None, samplers.BlockShuffle(4, 3)):
        job = {"files": tmp_path, "sampler": sampler, "memory_bytes": memory}
        found = read(lambda job=job: fn.readers.parquet(**job), batch_size=5)
        assert sorted(found["n"]) == list(range(16)) and as_lists(found["x"]) == [rows[n] for n in found["n"]]
