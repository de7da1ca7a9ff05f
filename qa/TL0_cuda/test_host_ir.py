"""The IR that goes to NVVM, run on the host with the production argument packer, gives what the CPU gives."""

import pytest

from qa.support import gpu_checks
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.support.emulator.runners import run_ir
from qa.support.gpu_checks import CHAINS, GPU_EXAMPLES, folder  # noqa: F401


@pytest.mark.parametrize("example", CHAINS + [pytest.param(each, marks=pytest.mark.slow) for each in GPU_EXAMPLES])
def test_the_compiled_ir_agrees_with_the_cpu(folder, example):  # noqa: F811
    with emulating(EmulatedDevice(run_ir)) as device:
        gpu_checks.test_the_gpu_agrees_with_the_cpu(device, folder, example, optimize=True)
