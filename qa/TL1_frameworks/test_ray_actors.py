"""Runs the Ray checks, and only where Ray can reach nothing but loopback."""

import importlib.util
from pathlib import Path

import pytest

from qa.support.files import finish
from qa.TL1_frameworks.isolation import can_isolate, start_module


@pytest.mark.slow
def test_on_a_local_cluster():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("ray is not installed")
    if not can_isolate():
        pytest.skip("no network namespace can be made here; that takes unshare, ip and user namespaces")
    checks = Path(__file__).with_name("checks_ray.py")
    finish(start_module("pytest", "-q", "-p", "no:cacheprovider", checks, isolated=True), timeout=500)
