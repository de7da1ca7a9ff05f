"""Helpers that tests and benchmarks share."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("PIPEFLOW_TEST_DATA") or ROOT.parent / "shared" / "data")
