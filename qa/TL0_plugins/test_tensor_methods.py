"""Copying into a caller's buffer, and DALI's small methods of batches and tensors."""

import ctypes

import numpy as np
import pytest

from pipeflow import Tensor, types
from qa.support.engine import apply, numbers

IMAGE = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10


@pytest.fixture
def batch():
    return numbers(2, lambda labels: types.Constant(IMAGE, layout="HWC"), batch_size=2).run()[0]


@pytest.fixture
def ragged():
    return numbers(4, lambda labels: apply(lambda label, generator: np.arange(label), labels)).run()[0]


def test_copy_to_converts_as_it_writes(batch):
    whole = np.full((3, 3, 2, 4), -1, np.float32)
    target = whole[1:]
    options = {"scale": [1, 0.5, 2], "offset": [0, 1, -3], "reverse_channels": True, "layout": "NCHW"}
    assert batch.copy_to(target, **options) is target
    red, green, blue = IMAGE.transpose(2, 0, 1).astype(float)
    np.testing.assert_array_equal(target, [[blue, green / 2 + 1, red * 2 - 3]] * 2)
    assert (whole[0] == -1).all()


def test_copy_to_a_strided_torch_tensor(batch):
    torch = pytest.importorskip("torch")
    target = torch.zeros(2, 3, 2, 4, dtype=torch.float16).to(memory_format=torch.channels_last)
    batch.copy_to(target, layout="NCHW")
    np.testing.assert_array_equal(target, [IMAGE.transpose(2, 0, 1)] * 2)


def test_copy_to_a_tensor_with_unversioned_capsules(batch):
    torch = pytest.importorskip("torch")

    class Older(torch.Tensor):
        def __dlpack__(self, stream=None):
            return torch.utils.dlpack.to_dlpack(self)

    np.testing.assert_array_equal(batch.copy_to(torch.zeros(2, 2, 4, 3).as_subclass(Older)), [IMAGE] * 2)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (np.float32([-3, 0.6, 254.4, 300, np.nan]), np.uint8, [0, 1, 254, 255, 0]),
        (np.float16([-np.inf, 100, np.inf]), np.int32, [-(2**31), 100, 2**31 - 1]),
        (np.float64([-1e30, 1e30]), np.int64, [-(2**63), 2**63 - 1024]),
        (np.int64([-5, 2**62 + 1]), np.uint64, [0, 2**62 + 1]),
        (np.uint8([5, 200]), np.int8, [5, 127]),
        (np.array([True, False]), np.int8, [1, 0]),
    ],
)
def test_copy_to_rounds_and_clamps(values, dtype, expected):
    assert Tensor(values).copy_to(np.empty(len(values), dtype)).tolist() == expected


def test_copy_to_without_axes_or_elements():
    assert Tensor(np.array(3, np.int32)).copy_to(np.empty((), np.uint8), scale=2, offset=1) == 7
    assert Tensor(np.empty((0, 3), np.float32)).copy_to(np.empty((0, 3), np.uint8), scale=[1, 2, 3]).shape == (0, 3)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (np.empty((2, 2, 2, 4, 3)), {}, r"target has shape \(2, 2, 2, 4, 3\), but the data has \(2, 2, 4, 3\)"),
        (np.broadcast_to(0, (2, 2, 4, 3)), {}, "is read-only"),
        ([], {}, "a NumPy array or a DLPack tensor, not list"),
        (np.empty((2, 2, 4, 3)), {"layout": "CHW"}, "not an order of the data's axes, 'NHWC'"),
        (np.empty((2, 2, 4, 3)), {"scale": [1, 2]}, "one value or one per channel"),
        (np.empty((2, 2, 4, 3)), {"gain": 2}, "no argument 'gain'"),
    ],
)
def test_copy_to_refuses(batch, target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch.copy_to(target, **options)


def test_a_ragged_batch_end_to_end(ragged):
    target = np.full(7, -1.0)
    ragged.copy_to_external(ctypes.c_void_p(target.ctypes.data))
    assert target.tolist() == [0, 0, 1, 0, 1, 2, -1]
    ragged[3].copy_to_external(target.ctypes.data)
    assert target.tolist() == [0, 1, 2, 0, 1, 2, -1]
    reshaped = ragged.as_reshaped_tensor([2, 3])
    assert np.asarray(reshaped).tolist() == [[0, 0, 1], [0, 1, 2]]
    assert reshaped.data_ptr() == ragged.data_ptr() == ragged.at(1).ctypes.data
    with pytest.raises(ValueError, match=r"6 elements, which do not make shape \[4\]"):
        ragged.as_reshaped_tensor([4])
    with pytest.raises(ValueError, match="null pointer"):
        ragged.copy_to_external(ctypes.c_void_p())


def test_squeeze():
    tensor = Tensor(np.zeros((1, 4, 1, 1)), "NHWC")
    assert (tensor.squeeze(1), tensor.squeeze(-1), tensor.shape(), tensor.layout()) == (False, True, [1, 4, 1], "NHW")
    assert (tensor.squeeze(), tensor.squeeze(), tensor.shape(), tensor.layout()) == (True, False, [4], "H")
    with pytest.raises(IndexError):
        tensor.squeeze(1)


def test_set_layout_and_reinterpret(batch):
    batch.set_layout("ABC")
    batch.reinterpret(types.INT8)
    assert (batch.as_tensor().layout(), batch.dtype, batch.at(0)[1, 3, 2]) == ("NABC", types.INT8, 230 - 256)
    assert batch.device_id() is None and not hasattr(batch[0], "__cuda_array_interface__")
    with pytest.raises(ValueError, match="does not fit 3-d"):
        batch[0].set_layout("HW")
    with pytest.raises(ValueError, match="another size"):
        batch[0].reinterpret(types.FLOAT)
