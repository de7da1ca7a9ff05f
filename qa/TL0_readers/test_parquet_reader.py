"""The Parquet reader, on files that pyarrow wrote."""

import datetime
import decimal
import pickle
import struct
import zlib

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import Loader, fn, samplers
from pipeflow.errors import DatasetError, GraphError, SampleError
from pipeflow_operators.readers.rows.blocks import Blocks
from pipeflow_operators.readers.tables.cells import Cells
from qa.support.conformance import assert_same, picture
from qa.support.datasets.arrays import encoded, saved
from qa.support.reading import as_lists, as_texts, counted, epoch, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401


@pytest.fixture
def table(tmp_path):
    """Writes columns, and makes the graph that reads them."""

    def graph(columns, group=2, /, **arguments):
        pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=group)
        return lambda: fn.readers.parquet(file_root=tmp_path, **arguments)

    return graph


def test_scalars_keep_their_types(table):
    numbers = {
        code: np.array([0, 1, 100]).astype(code) for code in ("?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8")
    }
    others = {
        "time": pa.array([datetime.datetime(1970, 1, 1, 0, 0, n) for n in range(3)], pa.timestamp("ms")),
        "day": [datetime.date(1970, 1, 1 + n) for n in range(3)],
        "price": [decimal.Decimal(text) for text in ("1.25", "-0.50", "3.00")],
        "coded": pa.array([5, 6, 5]).dictionary_encode(),
    }
    found = read(table(numbers | others))
    assert list(found) == [*numbers, *others]
    for name, values in numbers.items():
        assert_same(found[name], list(values))
    assert [as_lists(found[name]) for name in others] == [[0, 1000, 2000], [0, 1, 2], [1.25, -0.5, 3], [5, 6, 5]]


def test_strings_lists_and_structs(table):
    words, cubes = ["née", "", "a b"], np.arange(72, dtype=np.int16).reshape(3, 2, 3, 4)
    lists = {
        "tokens": [[1, 2, 3], [], [4]],
        "boxes": pa.array([[[1, 2], [3, 4]], [], [[5, 6]]], pa.large_list(pa.list_(pa.float32(), 2))),
        "nested": cubes.tolist(),
        "flags": [[True], [False, True], []],
    }
    objects = [[{"id": 1, "box": [1, 2]}, {"id": 2, "box": [3, 4]}], [], [{"id": 3, "box": [5, 6]}]]
    texts = {"word": words, "kind": pa.array(words).dictionary_encode(), "long": pa.array(words, pa.large_string())}
    rest = {
        "captions": [["ab", "c"], [], ["d"]],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes.swapaxes(1, 3)),
        "meta": [{"size": {"w": n}, "name": word} for n, word in enumerate(words)],
        "objects": objects,
        "map": pa.array([[(1, 2.5)], [], [(3, 4.5), (5, 6.5)]], pa.map_(pa.int8(), pa.float32())),
    }
    found = read(table(lists | texts | rest))
    for name, values in lists.items():
        assert as_lists(found[name]) == pa.array(values).to_pylist()
    assert all(as_texts(found[name]) == words for name in (*texts, "meta.name"))
    assert found["boxes"][1].shape == (0, 2)
    assert as_lists(found["captions"]) == [[[97, 98], [99, 0]], [], [[100]]]
    assert_same(found["tensor"], list(cubes))
    assert_same(found["turned"], list(cubes.swapaxes(1, 3)))
    assert as_lists(found["meta.size.w"]) == [0, 1, 2]
    assert as_lists(found["objects.box"]) == [[each["box"] for each in row] for row in objects]
    assert as_lists(found["map.value"]) == [[2.5], [], [4.5, 6.5]]
    with pytest.raises(DatasetError, match="permutation"):
        read(table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes.transpose(0, 2, 3, 1))}))


def test_choosing_columns(table):
    columns = {"a1": [1], "a12": [2], "b(": [3], "s": [{"x": 4, "y": 5}], "nothing": [None], "__index_level_0__": [0]}
    for wanted, names in [
        ("a.", ["a1"]),
        (["b(", "a.*", "a1"], ["b(", "a1", "a12"]),
        ("s", ["s.x", "s.y"]),
        ("s.y", ["s.y"]),
    ]:
        assert list(read(table(columns, columns=wanted))) == names
    with pytest.raises(DatasetError, match="no column matches 'a'; there are a1, a12"):
        read(table(columns, columns="a"))
    with pytest.raises(SampleError, match=r"'nothing'.*leave it out"):
        read(table(columns))
    with pytest.raises(DatasetError, match="fill_value names 'z'"):
        read(table(columns, columns="a1", fill_value={"z": 0}))
    assert list(read(table({"a": [1], "__index_level_0__": [0]}))) == ["a"]


