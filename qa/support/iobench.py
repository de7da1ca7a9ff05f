"""Running `pipeflow iobench` and MPI jobs, and reading DLIO's files without pipeflow."""

import contextlib
import io
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from pipeflow.cli import main
from qa.support import ROOT
from qa.support.files import finish, start_python

LOOPBACK = {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def arguments(action, folder, **flags):
    named = (f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in flags.items())
    return ["iobench", action, str(folder), *named]


def iobench(action, folder, **flags):
    """What the command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments(action, folder, **flags)) == 0
    return output.getvalue()


def generated(folder, **flags):
    iobench("generate", folder, **flags)
    return folder


def report(folder, **flags):
    return json.loads(iobench("run", folder, json=True, **flags))


def mpirun(*command, ranks=2, cwd=None, timeout=500, **variables):
    """Python on this checkout, under the mpirun that was installed beside it."""
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "operators", ROOT / "plugins"]))
    environment = os.environ | LOOPBACK | {"PYTHONPATH": paths, "MPIEXEC_TIMEOUT": str(timeout)} | variables
    launch = [Path(sys.executable).with_name("mpirun"), "-np", ranks, sys.executable, *command]
    return subprocess.run(list(map(str, launch)), cwd=cwd, env=environment, capture_output=True, text=True)


def run_matrix(*options):
    """What pytest prints for the checks of formats, frameworks and threads."""
    checks = [str(ROOT / "qa/TL1_iobench/checks_matrix.py"), "-q", "-p", "no:cacheprovider", *options]
    process = start_python(f"import pytest; raise SystemExit(pytest.main({checks}))", CUDA_VISIBLE_DEVICES="")
    return finish(process, timeout=550)[0]


def files_of(folder):
    return sorted((path for path in Path(folder).rglob("*") if path.is_file()), key=lambda path: path.name)


def records_in(path):
    """A TFRecord file's records, each with its offset."""
    content, offset = Path(path).read_bytes(), 0
    while offset < len(content):
        (size,) = struct.unpack_from("<Q", content, offset)
        yield offset, content[offset + 12 : offset + 12 + size]
        offset += 16 + size


def samples_in(path):
    """Each sample of a file, as its format's usual library reads it."""
    if path.suffix in (".png", ".jpeg"):
        return [np.asarray(Image.open(path))]
    if path.suffix == ".npy":
        return list(np.moveaxis(np.load(path), -1, 0))
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return list(np.moveaxis(arrays["x"], -1, 0))
    if path.suffix == ".hdf5":
        with h5py.File(path) as arrays:
            return list(arrays["records"][:])
    if path.suffix == ".csv":
        return list(np.loadtxt(path, np.uint8, delimiter=",", skiprows=1, ndmin=2)[:, 1:])
    import tensorflow as tf

    examples = (tf.train.Example.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(path)))
    return [np.frombuffer(example.features.feature["image"].bytes_list.value[0], np.uint8) for example in examples]


def samples_under(folder):
    return [sample for path in files_of(folder) for sample in samples_in(path)]
