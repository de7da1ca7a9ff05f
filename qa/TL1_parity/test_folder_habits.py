"""Less usual things that scripts do with an `ImageFolder`, beside torch's `DataLoader` on the same objects."""

import collections
import multiprocessing
import random

import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from pipeflow import SampleError, SampleWarning
from pipeflow.plugin.pytorch import DataLoader
from pipeflow.testing.inputs import picture

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def root(tmp_path):
    """Two images that are stored on their sides. The first is the darker."""
    (tmp_path / "class").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    for n in range(2):
        Image.fromarray(picture(6, 8, seed=n) // 2 + 128 * n).save(tmp_path / "class" / f"{n}.png", exif=exif)
    return tmp_path


def types_in(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return type(value), [types_in(part) for part in parts]


def assert_alike(loader):
    ours, theirs = list(loader), list(torch.utils.data.DataLoader(loader.dataset, loader.batch_size))
    assert types_in(ours) == types_in(theirs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def loader_of(root, *steps, **options):
    return DataLoader(ImageFolder(root, T.Compose(steps)), 2, **options)


@pytest.mark.parametrize(
    ("steps", "warning"),
    [
        ([lambda image: ImageOps.exif_transpose(image.convert("RGB")), T.ToTensor()], "EXIF"),
        ([T.ToTensor(), T.Normalize(0.5, 0.2), T.ColorJitter(hue=(0.1, 0.1))], "ColorJitter"),
        ([T.ToTensor(), T.Normalize(torch.linspace(0, 1, 144).view(3, 6, 8), 1)], "for each pixel"),
        ([T.ToTensor(), torch.fft.fft2], "complex"),
        ([T.ToTensor(), lambda x: collections.OrderedDict(x=x)], "OrderedDict"),
        ([T.ToTensor(), lambda x: {"views": (x, Pair(-x, (x,))), "shape": x.shape}], "lambda"),
        ([T.ToTensor(), lambda x: {"a": x, "b": -x} if x.mean() < 0.5 else {"b": -x, "a": x}], "lambda"),
    ],
    ids=["exif", "hue", "mean image", "complex", "own container", "tuples", "key order"],
)
def test_what_needs_python_gives_torchs_batches(root, steps, warning):
    with pytest.warns(UserWarning, match=warning) as caught, loader_of(root, *steps) as loader:
        assert_alike(loader)
    assert len(caught) == 1


def test_a_result_that_is_nested_otherwise_is_refused(root):
    loader = loader_of(root, T.ToTensor(), lambda x: {"dark" if x.mean() < 0.5 else "light": x})
    with pytest.warns(UserWarning, match="lambda"), pytest.raises(SampleError, match=r"other keys.*convert=False"):
        list(loader)


def test_the_default_dtype_is_followed(root):
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(UserWarning, match="float64"):
            assert_alike(loader_of(root, T.CenterCrop(4), T.ToTensor()))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_choice_of_one_step(root):
    assert_alike(loader_of(root, T.RandomChoice([T.CenterCrop(4)]), T.RandomOrder([T.Pad(1)]), T.ToTensor()))


def test_text_labels_come_in_a_tuple(root):
    assert next(iter(DataLoader(ImageFolder(root, T.ToTensor(), str), 2)))[1] == ("0", "0")


def test_a_setting_that_repr_leaves_out_may_change_between_epochs(root):
    assert_alike(loader := loader_of(root, step := v2.RandomApply([v2.RandomInvert(1)], 1), T.ToTensor()))
    step.p = 0
    assert_alike(loader)


@pytest.mark.parametrize("draws", [False, True])
def test_a_python_step_sees_what_the_script_changes_between_epochs(root, draws):
    gain = 1
    loader = loader_of(root, T.ToTensor(), lambda x: x * gain + (draws and random.randrange(1)), num_workers=1)
    with pytest.warns(UserWarning, match="lambda") as caught, loader:
        assert_alike(loader)
        gain = 2
        assert_alike(loader)
    assert len(caught) == 1


def test_failures_outlast_the_epoch_of_a_python_step(root):
    loader = loader_of(root, T.ToTensor(), torch.neg, on_error="skip")
    (root / "class" / "1.png").write_text("<html>")
    with pytest.warns(UserWarning, match="neg"), pytest.warns(SampleWarning):
        list(loader), list(loader)
    assert [failure.count for failure in loader.failures] == [2]


@pytest.mark.parametrize("why", ["spawn", "daemon"])
def test_a_step_that_draws_needs_no_workers_where_none_can_be_forked(root, why, monkeypatch):
    if why == "spawn":
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda *_, **__: "spawn")
    else:
        monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.warns(UserWarning, match="no process can be forked"):
        assert_alike(loader_of(root, T.ToTensor(), lambda x: x + random.randrange(1)))
