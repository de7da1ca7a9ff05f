"""Batches, tensors, and handing them to PyTorch."""

import gc
import importlib
import pickle

import numpy as np
import pytest

import pipeflow
from pipeflow import Loader, fn, types
from qa.support.engine import apply, numbers

IMAGE = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


def ramps(labels):
    return apply(lambda label, generator: np.arange(label), labels)


def test_a_dense_batch():
    batch, _ = numbers(4, lambda labels: (types.Constant(IMAGE, layout="HWC"), labels)).run()
    assert (len(batch), batch.shape(), batch.layout(), batch.dtype) == (4, [(2, 4, 3)] * 4, "HWC", types.UINT8)
    assert np.array_equal(batch.at(-1), IMAGE) and np.array_equal(batch.as_cpu().as_array(), [IMAGE] * 4)
    tensor = batch.as_tensor()
    assert (tensor.shape(), tensor.layout(), tensor.__dlpack_device__()) == ([4, 2, 4, 3], "NHWC", (1, 0))
    assert tensor.data_ptr() == np.from_dlpack(tensor).ctypes.data == batch.at(0).ctypes.data
    assert not np.shares_memory(np.array(tensor), batch.as_array())
    assert batch[1].source_info().endswith("__init__.py")
    with pytest.raises(IndexError):
        batch.at(4)


def test_a_ragged_batch():
    (batch,) = numbers(4, ramps).run()
    expected = [[], [0], [0, 1], [0, 1, 2]]
    assert [np.asarray(tensor).tolist() for tensor in batch] == expected
    with pytest.raises(ValueError, match=r"differ in shape, as \(0,\) and \(1,\)"):
        batch.as_array()
    (samples,) = Loader(numbers(4, ramps))
    assert isinstance(samples, list) and [sample.tolist() for sample in samples] == expected


def test_writing_to_a_constant_output_spoils_no_later_batch():
    pipe = numbers(4, lambda labels: types.Constant(IMAGE), batch_size=1)
    for _ in range(5):
        array = pipe.run()[0].as_array()
        assert np.array_equal(array[0], IMAGE)
        array[:] = 0


def test_batch_info_can_be_sent_to_another_process():
    loader = Loader(numbers(4))
    next(iter(loader))
    info = pickle.loads(pickle.dumps(loader.info))
    assert (info.epoch, info.indices.tolist(), info.valid, info.sources) == (0, [0, 1, 2, 3], 4, loader.info.sources)


def test_torch_shares_the_memory_and_keeps_it_alive():
    torch = pytest.importorskip("torch")
    pipe = numbers(100, lambda labels: apply(lambda label, generator: np.full(2000, label), labels))
    tensor = pipe.run()[0].as_tensor()
    taken = torch.from_dlpack(tensor)
    assert taken.data_ptr() == tensor.data_ptr()
    del tensor
    for _ in range(10):
        pipe.run()
    pipe.close()
    del pipe
    gc.collect()
    assert torch.equal(taken, torch.arange(4.0, dtype=torch.float64)[:, None].expand(4, 2000))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float16", "float32", "bool"])
def test_the_torch_loader_only_converts(dtype):
    torch = pytest.importorskip("torch")

    def graph(labels):
        return {"cast": fn.cast(labels, dtype=np.dtype(dtype)), "ragged": ramps(labels)}

    first, last = importlib.import_module("pipeflow.plugin.pytorch").Loader(numbers(6, graph))
    assert torch.equal(torch.cat([first["cast"], last["cast"]])[:, 0], torch.arange(6).to(getattr(torch, dtype)))
    assert first["cast"].dtype == getattr(torch, dtype)
    assert torch.cat(first["ragged"]).tolist() == [0, 0, 1, 0, 1, 2]


def test_a_ragged_output_stays_a_list_in_a_last_batch_of_one(tmp_path):
    for n in range(3):
        (tmp_path / str(n)).write_bytes(b"x" * (n + 1))
    with pipeflow.Pipeline(2, -1, -1, 0, True, 1) as pipe:  # DALI's positions, and its ways of saying "default"
        pipe.set_outputs(*pipeflow.fn.readers.file(files=sorted(tmp_path.iterdir())))
    assert [tuple(map(type, batch)) for batch in pipeflow.Loader(pipe)] == [(list, np.ndarray)] * 2
