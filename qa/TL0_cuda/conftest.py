import pytest

pytest.importorskip("cupy", reason="the cuda12 or cuda13 extra is not installed")
pytest.importorskip("numba_cuda", reason="the cuda12 or cuda13 extra is not installed")

from qa.support.emulator.device import EmulatedDevice
from qa.support.emulator.nvjpeg import emulating

pytest.register_assert_rewrite("qa.support.gpu_checks", "qa.support.jpeg_checks")


@pytest.fixture
def gpu():
    with emulating(EmulatedDevice()) as device:
        yield device
