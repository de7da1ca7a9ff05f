"""The record readers beside DALI's, from the same expression, with index files made by DALI's tools."""

import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import pipeflow
import pipeflow.fn
from qa.support.files import write_tree
from qa.support.records import (
    RECORDIO_MAGIC,
    datum,
    example,
    recordio,
    tar,
    tensor_protos,
    tfrecord,
    write_lmdb,
    write_recordio_index,
)
from qa.support.stored import blobs, cache  # noqa: F401

dali = pytest.importorskip("nvidia.dali")
pytest.importorskip("nvidia.dali.tfrecord")

TFRECORD = "fn.readers.tfrecord(path=[d + 'a.tf', d + 'b.tf'], index_path=[d + 'a.tf.idx', d + 'b.tf.idx'], features="
TARS = "fn.readers.webdataset(paths=[d + 'a.tar', d + 'b.tar'], "
CASES = [
    TFRECORD + "{'s': t.FixedLenFeature((), t.string, ''), 'i': t.FixedLenFeature([1], t.int64, -1)})",
    TFRECORD + "{'s': t.FixedLenFeature([1], t.string, ''), 'i': t.FixedLenFeature([], t.int64, -1)})",
    TFRECORD + "{'v': t.VarLenFeature(t.float32, 0.0), 'm': t.FixedLenFeature([2, 3], t.int64, 0)})",
    TFRECORD + "{'v': t.VarLenFeature([4], t.float32, 0.0), 'm': t.VarLenFeature([3], t.int64, 0)})",
    "fn.readers.mxnet(path=d + 'a.rec', index_path=d + 'a.rec.idx')",
    "fn.readers.mxnet(path=[d + 'first.rec', d + 'second.rec'], index_path=[d + 'a.rec.idx'])",
    TARS + "ext=['jpg;png', 'cls'])",
    TARS + "ext=['jpg;png', 'cls'], index_paths=[d + 'a.tar.idx', d + 'b.tar.idx'])",
    TARS + "ext=['jpg', 'cls'], missing_component_behavior='skip')",
    TARS + "ext='PNG', case_sensitive_extensions=False)",
    TARS + "ext=['f32', 'jpg'], dtypes=[types.FLOAT, types.UINT8])",
    "fn.readers.caffe(path=d + 'caffe')",
    "fn.readers.caffe(path=[d + 'caffe'], label_available=False)",
    "fn.readers.caffe2(path=d + 'caffe2', additional_inputs=2, bbox=True)",
    "fn.readers.caffe2(path=d + 'caffe2_raw', label_type=2)",
    "fn.readers.caffe2(path=d + 'caffe2_raw', label_type=4, additional_inputs=1)",
    "fn.io.file.read(types.Constant(np.frombuffer((d + 'a.rec').encode(), np.uint8), device='cpu'))",
]
REAL = [
    "fn.readers.webdataset(paths=d + 'webdataset/train-0.tar', ext=['jpg', 'cls'])",
    "fn.readers.webdataset(paths=d + 'webdataset/compressed.tar', ext='txt.gz')",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, images = tmp_path_factory.mktemp("records"), list(enumerate(blobs(6)))
    values = [{"s": image, "i": -n, "v": np.arange(4.0 * n + 4), "m": np.arange(6) << 9 * n} for n, image in images]
    examples = [tfrecord(example(features)) for features in values]
    records = [recordio(b"abcd" + RECORDIO_MAGIC * (n % 3) + image, [1.0, n] if n % 2 else n) for n, image in images]
    names = [f"{'long' * 20 * (n % 3)}v1.{n}/{n}" for n, _ in images]
    parts = [
        (f"{names[n]}.{e}", v)
        for n, i in images
        for e, v in (("png" if n == 2 else "jpg", i), ("cls", b"7"), ("f32", i[:8]))
    ]
    contents = {
        "a.tf": examples[:2],
        "b.tf": examples[2:],
        "a.rec": records,
        "first.rec": records[:4],
        "second.rec": records[4:],
    }
    write_tree(folder, {name: b"".join(pieces) for name, pieces in contents.items()})
    write_tree(folder, {"a.tar": tar(parts[:9]), "b.tar": tar(parts[9:-2], tarfile.GNU_FORMAT)})
    write_lmdb(
        folder / "caffe", [datum(image, n or None, (1, 1, len(image)) if n % 2 else None) for n, image in images]
    )
    extra = np.float32([[1], [2]]), np.int64([2**40]), np.int32([1, 2, 3, 4])
    write_lmdb(folder / "caffe2", [tensor_protos(image, np.int32([n]), *extra) for n, image in images])
    pictures = [np.frombuffer(image[:24], np.uint8).reshape((2, 4, 3) if n % 2 else (4, 6)) for n, image in images]
    write_lmdb(folder / "caffe2_raw", [tensor_protos(picture, np.float32([1, 0.5])) for picture in pictures])
    write_recordio_index(folder / "a.rec")
    for name in ("a.tf", "b.tf", "a.tar", "b.tar"):
        tool = Path(sys.executable).with_name({"tf": "tfrecord2idx", "tar": "wds2idx"}[name[2:]])
        subprocess.run([sys.executable, tool, folder / name, folder / f"{name}.idx"], check=True, capture_output=True)
    return folder


def first_batch(library, expression, folder, batch_size):
    @library.pipeline_def(batch_size=batch_size, num_threads=1, device_id=None)
    def define():
        names = {"fn": library.fn, "t": library.tfrecord, "types": library.types, "np": np, "d": f"{folder}/"}
        outputs = eval(expression, names)
        outputs = [outputs[key] for key in sorted(outputs)] if isinstance(outputs, dict) else outputs
        return tuple(outputs) if isinstance(outputs, list | tuple) else outputs

    return [[np.array(sample) for sample in output] for output in define().run()]


def assert_alike(expression, folder, batch_size):
    ours, theirs = (first_batch(library, expression, folder, batch_size) for library in (pipeflow, dali))
    for our_output, their_output in zip(ours, theirs, strict=True):
        for our_sample, their_sample in zip(our_output, their_output, strict=True):
            np.testing.assert_array_equal(our_sample, their_sample, strict=True)


@pytest.mark.parametrize("expression", CASES, ids=lambda case: case[3:22] + case[-40:])
def test_generated_files(folder, expression):
    assert_alike(expression, folder, 8)


@pytest.mark.parametrize("expression", REAL)
def test_real_files(data, expression):
    assert_alike(expression, data / "records", 1001)
