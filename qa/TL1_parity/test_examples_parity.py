"""The ImageNet example beside timm's own preprocessing, and the ported script under both libraries."""

import re

import pytest
import torch
from PIL import Image

from pipeflow import recipes
from qa.support.examples import EXAMPLES, call, load, run

MODEL = "resnet18.a1_in1k"


def test_a_pretrained_model_sees_the_same_classes(data, tmp_path, capsys):
    timm = pytest.importorskip("timm")
    example = load("imagenet_pytorch")
    labels = {
        name: int(label) for name, label in map(str.split, (data / "imagenet-labels.txt").read_text().splitlines())
    }
    for label in range(1000):
        (tmp_path / "val" / f"{label:03}").mkdir(parents=True)
    for name, label in labels.items():
        (tmp_path / "val" / f"{label:03}" / "0.jpg").symlink_to(data / "imagenet" / name)

    network, inputs, centre = example.timm_network(MODEL, 1000, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    loader, rows = example.loader(recipes.evaluation, tmp_path / "val", 20, **inputs, **centre), []
    with torch.no_grad():
        for batch in loader:
            expected = torch.stack([transform(Image.open(path).convert("RGB")) for path in loader.info.sources])
            guesses = [
                network.eval()(images).argmax(dim=1).cpu() for images in (batch["image"], expected.to(example.DEVICE))
            ]
            rows.append(torch.stack([*guesses, batch["label"][:, 0].cpu()]))
    ours, theirs, truth = torch.cat(rows, dim=1).numpy()
    assert truth.tolist() == sorted(labels.values())

    output = call("imagenet_pytorch", tmp_path, "--model", MODEL, "--pretrained", "--epochs", 0, capsys=capsys)
    print(f"same class {(ours == theirs).mean():.1%}; {output.strip()}; timm's top-1 {(theirs == truth).mean():.1%}")
    assert (ours == theirs).mean() >= 0.98
    assert f"top-1 {(ours == truth).mean():.1%}" in output and (ours == truth).mean() > 0.65


def test_port_from_dali(data, tmp_path):
    pytest.importorskip("nvidia.dali")
    original, imports = re.subn(r"(?m)^from pipeflow", "from nvidia.dali", (EXAMPLES / "port_from_dali.py").read_text())
    assert imports == 2 and "pipeflow" not in original
    (tmp_path / "original.py").write_text(original)
    run("port_from_dali.py", data / "imagenet", "--save", tmp_path / "ours.pt")
    run(tmp_path / "original.py", data / "imagenet", "--save", tmp_path / "theirs.pt")

    differences = []
    for ours, theirs in zip(torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "theirs.pt"), strict=True):
        torch.testing.assert_close(ours["label"], theirs["label"])
        assert (ours["data"].shape, ours["data"].dtype) == (theirs["data"].shape, theirs["data"].dtype)
        differences.append((ours["data"] - theirs["data"]).abs() * torch.tensor(recipes.IMAGENET_STD)[:, None, None])
    levels = torch.cat(differences).flatten(1)
    print(f"mean {levels.mean():.3f}, worst image's mean {levels.mean(dim=1).max():.3f}, largest {levels.max():.1f}")
    assert len(levels) == 200 and levels.mean(dim=1).max() < 1
