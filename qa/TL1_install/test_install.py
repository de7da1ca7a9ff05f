"""The base install, as a user gets it: in a fresh environment, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from qa.support import ROOT

PACKAGES = ("pipeflow", "pipeflow_operators", "pipeflow_plugins")


def run(*command, cwd, check=True, **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_", "NUMBA_"))}
    result = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def home(request, repository, tmp_path_factory):
    """A folder with pipeflow installed in its `venv`."""
    home = tmp_path_factory.mktemp(request.param)
    run(sys.executable, "-m", "venv", "venv", cwd=home)
    requirement = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", repository, cwd=home)
        (requirement,) = (home / "dist").glob("pipeflow-*-py3-none-any.whl")
    run("venv/bin/pip", "install", requirement, cwd=home)
    yield home
    shutil.rmtree(home)


def test_demo_learns_within_a_minute_of_first_use(home):
    start = time.monotonic()
    result = run("venv/bin/pipeflow", "demo", cwd=home, PIPEFLOW_CACHE_DIR=str(home / "cache"))
    assert time.monotonic() - start < 60
    assert "compiling kernels" in result.stderr
    assert "images/s" in result.stdout
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) > 85


@pytest.mark.parametrize("package", PACKAGES)
def test_package_is_installed_and_typed(home, package):
    found = run("venv/bin/python", "-c", f"import {package}; print({package}.__file__)", cwd=home).stdout
    folder = Path(found.strip()).resolve().parent
    assert folder.is_relative_to(home.resolve() / "venv")
    assert (folder / "py.typed").is_file()


def test_an_operator_module_can_be_imported_first(home):
    run("venv/bin/python", "-c", "import pipeflow_operators.image.geometry.flip", cwd=home)


def test_ops(home):
    listed = json.loads(run("venv/bin/pipeflow", "ops", "--json", cwd=home).stdout)
    assert "decoders.image" in [entry["name"] for entry in listed]


def test_missing_framework_names_its_extra(home):
    result = run("venv/bin/python", "-c", "import pipeflow.plugin.pytorch", cwd=home, check=False)
    assert result.returncode == 1
    assert 'pip install ".[torch]"' in result.stderr