NULLS = {
    "n": [2**60 + 1, None, 3, 4, 5, 6],
    "s": ["a", "b", None, "d", "e", "f"],
    "l": [[[1.0]], [[2]], [[3]], None, [[5, None]], [[6], [7, 8]]],
    "f": pa.array([[1, 2]] * 3 + [None] + [[3, 4]] * 2, pa.list_(pa.int8(), 2)),
}


def test_a_null_is_a_bad_sample_unless_it_is_filled(table):
    found, reasons = read_skipping(table(NULLS, 4))
    assert as_lists(found["n"]) == [2**60 + 1]
    assert [why.split(";")[0] for why in reasons.values()] == [
        *(f"the column '{name}' has a null" for name in "nsll"),
        "the column 'l' has uneven lists",
    ]
    found = read(table(NULLS, 4, fill_value=-1))
    assert (as_lists(found["n"]), as_texts(found["s"])[2]) == ([2**60 + 1, -1, 3, 4, 5, 6], "")
    assert as_lists(found["l"])[3:] == [[], [[5, -1]], [[6, -1], [7, 8]]]
    assert as_lists(found["f"])[2:5] == [[1, 2], [-1, -1], [3, 4]]
    _, reasons = read_skipping(table(NULLS, columns=["n", "s"], fill_value={"n": np.nan, "s": 0}))
    assert list(reasons) == ["a.parquet[1]"] and "cannot hold the fill_value nan" in reasons["a.parquet[1]"]


def nested(depth):
    return st.none() | (st.lists(nested(depth - 1), max_size=3) if depth else st.integers(0, 9))


@settings(max_examples=150)
@given(st.lists(nested(3), min_size=2, max_size=5))
def test_uneven_lists_are_padded_as_a_loop_would(rows):
    column = pa.array(rows, pa.list_(pa.list_(pa.list_(pa.int8())))).slice(1)
    values = Cells("x", -1, 1 << 20, {}).values(column)
    for n, row in enumerate(rows[1:]):
        row = [[cell or [] for cell in line or []] for line in row or []]
        widths = [len(cell) for line in row for cell in line]
        expected = np.full((len(row), max(map(len, row), default=0), max(widths, default=0)), -1, np.int8)
        for i, line in enumerate(row):
            for j, cell in enumerate(line):
                expected[i, j, : len(cell)] = [-1 if value is None else value for value in cell]
        assert_same([values[n]], [expected])


def test_petastorm_and_hugging_face_cells(table, tmp_path):
    arrays = [np.arange(6, dtype=np.float32).reshape(2, 3) + n for n in range(3)]
    uneven = [np.asfortranarray(np.arange(6 * n).reshape(2, 3 * n), ">i2") for n in (1, 0, 2)]
    pictures = [picture(4 + n, 5, seed=n) for n in range(3)]
    depths = [image[..., 0].astype(np.uint16) * 200 for image in pictures]
    columns = {
        "array": [saved(array) for array in arrays],
        "uneven": [saved(array) for array in uneven],
        "packed": [saved(array, lambda file, arr: np.savez_compressed(file, arr=arr)) for array in arrays],
        "image": [{"bytes": encoded(image), "path": None} for image in pictures],
        "depth": [encoded(image) for image in depths],
        "pickle": [pickle.dumps(n) for n in range(3)],
    }
    (tmp_path / "_common_metadata").write_bytes(b"never opened")
    found = read(table(columns, decode_images=True))
    assert_same(found["array"] + found["packed"], arrays * 2)
    assert_same(found["uneven"], [array.astype(np.int16) for array in uneven])
    assert_same(found["image"] + found["depth"], pictures + [image[..., None] for image in depths])
    assert [cell.tobytes() for cell in found["pickle"]] == columns["pickle"]
    found = read(table(columns, raw_columns="array"))
    assert [cell.tobytes() for cell in found["array"] + found["depth"]] == columns["array"] + columns["depth"]


@pytest.mark.parametrize(("channels", "colour_type"), [(3, 2), (4, 6)])
def test_16_bit_colour_keeps_its_depth(table, channels, colour_type):
    pixels = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels), np.uint16)
    header = struct.pack(">IIBBxxx", 7, 5, 16, colour_type)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    png = b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    assert_same(read(table({"x": [png]}, decode_images=True))["x"], [pixels])


def test_bad_array_cells(table):
    good = saved(np.arange(3))
    cells = [None, good, saved(np.array([{}])), good[:-1], saved(np.arange(3.0)), good]
    found, reasons = read_skipping(table({"x": cells}, 3))
    assert as_lists(found["x"]) == [[0, 1, 2]] * 2
    for why, words in zip(reasons.values(), ["null", "pickles are never loaded", "cut short", "float64"], strict=True):
        assert words in why
    with pytest.raises(DatasetError, match="pickles are never loaded; raw_columns"):
        read(table({"x": cells[2:]}))


