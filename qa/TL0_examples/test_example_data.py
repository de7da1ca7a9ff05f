"""The generated records, and the pipeline that three examples share."""

import pytest

from pipeflow_operators.readers.records.tfrecord import example_record
from qa.support.examples import run
from qa.support.records import example, tfrecord


def test_sample_data(tmp_path):
    for size, label in (5, 0), (300, 200), (0, -1):
        features = {"image/encoded": bytes(size), "image/class/label": label}
        assert example_record(features) == tfrecord(example(features | {"image/class/label": [label]}))
    (tmp_path / "mine.txt").touch()
    with pytest.raises(AssertionError, match="is not empty"):
        run("sample_data.py", "digits", tmp_path)


def test_tfrecord_images():
    assert run("tfrecord_images.py") == "(32, 28, 28, 1) (32,)\n"
