"""The examples that train, scored on samples that they have not seen."""

import re
import tarfile

import numpy as np
import pytest
import torch

from qa.support.examples import EXAMPLES, load, run
from qa.support.records import example, tfrecord
from qa.TL1_frameworks.test_torchrun import torchrun


def test_imagenet_pytorch(tmp_path):
    """On two ranks it learns, and an interrupted run ends with the very same weights as an unbroken one."""
    root = load("sample_data").make("images", tmp_path / "data")
    train = EXAMPLES / "imagenet_pytorch.py", root, "--batch-size", 16, "--epochs", 8, "--checkpoint"
    scores = re.findall(r"top-1 (\S+)%, top-5 \S+ on 100 images", torchrun(2, *train, tmp_path / "whole.pt"))
    print("top-1 by epoch:", scores)
    assert len(scores) == 8 and float(scores[-1]) >= 95

    torchrun(2, *train, tmp_path / "broken.pt", "--max-steps", 20)
    halfway = torch.load(tmp_path / "broken.pt")["model"]
    assert "resuming in epoch 1 at sample 224" in torchrun(2, *train, tmp_path / "broken.pt")
    whole, resumed = (torch.load(tmp_path / name)["model"] for name in ("whole.pt", "broken.pt"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not torch.equal(halfway["0.weight"], whole["0.weight"])
    assert f"top-1 {scores[-1]}%" in run(*train, tmp_path / "whole.pt", "--epochs", 0)  # on one rank


def test_tsm_paddle(tmp_path):
    root = load("sample_data").make("clips", tmp_path / "data")
    command = "tsm_paddle.py", root / "train", root / "val"

    def accuracy(output):
        guesses = re.findall(r"val/(\w+)/\d+\.mp4.*: (\w+) [\d.]+, \w+ [\d.]+$", output, re.MULTILINE)
        assert len(guesses) == 100
        return np.mean([truth == guess for truth, guess in guesses])

    trained = run(*command, "--weights", tmp_path / "tsm.pdparams")
    shifted, unshifted = accuracy(trained), accuracy(run(*command, "--shift", 0))
    print(f"{shifted:.0%} with the shift, {unshifted:.0%} without")
    assert shifted >= 0.9 and unshifted < 0.45
    loaded = run(*command, "--weights", tmp_path / "tsm.pdparams")
    assert "epoch" not in loaded and trained.endswith(loaded)


@pytest.fixture(scope="module")
def mnist(data, tmp_path_factory):
    """The real shard as TFRecords: 800 digits to train on, and 200 others."""
    with tarfile.open(data / "records" / "webdataset" / "train-0.tar") as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    records = [
        tfrecord(example({"image/encoded": files[f"{n}.jpg"], "image/class/label": [int(files[f"{n}.cls"])]}))
        for n in range(2000, 3000)
    ]
    folder = tmp_path_factory.mktemp("mnist")
    (folder / "train").write_bytes(b"".join(records[:800]))
    (folder / "val").write_bytes(b"".join(records[800:]))
    return folder / "train", folder / "val"


def learns(script, files):
    accuracy = float(re.search(r"accuracy (\S+)% on 200 images", run(script, *files))[1])
    print(f"{script}: {accuracy}%")
    return accuracy >= 85


def test_classify_paddle(mnist):
    assert learns("classify_paddle.py", mnist)


def test_classify_jax(mnist):
    assert learns("classify_jax.py", mnist)


def test_classify_keras(mnist):
    assert learns("classify_keras.py", mnist)
