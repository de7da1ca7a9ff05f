"""Lists of arrays, and HDF5 data sets whose values are in other files."""

import h5py
import numpy as np
import pytest

from pipeflow import DatasetError, SampleError, fn
from qa.support.files import write_tree
from qa.support.server import Server
from qa.support.stored import cache, read  # noqa: F401


def test_a_list_of_arrays_from_a_spreadsheet_on_windows(tmp_path):
    (path,) = write_tree(tmp_path, {"list.csv": '\ufeffsep=;\r\n"a\\cafe\u0301.npy";\r\n;\r\n'})
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/caf\xe9.npy", [1, 2])
    np.testing.assert_array_equal(read(fn.readers.numpy, file_list=path), [[[1, 2]]])


@pytest.fixture
def outer(tmp_path):
    (raw,) = write_tree(tmp_path, {"raw": b"\1\2\3"})
    with h5py.File(tmp_path / "source.h5", "w") as source, h5py.File(tmp_path / "outer.h5", "w") as file:
        source["x"] = file["plain"] = np.uint8([1, 2, 3])
        file.create_dataset("external", (3,), np.uint8, external=[(str(raw), 0, 3)])
        for key, place in {
            "virtual": ("source.h5", "x"),
            "moved": ("/gone/source.h5", "x"),
            "own": (".", "plain"),
        }.items():
            layout = h5py.VirtualLayout((3,), np.uint8)
            layout[:] = h5py.VirtualSource(*place, (3,))
            file.create_virtual_dataset(key, layout)
    return tmp_path / "outer.h5"


@pytest.mark.parametrize("key", ["external", "virtual", "moved", "own"])
def test_other_files_are_followed_from_a_local_file_only(outer, key):
    np.testing.assert_array_equal(read(fn.readers.hdf5, files=outer, keys=key), [[[1, 2, 3]]])
    with Server(outer.parent) as server, pytest.raises(DatasetError, match="cannot be read from a URL"):
        read(fn.readers.hdf5, files=f"{server.url}/outer.h5", keys=key)


def test_a_missing_source_is_not_read_as_zeros(outer):
    outer.with_name("source.h5").unlink()
    with pytest.raises(SampleError, match=r"source\.h5, a source of the virtual data set /virtual, is missing"):
        read(fn.readers.hdf5, files=outer, keys="virtual")
