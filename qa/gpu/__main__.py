"""Tests, then the benchmark, on a real GPU. Needs no network and no data."""

import argparse
import subprocess
import sys
from pathlib import Path

from pipeflow import cuda

parser = argparse.ArgumentParser(prog="qa/run gpu", description=__doc__)
parser.add_argument("root", nargs="?", help="class folders of JPEGs for the benchmark; by default, generated ones")
options = parser.parse_args()
if obstacle := cuda.obstacle():
    sys.exit(f"qa/run gpu needs a GPU, and none is usable: {obstacle}")
steps = [
    ["pipeflow", "doctor"],
    ["pytest", "-q", "--tb=short", str(Path(__file__).parent)],
    ["qa.gpu.benchmark", *filter(None, [options.root])],
]
sys.exit(max(subprocess.run([sys.executable, "-m", *step]).returncode != 0 for step in steps))
