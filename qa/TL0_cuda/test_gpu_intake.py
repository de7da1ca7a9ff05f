"""CUDA tensors from users' code, on the test device."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from pipeflow import fn, pipeline_def
from qa.support.conformance import run_on
from qa.support.emulator.arrays import DeviceArray
from qa.support.external import streaming

PRODUCERS_STREAM, OTHER_STREAM = 9, 10


class Pending:
    """A framework's tensor whose values a stream has yet to write."""

    def __init__(self, gpu, memory, value, stream=PRODUCERS_STREAM):
        self.gpu, self.memory = gpu, memory
        gpu.enqueue(stream, lambda: memory.fill(value))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.gpu.wait(stream, self.gpu.record(PRODUCERS_STREAM))
        return DeviceArray(self.gpu, self.memory)


@pytest.fixture(autouse=True)
def current_streams(gpu):
    """CuPy's notion of a thread's stream, which on this thread is the default one."""
    gpu._thread.stream = 1
    stream = SimpleNamespace(synchronize=lambda: gpu.drain(gpu.current_stream))
    gpu.xp.cuda = SimpleNamespace(get_current_stream=lambda: stream)


@pytest.mark.parametrize("batch", [True, False])
def test_a_source_may_reuse_its_device_memory(gpu, batch):
    memory = np.zeros((3, 2), np.int32)
    pipe = streaming((Pending(gpu, memory, n) for n in range(1, 7)), batch=batch, device="gpu")
    values = [np.unique(sample).tolist() for _ in range(2) for sample in pipe.run()[0].as_cpu().as_array()]
    assert values == ([[1]] * 3 + [[2]] * 3 if batch else [[n] for n in range(1, 7)])


def test_feeding_waits_for_the_stream_that_is_named(gpu):
    pipe = streaming(None, name="x", device="gpu")
    pipe.feed_input("x", Pending(gpu, np.zeros(2, np.int32), 5, OTHER_STREAM), cuda_stream=OTHER_STREAM)
    assert pipe.run()[0].as_cpu().as_array().tolist() == [5, 5]


def test_a_python_function_runs_on_a_lane_and_may_return_a_frameworks_tensor(gpu):
    def function(sample):
        assert isinstance(sample, DeviceArray) and "lane" in threading.current_thread().name
        return sample + 1, Pending(gpu, np.zeros(2, np.int32), 7)

    def graph(node):
        return fn.python_function(node, function=function, num_outputs=2)

    np.testing.assert_equal(run_on(graph, [np.arange(2)], device="gpu"), ([[1, 2]], [[7, 7]]))


def test_a_data_set_is_uploaded():
    (batch,) = pipeline_def(lambda: fn.readers.dataset([4, 5], device="gpu"), batch_size=2)().run()
    assert (batch.device_id(), batch.as_cpu().as_array().tolist()) == (0, [4, 5])
