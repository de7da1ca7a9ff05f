"""Handing the ImageNet job's batches to PyTorch and Paddle, as a share of the job's time. Exits non-zero above 2%.

Hand-over is all that a loader does between getting a finished batch and yielding it, and dropping the tensors later.
It is timed on the wall clock while the workers run, so waiting for the GIL or a core counts against it.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import pipeflow
from pipeflow.pipeline import runner_of
from qa.support import DATA

GOAL = 0.02


def measure(framework, root, threads, batch_size, rounds, seconds):
    """For each round: hand-over's share of the time, its seconds per batch, and images per second."""
    pipe = pipeflow.recipes.training(root, batch_size=batch_size, num_threads=threads, device="cpu")
    loader = importlib.import_module(f"pipeflow.plugin.{framework}").Loader(pipe, "drop")
    fetch, fetched = runner_of(pipe).fetch, [0.0]

    def timed_fetch(step):
        result = fetch(step)
        fetched[0] = perf_counter()
        return result

    runner_of(pipe).fetch = timed_fetch
    batches, results = itertools.chain.from_iterable(itertools.repeat(loader)), []
    for _ in range(1 + rounds):
        start, handing, steps = perf_counter(), 0.0, 0
        while perf_counter() - start < seconds:
            next(batches)
            handing += perf_counter() - fetched[0]
            steps += 1
        elapsed = perf_counter() - start
        results.append((handing / elapsed, handing / steps, steps * batch_size / elapsed))
    return results[1:]  # the first warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=str(DATA / "imagenet"), help="class folders of JPEGs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of a round")
    options = parser.parse_args()
    if not os.path.isdir(options.root):
        sys.exit(f"{options.root} does not exist; name a folder of class folders")
    met = []
    for framework in ("pytorch", "paddle"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rounds = process.submit(measure, framework, **vars(options)).result()
        share, each, rate = map(statistics.median, zip(*rounds, strict=True))
        met.append(share < GOAL)
        line = f"{framework}: hand-over is {share:.2%} of the job (goal {GOAL:.0%})"
        print("ok  " if met[-1] else "MISS", f"{line}. {each * 1e6:.0f} us a batch at {rate:.0f} images/s")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
