"""The `DataLoader` on an `ImageFolder`, beside torch's on the same objects."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from pipeflow import SampleWarning, samplers
from pipeflow.cli.demo import generate
from pipeflow.plugin.pytorch import DataLoader

EVALUATION = T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("images"), per_class=3)
    return folder


def assert_alike(dataset, **options):
    ours, theirs = DataLoader(dataset, **options), torch.utils.data.DataLoader(dataset, **options)
    for batch, expected in zip(ours, theirs, strict=True):
        assert type(batch) is type(expected) and (batch[0] - expected[0]).abs().mean() < 1 / 255
        assert (batch[0].dtype, batch[0].shape) == (expected[0].dtype, expected[0].shape)
        torch.testing.assert_close(batch[1], expected[1])
    return ours


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 2, "sampler": [3, 3, -1]},
        {"batch_sampler": [[0], [5, 1, 2]]},
        {"batch_size": 4, "num_workers": 1, "collate_fn": lambda items: tuple(default_collate(items[::-1]))},
    ],
)
def test_an_image_folder_is_one_fused_stage_with_torchs_batches(root, options):
    folder = ImageFolder(root, EVALUATION, target_transform=lambda label: label / 2)
    with warnings.catch_warnings(action="error"):
        loader = assert_alike(Subset(Subset(folder, range(11, 0, -1)), torch.tensor([7, 0, 2, 9, 4, 5])), **options)
    assert "decoders.image + " in loader.explain() and "Python" not in loader.explain()


def test_a_balanced_sampler_knows_the_folders_classes(root):
    subset = Subset(ImageFolder(root, EVALUATION), [0, 1, 2, 3])
    loader = DataLoader(subset, 4, sampler=samplers.ClassBalanced(num_samples=8))
    assert sorted(torch.cat([labels for _, labels in loader]).tolist()) == [0] * 4 + [1] * 4


def test_a_changed_transform_takes_effect_in_the_next_epoch(root):
    loader = DataLoader(ImageFolder(root, EVALUATION), 12)
    assert next(iter(loader))[0].shape == (12, 3, 32, 32)
    loader.dataset.transform = T.Compose([T.Resize((8, 8)), T.ToTensor()])
    loader.dataset.samples.pop()
    assert [images.shape for images, _ in loader] == [(11, 3, 8, 8)]


def test_what_is_not_known_runs_as_python_and_is_named(root):
    class Inverted(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return 1 - image, label

    cases = {
        "Lambda": ImageFolder(root, T.Compose([EVALUATION, T.Lambda(lambda image: image * 0.5)])),
        "Inverted overrides": Inverted(root, EVALUATION),
        "gives no tensor": ImageFolder(root, T.Compose([T.Resize((8, 8)), lambda image: np.array(image, float)])),
        "no step of its transform is known": ImageFolder(root, lambda image: EVALUATION(image)),
    }
    for name, dataset in cases.items():
        with pytest.warns(UserWarning, match=name) as caught:
            assert name in assert_alike(dataset, batch_size=5).explain()
        assert len(caught) == 1


@pytest.mark.parametrize(("extra", "collate_fn"), [("text", None), (None, list), (3, list)])
def test_what_a_transform_gives_beside_tensors_keeps_its_type(root, extra, collate_fn):
    folder = ImageFolder(root, T.Compose([EVALUATION, lambda image: (image, extra)]))
    with pytest.warns(UserWarning, match=f"gives {type(extra).__name__}") as caught:
        batch = next(iter(DataLoader(folder, 1, collate_fn=collate_fn)))
    given = batch[0][0][1] if collate_fn else batch[0][1][0]
    assert (type(given), given, len(caught)) == (type(extra), extra, 1)


def test_random_recipes_resume_and_skip_bad_files(tmp_path):
    generate(tmp_path, per_class=3)
    recipe = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])
    dataset = ImageFolder(tmp_path, recipe)
    with open(dataset.samples[4][0], "wb") as file:
        file.write(b"<html>")
    whole, first, second = (DataLoader(dataset, 3, True, seed=seed, on_error="skip") for seed in (0, 0, 1))
    with pytest.warns(SampleWarning, match=dataset.samples[4][0]):
        seen = list(itertools.islice(first, 2))
        second.load_state_dict(first.state_dict())
        torch.testing.assert_close(seen + list(second), expected := list(whole), rtol=0, atol=0)
    assert sorted(torch.cat([labels for _, labels in expected]).tolist()) == dataset.targets[:4] + dataset.targets[5:]
