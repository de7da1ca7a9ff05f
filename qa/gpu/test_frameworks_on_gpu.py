"""CUDA tensors on their way in from real frameworks, and on their way out."""

import os

import numpy as np
import pytest

import pipeflow
from pipeflow import fn, pipeline_def, types
from qa.support.conformance import picture, run_on
from qa.support.external import streaming

torch = pytest.importorskip("torch")
cupy = pytest.importorskip("cupy")
from pipeflow.plugin import pytorch  # noqa: E402

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SLOW = 60_000_000  # clock cycles
PICTURES = np.stack([picture(20, 30, seed=n) for n in range(8)])
VIEWS = {
    "dense": lambda x: x,
    "strided": lambda x: x[:, ::2, 1:],
    "transposed": lambda x: x.swapaxes(1, 2),
    "collapsed": lambda x: x[:, 3:4],
}


@pipeline_def(batch_size=4, num_threads=2, seed=0)
def mirrored(device="gpu"):
    images = fn.readers.dataset(list(PICTURES), device=device, name="Reader")
    return fn.flip(fn.reshape(images, layout="HWC"))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("upload", [lambda x: torch.from_numpy(x).cuda(), lambda x: cupy.asarray(x)])
@pytest.mark.parametrize("batch", [True, False])
def test_a_source_takes_cuda_tensors(view, upload, batch):
    tensor = VIEWS[view](upload(PICTURES))
    pipe = streaming([tensor] if batch else list(tensor), {"batch_size": 8}, batch=batch, device="gpu")
    np.testing.assert_array_equal(pipe.run()[0].as_cpu().as_array(), VIEWS[view](PICTURES))


def test_a_slow_source_may_reuse_its_memory():
    memory = torch.zeros(3, 1000, dtype=torch.int32, device="cuda")

    def batches():
        for n in range(1, 9):
            torch.cuda._sleep(SLOW)
            yield memory.fill_(n)

    loader = pipeflow.Loader(streaming(batches(), batch=True, device="gpu"))
    assert [np.unique(batch).tolist() for batch in loader] == [[n] for n in range(1, 9)]


def test_feeding_waits_for_the_stream_that_is_named():
    pipe, stream = streaming(None, name="x", device="gpu"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        values = torch.zeros(2, 5, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(SLOW)
        values.fill_(5)
    pipe.feed_input("x", values, cuda_stream=stream)
    np.testing.assert_array_equal(pipe.run()[0].as_cpu().as_array(), np.full((2, 5), 5))


def test_a_python_function_takes_cupy_arrays_and_may_return_torch_tensors():
    def function(sample):
        return sample[::-1], torch.from_dlpack(sample).flip(1)

    results = run_on(lambda x: fn.python_function(x, function=function, num_outputs=2), PICTURES, device="gpu")
    np.testing.assert_array_equal(results, [PICTURES[:, ::-1], PICTURES[:, :, ::-1]])


def test_copies_into_the_callers_memory():
    tensor, expected = mirrored().run()[0].as_tensor(), PICTURES[:4, :, ::-1]
    plain = torch.empty(4, 20, 30, 3, dtype=torch.uint8, device="cuda")
    np.testing.assert_array_equal(pytorch.feed_ndarray(tensor, plain).cpu(), expected)
    tensor.copy_to_external(plain.zero_().data_ptr(), cuda_stream=torch.cuda.current_stream())
    np.testing.assert_array_equal(plain.cpu(), expected)
    planar = torch.empty(4, 3, 20, 30, device="cuda")
    tensor.copy_to(planar, layout="NCHW", scale=0.5, reverse_channels=True)
    np.testing.assert_array_equal(planar.cpu(), expected[..., ::-1].transpose(0, 3, 1, 2) / 2)


def test_dalis_iterator_gives_cuda_tensors():
    batches = [step[0]["x"] for step in pytorch.DALIGenericIterator(mirrored(), ["x"], reader_name="Reader")]
    assert all(batch.is_cuda for batch in batches)
    np.testing.assert_array_equal(torch.cat(batches).cpu(), PICTURES[:, :, ::-1])


def test_host_outputs_are_pinned_on_request():
    batches = list(pytorch.Loader(mirrored("cpu"), pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    np.testing.assert_array_equal(torch.cat(batches), PICTURES[:, :, ::-1])


def test_jax_shares_the_batchs_memory():
    pytest.importorskip("jax")
    from pipeflow.plugin.jax import Loader

    class Recording(Loader):
        def convert(self, tensor):
            return tensor.data_ptr(), super().convert(tensor)

    with Recording(mirrored()) as loader:
        addresses, arrays = zip(*loader, strict=True)
    assert addresses == tuple(array.unsafe_buffer_pointer() for array in arrays)
    np.testing.assert_array_equal(np.concatenate(arrays), PICTURES[:, :, ::-1])


def test_a_profile_and_a_preview_of_a_gpu_pipeline():
    @pipeline_def(batch_size=4, seed=0)
    def define():
        images = fn.reshape(fn.readers.dataset(list(PICTURES)), layout="HWC").gpu()
        return fn.resize(images, size=(20, 30), dtype=types.FLOAT)

    pipe = define()
    assert "resize" in str(pipe.profile(seconds=0.1))
    np.testing.assert_array_equal(np.asarray(pipe.sample(5)).squeeze(), PICTURES[5])
    assert pipe.preview()._repr_png_().startswith(b"\x89PNG")
