"""The evaluation recipe against Pillow, with the sizes that torchvision would ask of it. qa/TL1_parity has the peer."""

import numpy as np
from PIL import Image

from pipeflow import Loader, recipes
from qa.support.conformance import assert_same, picture

# The width and height: as stored, and resized, where the longer side is truncated. Then the crop's left and top,
# where a half is rounded to even.
CASES = [
    ((500, 375), (341, 256), (58, 16)),
    ((333, 500), (256, 384), (16, 80)),
    ((500, 334), (383, 256), (80, 16)),
    ((300, 401), (256, 342), (16, 59)),
    ((150, 101), (380, 256), (78, 16)),
    ((362, 300), (308, 256), (42, 16)),
]


def test_resize_and_centre_crop_round_as_torchvision_does(tmp_path):
    (tmp_path / "class").mkdir()
    expected = []
    for n, (stored, resized, (left, top)) in enumerate(CASES):
        (image := Image.fromarray(picture(*stored[::-1]))).save(tmp_path / f"class/{n}.bmp")
        crop = image.resize(resized, Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
        expected.append(np.float32(crop).transpose(2, 0, 1))
    with Loader(recipes.evaluation(tmp_path, mean=[0], std=[1], device="cpu", batch_size=len(CASES))) as loader:
        assert_same(list(next(iter(loader))["image"]), expected, tolerance=1.01)
