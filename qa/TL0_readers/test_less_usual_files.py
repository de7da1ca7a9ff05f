"""Valid files that are saved in less usual ways."""

import bz2
import warnings

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeflow import fn
from pipeflow.errors import DatasetError, DataWarning
from qa.support.reading import as_lists, read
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
