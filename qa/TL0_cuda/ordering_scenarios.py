"""Pipelines whose results are right only if every event wait is in place. Run as a script, one wait is left out."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from pipeflow import fn, pipeline_def
from qa.support.conformance import picture
from qa.support.emulator.arrays import DeviceArray
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.support.gpu_checks import encode

STEPS, CONSUMER = 10, 7
ROUTES = {"engine": {"hw_decoder_load": 1}, "workers": {"jpeg_backend": "nvjpeg"}, "kernels": {"jpeg_backend": "cuda"}}


@pipeline_def(batch_size=3, num_threads=2, seed=0, prefetch_queue_depth=1)
def decoding(files, device, variant):
    encoded = fn.readers.file(files=files, random_shuffle=True)[0]
    if variant.endswith("twice"):  # the second decoding reuses the first one's memory and objects
        route = ROUTES[variant.split()[0]]
        return tuple(fn.decoders.image_crop(encoded, crop=40, crop_pos_x=x, device=device, **route) for x in (0, 1))
    if variant.endswith("encoded output"):
        return fn.decoders.image(encoded, device=device, **ROUTES[variant.split()[0]]), encoded
    if variant == "host output":
        images = fn.decoders.image(encoded)
        return images if device == "cpu" else images.gpu(), images
    images = fn.decoders.image(encoded, device=device, jpeg_backend="nvjpeg")
    return images.cpu() if variant == "download" else images


def read_on_a_stream(device, batch):
    """As a framework does: enqueue a read, and drop the tensor long before it runs."""
    array = batch.as_tensor().__dlpack__(stream=CONSUMER).host
    result = np.empty_like(array)
    device.enqueue(CONSUMER, lambda: np.copyto(result, array))
    return result


def read_unordered(device, batch):
    return batch.as_tensor().__dlpack__(stream=-1).host.copy()


def read_by_address(device, batch):
    tensor = batch.as_tensor()
    return device.array(tensor.data_ptr(), int(np.prod(tensor.shape())), None).host.reshape(tensor.shape()).copy()


def read_a_download(device, batch):
    KEPT.append(array := batch.as_cpu().as_array())
    return array.copy()


def read_a_copy_to_an_address(device, batch):
    KEPT.append(target := np.zeros(batch.as_tensor().shape(), np.uint8))
    batch.copy_to_external(target.ctypes.data, cuda_stream=CONSUMER)
    return target.copy()


class Target(DeviceArray):
    """A framework's tensor, which is written only when its stream gets that far."""

    def __dlpack__(self, *, stream=None):
        return self

    def __setitem__(self, key, values):
        self.device.enqueue(self.device.current_stream, lambda: self.host.__setitem__(key, values.host))


def read_a_copy_to_a_tensor(device, batch):
    return batch.copy_to(Target(device, np.zeros(batch.as_tensor().shape(), np.uint8))).host.copy()


KEPT = []  # a copy that was not waited for lands later
SCENARIOS = [
    *(("plain", read) for read in (read_on_a_stream, read_unordered, read_by_address, read_a_download)),
    *(("plain", read) for read in (read_a_copy_to_an_address, read_a_copy_to_a_tensor)),
    ("download", read_a_download),
    ("engine twice", read_on_a_stream),
    ("workers twice", read_on_a_stream),
    ("host output", read_on_a_stream),
    ("engine and encoded output", read_on_a_stream),
    ("kernels twice", read_on_a_stream),
    ("kernels and encoded output", read_on_a_stream),
]


def wrong_scenarios(skipped_wait=None):
    with tempfile.TemporaryDirectory() as root:
        files = [Path(root, f"{n}.jpg") for n in range(9)]
        for n, path in enumerate(files):
            path.write_bytes(encode(picture(48, 64, seed=n), subsampling=0))
        for variant, read in SCENARIOS:
            reference = decoding(files, "cpu", variant)
            expected = [reference.run()[0].as_array() for _ in range(STEPS)]
            with emulating(EmulatedDevice(patience=0.05, skipped_wait=skipped_wait)) as device:
                pipe, results = decoding(files, "mixed", variant), []
                for _ in range(STEPS):
                    outputs = pipe.run()
                    if variant.endswith("output"):
                        outputs[1].at(0)[:] = 0
                    results.append(read(device, outputs[0]))
                    del outputs
                device.drain(CONSUMER)
                pipe.close()
                if device.faults or not all(map(np.array_equal, results, expected)):
                    yield f"{variant}, {read.__name__}"


if __name__ == "__main__":
    name, _, line = sys.argv[1].partition(":")
    print(next(wrong_scenarios((name, int(line)) if line else name), "nothing"), "went wrong", flush=True)
    os._exit(0)
