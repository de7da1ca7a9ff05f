"""Damage to tables and arrays is reported, and costs as few samples as it can."""

import os
import warnings

import h5py
import numpy as np
import pytest

from pipeflow import Loader, fn
from pipeflow_operators.readers.tables import csv
from qa.support.files import write_tree
from qa.support.reading import as_lists, as_texts, counted, epoch, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401

NOISE = np.random.default_rng(0).integers(1, 60, (60, 40, 28), np.uint8)


def zeroed(path, start, end=None):
    data = bytearray(path.read_bytes())
    data[start:end] = bytes(len(data[start:end]))
    path.write_bytes(data)


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize(
    ("start", "end"), [(404, None), (407, None), (410, None), (802, None), (200, 300), (100, 101), (4, 6), (4, 30)]
)
def test_zeros_in_csv_cost_the_rows_that_they_touch(tmp_path, quote, start, end):
    rows = [f"{n:03},{n:03}\n" if not quote else f'"{n:02}",{n:02}\n' for n in range(100)]  # of 8 bytes
    (path,) = write_tree(tmp_path, {"a.csv": "a,b\n" + "".join(rows)})
    zeroed(path, start, end)
    found, reasons = read_skipping(lambda: fn.readers.csv(files=path))
    whole = [n for n in range(100) if 4 + 8 * (n + 1) <= start or (end and 4 + 8 * n > end)]
    assert as_lists(found) == [[n, n] for n in whole]
    (reason,) = reasons.values()
    assert "zero bytes" in reason or (quote and "stray quotation mark" in reason)


def test_a_stray_quotation_mark_costs_its_row(tmp_path):
    (path,) = write_tree(tmp_path, {"a.csv": 'n,s\n1,a\n2,"b\nb"\n3,"c\n4,"d"\n5,"e\n6,f\n'})
    found, reasons = read_skipping(lambda: fn.readers.csv(files=path, columns=".*"))
    assert as_texts(found["s"]) == ["a", "b\nb", "d", "f"]
    assert list(reasons.values()) == [f"line {n} has a stray quotation mark" for n in (5, 7)]


@pytest.mark.parametrize("footer", ["Total,6", "TOTAL:,6", '"Grand total",6\n,\n'])
def test_a_total_row_is_reported_and_can_be_left_out(tmp_path, monkeypatch, footer):
    monkeypatch.setattr(csv, "BLOCK_BYTES", 7)
    (path,) = write_tree(tmp_path, {"a.csv": f"name,n\na,1\nb,2\nc,3\n{footer}"})

    def numbers(**arguments):
        return as_lists(read(lambda: fn.readers.csv(files=path, columns="n", **arguments))["n"])

    with pytest.warns(UserWarning, match=r"^1 line.*line 5 of .*a\.csv.*skip_footer=1"):
        assert numbers() == [1, 2, 3, 6]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert [numbers(skip_footer=n) for n in range(4)] == [[1, 2, 3, 6], [1, 2, 3], [1, 2], [1]]


