"""The 3D example's images and masks stay aligned. In its data, a voxel's value is about twice its class."""

import numpy as np
import pytest

from pipeflow import Loader
from qa.support.examples import call, load

example = load("segmentation_3d")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return load("sample_data").make("volumes", tmp_path_factory.mktemp("volumes"))


def share_with_object(pipe, epochs):
    loader, found = Loader(pipe), []
    for _ in range(epochs):
        for batch in loader:
            np.testing.assert_array_equal(np.rint(batch["image"] / 2), batch["mask"])
            found += batch["mask"].any(axis=(1, 2, 3, 4)).tolist()
    return np.mean(found)


def test_segmentation_3d(root):
    never, biased, always = (share_with_object(example.patches(root, foreground=p), 10) for p in (0, 0.4, 1))
    print(f"patches with an object: {never:.0%} by chance, {biased:.0%} with the bias")
    assert never < 0.25 and always == 1
    assert biased == pytest.approx(0.4 + 0.6 * never, abs=0.12)  # three standard errors


def test_volumes_thinner_than_the_patch_are_padded(root):
    assert share_with_object(example.patches(root, patch=88, foreground=1), 1) == 1


def test_the_default(capsys):
    assert call("segmentation_3d", capsys=capsys).count("(4, 1, 32, 32, 32)") == 4
