import pytest
from hypothesis import HealthCheck, settings

from qa.support import DATA

# The same examples on every run, and no limit on time: the first example may compile kernels.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"there is no test data in {DATA}; PIPEFLOW_TEST_DATA names another folder")
    return DATA
