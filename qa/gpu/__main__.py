"""Tests, then the benchmark, on a real GPU. Needs no network and no data."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeflow import cuda
from qa.gpu.benchmark import generate
from qa.support import DATA

parser = argparse.ArgumentParser(prog="qa/run gpu", description=__doc__)
parser.add_argument(
    "root",
    nargs="?",
    help="class folders of JPEGs for the benchmark; by default, those of the test data, or else generated ones",
)
options = parser.parse_args()
if obstacle := cuda.obstacle():
    sys.exit(f"qa/run gpu needs a GPU, and none is usable: {obstacle}")
here, pytest = Path(__file__).parent, ["pytest", "-q", "--tb=short"]
# Compiling takes most of the time, so it is spread over the cores. The stream tests watch the whole card's memory.
spread = ["-n", "auto"] if importlib.util.find_spec("xdist") else []
generated = tempfile.TemporaryDirectory()
root = options.root or str(DATA / "imagenet" if (DATA / "imagenet").is_dir() else generate(generated.name))
steps = [
    [*pytest, str(here / "test_jpeg_on_gpu.py")],
    ["qa.jpeg", root],
    ["pipeflow", "doctor"],
    [*pytest, *spread, str(here / "test_conformance_on_gpu.py")],
    [*pytest, str(here / "test_streams_on_gpu.py"), str(here / "test_frameworks_on_gpu.py")],
    ["qa.gpu.benchmark", root],
]
sys.exit(max(subprocess.run([sys.executable, "-m", *step]).returncode != 0 for step in steps))
