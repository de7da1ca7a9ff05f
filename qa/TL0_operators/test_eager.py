"""Operators that run at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from pipeflow import GraphError, SampleError, eager, fn
from pipeflow.graph import registry
from pipeflow.testing.inputs import picture
from pipeflow.testing.running import run_on
from qa.support.imaging import encode

PHOTO = picture(21, 30)


@pytest.mark.parametrize(
    ("name", "options"),
    [("resize", {"size": 12}), ("gaussian_blur", {"sigma": 2}), ("color_jitter", {"hue": 0.4, "seed": 3})],
)
def test_every_kind_of_image_gets_the_pipelines_result(name, options):
    (expected,) = run_on(lambda images: getattr(fn, name)(images, **options), [PHOTO], layout="HWC")
    call = getattr(eager, name)
    for image in (PHOTO, Image.fromarray(PHOTO), eager.decoders.image(encode(PHOTO, "PNG")), np.asfortranarray(PHOTO)):
        assert np.array_equal(call(image, **options), expected)
    planar = call(PHOTO.transpose(2, 0, 1), **options)
    assert abs(planar.transpose(1, 2, 0) - expected.astype(int)).max() <= 1


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(18.0).reshape(3, 2, 3).requires_grad_()
    assert torch.equal(eager.flip(tensor), tensor.flip(2))
    assert torch.equal(eager.flip(tensor, input_layout="HWC"), tensor.flip(1))


def test_a_tensor_may_have_many_channels():
    torch = pytest.importorskip("torch")
    assert eager.resize(torch.zeros(13, 20, 20), size=8).shape == (13, 8, 8)


def test_a_list_of_images_is_not_taken_for_a_volume():
    for image in (PHOTO, Image.fromarray(PHOTO)):
        with pytest.raises(GraphError, match="not a list of images"):
            eager.resize([image, image], size=8)


def test_any_number_of_inputs_and_outputs():
    assert eager.cat(np.arange(2), np.arange(3)).tolist() == [0, 1, 0, 1, 2]
    assert eager.one_hot(2, num_classes=3).tolist() == [0, 0, 1]
    assert eager.reductions.sum([1, 2, 3]) == 6
    assert eager.random.uniform(shape=4).tolist() != eager.random.uniform(shape=4).tolist()
    assert [frame.tolist() for frame in eager.element_extract(np.eye(2), element_map=(1, 0))] == [[0, 1], [1, 0]]
    assert eager.as_text(b"caf\xc3\xa9") == eager.as_text(memoryview(b"caf\xc3\xa9")) == "café"


def test_results_are_arrays_of_their_own():
    result = eager.reshape(PHOTO, shape=[-1])
    assert result.flags.writeable and not np.shares_memory(result, PHOTO)


def test_every_operator_but_the_sources_is_there_with_its_docstring():
    for name, entry in list(registry.entries.items()):
        if not name.startswith(("readers.", "external_source")):
            assert eval(f"eager.{name}").__doc__ == entry.function.__doc__
    assert "resize" in dir(eager) and "image" in dir(eager.decoders)
    with pytest.raises(AttributeError, match="needs a pipeline"):
        eager.readers  # noqa: B018
    with pytest.raises(AttributeError, match="Did you mean 'resize'"):
        eager.resise  # noqa: B018


def test_no_thread_is_left_by_calls_or_by_mistakes():
    before = set(threading.enumerate())
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(image, PHOTO[:, ::-1]) for image in pool.map(eager.flip, [PHOTO] * 20))
    with pytest.raises(GraphError, match=r"test_eager\.py.*size"):
        eager.resize(PHOTO)
    with pytest.raises(SampleError, match=r"decoders\.image"):
        eager.decoders.image(b"no image")
    assert set(threading.enumerate()) <= before
