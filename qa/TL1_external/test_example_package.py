"""The example operator package, installed as a user would install it and found through its entry point."""

import shutil
import subprocess
import sys

import pytest

from qa.support import ROOT
from qa.support.files import run_python

AGAINST_PILLOW = """
import sys
import numpy as np
from PIL import Image, ImageOps
from pipeflow import fn
from qa.support.conformance import assert_same, picture, run_on

def check(device):
    images, thresholds = [picture(9, 31), picture(1, 1), picture(40, 7)], [100, 0, 200]
    def graph(pixels, limits):
        result = fn.example.solarize(pixels, threshold=limits.cpu())
        assert result.device == device
        return result
    expected = [np.array(ImageOps.solarize(Image.fromarray(a), t)) for a, t in zip(images, thresholds)]
    assert_same(run_on(graph, images, list(map(np.array, thresholds)), device=device), expected)

assert "pipeflow_solarize" not in sys.modules
"""
ON_THE_EMULATED_GPU = """
from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating
from qa.TL0_cuda.test_compile import defects

with emulating(EmulatedDevice()) as gpu:
    check("gpu")
assert gpu.launches and not any(defects(gpu.launches[0], (8, 0)).values())
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "docs" / "examples" / "pipeflow_solarize", folder / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder / "site", source], check=True)
    return folder / "site"


def test_on_the_cpu(site):
    run_python(AGAINST_PILLOW + "check('cpu')", path=[site])


def test_on_the_emulated_gpu(site):
    pytest.importorskip("cupy")
    pytest.importorskip("numba_cuda")
    run_python(AGAINST_PILLOW + ON_THE_EMULATED_GPU, path=[site])
