"""Runs each framework's checks in a process of its own: they bring clashing libraries, and a wrong address aborts."""

import importlib.util
from pathlib import Path

import pytest

from qa.support.files import run_python


@pytest.mark.parametrize("framework", ["torch", "paddle", "jax", "tensorflow", "lightning"])
def test_the_loader(framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    run_checks(framework)


def test_the_parquet_data_module():
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("lightning is not installed")
    run_checks("parquet_module")


def run_checks(name):
    checks = str(Path(__file__).with_name(f"checks_{name}.py"))
    code = f"import pytest; raise SystemExit(pytest.main(['-q', '-p', 'no:cacheprovider', {checks!r}]))"
    run_python(code, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1)
