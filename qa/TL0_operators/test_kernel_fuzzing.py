"""Compiled code stays inside its buffers, whatever a file claims or a chain asks for."""

import os
import subprocess
import sys

import pytest

from qa.support import ROOT


@pytest.mark.parametrize(("target", "count"), [("jpegs", 2000), ("chains", 120)])
def test_with_bounds_checks(target, count):
    command = [sys.executable, "-m", "qa.support.fuzz", target, "1", str(count)]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    # An exception in a C callback is only printed.
    complaints = [line for line in result.stderr.splitlines() if not line.startswith("pipeflow: compiling")]
    assert result.returncode == 0 and not complaints, result.stderr[-3000:]
