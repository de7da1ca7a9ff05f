"""The evaluation recipe beside torchvision's."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeflow import Loader, recipes
from qa.support import DATA

torchvision = pytest.importorskip("torchvision")


@pytest.mark.skipif(not (DATA / "imagenet").is_dir(), reason="needs the shared ImageNet sample")
def test_evaluation_is_within_one_level_of_torchvision():
    transforms = torchvision.transforms
    theirs = torchvision.datasets.ImageFolder(
        DATA / "imagenet",
        transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)]),
        loader=lambda path: ImageOps.exif_transpose(Image.open(path)).convert("RGB"),
    )
    means, largest = [], 0
    with Loader(recipes.evaluation(DATA / "imagenet", mean=[0], std=[1], device="cpu", batch_size=25)) as loader:
        for batch in loader:
            for image, label in zip(batch["image"], batch["label"], strict=True):
                expected, expected_label = theirs[len(means)]
                difference = abs(image.transpose(1, 2, 0) - np.asarray(expected))
                means.append(difference.mean())
                largest = max(largest, difference.max())
                assert label.tolist() == [expected_label]
    print(f"mean {np.mean(means):.3f}, worst image's mean {max(means):.3f}, largest {largest}")
    assert len(means) == len(theirs) and max(means) <= 1
