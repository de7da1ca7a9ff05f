"""Single operators beside DALI's CPU ones, on inputs that are already in memory.

The two libraries take turns in one process, with the same threads and batches. Neither copies its input.
"""

import argparse
import importlib
import pkgutil
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import nvidia.dali
import nvidia.dali.math
from PIL import Image

import pipeflow
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Spec
from pipeflow.graph.operator import Operator
from pipeflow.graph.trace import emit
from qa.support import DATA

BATCH, PREFETCHED = 32, 2


@dataclass(frozen=True, eq=False)
class InMemory(Operator):
    samples: np.ndarray
    layout: str

    def infer(self):
        return Spec(self.samples.dtype, self.samples.ndim - 1, self.layout)

    def run_cpu(self, ctx):
        return Ragged.dense(self.samples)


def inputs():
    """A batch and its layout, by the name that expressions use."""
    paths, rng = sorted((DATA / "imagenet").glob("*/*"))[:BATCH], np.random.default_rng(0)
    return {
        "images": (np.stack([Image.open(path).convert("RGB").resize((500, 375)) for path in paths]), "HWC"),
        "audio": (rng.normal(0, 0.1, (BATCH, 160_000)).astype(np.float32), ""),
        "spectrogram": (rng.exponential(1, (BATCH, 257, 1001)).astype(np.float32), "ft"),
        "mel": (rng.exponential(1, (BATCH, 80, 1001)).astype(np.float32), "ft"),
    }


def pipeline(library, expression, batches, threads):
    def source(samples, layout):
        if library is pipeflow:
            return emit(InMemory(samples, layout))
        return library.fn.external_source(lambda: samples, layout=layout, no_copy=True)

    @library.pipeline_def(batch_size=BATCH, num_threads=threads, device_id=None, seed=0)
    def define():
        used = {
            name: source(*batch) for name, batch in batches.items() if re.search(rf"(?<![.\w]){name}\b", expression)
        }
        return eval(expression, {"fn": library.fn, "types": library.types, "math": library.math, "np": np} | used)

    return define()


def seconds_per_sample(pipe, seconds, clock):
    for _ in range(PREFETCHED + 1):
        pipe.run()
    samples, end, start = 0, time.perf_counter() + seconds, clock()
    while time.perf_counter() < end or samples < 4 * BATCH:
        samples += len(pipe.run()[0])
    spent = clock() - start
    time.sleep(3 * spent * BATCH / samples)  # let prefetching come to rest before the other's turn
    return spent / samples


def normal_beside_numpy(rounds, seconds, clock, shape=(3, 224, 224)):
    """How many times as fast as NumPy `random.normal` is, on one thread."""
    pipe = pipeline(pipeflow, f"fn.random.normal(shape={shape})", {}, threads=1)
    plain = SimpleNamespace(run=lambda: [np.random.default_rng().standard_normal((BATCH, *shape), np.float32)])
    ours, theirs = np.median([[seconds_per_sample(p, seconds, clock) for p in (pipe, plain)] for _ in range(rounds)], 0)
    pipe.close()
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the labels")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time instead of the clock's")
    options = parser.parse_args()
    clock, batches, ratios = time.process_time if options.cpu_time else time.perf_counter, inputs(), {}
    print("| Operator | pipeflow, us | DALI, us | Speed-up |\n|---|--:|--:|--:|")
    for module in pkgutil.iter_modules([Path(__file__).parent]):
        cases = importlib.import_module(f"{__package__}.{module.name}").CASES if module.name.endswith("_cases") else {}
        for label, expression in cases.items():
            if re.search(options.only, label):
                pipes = [pipeline(library, expression, batches, options.threads) for library in (pipeflow, nvidia.dali)]
                turns = [[seconds_per_sample(p, options.seconds, clock) for p in pipes] for _ in range(options.rounds)]
                ours, theirs = np.median(turns, axis=0) * 1e6
                ratios[label] = theirs / ours
                pipes[0].close()
                print(f"| {label} | {ours:,.0f} | {theirs:,.0f} | {ratios[label]:.1f}x |", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(f"\nGeometric mean {mean:.2f}x (goal 1.5x); the lowest is {worst} at {ratios[worst]:.2f}x (goal 0.8x).")
    normal = normal_beside_numpy(options.rounds, options.seconds, clock)
    print(f"Image-sized random.normal is {normal:.2f}x as fast as NumPy (goal 1x).")
    return int(mean < 1.5 or ratios[worst] < 0.8 or normal < 1)


if __name__ == "__main__":
    raise SystemExit(main())
