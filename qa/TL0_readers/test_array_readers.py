"""The readers of .npy, .npz and HDF5, and `decoders.numpy`, against what NumPy and h5py read from their own files."""

import io
import os
import sys
import zipfile
from unittest import mock

import fsspec
import h5py
import numpy as np
import pytest

from pipeflow import Loader, fn, pipeline_def, types
from pipeflow.errors import DatasetError, GraphError
from pipeflow_operators.codecs import npy
from pipeflow_operators.readers.arrays import datasets, formats, readers, region
from qa.support.conformance import assert_same, run_on
from qa.support.datasets.arrays import saved
from qa.support.reading import as_lists, as_texts, counted, epoch, pipeline, read, read_skipping
from qa.support.stored import cache  # noqa: F401

CUBE = np.random.default_rng(0).integers(-999, 999, (5, 7, 6)).astype(np.int32)


def versioned(version):
    return lambda file, array: np.lib.format.write_array(file, array, version)


VARIANTS = {
    "plain": (CUBE, np.save),
    "big-endian": (CUBE.astype(">f8"), np.save),
    "Fortran order": (np.asfortranarray(CUBE), np.save),
    "both": (np.asfortranarray(CUBE.astype(">i2")), np.save),
    "version 2": (CUBE, versioned((2, 0))),
    "version 3": (CUBE, versioned((3, 0))),
    "bool": (CUBE > 0, np.save),
    "half": (CUBE.astype(np.float16), np.save),
    "0-d": (np.array(2.5, ">f4"), np.save),
    "empty": (np.zeros((3, 0, 2), np.uint16), np.save),
}


