"""From the import to the first batch with an empty kernel cache, beside another checkout if one is given.

With one, this exits non-zero if a job takes more than 0.4 of the other's time, or gives another batch.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from qa.support import DATA, ROOT
from qa.TL2_startup import first_batch

GOAL = 0.4


def measure(checkout, job, bytecode):
    """The seconds with an empty cache and with a full one, and the batch's checksum."""
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(str(checkout / part) for part in ("", "operators", "plugins"))
        # An installed package comes with its bytecode.
        variables = {"PYTHONPATH": paths, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        environment = os.environ | variables | {"PIPEFLOW_CACHE_DIR": cache}

        def python(*arguments):
            command = [sys.executable, *arguments]
            done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            return done.stdout.split()

        python("-c", "import pipeflow.fn, numba; numba.njit(lambda: 0)()")
        (cold, checksum), (warm, again) = (python(first_batch.__file__, job, DATA) for _ in range(2))
    if checksum != again:
        sys.exit(f"{job}: the first batch depends on whether the kernels were cached")
    return float(cold), float(warm), checksum


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, metavar="CHECKOUT")
    parser.add_argument("--jobs", nargs="+", choices=first_batch.JOBS, default=list(first_batch.JOBS))
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    checkouts, missed = [ROOT, *([options.other.resolve()] if options.other else [])], False
    with tempfile.TemporaryDirectory() as bytecode:
        for job in options.jobs:
            rounds = [[measure(checkout, job, bytecode) for checkout in checkouts] for _ in range(options.rounds)]
            colds = []
            for checkout, results in zip(checkouts, zip(*rounds, strict=True), strict=True):
                cold, warm, checksums = zip(*results, strict=True)
                colds.append(statistics.median(cold))
                times = f"{colds[-1]:5.1f} s, then {statistics.median(warm):4.1f} s"
                print(f"{job:13} {times}  checksum {checksums[0]:>10}  {checkout}", flush=True)
            if options.other:
                print(f"{job:13} {colds[0] / colds[1]:.2f} of the other's time (goal: {GOAL})")
                missed |= colds[0] > GOAL * colds[1]
                if len({checksum for results in rounds for *_, checksum in results}) > 1:
                    print(f"{job:13} the first batch differs from the other's")
                    missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
