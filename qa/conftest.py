import os
import re

import pytest
from hypothesis import HealthCheck, settings

from pipeflow.graph.trace import current_trace
from pipeflow.runtime import executor
from pipeflow_operators.storage import window
from qa.support import DATA

# The same examples on every run, and no limit on time: the first example may compile kernels.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# In CI, and in a run that a test has started, nobody reads the list of skips. So only these may occur there.
SKIPS_ARE_FAILURES = os.environ.get("CI") == "true" or "PYTEST_CURRENT_TEST" in os.environ
EXPECTED_SKIPS = (
    "no GPU is usable|there is a GPU|expect CUDA to refuse",
    "mount namespaces|no network namespace|file system has no holes",
    "there is no test data|needs the shared",
    "its example reads no file",
)


def _judged(report):
    if SKIPS_ARE_FAILURES and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not re.search("|".join(EXPECTED_SKIPS), reason):
            report.outcome, report.longrepr = "failed", f"{reason}, which is not among EXPECTED_SKIPS in qa/conftest.py"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield))


@pytest.fixture(autouse=True)
def _no_nodes_from_other_tests():
    """Nodes made outside any pipeline are numbered together, and a random node's draws depend on its number."""
    current_trace.set(None)


@pytest.fixture(autouse=True)
def _patient_closing(request, monkeypatch):
    """Closing gives up on a slow thread, which on a busy machine would go on working under later checks."""
    if not request.node.get_closest_marker("stuck"):
        for module in (executor, window):
            monkeypatch.setattr(module, "_CLOSE_SECONDS", 10)


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"there is no test data in {DATA}; PIPEFLOW_TEST_DATA names another folder")
    return DATA
