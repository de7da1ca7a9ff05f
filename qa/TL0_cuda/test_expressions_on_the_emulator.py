"""Expressions, copies, reductions and branches: the compiled GPU code beside the CPU's."""

import numpy as np
import pytest

from pipeflow import fn, math, types
from qa.support.conformance import assert_same, picture, run_on
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.support.emulator.runners import run_ir
from qa.TL0_cuda.test_compile import defects

IMAGES = [picture(19, 23), picture(2, 4), picture(9, 41), picture(5, 5)]
GRAPHS = {
    "integers": lambda x, k: (x // k + x % (k - 1) + (x >> k) + k**k) * (x[:, :, :1] > 99) - fn.reductions.max(x),
    "floats": lambda x, k: math.clamp(math.sqrt(x) * [1, 2, 3] + math.floor(math.log(x + 1)), k, 30) / math.exp(k),
    "halves": lambda x, k: fn.cast(fn.cast(x / 3, dtype=types.FLOAT16) * k, dtype=types.INT8),
    "branches": lambda x, k: fn.switch(k, [lambda: x[::-1], lambda: ~x, lambda: x.cpu(), lambda: fn.cat(x, x)]),
    "borders": lambda x, k: fn.slice(x, start=[-3, 1], shape=[9, 7], axes=[0, 1], out_of_bounds_policy="reflect"),
    "statistics": lambda x, k: fn.normalize(x, axes=[0, 1], batch=True),
}


def run(graph, images, device):
    choices = [np.array(n % 4, np.int32) for n in range(len(images))]
    return run_on(lambda x, k: graph(x, k.cpu()), images, choices, device=device, prefetch_queue_depth=1)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_compiled_ir_agrees_with_the_cpu(name):
    with emulating(EmulatedDevice(run_ir)) as device:
        ours = run(GRAPHS[name], IMAGES, "gpu")
    assert_same(ours, run(GRAPHS[name], IMAGES, "cpu"), tolerance=1e-5 * (ours[0].dtype.kind == "f"))
    assert device.launches and not device.faults
    assert not any(any(defects(kernel, (8, 0)).values()) for kernel in device.loaded)


def test_launches_do_not_grow_with_the_batch():
    def launches(images):
        with emulating(EmulatedDevice()) as device:
            run(lambda x, k: fn.pad(fn.transpose(GRAPHS["branches"](x, k))), images, "gpu")
        return len(device.launches)

    assert launches(IMAGES * 10) <= 2 * launches(IMAGES * 2)  # prefetching may have started a second batch
