import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeflow import types
from pipeflow.plugin.pytorch import Loader, feed_ndarray
from qa.support.engine import numbers
from qa.support.handover import made
from qa.TL1_frameworks.contract import *  # noqa: F403


def train(loader, epochs):
    weights = torch.zeros(3, 1, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(x @ weights, y).backward()
            optimizer.step()
    return weights.detach().numpy()


@pytest.fixture
def framework():
    return SimpleNamespace(
        plugin="pytorch",
        Loader=Loader,
        Tensor=torch.Tensor,
        address=torch.Tensor.data_ptr,
        train=train,
        all_types=contextlib.nullcontext,
        widened={},
    )


def test_pinning_without_cuda_warns():
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        (labels,) = Loader(numbers(3), pin_memory=True)
    assert labels.tolist() == [[0], [1], [2]]


def test_pinning_allocates_on_the_pipelines_device(monkeypatch):
    """With stand-ins for torch's CUDA functions."""
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", lambda device: calls.append(device) or contextlib.nullcontext())
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: calls.append(options) or torch.zeros_like(like))
    (labels,) = Loader(numbers(3, device_id=2), pin_memory=True)
    assert labels.tolist() == [[0], [1], [2]] and calls == [2, {"pin_memory": True}]


def test_feed_ndarray():
    (batch,) = numbers(3, batch_size=3).run()
    whole = torch.full((3, 2), -1, dtype=torch.int32)
    assert feed_ndarray(batch, target := whole[:, 1:]) is target
    assert whole.tolist() == [[-1, 0], [-1, 1], [-1, 2]]
    assert feed_ndarray(batch[2], torch.empty(1, dtype=torch.int32)).tolist() == [2]
    for wrong in (whole, torch.empty(3, 1)):
        with pytest.raises(ValueError, match=r"the data is torch.int32 \(3, 1\), but the target is"):
            feed_ndarray(batch, wrong)


def test_a_gpu_output_is_ordered_on_torchs_stream_of_the_pipelines_device(gpu, monkeypatch):
    """torch's own from_dlpack runs up to the point where it would need CUDA."""
    unpack, streams = torch._C._from_dlpack, {"cuda:3": SimpleNamespace(cuda_stream=77)}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    monkeypatch.setattr(
        torch._C, "_from_dlpack", lambda capsule: capsule if hasattr(capsule, "host") else unpack(capsule)
    )
    pipe = numbers(4, lambda labels: (labels.gpu(), made(np.float32, labels)), device_id=3)
    assert gpu.is_pinned(Loader(pipe).peek()[1].data_ptr())
    on_gpu, on_host = next(iter(Loader(pipe)))
    assert on_gpu.__dlpack_device__() == (2, 3) and len(gpu.streams[77]) == 1
    gpu.drain(77)
    assert on_gpu.host.tolist() == [[0], [1], [2], [3]]
    assert not gpu.is_pinned(on_host.data_ptr()), "a non-blocking upload could outlive the pool's buffer"


def test_copies_out_of_the_gpu(gpu):
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    pipe = numbers(4, lambda labels: types.Constant(image, layout="HWC").gpu(), batch_size=1, device_id=3)
    expected = image.transpose(2, 0, 1)[None, ::-1] * np.reshape([1, 2, 3], (3, 1, 1)) + 1
    options = {"scale": [1, 2, 3], "offset": 1, "reverse_channels": True, "layout": "NCHW"}
    np.testing.assert_array_equal(pipe.run()[0].copy_to(torch.empty(1, 3, 2, 2), **options), expected)

    on_gpu = gpu.array(gpu.allocate(24).ptr, 24, None).view(np.int16).reshape(1, 3, 2, 2)
    target = SimpleNamespace(__dlpack_device__=lambda: (2, 3), __dlpack__=lambda stream: on_gpu)
    pipe.run()[0].copy_to(target, **options)
    np.testing.assert_array_equal(on_gpu.host, expected)
    with pytest.raises(ValueError, match="the target is on GPU 3, but the data is not"):
        pipe.run()[0].as_cpu().copy_to(target)

    (batch,), plain = pipe.run(), np.zeros(12, np.uint8)
    batch.copy_to_external(ctypes.c_void_p(plain.ctypes.data), SimpleNamespace(cuda_stream=77), non_blocking=True)
    assert not plain.any()
    gpu.drain(77)
    assert plain.tolist() == list(range(12)) and batch.device_id() == 3
    assert batch[0].__cuda_array_interface__["data"][0] == batch.data_ptr()