def native(array):
    return np.array(array, array.dtype.newbyteorder("="))


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Large samples are read in another way."""
    if request.param == "large":
        monkeypatch.setattr(readers, "LARGE_SAMPLE", 0)
        monkeypatch.setattr(datasets, "LARGE_SAMPLE", 0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_npy_reads_as_numpy_loads_it(tmp_path, variant, either_size):
    (path := tmp_path / "a.npy").write_bytes(saved(*VARIANTS[variant]))
    expected = [native(np.load(path))] * 2
    assert_same(read(lambda: fn.readers.numpy(files=[path, path])), expected)
    assert_same(read(lambda: fn.decoders.numpy(fn.readers.file(files=[path, path])[0])), expected)
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(tmp_path / "a.npz", "w", compression) as archive:
            archive.write(path, "x.npy")
        assert_same(read(lambda: fn.readers.npz(files=[tmp_path / "a.npz"] * 2))["x"], expected)


def test_ways_to_name_the_files(tmp_path):
    for n, name in enumerate(["z.npy", "a/b.npy", "a/deep/c d.npy", "a/._b.npy", "a/other.dat"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(saved(np.array(n)))
    (tmp_path / "list.txt").write_bytes("\ufeffa/deep/c d.npy\r\n\r\nz.npy\r\n".encode())
    for arguments, expected in [
        ({"file_root": tmp_path}, [0, 1, 2]),
        ({"file_root": tmp_path, "file_filter": "*.dat"}, [4]),
        ({"file_root": tmp_path, "files": ["a/b.npy", "z.npy"]}, [1, 0]),
        ({"files": tmp_path / "a/*.npy"}, [1]),
        ({"file_list": tmp_path / "list.txt", "cache_header_information": True, "device": "auto"}, [2, 0]),
    ]:
        assert as_lists(read(lambda: fn.readers.numpy(**arguments))) == expected  # noqa: B023
    with pytest.raises(DatasetError, match=r"no file matches \*.npz"):
        fn.readers.npz(file_root=tmp_path)
    with pytest.raises(DatasetError, match="nowhere"):
        fn.readers.numpy(file_root=tmp_path / "nowhere")


class Witness:
    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_bad_file_costs_one_sample_and_no_pickle_is_loaded(tmp_path, either_size):
    witness, good = Witness(), saved(CUBE)
    witness.path = str(tmp_path / "unpickled")
    bad = {
        "0.npy": (b"", "empty"),
        "2.npy": (good[:-1], "cut short"),
        "3.npy": (good[:40], "cut short"),
        "4.npy": (saved(np.array([witness])), "pickles are never loaded"),
        "5.npy": (saved(CUBE[0]), "int32 2-d, but the first file's is int32 3-d"),
        "6.npy": (saved(CUBE.astype("f4")), "float32 3-d"),
        "7.npy": (good.replace(b"(5, 7, 6), }" + b" " * 9, b"(5000000000, 7, 6), }"), "cut short"),
        "8.npy": (good.replace(b"'shape'", b"'shape "), "header is damaged"),
        "9.npy": (saved(CUBE, np.savez), "readers.npz"),
        "a.npy": (saved(CUBE * 1j), "complex128"),
    }
    for name, (content, _) in (bad | {"1.npy": (good, ""), "b.npy": (good, "")}).items():
        (tmp_path / name).write_bytes(content)
    samples, reasons = read_skipping(lambda: fn.readers.numpy(file_root=tmp_path))
    assert_same(samples, [CUBE] * 2)
    assert {name: why in reasons[name] for name, (_, why) in bad.items()} == dict.fromkeys(reasons, True)
    np.savez(tmp_path / "objects.npz", x=np.array([witness]))
    with pytest.raises(DatasetError, match="pickles are never loaded"):
        fn.readers.npz(files=tmp_path / "objects.npz")
    assert not os.path.exists(witness.path)


def hdf5(**settings):
    def write(path, array):
        with h5py.File(path, "w", userblock_size=settings.get("userblock_size")) as file:
            file.create_dataset("x", data=array, **{k: v for k, v in settings.items() if k != "userblock_size"})

    return write, lambda **arguments: fn.readers.hdf5(**arguments)["x"]


def npz(save, order="C"):
    def write(path, array):
        path.write_bytes(saved(np.array(array, order=order), lambda file, x: save(file, first=np.arange(3), x=x)))

    return write, lambda **arguments: fn.readers.npz(keys="x", **arguments)["x"]


LAYOUTS = {
    "npy": (lambda path, array: path.write_bytes(saved(array)), fn.readers.numpy),
    "npy, Fortran": (lambda path, array: path.write_bytes(saved(np.asfortranarray(array, ">i4"))), fn.readers.numpy),
    "npz": npz(np.savez),
    "npz, compressed": npz(np.savez_compressed),
    "npz, compressed, Fortran": npz(np.savez_compressed, "F"),
    "hdf5": hdf5(userblock_size=512),
    "hdf5, big-endian": hdf5(dtype=">i4"),
    "hdf5, chunks": hdf5(chunks=(2, 3, 4)),
    "hdf5, gzip": hdf5(chunks=(1, 3, 4), compression="gzip"),
    "hdf5, shuffle": hdf5(chunks=(2, 3, 4), compression="gzip", shuffle=True, dtype=">i4"),
    "hdf5, lzf": hdf5(compression="lzf", fletcher32=True),
}


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_and_regions_along_any_axis(tmp_path, layout, axis, either_size, monkeypatch):
    write, reader = LAYOUTS[layout]
    if not readers.LARGE_SAMPLE:
        monkeypatch.setattr(datasets.catalog, "_SHORT_RUN", 0)
        monkeypatch.setattr(datasets.catalog, "_SMALL_REQUEST", 0)
    arrays = [CUBE, CUBE[:4, :5, :4] + 1]
    for n, array in enumerate(arrays):
        write(tmp_path / f"{n}.dat", array)
    expected = arrays if axis is None else [sample for array in arrays for sample in np.moveaxis(array, axis, 0)]
    arguments = {"file_root": tmp_path, "file_filter": "*.dat", "sample_axis": axis}
    with Loader(pipeline(lambda: reader(**arguments, random_shuffle=True))) as loader:
        indices, samples = epoch(loader)
    assert sorted(indices) == list(range(len(expected)))
    assert_same(samples, [expected[index] for index in indices])
    window = {"roi_start": [1, -2], "roi_shape": [2, 5], "roi_axes": [0, -1], "out_of_bounds_policy": "pad"}
    padded = [np.concatenate([np.full_like(sample[..., :2], 9), sample], -1)[1:3, ..., :5] for sample in expected]
    assert_same(read(lambda: reader(**arguments, **window, fill_value=9)), padded)


@pytest.mark.parametrize(
    ("arguments", "window"),
    [
        ({"roi_start": 2}, np.s_[2:, 2:, 2:]),
        ({"roi_end": [2, 3, 4]}, np.s_[:2, :3, :4]),
        ({"rel_roi_start": [0.2, 0.5], "rel_roi_end": [0.8, 1], "roi_axes": [0, 2]}, np.s_[1:4, :, 3:]),
        ({"roi_start": 1, "rel_roi_shape": 0.5, "roi_axes": 2}, np.s_[..., 1:4]),
        (
            {"roi_start": [-3, 4], "roi_end": [2, 99], "roi_axes": [0, 1], "out_of_bounds_policy": "trim_to_shape"},
            np.s_[:2, 4:],
        ),
        ({"roi_start": 9, "roi_end": 12, "roi_axes": 0, "out_of_bounds_policy": "trim_to_shape"}, np.s_[:0]),
    ],
)
def test_region_arguments(tmp_path, arguments, window, either_size):
    np.save(tmp_path / "a.npy", CUBE)
    assert_same(read(lambda: fn.readers.numpy(file_root=tmp_path, **arguments)), [CUBE[window]])


def test_a_region_for_each_sample_cuts_image_and_mask_alike(tmp_path):
    np.savez(tmp_path / "a.npz", image=CUBE, mask=CUBE > 0, label=np.arange(5), box=np.ones((5, 4)))

    def graph():
        start = fn.random.uniform(values=[0, 1, 2, 3, 4, 9], shape=[1], seed=4)
        window = {"roi_start": start, "roi_shape": 3, "roi_axes": 0, "roi_keys": ["image", "mask"]}
        return fn.readers.npz(files=[tmp_path / "a.npz"] * 4, sample_axis=0, **window) | {"start": start}

    found, reasons = read_skipping(graph)
    assert reasons and all("from [9, 0] to [12, 6] is not within the shape [7, 6]" in why for why in reasons.values())
    expected = [CUBE[label, int(start[0]) :][:3] for label, start in zip(found["label"], found["start"], strict=True)]
    assert len({start[0] for start in found["start"]}) > 2 and found["box"][0].shape == (4,)
    assert_same(found["image"], expected)
    assert_same(found["mask"], [image > 0 for image in expected])


@pytest.mark.parametrize("order", "CF")
def test_little_more_than_the_region_is_read(tmp_path, order, monkeypatch):
    volume = np.arange(128**3, dtype=np.int32).reshape((128,) * 3, order=order)
    np.save(tmp_path / "a.npy", volume)
    sizes, original = [], region._read_into
    monkeypatch.setattr(region, "_read_into", lambda *call: (sizes.append(len(call[2])), original(*call)))
    pipe = pipeline(lambda: fn.readers.numpy(file_root=tmp_path, roi_start=40, roi_shape=16), prefetch_queue_depth=1)
    with Loader(pipe) as loader:
        assert_same(epoch(loader)[1], [volume[40:56, 40:56, 40:56]])
    assert 0 < sum(sizes) <= 2 * volume.nbytes / 64  # the next epoch's batch may have been read too


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"roi_start": 1, "rel_roi_start": 0.5}, "only one of roi_start and rel_roi_start"),
        ({"roi_end": [1, 2]}, "2 values, but the region has 3 axes"),
        ({"roi_end": 1, "roi_axes": [3]}, "have 3 axes"),
        ({"roi_end": 1, "roi_axes": [2, -1]}, "twice"),
        ({"out_of_bounds_policy": "wrap"}, "wrap"),
        ({"sample_axis": 3}, r"shape is \(5, 7, 6\)"),
        ({"memory_bytes": -1}, "memory_bytes"),
    ],
)
def test_mistakes_are_found_while_tracing(tmp_path, arguments, message):
    np.save(tmp_path / "a.npy", CUBE)
    with pytest.raises(GraphError, match=message):
        fn.readers.numpy(file_root=tmp_path, **arguments)


@pytest.mark.parametrize("memory_bytes", [1 << 20, 0])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_compressed_member_is_not_decoded_for_each_sample(tmp_path, monkeypatch, shuffle, memory_bytes):
    for n in range(6):
        np.savez_compressed(tmp_path / f"{n}.npz", x=np.full((3, 4, 20), n) + np.arange(20), y=np.arange(20) + 20 * n)
    calls = counted(monkeypatch, formats.Npz, "decode")
    arguments = {"sample_axis": -1, "random_shuffle": shuffle, "memory_bytes": memory_bytes}
    depth = 2 if shuffle or memory_bytes else 1  # which member makes room depends on the order of the batches
    pipe = pipeline(lambda: fn.readers.npz(file_root=tmp_path, **arguments), prefetch_queue_depth=depth)
    with Loader(pipe) as loader:
        indices, found = epoch(loader)
    assert as_lists(found["y"]) == indices
    assert_same(found["x"], [np.full((3, 4), index // 20 + index % 20) for index in indices])
    assert 12 <= len(calls) <= (12 if shuffle or memory_bytes else 16)  # the next epoch may have begun


def test_keys_and_files_that_disagree(tmp_path):
    np.savez(tmp_path / "0.npz", x=CUBE, y=np.arange(6))
    np.savez(tmp_path / "1.npz", x=CUBE[..., :2].astype("f4"), y=np.arange(2))
    np.savez(tmp_path / "2.npz", x=CUBE)
    np.savez(tmp_path / "3.npz", x=CUBE, y=np.arange(5))
    (tmp_path / "4.npz").write_bytes((tmp_path / "0.npz").read_bytes()[:500])
    packed = bytearray(saved(CUBE, lambda file, x: np.savez_compressed(file, x=x[..., :1].repeat(99, 0), y=[7])))
    packed[len(packed) // 3] ^= 1
    (tmp_path / "5.npz").write_bytes(packed)
    (tmp_path / "6.npz").write_bytes((tmp_path / "0.npz").read_bytes()[9:])  # its first member starts before the file
    found, reasons = read_skipping(lambda: fn.readers.npz(file_root=tmp_path, sample_axis={"x": 2, "y": 0}))
    assert as_lists(found["y"]) == list(range(6))
    assert list(reasons) == ["1.npz[0]", "1.npz[1]", *(f"{n}.npz[0]" for n in range(2, 7))]
    for why, words in zip(reasons.values(), ["float32", "float32", "no array 'y'", "differ", "zip"], strict=False):
        assert words in why
    with pytest.raises(GraphError, match="differ in their numbers of samples"):
        fn.readers.npz(file_root=tmp_path, sample_axis=0)
    with pytest.raises(DatasetError, match="no array matches 'z'; there are x, y"):
        fn.readers.npz(file_root=tmp_path, keys="z")


def test_what_hdf5_files_hold(tmp_path):
    with h5py.File(tmp_path / "other.dat", "w") as file:
        file["far"] = [7, 8, 9]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/flags"] = [True, False, True]
        file["train/names"] = ["a", "", "née"]
        file["codes"] = np.array([b"ab", b"c", b"def"])
        file.create_dataset("jpegs", (3,), h5py.vlen_dtype(np.uint8))[:2] = [np.arange(2), np.arange(3)]
        file.create_dataset("unwritten", (3, 2), "f4", fillvalue=5)
        file.create_dataset("sparse", (3, 2), "i2", chunks=(1, 2), compression="gzip", fillvalue=4)[1] = 1, 2
        file["linked"] = h5py.ExternalLink(tmp_path / "other.dat", "far")
    found = read(lambda: fn.readers.hdf5(file_root=tmp_path, sample_axis=0))
    assert (as_texts(found.pop("train/names")), as_texts(found.pop("codes"))) == (["a", "", "née"], ["ab", "c", "def"])
    assert {key: as_lists(samples) for key, samples in found.items()} == {
        "train/flags": [True, False, True],
        "jpegs": [[0, 1], [0, 1, 2], []],
        "unwritten": [[5, 5]] * 3,
        "sparse": [[4, 4], [1, 2], [4, 4]],
        "linked": [7, 8, 9],
    }
    assert list(fn.readers.hdf5(file_root=tmp_path, keys="/train/.*", sample_axis=0)) == ["train/flags", "train/names"]
    (tmp_path / "b.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:999])
    _, reasons = read_skipping(lambda: fn.readers.hdf5(file_root=tmp_path, keys="linked", sample_axis=0))
    assert "damaged" in reasons["b.h5[0]"]


def test_few_hdf5_files_stay_open(tmp_path):
    for n in range(80):
        LAYOUTS["hdf5, gzip"][0](tmp_path / f"{n}.h5", CUBE)
    before = len(os.listdir("/proc/self/fd"))
    with Loader(pipeline(lambda: fn.readers.hdf5(file_root=tmp_path))) as loader:
        assert_same(epoch(loader)[1]["x"], [CUBE] * 80)
        assert len(os.listdir("/proc/self/fd")) < before + 40


def test_many_threads_read_compressed_hdf5_chunks(tmp_path):
    arrays = [np.full((8, 40, 40), n) for n in range(80)]
    for n, array in enumerate(arrays):
        hdf5(chunks=(1, 10, 10), compression="gzip")[0](tmp_path / f"{n:02}.h5", array)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Loader(pipeline_def(lambda: fn.readers.hdf5(file_root=tmp_path), batch_size=8, num_threads=4)()) as loader:
            assert_same(epoch(loader)[1]["x"], arrays)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("layout", ["npy", "npz", "npz, compressed", "hdf5", "hdf5, shuffle"])
def test_urls(tmp_path, layout, axis):
    write, reader = LAYOUTS[layout]
    write(tmp_path / "a.dat", CUBE)
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a.dat", (tmp_path / "a.dat").read_bytes())
    (tmp_path / "a.dat").unlink()
    arguments = {"file_root": f"memory://{tmp_path}", "file_filter": "*.dat", "sample_axis": axis}
    expected = [CUBE] if axis is None else list(np.moveaxis(CUBE, axis, 0))
    assert_same(read(lambda: reader(**arguments)), expected)
    assert_same(read(lambda: reader(**arguments, roi_start=2, roi_axes=-1)), [sample[..., 2:] for sample in expected])


def test_a_changed_file_is_indexed_again(tmp_path):
    for array in (CUBE, CUBE[:2]):
        np.save(tmp_path / "a.npy", array)
        assert_same(read(lambda: fn.readers.numpy(file_root=tmp_path, sample_axis=0)), list(array))


def test_the_decoder_converts_and_says_when_it_cannot_look_ahead():
    arrays = [np.array([-3.5, 0.5, 2.6, 300], ">f4"), np.array([7], np.int64), np.array([1, 2], np.uint8)]
    files = [np.frombuffer(saved(array), np.uint8) for array in arrays]
    decoded = run_on(lambda data: fn.decoders.numpy(data, dtype=types.UINT8, ndim=1), files)
    assert_same(decoded, [np.array(values, np.uint8) for values in ([0, 1, 3, 255], [7], [1, 2])])
    with pytest.raises(GraphError, match="give dtype and ndim"):
        run_on(fn.decoders.numpy, files)


def test_the_decoder_looks_past_a_bad_first_file(tmp_path):
    (tmp_path / "bad").write_bytes(b"<html>")
    np.save(tmp_path / "good.npy", CUBE)
    files = [tmp_path / "bad", tmp_path / "good.npy"]
    samples, reasons = read_skipping(lambda: fn.decoders.numpy(fn.readers.file(files=files, name="reader")[0]))
    assert_same(samples, [CUBE])
    assert "not a .npy file" in reasons["bad"]
    with pytest.raises(GraphError, match="none of the first samples is an array"):
        fn.decoders.numpy(fn.readers.file(files=files[0])[0])


def test_a_header_is_parsed_again_when_another_thread_upsets_the_parser():
    np.save(file := io.BytesIO(), array := np.arange(91, dtype="<i2").reshape(13, 7))
    outcomes = [
        SystemError("AST constructor recursion depth mismatch"),
        np.lib.format.header_data_from_array_1_0(array),
    ]
    npy._parse.cache_clear()
    with mock.patch("ast.literal_eval", side_effect=outcomes):
        assert_same([npy.load(file.getvalue())], [array])
