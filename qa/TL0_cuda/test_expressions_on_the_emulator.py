"""Expressions, copies, reductions and branches: the compiled GPU code beside the CPU's."""

import pytest

from pipeflow import fn
from pipeflow.families import grid
from qa.support.conformance import assert_same
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.support.emulator.runners import run_ir
from qa.support.expressions import GRAPHS, IMAGES, run
from qa.TL0_cuda.test_compile import defects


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


def test_more_frames_than_one_launch_takes(monkeypatch):
    monkeypatch.setattr(grid, "ROWS_PER_LAUNCH", 3)
    with emulating(EmulatedDevice()):
        ours = run(lambda x, k: fn.vignette(x, vignette=k), IMAGES, "gpu")
    assert_same(ours, run(lambda x, k: fn.vignette(x, vignette=k), IMAGES, "cpu"), tolerance=1)
