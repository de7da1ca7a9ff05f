"""Every kernel that the registry's examples use compiles to a cubin, with no spills and no float64."""

import re

import numpy as np
import pytest

from pipeflow.cuda import compiler
from pipeflow.cuda.kernel import gpu_kernel
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.support.gpu_checks import CHAINS, GPU_EXAMPLES, folder, run_example  # noqa: F401


@pytest.fixture(scope="module")
def kernels(folder):  # noqa: F811
    with emulating(EmulatedDevice()) as device:
        for example in GPU_EXAMPLES + CHAINS:
            run_example(example, folder, "gpu")
    assert len(device.loaded) > 5
    return device.loaded


def defects(kernel, capability):
    ptx = compiler.to_ptx(kernel, capability)
    cubin, report = compiler.link(ptx, capability)
    assert cubin.startswith(b"\x7fELF")
    local_memory = re.findall(r"(\d+) (?:bytes spill|bytes stack|stack,|bytes lmem)", report)
    assert local_memory, f"the assembler's report has changed: {report}"
    return {"float64": ".f64" in ptx, "local memory": any(map(int, local_memory)), "a call": "call.uni" in ptx}


@pytest.mark.parametrize("capability", [(8, 0), *(pytest.param(c, marks=pytest.mark.slow) for c in [(7, 5), (9, 0)])])
def test_kernels_compile_cleanly(kernels, capability):
    for kernel in kernels:
        found = defects(kernel, capability)
        assert not any(found.values()), (kernel.body.__name__, kernel.dtypes[-2:], found)


def test_the_checks_notice_float64_and_local_memory():
    @gpu_kernel(np.float32)
    def careless(sample, y, x, values):
        v = values
        values[x] = (v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7])[x % 8] * 0.1 + np.sin(values[y])

    found = defects(careless, (8, 0))
    assert found["float64"] and found["local memory"]


def test_a_cubin_is_cached_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    @gpu_kernel(np.int32)
    def small(sample, y, x, values):
        values[0] = 1

    monkeypatch.setenv("PIPEFLOW_CACHE_DIR", str(tmp_path))
    with compiler.cubin_file(small, (8, 0)) as path:
        cubin = path.read_bytes()
    with compiler.cubin_file(small, (8, 0)) as cached:
        assert tmp_path in cached.parents
    cached.write_bytes(cubin[:100])
    with compiler.cubin_file(small, (8, 0)) as path:
        assert len(path.read_bytes()) == len(cubin)