@pytest.mark.parametrize("header", [False, None])
def test_a_first_row_that_is_taken_for_a_title_is_reported(tmp_path, header):
    doubtful, titled = write_tree(tmp_path, {"a.csv": "cat,,,\ndog,1,2,3\n", "b.csv": "Results,,,\n0,1,5,3\n"})
    job = {"header": header, "fill_value": -1, "columns": "1"}
    with pytest.warns(UserWarning, match=r"line 1 of .*a\.csv.*skip_lines=0"):
        assert as_lists(read(lambda: fn.readers.csv(files=doubtful, **job))["1"]) == [1]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert as_lists(read(lambda: fn.readers.csv(files=titled, **job))["1"]) == [1]
        job |= {"skip_lines": 0, "header": False}
        assert as_lists(read(lambda: fn.readers.csv(files=doubtful, **job))["1"]) == [-1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (1, 40, 28), "compression": "gzip"},
        {"chunks": (7, 20, 28), "compression": "gzip", "shuffle": True},
        {"chunks": (4, 40, 28), "fletcher32": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("damage", ["chunks", "tail"])
def test_bad_hdf5_chunks_cost_what_h5py_loses(tmp_path, options, damage):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("x", data=np.tile(NOISE, (2, 1, 1)), **options)
        chunks = [data.id.get_chunk_info(n).byte_offset for n in (0, 5, data.id.get_num_chunks() - 1)]
    for start in chunks if damage == "chunks" else [path.stat().st_size * 3 // 4]:
        zeroed(path, start + 20, start + 40 if damage == "chunks" else None)
    expected = []
    with h5py.File(path) as file:
        for n in range(120):
            try:
                expected.append(file["x"][n].tolist())
            except OSError:
                continue
    graph = lambda: fn.readers.hdf5(files=path, sample_axis=0)["x"]  # noqa: E731
    found, reasons = read_skipping(graph, batch_size=120, error_budget=120)
    assert 60 < len(expected) < 120 and as_lists(found) == expected and len(reasons) == 120 - len(expected)


def write_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=array, **options)


@pytest.mark.parametrize(
    ("name", "write", "axis"),
    [
        ("a.npy", np.save, 0),
        ("a.npy", np.save, -1),
        ("a.npy", np.save, None),
        ("a.npy", lambda path, array: np.save(path, np.tile(array, (9, 1, 2))), None),
        ("a.h5", write_hdf5, 0),
        ("a.h5", lambda path, array: write_hdf5(path, array, chunks=(2, 40, 28)), 0),
    ],
)
def test_arrays_without_checksums_that_end_in_zeros(tmp_path, name, write, axis):
    write(path := tmp_path / name, NOISE)
    reader = fn.readers.numpy if name == "a.npy" else fn.readers.hdf5
    with warnings.catch_warnings(action="error", category=UserWarning):
        read(lambda: reader(files=path, sample_axis=axis))
    zeroed(path, 1 << 15)
    with pytest.warns(UserWarning, match=f"{name}, end in a long run of zeros"):
        read(lambda: reader(files=path, sample_axis=axis))


def test_padding_and_background_are_not_taken_for_damage(tmp_path):
    picture = NOISE.reshape(150, -1)
    for n, array in enumerate([np.pad(picture, pad) for pad in (((0, 50), (0, 0)), 50)] + [0 * picture]):
        np.save(tmp_path / f"{n}.npy", array)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(read(lambda: fn.readers.numpy(file_root=tmp_path))) == 3


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("end", [None, 40_000])
def test_an_archive_with_zeros_is_a_bad_sample(tmp_path, save, end):
    for name in "ab":
        save(tmp_path / name, x=NOISE)
    zeroed(tmp_path / "b.npz", 1 << 15, end)
    found, reasons = read_skipping(lambda: fn.readers.npz(file_root=tmp_path)["x"])
    assert as_lists(found) == [NOISE.tolist()] and list(reasons) == ["b.npz"]


@pytest.mark.parametrize("harm", [lambda file: os.pwrite(file, b"\0", 1000), lambda file: os.ftruncate(file, 1000)])
def test_a_block_that_is_damaged_on_disk_is_decoded_again(tmp_path, monkeypatch, caplog, harm):
    monkeypatch.setattr(csv, "BLOCK_BYTES", 500)
    values = NOISE.reshape(-1)[: 60 * 33].reshape(60, 33)
    np.savetxt(path := tmp_path / "a.csv", values, "%d", ",")
    calls = counted(monkeypatch, csv.CsvReader, "decode")
    graph = lambda: fn.readers.csv(files=path, dtype=np.uint8, random_shuffle=True, memory_bytes=0)  # noqa: E731
    with Loader(pipeline(graph, batch_size=60, prefetch_queue_depth=0)) as loader:
        epoch(loader)
        (dataset,), blocks = loader.pipe.program.datasets.values(), len(calls)
        harm(dataset._blocks._spill._descriptor)
        indices, found = epoch(loader)
    assert as_lists(found) == values[indices].tolist() and blocks < len(calls) <= 2 * blocks
    assert "decoded again" in caplog.text
