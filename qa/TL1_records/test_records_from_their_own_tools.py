"""Files written by TensorFlow and by the webdataset package, read beside those libraries."""

import os

import numpy as np
import pytest

from pipeflow import fn, tfrecord
from qa.support import ROOT
from qa.support.files import finish, start_python
from qa.support.stored import blobs, read, read_bytes


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow(tmp_path, compression):
    tf = pytest.importorskip("tensorflow")
    path, random = str(tmp_path / "data.tfrecord"), np.random.default_rng(0)
    with tf.io.TFRecordWriter(path, compression) as writer:
        for n, image in enumerate(blobs(40, 20_000)):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(image)
            example.features.feature["boxes"].float_list.value.extend(random.random(n % 5 * 4))
            example.features.feature["ids"].int64_list.value.extend(random.integers(-(2**63), 2**63, 6))
            if n % 3:
                example.features.feature["étiquette"].int64_list.value.append(n)
            writer.write(example.SerializeToString())

    def features(module, kinds):
        return {
            "image": module.FixedLenFeature((), kinds.string, ""),
            "boxes": module.VarLenFeature(kinds.float32),
            "ids": module.FixedLenFeature([2, 3], kinds.int64),
            "étiquette": module.FixedLenFeature([1], kinds.int64, [-1]),
        }

    ours = read(fn.readers.tfrecord, path=path, features=features(tfrecord, tfrecord))
    for (image, *numbers), record in zip(ours, tf.data.TFRecordDataset(path, compression), strict=True):
        theirs = tf.io.parse_single_example(record, features(tf.io, tf))
        assert image.tobytes() == theirs["image"].numpy()
        for found, expected in zip(numbers, (theirs["boxes"].values, theirs["ids"], theirs["étiquette"]), strict=True):
            np.testing.assert_array_equal(found, expected.numpy(), strict=True)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_webdataset(tmp_path, suffix):
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter(f"{tmp_path}/train-%03d.{suffix}", maxcount=7, verbose=0) as writer:
        for n, image in enumerate(blobs(30)):
            writer.write({"__key__": f"v1.0/{'é' * n}/{n}", "left.jpg": image, "cls": n, "json": {"n": n}})
    pattern, wanted = f"{tmp_path}/train-{{000..004}}.{suffix}", ["left.jpg", "json", "cls"]
    theirs = list(wds.WebDataset(pattern, shardshuffle=False).to_tuple(*wanted))
    assert len(theirs) == 30 and read_bytes(fn.readers.webdataset, paths=pattern, ext=wanted) == theirs


def test_the_kernels_stay_within_their_arrays():
    """In a task, an index error is printed and otherwise ignored, which the suite's warning filters make a failure."""
    chosen = "protobuf or crc32c or test_features or damaged_byte or several_parts or header_costs or index_files"
    code = (
        f"import pytest, sys; sys.exit(pytest.main(['-q', {os.fspath(ROOT / 'qa/TL0_records')!r}, '-k', {chosen!r}]))"
    )
    output, errors = finish(start_python(code, NUMBA_BOUNDSCHECK=1), timeout=550)  # it may compile every kernel
    assert " passed" in output and "IndexError" not in output + errors
