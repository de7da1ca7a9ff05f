"""Arrays and tables from a web server that fails now and then give what the local files give."""

import itertools

import numpy as np
import pytest

from pipeflow import fn
from qa.support.conformance import assert_same
from qa.support.datasets.arrays import write_examples
from qa.support.reading import read
from qa.support.server import Server
from qa.support.stored import cache  # noqa: F401

READERS = {
    "npy": lambda root: {"": fn.readers.numpy(file_root=root, files=[f"npy/a/{n}.npy" for n in range(7)])},
    "npy, stacked": lambda root: {"": fn.readers.numpy(files=f"{root}/stacked.npy", sample_axis=0)},
    "npz, whole": lambda root: fn.readers.npz(files=f"{root}/npz/{{0..1}}.npz"),
    "npz, empty": lambda root: fn.readers.npz(files=f"{root}/empty.npz"),
    "npz, last axis": lambda root: fn.readers.npz(files=f"{root}/npz/{{0..1}}.npz", sample_axis=-1),
    "hdf5": lambda root: fn.readers.hdf5(files=f"{root}/hdf5/{{0..1}}.h5", sample_axis=0, roi_start=1),
    "csv": lambda root: fn.readers.csv(files=f"{root}/table.csv", columns=".*"),
    "parquet": lambda root: fn.readers.parquet(files=f"{root}/parquet/{{0..1}}.parquet", random_shuffle=True),
    "coco": lambda root: dict(zip("abc", fn.readers.coco(annotations_file=f"{root}/coco/instances.json"), strict=True)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_examples(folder := tmp_path_factory.mktemp("served"))
    np.savez(folder / "empty.npz", x=np.zeros((0, 3)))
    return folder


@pytest.mark.parametrize("name", READERS)
def test_a_reader_gives_the_same_over_http(folder, name):
    expected, requests = read(lambda: READERS[name](folder)), itertools.count()
    with Server(folder, fault=lambda path: 503 if next(requests) in (1, 4) else None) as server:
        found = read(lambda: READERS[name](server.url))
    assert next(requests) > 2 and list(found) == list(expected)
    for key, samples in expected.items():
        assert_same(found[key], samples)
