import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from pipeflow.plugin.paddle import DALIClassificationIterator, LastBatchPolicy, Loader, feed_ndarray
from qa.support.engine import numbers
from qa.support.handover import made
from qa.TL1_frameworks.contract import *  # noqa: F403


def train(loader, epochs):
    model = paddle.nn.Linear(3, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for _ in range(epochs):
        for x, y in loader:
            optimizer.clear_grad()
            paddle.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    return model.weight.numpy()


@pytest.fixture
def framework():
    return SimpleNamespace(
        plugin="paddle",
        Loader=Loader,
        Tensor=paddle.Tensor,
        address=lambda tensor: tensor.data_ptr(),
        train=train,
        all_types=contextlib.nullcontext,
        widened={"uint16": np.int32},
    )


@pytest.mark.parametrize("epochs", [{"reader_name": "Reader"}, {"size": 5}])
def test_dalis_iterator(epochs):
    pipe = numbers(5, lambda labels: (made(np.float32, labels), labels), reader={"name": "Reader"})
    first, last = DALIClassificationIterator([pipe], last_batch_policy=LastBatchPolicy.PARTIAL, **epochs)
    assert isinstance(first[0]["data"], paddle.Tensor)
    assert (first[0]["data"].tolist(), last[0]["label"].tolist()) == ([0, 1, 2, 3], [[4]])


def test_feed_ndarray():
    (batch,) = numbers(3, batch_size=3).run()
    tensor, addressed = paddle.full((3, 1), -1, "int32"), paddle.full((3, 1), -1, "int32")
    assert feed_ndarray(batch, tensor) is tensor
    feed_ndarray(batch.as_tensor(), ctypes.c_void_p(addressed.data_ptr()))
    assert tensor.tolist() == addressed.tolist() == [[0], [1], [2]]
    with pytest.raises(ValueError, match=r"but the target is paddle.float32 \(3, 1\)"):
        feed_ndarray(batch, paddle.zeros((3, 1)))


def test_a_gpu_output_is_ordered_on_paddles_stream_of_the_pipelines_device(gpu, monkeypatch):
    """Paddle's own from_dlpack runs up to the point where it would need CUDA."""
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(paddle.device.cuda, "current_stream", {3: SimpleNamespace(cuda_stream=77)}.__getitem__)
    loader = Loader(numbers(4, lambda labels: (made(np.float32, labels), labels.gpu()), device_id=3))
    on_host, on_gpu = (batch.as_tensor() for batch in loader.peek())
    assert gpu.is_pinned(on_host.data_ptr()) and not gpu.is_pinned(loader.convert(on_host).data_ptr())
    with pytest.raises(ValueError, match="invalid capsule"):  # the emulator's array in place of a capsule
        loader.convert(on_gpu)
    assert len(gpu.streams[77]) == 1
