"""The ImageNet example on one rank. TL3 runs it on two, and TL1 with a pretrained model."""

import re

import torch

from qa.support.examples import call, load


def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, capsys):
    root = load("sample_data").make("images", tmp_path / "data")

    def train(checkpoint, *arguments):
        output = call("imagenet_pytorch", root, "--epochs", 2, "--checkpoint", checkpoint, *arguments, capsys=capsys)
        return output, torch.load(checkpoint)["model"]

    output, whole = train(tmp_path / "whole.pt")
    assert re.findall(r"epoch (\d): loss", output) == ["0", "1"]
    _, halfway = train(tmp_path / "broken.pt", "--max-steps", 15)
    output, resumed = train(tmp_path / "broken.pt")
    assert "resuming in epoch 1 at sample 64" in output
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not torch.equal(halfway["0.weight"], whole["0.weight"])
