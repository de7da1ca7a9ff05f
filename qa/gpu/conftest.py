import pytest

from pipeflow import cuda

pytest.register_assert_rewrite("qa.support.gpu_checks", "qa.support.jpeg_checks")


@pytest.fixture(autouse=True)
def gpu():
    if obstacle := cuda.obstacle():
        pytest.skip(f"no GPU is usable: {obstacle}")
