"""Tensors and capsules of every origin and with any strides."""

import ctypes
import math
import os

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeflow import GraphError, fn, pipeline_def
from pipeflow.runtime.inputs import Converter

MEMORY = np.arange(4000, dtype=np.int32)
MIDDLE = 2000
KEPT = []  # what the capsules point to; they have no deleter


class DLTensor(ctypes.Structure):
    _fields_ = [
        *(("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.c_void_p), ("strides", ctypes.c_void_p), ("byte_offset", ctypes.c_uint64)),
    ]


class Legacy(ctypes.Structure):
    _fields_ = [("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p)]


class Versioned(ctypes.Structure):
    _fields_ = [
        *(("version", ctypes.c_uint32 * 2), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p)),
        *(("flags", ctypes.c_uint64), ("tensor", DLTensor)),
    ]


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def capsule(shape, strides=None, offset=0, versioned=False, device=1, code=0, bits=32):
    """A view of `MEMORY` from its element `offset`."""
    extents = np.array([shape, shape if strides is None else strides], np.int64)
    pointers = extents[0].ctypes.data, None if strides is None else extents[1].ctypes.data
    tensor = DLTensor(MEMORY.ctypes.data, (device, 0), len(shape), code, bits, 1, *pointers, 4 * offset)
    managed = Versioned((1, 0), tensor=tensor) if versioned else Legacy(tensor)
    KEPT.append((extents, managed))
    return new_capsule(ctypes.addressof(managed), b"dltensor_versioned" if versioned else b"dltensor", None)


def through(value, batch_size=4, **options):
    pipe = pipeline_def(lambda: fn.external_source([value], **options), batch_size=batch_size, num_threads=1)()
    return pipe.run()[0]


axes = st.lists(st.tuples(st.integers(0, 4), st.integers(-40, 40)), max_size=3)


@settings(max_examples=150)
@given(st.tuples(st.integers(1, 4), st.integers(-40, 40)), axes, st.booleans(), st.booleans(), st.booleans())
@example((2, 1), [(3, 1)], False, True, True)
@example((2, 0), [(3, -1)], True, True, False)
def test_any_strides_are_read_correctly(first, others, versioned, batch, no_copy):
    shape, strides = zip(first, *others, strict=True)
    expected = MIDDLE + np.tensordot(strides, np.indices(shape), 1)  # each element's value is its place
    result = through(capsule(shape, strides, MIDDLE, versioned), batch=batch, no_copy=no_copy).as_array()
    np.testing.assert_array_equal(result if batch else result[0], expected.astype(np.int32), strict=True)


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from([1, 1, 2, 3]), st.integers(-99, 99)), min_size=1, max_size=5), st.data())
def test_collapsed_and_null_strides_need_no_copy(axes, data):
    shape = [size for size, _ in axes]
    strides = [odd if size == 1 else math.prod(shape[n + 1 :]) for n, (size, odd) in enumerate(axes)]
    strides, offset = data.draw(st.sampled_from([strides, None])), data.draw(st.integers(0, 9))
    result = through(capsule(shape, strides, offset, data.draw(st.booleans())), no_copy=True).as_array()
    assert result.ctypes.data == MEMORY[offset:].ctypes.data
    np.testing.assert_array_equal(result, np.arange(offset, offset + math.prod(shape)).reshape(shape))


def test_without_no_copy_the_batch_is_its_own():
    assert not np.shares_memory(through(capsule([2, 3])).as_array(), MEMORY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 10}, "device type 10"),
        ({"device": 4, "versioned": True}, "device type 4"),
        ({"device": 2}, 'needs device="gpu"'),
        ({"code": 10, "bits": 8}, "Convert 8-bit floats"),
        ({"code": 5, "bits": 64}, "complex64"),
    ],
)
def test_unsupported_tensors_are_explained(options, message):
    with pytest.raises(GraphError, match=message):
        through(capsule([2], **options))


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}])
def test_a_capsule_is_consumed_once(options):
    once = np.arange(3).__dlpack__(**options)
    assert through(once).as_array().tolist() == [0, 1, 2]
    with pytest.raises(GraphError, match="consumed already"):
        through(once)


def test_another_kind_of_capsule_is_refused():
    with pytest.raises(GraphError, match="not a DLPack tensor"):
        through(np.random.PCG64().capsule)


def test_numpy_views_and_byte_orders():
    array = np.arange(45, dtype=">u2").reshape(3, 5, 3)
    for view in array, array[:, :4], array[..., ::-1], array.astype("u2").T, np.broadcast_to(array[0], array.shape):
        np.testing.assert_array_equal(through(view, no_copy=True).as_array(), view.astype("u2"), strict=True)


def test_a_torch_view_keeps_its_pending_sign():
    torch = pytest.importorskip("torch")
    assert through(torch.tensor([1 + 2j, 3 - 4j]).conj().imag).as_array().tolist() == [-2, 4]


@pytest.mark.parametrize("framework", ["torch", "paddle", "jax.numpy"])
def test_real_tensors(framework, monkeypatch):
    monkeypatch.setitem(os.environ, "JAX_PLATFORMS", "cpu")
    module = pytest.importorskip(framework)
    make = module.to_tensor if framework == "paddle" else module.asarray
    array = np.arange(24, dtype=np.float32).reshape(2, 1, 3, 4)
    np.testing.assert_array_equal(through(make(array)).as_array(), array, strict=True)
    np.testing.assert_array_equal(through(make(array)[:, :, 1:, ::2]).as_array(), array[:, :, 1:, ::2])
    assert through([make(array[0]), make(array[0, :, :0])]).shape() == [(1, 3, 4), (1, 0, 4)]
    assert through(make(array) > 3).as_array().dtype == bool
    if framework != "jax.numpy":
        tensor = make(array, **{"requires_grad": True} if framework == "torch" else {"stop_gradient": False})
        assert Converter(copy=False).batch(tensor).ctypes.data == tensor.data_ptr()
