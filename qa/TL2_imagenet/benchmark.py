"""The ImageNet job on the CPU, beside DALI and torchvision. Exits non-zero if a goal is missed."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

from qa.support import DATA, contenders
from qa.support.race import race

FIRST_BATCH = """
import time; start = time.perf_counter()
import pipeflow, sys
next(iter(pipeflow.Loader(pipeflow.recipes.training(sys.argv[1], batch_size=50, num_threads=2, device="cpu"))))
print(time.perf_counter() - start)
"""


def first_batch_seconds(root, cache):
    environment = os.environ | {"PIPEFLOW_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", FIRST_BATCH, root], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=str(DATA / "imagenet"), help="class folders of JPEGs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not os.path.isdir(options.root):
        sys.exit(f"{options.root} does not exist; name a folder of class folders")
    goals = []

    for recipe in ("training", "evaluation"):
        job = {"root": options.root, "recipe": recipe, "threads": options.threads, "batch_size": options.batch_size}
        entrants = {name: (contenders.dali_style, job | {"library": name}) for name in ("pipeflow", "dali")}
        results = race(entrants | {"torchvision": (contenders.torchvision_loader, job)}, options.rounds)
        (ours, our_memory), (dali, dali_memory), (torchvision, _) = results.values()
        rates = f"{ours:.0f} images/s; DALI {dali:.0f}; torchvision {torchvision:.0f} ({ours / torchvision:.2f}x)"
        goals.append((ours >= 2 * dali, f"{recipe}: {ours / dali:.2f}x DALI (goal 2.0x). {rates}"))
        goals.append(
            (our_memory < dali_memory, f"{recipe}: peak memory {our_memory:.0f} MB; DALI {dali_memory:.0f} MB")
        )

    job |= {"library": "pipeflow", "recipe": "training", "threads": 1}
    results = race({"alone": (contenders.dali_style, job), "beside": (contenders.beside_python, job)}, options.rounds)
    (alone, _), (beside, _) = results.values()
    kept = f"{beside / alone:.0%} of its speed (goal 60%). {beside:.0f} of {alone:.0f} images/s"
    goals.append((beside >= 0.6 * alone, f"one worker beside pure Python: {kept}"))

    with tempfile.TemporaryDirectory() as cache:
        cold = first_batch_seconds(options.root, cache)
        warm = statistics.median(first_batch_seconds(options.root, cache) for _ in range(5))
    goals.append((cold < 30, f"import to first batch, first time ever: {cold:.1f} s (goal 30 s)"))
    goals.append((warm < 2, f"import to first batch, kernels cached: {warm:.2f} s (goal 2 s)"))

    for met, line in goals:
        print("ok  " if met else "MISS", line)
    return 0 if all(met for met, _ in goals) else 1


if __name__ == "__main__":
    sys.exit(main())
