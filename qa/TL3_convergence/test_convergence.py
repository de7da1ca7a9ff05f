"""A torch network learns through the training recipe, and is scored through the evaluation recipe on unseen images."""

import torch
from torch import nn

from pipeflow import recipes
from pipeflow.cli.demo import PATTERNS, generate
from pipeflow.plugin.pytorch import Loader

EPOCHS = 12


def network():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(PATTERNS))
    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 32), *head)


def accuracy(model, loader):
    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(batch["image"]).argmax(dim=1) == batch["label"][:, 0] for batch in loader])
    assert len(hits) == 400
    return hits.float().mean().item()


def test_unseen_images_are_classified(tmp_path, request):
    generate(tmp_path / "train", per_class=200, seed=1)
    generate(tmp_path / "test", per_class=100, seed=2)
    settings = {"size": 48, "batch_size": 32, "seed": 0, "device": "cpu"}
    training = Loader(recipes.training(tmp_path / "train", **settings))
    unseen = Loader(recipes.evaluation(tmp_path / "test", resize_shorter=56, **settings))

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # the network is too small to share, and the workers need the cores
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * len(training))
    assert accuracy(model, unseen) < 0.5

    model.train()
    for _ in range(EPOCHS):
        for batch in training:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"][:, 0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    assert accuracy(model, unseen) >= 0.97
