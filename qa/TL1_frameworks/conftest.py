from unittest import mock

import pytest

import pipeflow.cuda

pytest.register_assert_rewrite("qa.TL1_frameworks.contract")


@pytest.fixture
def gpu():
    """An emulated GPU, number 3."""
    pytest.importorskip("cupy", reason="the cuda12 or cuda13 extra is not installed")
    from qa.support.emulator.device import EmulatedDevice

    device = EmulatedDevice()
    device.id = 3
    with mock.patch.multiple(pipeflow.cuda, obstacle=lambda: None, open_device=lambda device_id: device):
        yield device
    assert not device.faults, device.faults
