import re

import pytest
import torch

from pipeflow.plugin.pytorch import DataLoader
from qa.support.examples import call, load


def test_deit_pytorch_evaluates_on_timms_pixels(data, tmp_path):
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(data / "imagenet")
    train, val = load("deit_pytorch").datasets(tmp_path, 224)
    assert "Python" not in DataLoader(train, 8).explain()
    (ours, _), (theirs, _) = (next(iter(kind(val, 32))) for kind in (DataLoader, torch.utils.data.DataLoader))
    levels = (ours - theirs).abs() * val.transform.transforms[-1].std[:, None, None] * 255
    print(f"the worst image is {(worst := levels.mean((1, 2, 3)).max()):.2f} levels off")
    assert worst < 1


@pytest.mark.slow
def test_deit_pytorch_learns(capsys):
    print(result := call("deit_pytorch", capsys=capsys))
    assert float(re.fullmatch(r"accuracy (.*)% on 100 images\n", result)[1]) >= 90
