"""The ImageNet job on a GPU, beside DALI if it is installed and torchvision's GPU decoder otherwise."""

import importlib.util
import io
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from pipeflow import fn, pipeline_def
from pipeflow.cuda.queue import Queue
from pipeflow.families.image import gpu as kernels
from pipeflow.runtime.workers import usable_cores
from qa.support import contenders
from qa.support.conformance import picture
from qa.support.race import race

BATCH_SIZE = 256
VARIANTS = {'jpeg_backend="nvjpeg"': {"jpeg_backend": "nvjpeg"}, "hw_decoder_load=1": {"hw_decoder_load": 1}}


def generate(root):
    """200 JPEGs like ImageNet's in size, bytes and subsampling."""
    for n in range(200):
        (folder := Path(root, str(n % 10))).mkdir(exist_ok=True)
        encoded, shape = io.BytesIO(), [(375, 500), (333, 500), (500, 375)][n % 3]
        Image.fromarray(picture(*shape, seed=n, noise=10)).save(
            encoded, "JPEG", quality=92, subsampling=0 if n % 4 else 2
        )
        (folder / f"{n}.jpg").write_bytes(encoded.getvalue())


def milliseconds(work, repeats=20):
    import cupy

    times = []
    for _ in range(7):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        work()  # keeps the GPU busy while the timed launches are enqueued
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) / repeats)
    return statistics.median(times)


def fused_stage(root):
    """The launches of one batch of the training recipe after decoding, and the fewest bytes that they can move."""

    @pipeline_def(batch_size=BATCH_SIZE, seed=1, prefetch_queue_depth=1)
    def define():
        crops = fn.decoders.image_random_crop(fn.readers.file(file_root=root, random_shuffle=True)[0]).gpu()
        images = fn.resize(crops, size=224)
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=contenders.MEAN, std=contenders.STD)

    with mock.patch.object(Queue, "launch", autospec=True, side_effect=Queue.launch) as launch:
        pipe = define()
        pipe.run()[0].as_cpu()
        pipe.close()
    calls = [call.args for call in launch.call_args_list[:2]]
    assert calls[0][1] is kernels._tabulate
    launches = [
        (queue.device, kernel, kernel.grid(*extent), kernel.pack(arrays), arrays)
        for queue, kernel, extent, *arrays in calls
    ]
    return launches, sum(array.nbytes for array in calls[1][-2:])


def kernel_bandwidth(root):
    """GB/s of the fused stage's two launches together, and of a plain copy on the same GPU."""
    import cupy

    launches, moved = fused_stage(root)
    stage = milliseconds(lambda: [device.launch(kernel, grid, packed) for device, kernel, grid, packed, _ in launches])
    source, target = cupy.random.randint(0, 255, 1 << 30, np.uint8), cupy.empty(1 << 30, np.uint8)
    copy = milliseconds(lambda: target.data.copy_from_device_async(source.data, source.nbytes))
    return stage, moved / stage / 1e6, 2 * source.nbytes / copy / 1e6


def main(root):
    goals, has_dali = [], importlib.util.find_spec("nvidia.dali") is not None
    for recipe, threads in (("training", usable_cores()), ("training", 4), ("evaluation", usable_cores())):
        job = {"root": root, "recipe": recipe, "threads": threads, "batch_size": BATCH_SIZE}
        mixed = job | {"device": "mixed"}
        variants = {"pipeflow": {}} | (VARIANTS if recipe == "training" else {})
        entrants = {name: (contenders.dali_style, mixed | {"library": "pipeflow"} | v) for name, v in variants.items()}
        if has_dali:
            entrants["DALI"] = contenders.dali_style, mixed | {"library": "dali"}
        else:
            entrants["torchvision"] = contenders.torchvision_on_gpu, job
        rates = {name: rate for name, (rate, _) in race(entrants, rounds=3, seconds=1.2).items()}
        ours, (peer, theirs) = rates.pop("pipeflow"), rates.popitem()
        line = f"{recipe}, {threads} threads: {ours:.0f} images/s; {peer} {theirs:.0f} ({ours / theirs:.2f}x"
        line += ", goal 1.2x)" if has_dali else "; DALI is not installed)"
        goals.append((ours >= 1.2 * theirs, line + "".join(f"\n       {name}: {r:.0f}" for name, r in rates.items())))
    time, ours, copy = kernel_bandwidth(root)
    line = f"fused stage: {1000 * time:.0f} us a batch, {ours:.0f} GB/s; a copy {copy:.0f} GB/s"
    line += f" ({ours / copy:.0%}, goal 50%)"
    goals.append((ours >= copy / 2, line))
    for met, line in goals:
        print("ok  " if met else "MISS", line)
    return 0 if all(met for met, _ in goals) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as generated:
        if len(sys.argv) < 2:
            generate(generated)
        sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else generated))
