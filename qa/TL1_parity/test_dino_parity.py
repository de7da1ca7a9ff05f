"""The DINO example's views beside torchvision's, in distribution."""

import random

import numpy as np
import pytest
from PIL import Image

from pipeflow import Loader
from qa.support.examples import load

pytest.importorskip("torchvision")
import torch

from qa.TL2_dino.peer import Views

COUNT, GATE = 1500, 0.09  # chance alone exceeds that distance once in 100,000 times


def features(views):
    """Of each view: each channel's mean and spread, its colourfulness, its roughness and its left half's mean."""
    wholes = [views.std(axis=1, keepdims=True), abs(np.diff(views)), views[..., : views.shape[3] // 2]]
    return np.column_stack([views.mean(axis=(2, 3)), views.std(axis=(2, 3)), *(x.mean(axis=(1, 2, 3)) for x in wholes)])


def test_each_view_has_torchvisions_distribution(data, tmp_path):
    photo = Image.open(sorted((data / "imagenet").rglob("*.JPEG"))[3]).convert("RGB").resize((100, 75))
    (tmp_path / "class").mkdir()
    photo.save(tmp_path / "class" / "photo.png")
    with Loader(load("dino_views").views(tmp_path, 48, 24, batch_size=COUNT), "pad") as loader:
        ours = next(iter(loader))["views"]
    random.seed(0), torch.manual_seed(0)
    largest, views = 0, Views(48, 24).views
    for n in (0, 1, 2, 9):
        theirs = np.array([views[n](photo).numpy() for _ in range(COUNT)])
        for one, other in zip(features(ours[n]).T, features(theirs).T, strict=True):
            places = np.r_[one, other]
            gaps = np.searchsorted(np.sort(one), places) - np.searchsorted(np.sort(other), places)
            largest = max(largest, abs(gaps).max() / COUNT)
    print(f"largest distance between the distribution functions: {largest:.3f}")
    assert largest < GATE
