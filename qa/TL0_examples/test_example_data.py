"""The generated records, and the pipeline that three examples share."""

import pytest

from qa.support.examples import load, run
from qa.support.records import example, tfrecord


def test_sample_data(tmp_path):
    for size, label in (5, 0), (300, 200):
        record = tfrecord(example({"image/encoded": bytes(size), "image/class/label": [label]}))
        assert load("sample_data")._record(bytes(size), label) == record
    (tmp_path / "mine.txt").touch()
    with pytest.raises(AssertionError, match="is not empty"):
        run("sample_data.py", "digits", tmp_path)


def test_tfrecord_images():
    assert run("tfrecord_images.py") == "(32, 28, 28, 1) (32,)\n"