def test_bad_files_and_row_groups(tmp_path):
    def write(name, values, **options):
        pq.write_table(pa.table({"y" if name == "3" else "x": values}), tmp_path / f"{name}.parquet", **options)
        return tmp_path / f"{name}.parquet"

    (tmp_path / "0.parquet").write_bytes(write("1", [1, 2]).read_bytes()[:-9])
    write("2", [3.5]), write("3", [4]), write("4", pa.array([], pa.int64()))
    path = write("5", [5, 6, 7], row_group_size=2, write_page_checksum=True, compression=None, write_statistics=False)
    path.write_bytes(path.read_bytes().replace((5).to_bytes(8, "little"), (9).to_bytes(8, "little"), 1))
    found, reasons = read_skipping(lambda: fn.readers.parquet(file_root=tmp_path))
    assert as_lists(found["x"]) == [1, 2, 7]
    assert list(reasons) == ["0.parquet[0]", "2.parquet[0]", "3.parquet[0]", "5.parquet[0]", "5.parquet[1]"]
    for why, words in zip(reasons.values(), ["magic", "float64", "no column 'x'", "CRC", "CRC"], strict=True):
        assert words in why
    with pytest.raises(DatasetError, match="no samples"):
        read(lambda: fn.readers.parquet(files=tmp_path / "4.parquet"))
    with pytest.raises(GraphError, match="give file_root"):
        fn.readers.parquet()


def test_partitioned_data_sets_at_urls():
    rows = {"x": [1, 2, 3, 4], "label": [-1, 10, 10, None], "city": ["a/b", "c", "c", "c"]}
    pq.write_to_dataset(pa.table(rows), "/hive/data", ["label", "city"], filesystem=fsspec.filesystem("memory"))
    found = read(lambda: fn.readers.parquet(files="memory://hive/data", fill_value=0))
    assert [as_lists(found["x"]), as_lists(found["label"])] == [rows["x"], [-1, 10, 10, 0]]
    assert as_texts(found["city"]) == rows["city"]
    assert as_lists(
        read(lambda: fn.readers.parquet(files="memory://hive/data/label=10", columns="label"))["label"]
    ) == [10, 10]


def test_row_groups_of_nine_and_one_are_shared_evenly(table):
    ranks = [read(table({"x": range(10)}, 9, shard_id=rank, num_shards=2))["x"] for rank in range(2)]
    assert list(map(as_lists, ranks)) == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]


GROUPS, ROWS = 20, 50
LARGE = {"id": np.arange(GROUPS * ROWS), "ramp": [np.arange(n % 7) + n for n in range(GROUPS * ROWS)]}


@pytest.mark.parametrize(
    ("arguments", "most"),
    [
        ({}, GROUPS),
        ({"random_shuffle": True}, GROUPS),
        ({"random_shuffle": True, "memory_bytes": 8000}, GROUPS),  # three groups fit
        ({"random_shuffle": True, "memory_bytes": 0}, GROUPS),
        ({"memory_bytes": 0, "spill_bytes": 0}, 2 * GROUPS + 3),  # with what is read ahead
        ({"sampler": samplers.BlockShuffle(ROWS, 2), "memory_bytes": 16000, "spill_bytes": 0}, 2 * GROUPS + 4),
        ({"sampler": samplers.BlockShuffle(ROWS, 8), "memory_bytes": 0}, 3 * GROUPS),
    ],
)
def test_how_often_two_epochs_decode_the_row_groups(table, monkeypatch, arguments, most):
    calls = counted(monkeypatch, pq.ParquetFile, "read_row_group")
    depth = 1 if "spill_bytes" in arguments else 2  # which group makes room depends on the order of the batches
    with Loader(pipeline(table(LARGE, ROWS, **arguments), batch_size=16, prefetch_queue_depth=depth)) as loader:
        for _ in range(2):
            indices, found = epoch(loader)
            assert as_lists(found["id"]) == indices and sorted(indices) == LARGE["id"].tolist()
            assert_same(found["ramp"], [LARGE["ramp"][index] for index in indices])
        (dataset,) = loader.pipe.program.datasets.values()
        assert dataset._blocks._bytes <= max(arguments.get("memory_bytes", 1 << 30), 8000)
    assert GROUPS <= len(calls) <= most


def test_a_worker_that_is_late_to_read_ahead_leaves_a_used_group_alone(table, monkeypatch):
    late, load = [], Blocks._load_ahead
    monkeypatch.setattr(Blocks, "_load_ahead", lambda *call: late.append(call))
    calls = counted(monkeypatch, pq.ParquetFile, "read_row_group")
    with Loader(pipeline(table(LARGE, ROWS, memory_bytes=0), batch_size=ROWS, prefetch_queue_depth=1)) as loader:
        epoch(loader)
    used, before = [call for call in late if call[1] == GROUPS // 2], len(calls)
    for call in used:
        load(*call)
    assert used and len(calls) == before


def test_a_shuffle_that_fits_nowhere_says_what_to_do(table):
    with pytest.raises(DatasetError, match=r"spill_bytes is 5,000.*BlockShuffle"):
        read(table(LARGE, ROWS, random_shuffle=True, memory_bytes=0, spill_bytes=5000))
