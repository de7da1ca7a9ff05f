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
    for shape, resized in {(13, 20, 20): (13, 8, 8), (32, 16, 16): (32, 8, 8), (20, 20, 13): (8, 8, 13)}.items():
        assert eager.resize(torch.zeros(shape), size=8).shape == resized


def test_a_file_is_read_and_decoded_for_operators_that_need_it(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(encoded := encode(PHOTO, "PNG"))
    for file in (encoded, np.frombuffer(encoded, np.uint8), path, str(path)):
        assert np.array_equal(eager.flip(file), PHOTO[:, ::-1])
        assert np.array_equal(eager.decoders.image(file), PHOTO)
    assert eager.shapes(encoded).tolist() == [len(encoded)]
    with pytest.raises(SampleError, match=r"absent\.png"):
        eager.flip(tmp_path / "absent.png")


def test_the_layout_is_that_of_every_input_of_its_rank():
    tiny = PHOTO[:3, :2].transpose(2, 0, 1)
    assert np.array_equal(eager.cat(tiny, tiny, axis_name="W", input_layout="CHW"), np.tile(tiny, 2))


def test_a_sample_that_an_operator_refuses_gets_its_complaint():
    with pytest.raises(SampleError, match="1 or 3 channels, not 4"):
        eager.color_jitter(np.zeros((9, 9, 4), np.uint8), hue=0.1)
    with pytest.raises(SampleError, match="one label, not 2"):
        eager.one_hot([0, 1], num_classes=2)


def test_a_palette_and_a_batch_are_warned_of():
    with pytest.warns(UserWarning, match="indices and not colours"):
        eager.flip(Image.fromarray(PHOTO).convert("P"))
    with pytest.warns(UserWarning, match="no other to mix it with"):
        eager.mixup(np.stack([PHOTO, PHOTO]))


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
