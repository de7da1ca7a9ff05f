"""Streams and events, on a device that runs nothing until it must."""

import ast
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from pipeflow import Loader, fn, pipeline_def, recipes, types
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from pipeflow_operators.codecs.jpeg.cuda import entropy, trial
from qa.support import ROOT
from qa.support.emulator.arrays import DeviceArray
from qa.support.gpu_checks import folder, jpegs  # noqa: F401
from qa.TL0_cuda.ordering_scenarios import CONSUMER, read_on_a_stream, wrong_scenarios


def waits_in_the_source():
    """Every call that waits for a CUDA event, as `file:line`."""
    for path in [*ROOT.glob("pipeflow/cuda/*.py"), *ROOT.glob("operators/**/nvjpeg*.py"), ROOT / "pipeflow/tensors.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            called = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
            if called in ("wait", "synchronize", "await_event"):
                yield "cuEventSynchronize" if called == "await_event" else f"{path.name}:{node.lineno}"


def test_results_are_right_with_every_wait_in_place():
    assert list(wrong_scenarios()) == []


@pytest.mark.parametrize("wait", sorted(waits_in_the_source()))
def test_removing_any_one_wait_gives_a_wrong_result(wait):
    command = [sys.executable, "-m", "qa.TL0_cuda.ordering_scenarios", wait]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert output.endswith("went wrong\n") and not output.startswith("nothing")


@pytest.mark.parametrize("gpu_rate", [1, 10**6], ids=["decoded on the host", "decoded on the GPU"])
def test_the_consumer_never_waits_on_the_host_and_memory_stays_flat(gpu, folder, monkeypatch, gpu_rate):  # noqa: F811
    monkeypatch.setattr(trial, "trial_on", lambda device: trial.Trial(None, gpu_rate, 1000))
    settings = {"num_threads": 2, "seed": 0, "prefetch_queue_depth": 1}  # with more lanes, chance decides the count
    pipe = recipes.training(folder, batch_size=7, size=16, device="mixed", **settings)
    for step in range(40):
        for batch in pipe.run().values():
            read_on_a_stream(gpu, batch)
        del batch
        if step == 19:
            warm = len(gpu.allocations)
    pipe.close()
    assert gpu.host_waits and "MainThread" not in gpu.host_waits
    assert len(gpu.allocations) <= warm + 4  # against 140 without reuse


def test_a_ragged_batch_takes_one_upload_and_two_launches(gpu, jpegs):  # noqa: F811
    @pipeline_def(batch_size=3, seed=0, prefetch_queue_depth=0)
    def define():
        encoded = fn.readers.file(files=[path for path in jpegs if "subsampling" in path.name])[0]
        images = fn.resize(fn.decoders.image_random_crop(encoded, device="mixed", hw_decoder_load=1), resize_shorter=40)
        return fn.crop_mirror_normalize(images, crop=32, mirror=fn.random.coin_flip(), mean=(1, 2, 3), std=50)

    pipe = define()
    for _ in range(5):
        pipe.run()
    pipe.close()
    assert (len(gpu.uploads), len(gpu.launches)) == (5, 10)


class Producer:
    """A framework's tensor that is still being computed on the framework's stream."""

    def __init__(self, device, device_id=0):
        self.device, self.device_id, self.values = device, device_id, np.zeros((2, 3), np.int32)
        device.enqueue(9, lambda: self.values.fill(5))

    def __dlpack_device__(self):
        return 2, self.device_id

    def __dlpack__(self, stream):
        self.device.wait(stream, self.device.record(9))
        return DeviceArray(self.device, self.values)


@dataclass(frozen=True)
class Borrow(Operator):
    device_id: int

    def run_gpu(self, ctx, like):
        return ctx.stack([ctx.gpu.borrow(Producer(ctx.gpu.device, self.device_id)) for _ in range(ctx.size)])


@pipeline_def(batch_size=2)
def borrowing(device_id):
    return emit(Borrow(device_id), types.Constant(np.zeros((1, 1), np.int32), device="gpu"))


def test_a_borrowed_tensor_is_read_after_its_producer_has_finished(gpu):
    np.testing.assert_array_equal(borrowing(0).run()[0].as_cpu().as_array(), np.full((2, 2, 3), 5))


def test_a_tensor_from_another_gpu_is_refused(gpu):
    with pytest.raises(ValueError, match="not on GPU 0"):
        borrowing(1).run()


def test_kept_batches_never_change(gpu, folder):  # noqa: F811
    def epochs(device):
        with Loader(recipes.training(folder, batch_size=2, size=8, device=device, seed=0, mean=0, std=1)) as loader:
            loader.convert = lambda tensor: tensor
            kept = [batch["image"] for _ in range(6) for batch in loader]
        return np.concatenate([np.asarray(tensor.as_cpu()) for tensor in kept])

    np.testing.assert_allclose(epochs("mixed"), epochs("cpu"), atol=1)


def test_decoding_never_takes_a_block_that_the_consumer_has_used(gpu, jpegs, monkeypatch):  # noqa: F811
    @pipeline_def(batch_size=2, prefetch_queue_depth=1)
    def define():  # the decoded images and the output have one size, so each would fit the other's block
        return fn.decoders.image(fn.readers.file(files=jpegs[-2:-1])[0], device="mixed")

    copy, uploaded_to, exported = gpu.copy, set(), set()
    monkeypatch.setattr(gpu, "copy", lambda stream, to, *rest: (uploaded_to.add(to), copy(stream, to, *rest)))
    pipe = define()
    for _ in range(12):
        batch = pipe.run()[0]
        exported.add(batch.as_tensor().__dlpack__(stream=7).data.ptr)
        del batch
    pipe.close()
    assert len(exported) < 6 and not exported & uploaded_to


def test_the_jpeg_kernels_never_wait_for_the_consumers_stream(gpu, jpegs, monkeypatch):  # noqa: F811
    @pipeline_def(batch_size=2, prefetch_queue_depth=0)
    def define():  # the labels' block would fit the decoder's table of jobs
        encoded, labels = fn.readers.file(files=jpegs[-1:] * 2)
        return fn.decoders.image(encoded, device="mixed", jpeg_backend="cuda"), labels.gpu()

    def noting_backlog(kernel, *arguments):
        if kernel is entropy.walk:
            backlog.append(len(gpu.streams[CONSUMER]) - gpu.done[CONSUMER])
        run(kernel, *arguments)

    run, backlog = gpu.runner, []
    monkeypatch.setattr(gpu, "runner", noting_backlog)
    pipe = define()
    for _ in range(6):
        for batch in pipe.run():
            read_on_a_stream(gpu, batch)
        del batch
    pipe.close()
    assert [bool(work) for work in backlog] == [False] + [True] * 5  # it has yet to read the batch before


def test_a_batch_beyond_the_grid_limit_is_refused_by_name(gpu):
    @pipeline_def(batch_size=1)
    def define():
        return fn.jitter(types.Constant(np.zeros((270_000, 1, 1), np.uint8), device="gpu"))

    with pytest.raises(ValueError, match="262,140 rows, not 1 of 270,000"):
        define().run()
