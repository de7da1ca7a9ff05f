"""The ImageNet job on a GPU, beside torchvision's GPU decoder, nvJPEG, and DALI if it is installed."""

import importlib.util
import io
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from unittest import mock

import numpy as np
from PIL import Image

from pipeflow import fn, pipeline_def, recipes
from pipeflow.cuda.queue import Queue
from pipeflow.families.image import gpu as kernels
from pipeflow.runtime.workers import usable_cores
from qa.support import contenders
from qa.support.conformance import picture
from qa.support.race import race

BATCH_SIZE = 256
VARIANTS = {f'jpeg_backend="{name}"': {"jpeg_backend": name} for name in ("cuda", "libjpeg")}
VARIANTS |= {'jpeg_backend="nvjpeg"': {"jpeg_backend": "nvjpeg"}, "hw_decoder_load=1": {"hw_decoder_load": 1}}


def generate(root):
    """200 JPEGs like ImageNet's in size, bytes and subsampling, each with Huffman tables of its own."""
    for n in range(200):
        (folder := Path(root, str(n % 10))).mkdir(exist_ok=True)
        encoded, shape = io.BytesIO(), [(375, 500), (333, 500), (500, 375)][n % 3]
        quality, subsampling = (75, 85, 90, 92, 96, 100)[n // 4 % 6], 0 if n % 4 else 2
        pixels = picture(*shape, seed=n, noise=6)
        Image.fromarray(pixels).save(encoded, "JPEG", quality=quality, subsampling=subsampling, optimize=True)
        (folder / f"{n}.jpg").write_bytes(encoded.getvalue())
    return root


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


def training_rates(root, steps=60):
    """Images/s of a ResNet-50 loop that pipeflow feeds, and of one that is fed a constant batch, in turns."""
    import torch
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    pipe = recipes.training(root, batch_size=BATCH_SIZE, num_threads=4, device="mixed", seed=1)

    def loaded():
        return [torch.from_dlpack(batch.as_tensor()) for batch in pipe.run().values()]

    def rate(next_batch):
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(steps):
            images, labels = next_batch()
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels[:, 0] % 1000)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        torch.cuda.synchronize()
        return steps * BATCH_SIZE / (perf_counter() - start)

    constant = loaded()
    turns = [(rate(loaded), rate(lambda: constant)) for _ in range(4)]
    pipe.close()
    return np.median(turns[1:], axis=0)


def main(root):
    goals, has_dali = [], importlib.util.find_spec("nvidia.dali") is not None
    for recipe, threads, goal in (("training", 4, 20_000), ("training", 16, 30_000), ("evaluation", 16, 0)):
        job = {"root": root, "recipe": recipe, "threads": min(threads, usable_cores()), "batch_size": BATCH_SIZE}
        mixed = job | {"device": "mixed"}
        variants = {"pipeflow": {}} | (VARIANTS if recipe == "training" else {})
        entrants = {name: (contenders.dali_style, mixed | {"library": "pipeflow"} | v) for name, v in variants.items()}
        entrants["torchvision"] = contenders.torchvision_on_gpu, job
        if has_dali:
            entrants["DALI"] = contenders.dali_style, mixed | {"library": "dali"}
        rates = {name: rate for name, (rate, _) in race(entrants, rounds=3, seconds=1.2).items()}
        ours = rates.pop("pipeflow")
        line = f"{recipe}, {job['threads']} threads: {ours:.0f} images/s" + f" (goal {goal})" * bool(goal)
        others = "".join(f"\n       {name}: {rate:.0f} ({ours / rate:.2f}x)" for name, rate in rates.items())
        goals.append((ours >= goal, line + others))
    fed, constant = training_rates(root)
    line = f"ResNet-50: {fed:.0f} images/s, {fed / constant:.0%} of {constant:.0f} on a constant batch (goal 95%)"
    goals.append((fed >= 0.95 * constant, line))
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
