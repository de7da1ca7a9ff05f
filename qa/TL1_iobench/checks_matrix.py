"""Every format, framework and number of threads. In a process of its own, because it imports two frameworks."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import torch

from pipeflow_plugins.iobench import training
from pipeflow_plugins.iobench.settings import FORMATS, FRAMEWORKS, IMAGES
from qa.support.iobench import files_of, generated, report, samples_under

DEVIATIONS = {"dense": 0, "ragged": 300}
TENSORS = {"none": np.ndarray, "pytorch": torch.Tensor, "tensorflow": tf.Tensor}


@pytest.fixture(scope="module", params=list(itertools.product(FORMATS, DEVIATIONS)), ids="-".join)
def folder(request, tmp_path_factory):
    format, deviation = request.param[0], DEVIATIONS[request.param[1]]
    sizes = {"sample_bytes": 1000, "size_deviation": deviation, "samples_per_file": 1 if format in IMAGES else 3}
    return generated(tmp_path_factory.mktemp(format), format=format, files=8, valid_files=3, **sizes)


@pytest.mark.parametrize("threads", [0, 1, 2], ids="threads{}".format)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_framework_gets_every_sample(folder, framework, threads, monkeypatch):
    batches, size = [], training._bytes
    monkeypatch.setattr(training, "_bytes", lambda batch, valid: batches.append(*batch) or size(batch, valid))
    found = report(
        folder, framework=framework, read_threads=threads, epochs=2, eval_every=2, batch_size=2, compute_time=0.001
    )
    train, valid = samples_under(folder / "train"), samples_under(folder / "valid")
    handed = [sample for batch in batches for sample in batch]
    assert all(isinstance(sample, TENSORS[framework]) for sample in handed)
    assert sorted(np.asarray(s).tobytes() for s in handed) == sorted(s.tobytes() for s in train * 2 + valid)
    for figures, samples in ((found, train * 2), (found["evaluation"], valid)):
        assert (figures["samples"], figures["bytes"]) == (len(samples), sum(sample.size for sample in samples))
        assert 0 < figures["accelerator_utilization"] <= 1


def test_tensorflow_parses_the_resnet50_preset(tmp_path):
    generated(tmp_path, preset="resnet50", files=2, samples_per_file=4)
    features = {"image": tf.io.FixedLenFeature([], tf.string), "size": tf.io.FixedLenFeature([], tf.int64)}
    records = next(iter(tf.data.TFRecordDataset(list(map(str, files_of(tmp_path / "train")))).batch(99)))
    parsed = tf.io.parse_example(records, features)
    assert parsed["size"].numpy().tolist() == [338] * 8
    assert tf.io.decode_raw(parsed["image"], tf.uint8).shape == (8, 338 * 338)
    assert report(tmp_path, preset="resnet50", batch_size=4, compute_time=0)["bytes"] == 5 * 8 * 338 * 338
