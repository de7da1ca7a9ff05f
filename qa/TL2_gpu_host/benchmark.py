"""What the host spends on each image of the ImageNet job when the GPU decodes, beside the CPU route. It needs no GPU.

The device's launches and its copies of files do nothing, so CuPy's own time for each call is not counted.
"""

import argparse
import contextlib
import ctypes
import mmap
import statistics
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np

from pipeflow.native.tasks import Chain
from pipeflow_operators.codecs.jpeg.cuda import jobs
from pipeflow_operators.codecs.jpeg.cuda.trial import Trial
from qa.support import DATA, contenders
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating

BATCH_SIZE = 256
TABLE_BYTES = 1 << 20  # smaller copies are made, because the lane reads a table back


class IdleDevice(EmulatedDevice):
    def launch(self, kernel, grid, parameters):
        pass

    def copy(self, stream, target, source, size):
        if size < TABLE_BYTES:
            ctypes.memmove(target, source, size)

    def record(self, stream):
        return SimpleNamespace(synchronize=lambda: None)

    def is_pinned(self, address):
        return True

    def _memory(self, size):
        return (memory := mmap.mmap(-1, size)), np.frombuffer(memory, np.uint8)


@contextlib.contextmanager
def time_without_the_gil():
    """A list of the CPU seconds of each call that gives up the GIL."""
    spent = []

    def timed(function):
        def call(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - start)
            return result

        return call

    with mock.patch.object(Chain, "run", timed(Chain.run)), mock.patch.object(jobs, "complete", timed(jobs.complete)):
        yield spent


def microseconds(pipe, batches):
    """CPU time for each image: all of it, and the part that holds the GIL."""
    with time_without_the_gil() as parallel:
        start = time.process_time()
        for _ in range(batches):
            pipe.run()
        total = time.process_time() - start
    return [seconds / batches / BATCH_SIZE * 1e6 for seconds in (total, total - sum(parallel))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=str(DATA / "imagenet"), help="class folders of JPEGs")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with emulating(IdleDevice(), Trial(None, gpu_rate=float("inf"))):
        job = "pipeflow", options.root, "training", 2, BATCH_SIZE
        on_cpu, on_gpu = (contenders.pipeline(*job, device, {"prefetch_queue_depth": 0}) for device in ("cpu", "mixed"))
        for pipe in (on_cpu, on_gpu) * 3:
            pipe.run()
        turns = [microseconds(on_cpu, 3) + microseconds(on_gpu, 40) for _ in range(options.rounds)]
    cpu_route, _, gpu_route, serial = map(statistics.median, zip(*turns, strict=True))
    share = f"1/{cpu_route / gpu_route:.0f} of the CPU route's {cpu_route:.0f} us (goal 1/15)"
    goals = [
        (gpu_route <= cpu_route / 15, f"host CPU time: {gpu_route:.1f} us an image, {share}"),
        (serial <= 8, f"serial Python: {serial:.1f} us an image (goal 8)"),
    ]
    for met, line in goals:
        print("ok  " if met else "MISS", line)
    return not all(met for met, _ in goals)


if __name__ == "__main__":
    raise SystemExit(main())
