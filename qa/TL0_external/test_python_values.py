"""What goes in and comes out as PyTorch users write it: nested items, text, lists, bfloat16 and torch's types."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from pipeflow import GraphError, Loader, SampleError, SampleWarning, fn, pipeline_def, types
from pipeflow.plugin import pytorch
from qa.TL1_frameworks.conftest import gpu  # noqa: F401

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)


def batches(items, graph=lambda nodes: nodes, loader=pytorch.Loader, batch_size=2, **settings):
    define = pipeline_def(lambda: graph(fn.readers.dataset(items)), batch_size=batch_size, num_threads=1, **settings)
    with loader(define()) as opened:
        return list(opened)


def test_items_keep_their_nesting():
    def item(n):
        return {"views": [np.full(4, n), np.full(2, -n)], "parts": [{"id": n, "name": f"n{n}"}], "pair": (n, [n, n])}

    def graph(nodes):
        nodes["parts"][0]["name"] = fn.as_text(nodes["parts"][0]["name"])
        return nodes

    (batch,) = batches([item(1), item(2)], graph)
    assert type(batch["views"]) is list and batch["views"][1].tolist() == [[-1, -1], [-2, -2]]
    assert batch["parts"][0]["id"].tolist() == [1, 2] and batch["parts"][0]["name"] == ["n1", "n2"]
    assert type(batch["pair"]) is tuple and batch["pair"][1].tolist() == [[1, 1], [2, 2]]


def test_a_longer_list_of_parts_is_not_cut_short():
    with pytest.raises(SampleError, match=r"list\[1\].*item\['words'\] has 3 parts, but the first item's has 2"):
        batches([{"words": ["a", "b"]}, {"words": ["a", "b", "c"]}])
    with pytest.raises(SampleError, match="item has 2 parts, but the first item's has 1"):
        batches([[{"id": 1}], [{"id": 2}, {"id": 3}]])


def test_text():
    assert batches(["naïve", "", "ab", "cd"], fn.as_text) == [["naïve", ""], ["ab", "cd"]]
    assert batches(["ab", "cd"], lambda data: fn.ragged(fn.as_text(data))) == [["ab", "cd"]]
    assert batches([b"caf\xe9"], lambda data: fn.as_text(data, encoding="cp1252")) == [["café"]]
    with pytest.warns(SampleWarning, match=r"list\[0\].*utf-8"):
        assert batches([b"caf\xe9", b"tea"], fn.as_text, on_error="skip") == [["tea"]]
    with pytest.raises(GraphError, match="must be bytes"):
        batches([1], fn.as_text)
    with pytest.raises(GraphError, match="unknown encoding"):
        batches(["a"], lambda data: fn.as_text(data, encoding="utf-9"))


def test_ragged_is_a_list_from_the_first_batch():
    first, second = batches([[1], [2], [3], [4, 5]], lambda rows: (rows, fn.ragged(rows)))
    assert isinstance(first[0], torch.Tensor) and type(first[1]) is list
    assert [row.tolist() for row in first[1] + second[1]] == [[1], [2], [3], [4, 5]]


def awkward_floats():
    """Ties, values beside them, and the ends of the range."""
    upper = np.random.default_rng(0).integers(0, 1 << 16, 500, np.uint32) << 16
    bits = np.add.outer(upper, np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)).ravel()
    ends = np.array([0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x80000000], np.uint32)
    return np.append(bits, ends).view(np.float32)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_bfloat16_rounds_as_torch_does(device, request):
    if device == "gpu":
        request.getfixturevalue("gpu")
    values = awkward_floats()

    def graph(nodes):
        narrow = fn.cast(nodes.to(device), dtype=types.BFLOAT16)
        return narrow.cpu(), fn.cast(narrow, dtype=types.FLOAT).cpu()

    ((narrow, wide),) = batches([values], graph)
    expected = torch.from_numpy(values)[None].bfloat16()
    torch.testing.assert_close(narrow, expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(wide, expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_images_are_normalised_to_bfloat16_in_one_stage(device, request):
    if device == "gpu":
        request.getfixturevalue("gpu")

    @pipeline_def(batch_size=2, num_threads=1)
    def define():
        images = fn.readers.dataset([Image.fromarray(pixels) for pixels in PIXELS]).to(device)
        return fn.crop_mirror_normalize(images, mean=120, std=64, dtype=torch.bfloat16)

    with Loader(define()) as loader:
        (batch,) = loader
        assert loader.pipe.explain().count("crop_mirror_normalize") == 1
    expected = ((torch.from_numpy(PIXELS).permute(0, 3, 1, 2) - 120.0) / 64).bfloat16()
    assert batch.dtype.name == "bfloat16" and batch.astype(np.float32).tolist() == expected.tolist()


def test_bfloat16_comes_in_and_is_computed_with():
    values = torch.tensor([[1.5, -300.0, 7.25], [0.1, 2.0, 1e30]], dtype=torch.bfloat16)
    ((same, scaled, largest, flipped, whole),) = batches(
        list(values), lambda x: (x, x * 3, fn.reductions.max(x), x[::-1], fn.cast(x, dtype=torch.int8))
    )
    for actual, expected in (same, values), (scaled, values * 3), (largest, values.amax(1)), (flipped, values.flip(1)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert whole.tolist() == [[2, -128, 7], [0, 2, 127]]


def test_a_dtype_may_be_torchs():
    for dtype in (torch.float16, torch.float32, torch.int64, torch.uint8, torch.bool):
        assert batches([1], lambda x, dtype=dtype: fn.cast(x, dtype=dtype))[0].dtype == dtype
    with pytest.raises(GraphError, match=r"torch\.complex64 is not a supported"):
        batches([1], lambda x: fn.cast(x, dtype=torch.complex64))


def test_a_torch_image_is_taken_for_chw():
    (batch,) = batches([torch.zeros(3, 20, 30)], lambda images: fn.resize(images, size=(8, 8)))
    assert batch.shape == (1, 3, 8, 8)
    with pipeline_def(lambda: 0, batch_size=1)():
        assert fn.readers.dataset([torch.zeros(3, 20, 3)]).spec.layout == ""


def test_statistics_for_0_to_1_on_uint8_are_warned_of():
    with pipeline_def(lambda: 0, batch_size=1)():
        images = fn.readers.dataset([Image.fromarray(PIXELS[0])])
        with pytest.warns(UserWarning, match="Multiply both by 255") as caught:
            fn.crop_mirror_normalize(images, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
        assert caught.pop(UserWarning).filename == __file__
        with pytest.warns(UserWarning, match="normalize has mean=0.5"):
            fn.normalize(images, mean=0.5, stddev=0.2)
        with pytest.warns(UserWarning, match=r"crop_mirror_normalize takes 0.5 for yes.*coin_flip"):
            fn.crop_mirror_normalize(images, mirror=0.5)
        with warnings.catch_warnings(action="error", category=UserWarning):
            fn.crop_mirror_normalize(images)
            fn.crop_mirror_normalize(images, mean=124, std=58)
            fn.crop_mirror_normalize(images / 255, mean=0.5, std=0.5)


def test_torch_tensors_serve_as_arguments():
    statistics = {"mean": torch.tensor([1.0, 2, 3]), "std": torch.tensor(2.0), "output_layout": "HWC"}
    (batch,) = batches([PIXELS[0]], lambda images: fn.crop_mirror_normalize(images, **statistics))
    np.testing.assert_array_equal(batch[0], (PIXELS[0] - np.float32([1, 2, 3])) / 2)


def test_many_bands_first_without_a_layout_are_warned_of():
    with pytest.warns(UserWarning, match=r"\(13, 20, 24\) is taken as HWC"):
        batches([np.zeros((13, 20, 24), np.uint8)], lambda bands: fn.crop(bands, crop=(8, 8)))


def test_an_operator_on_pixels_warns_of_channels_first_too():
    with pytest.warns(UserWarning, match=r"\(3, 20, 24\) is taken as HWC"):
        batches([np.zeros((3, 20, 24), np.uint8)], fn.random_erasing)


def test_branches_keep_bfloat16_beside_wider_values():
    def graph(wide):
        short, coin = fn.cast(wide, dtype=types.BFLOAT16), fn.random.coin_flip()
        branches = [lambda *values: values, lambda a, b, c: (a * 2, b, c)]
        results = [
            fn.random_apply(short, short, wide, function=branches[1]),
            fn.cond(coin, *branches, short, short, wide),
            fn.switch(coin, branches, short, short, wide),
        ]
        for nodes in results:
            assert [node.spec.dtype.itemsize for node in nodes] == [2, 2, 4]
        return [fn.cast(nodes[1], dtype=types.FLOAT) for nodes in results]

    ((*outputs,),) = batches([np.float32([1.5, 3])], graph)
    assert [np.ravel(output).tolist() for output in outputs] == [[1.5, 3]] * 3


def test_the_library_of_bfloat16_is_imported_only_for_that_type():
    script = """
import sys
from pipeflow import fn, pipeline_def, types
pipeline_def(lambda: fn.cast(types.Constant([1]), dtype=types.FLOAT), batch_size=1)().run()
assert "ml_dtypes" not in sys.modules
assert types.as_dtype("bfloat16").itemsize == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)
