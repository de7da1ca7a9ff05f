"""Opening a long file list, beside DALI. Exits non-zero if that takes over twice DALI's time, or 1 GB of memory."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from qa.support.files import run_python

JOB = """
import json, resource, time
from {package} import fn, pipeline_def

@pipeline_def(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
def listed():
    return tuple(fn.readers.file(file_list={path!r}, name="files"))

pipe, start = listed(), time.perf_counter()
pipe.build()
seconds = time.perf_counter() - start
assert pipe.epoch_size("files") == {lines}
{afterwards}
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))
"""
SAVING = "from pipeflow import Loader; Loader(pipe).state_dict()"


def write(folder, lines):
    """Names like ImageNet's. Only the first file exists, since none is read."""
    Path(folder, "a.jpg").write_bytes(b"x")
    with open(path := f"{folder}/{lines}.txt", "w") as file:
        file.write("a.jpg 0\n")
        file.writelines(f"n{n % 21000:08}/n{n % 21000:08}_{n}.JPEG {n % 21000}\n" for n in range(lines - 1))
    return {"path": path, "lines": lines}


def opened(package, job, afterwards=""):
    """The seconds that `build` takes in a new process, and the most bytes that the process holds."""
    return json.loads(run_python(JOB.format(package=package, afterwards=afterwards, **job))[0].splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000, help="ten times as many are used for the memory")
    parser.add_argument("--rounds", type=int, default=3)
    options, _ = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        long, short = write(folder, options.lines), write(folder, 1)
        cases = [("pipeflow", long), ("pipeflow", short), ("nvidia.dali", long)]
        rounds = [[opened(*case)[0] for case in cases] for _ in range(options.rounds)]
        whole, fixed, dali = map(min, zip(*rounds, strict=True))
        ours = whole - fixed  # every pipeline starts Numba and loads its kernels, whatever it reads
        seconds, memory = opened("pipeflow", write(folder, 10 * options.lines), SAVING)
    results = {
        f"{options.lines:,} lines: {ours / dali:.2f}x DALI's time; {ours:.2f} s, DALI {dali:.2f} s": ours <= 2 * dali,
        f"{10 * options.lines:,} lines and a saved state: {memory / 1e6:,.0f} MB; built in {seconds:.1f} s": memory
        < 1e9,
    }
    print(f"     the whole build: {whole / dali:.2f}x DALI's time, of which a list of one line takes {fixed:.2f} s")
    for line, met in results.items():
        print("ok  " if met else "MISS", line)
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
