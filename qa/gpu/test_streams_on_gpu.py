"""Real streams, with PyTorch as the consumer and as a producer."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from pipeflow import DeviceError, fn, pipeline_def, recipes, types
from pipeflow.core.ragged import Ragged
from pipeflow.cuda import compiler
from pipeflow.families.image import copying
from pipeflow.families.image.tables import View
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from pipeflow.plugin.pytorch import Loader
from pipeflow.runtime import copy_kernels
from qa.support.conformance import picture
from qa.support.gpu_checks import encode

torch = pytest.importorskip("torch")
MILLISECOND = 2_000_000  # clock cycles, roughly


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for n in range(96):
        (root / str(n % 4)).mkdir(exist_ok=True)
        pixels = picture(200 + 3 * n, 500 - 2 * n, seed=n, noise=10)
        (root / str(n % 4) / f"{n}.jpg").write_bytes(encode(pixels, subsampling=n % 3, progressive=n % 7 == 0))
    return root


@pipeline_def(batch_size=16, seed=3)
def every_decoder_at_once(root):
    encoded, labels = fn.readers.file(file_root=root, random_shuffle=True)
    images = fn.decoders.image_random_crop(
        encoded, device="mixed", hw_decoder_load=0.3, hybrid_huffman_threshold=140_000
    )
    images = fn.crop_mirror_normalize(fn.resize(images, size=224), mirror=fn.random.coin_flip())
    return {"image": images, "label": labels.gpu()}


def training(root, **settings):
    return Loader(every_decoder_at_once(root, **settings))


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("side_streams", [0, 3])
def test_a_slow_consumer_that_drops_its_tensors_early_reads_the_right_pixels(photos, side_streams, depth):
    with training(photos, num_threads=1, prefetch_queue_depth=1) as loader:
        expected = [batch["image"].cpu() for _ in range(8) for batch in loader]
    streams = [torch.cuda.Stream() for _ in range(side_streams)] or [torch.cuda.default_stream()]
    copies = []
    with training(photos, num_threads=6, prefetch_queue_depth=depth) as loader:
        for _ in range(8):
            batches = iter(loader)
            for _ in range(len(loader)):
                with torch.cuda.stream(streams[len(copies) % len(streams)]):
                    images = next(batches)["image"]
                    torch.cuda._sleep(30 * MILLISECOND * (len(copies) % 3 > 0))
                    copies.append(images.clone())
                    images.fill_(float("nan"))  # a late write must not land in a later batch either
                    del images
    torch.cuda.synchronize()
    assert [
        n for n, (ours, theirs) in enumerate(zip(copies, expected, strict=True)) if not ours.cpu().equal(theirs)
    ] == []


def test_taking_a_batch_does_not_wait_for_the_consumers_stream(photos):
    with training(photos, prefetch_queue_depth=2) as loader:
        for _ in range(10):
            for _ in loader:
                pass
        batches = iter(loader)
        torch.cuda._sleep(1500 * MILLISECOND)
        batch = next(batches)
        assert not torch.cuda.current_stream().query(), "the host waited for the GPU"
        assert batch["image"].is_cuda and batch["label"].is_cuda


def test_tensors_are_not_copies_and_outlive_the_pipeline(photos):
    import cupy

    pipe = recipes.evaluation(photos, batch_size=4)
    batch = pipe.run()["image"]
    tensor, array = torch.from_dlpack(batch.as_tensor()), cupy.from_dlpack(batch.as_tensor())
    assert tensor.data_ptr() == array.data.ptr == batch.as_tensor().data_ptr()
    pipe.close()
    del pipe, batch
    expected = recipes.evaluation(photos, batch_size=4, device="cpu").run()["image"].as_array()
    assert abs(tensor.cpu().numpy() - expected).mean() < 1 / 57


def test_gpu_memory_stays_flat(photos):
    with training(photos) as loader:
        free = []
        for _ in range(60):
            sum(batch["image"].sum() for batch in loader).item()
            free.append(torch.cuda.mem_get_info()[0])
    assert free[29] - free[-1] < 64 << 20  # without reuse it would fall by 1.7 GB


@dataclass(frozen=True)
class FromTorch(Operator):
    def run_gpu(self, ctx, like):
        with torch.cuda.stream(torch.cuda.Stream()):
            values = torch.zeros(ctx.size, 4, 6, dtype=torch.int32, device="cuda")
            torch.cuda._sleep(100 * MILLISECOND)
            borrowed = ctx.gpu.borrow(values.add_(torch.arange(6, device="cuda", dtype=torch.int32))[:, :, ::2])
        return ctx.stack(list(borrowed))


def test_a_torch_tensor_is_read_after_its_producer_has_finished():
    @pipeline_def(batch_size=2)
    def define():
        return emit(FromTorch(), types.Constant(np.zeros((1, 1), np.int32), device="gpu"))

    np.testing.assert_array_equal(define().run()[0].as_cpu().as_array(), np.broadcast_to([0, 2, 4], (2, 4, 3)))


def test_numbas_own_launcher_agrees_with_ours():
    image, kernel = picture(9, 40), copy_kernels.on_gpu(1)
    view = View.of(Ragged.dense(image[None]), "HWC")
    source = torch.from_numpy(image).cuda()
    target = torch.zeros_like(source)
    boxes = copying._boxes(view.table(view.flipped(np.array([[0, 1]]))), "cyx", source.data_ptr(), target.data_ptr())
    torch.cuda.synchronize()
    with compiler.compiling(kernel, torch.cuda.get_device_capability()) as (cuda, entry, _):
        cuda.jit(entry)[kernel.grid(1, 1, 360), kernel.block[::-1]]((cuda.to_device(boxes),))
        cuda.synchronize()

    @pipeline_def(batch_size=1)
    def define():
        return fn.flip(types.Constant(image, device="gpu"))

    np.testing.assert_array_equal(target.cpu(), image[:, ::-1])
    np.testing.assert_array_equal(define().run()[0].as_cpu().at(0), image[:, ::-1])


def test_a_device_that_does_not_exist_is_named(photos):
    with pytest.raises(DeviceError, match="device_id is 99"):
        training(photos, device_id=99)


@pytest.mark.parametrize("ending", ["", "import os; os.fork() or pipe.run(); os.wait()"])
def test_exit_without_close_and_fork(photos, ending):
    start = f"import pipeflow; pipe = pipeflow.recipes.training({str(photos)!r}, batch_size=32); kept = pipe.run()\n"
    done = subprocess.run(
        [sys.executable, "-c", start + ending], capture_output=True, text=True, timeout=90, env=os.environ
    )
    assert done.returncode == 0, done.stderr
    assert "after fork" in done.stderr if ending else "Error" not in done.stderr
