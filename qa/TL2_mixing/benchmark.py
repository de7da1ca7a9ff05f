"""Orders at scale: a billion interleaved samples in shards, and the samplers that need tables.

Exits non-zero if a goal is missed. With --other, the tables are timed beside another checkout's.
"""

import argparse
import json
import os
import subprocess
import sys

PRELUDE = """
import json, resource, time
import numpy as np
from pipeflow import Loader, fn, pipeline_def, samplers

class Virtual:
    def __init__(self, size): self.size = size
    def __len__(self): return self.size
    def __getitem__(self, index): return index

def read(size, sampler, ranks=8):
    shuffle = sampler is None or sampler.keyed_by_reader
    return fn.readers.dataset(Virtual(size), sampler=sampler, random_shuffle=shuffle, shard_id=3, num_shards=ranks)

def loader(graph):
    return Loader(pipeline_def(graph, batch_size=256, num_threads=2, seed=0)())

def memory(field):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(field))
"""
BILLION = """
def mix(ranks):
    shards = [np.full(count, 10_000) for count in (70_000, 30_000)]
    sources = [read(int(own.sum()), samplers.ShardShuffle(8, shard_sizes=own), ranks) for own in shards]
    return fn.interleave(sources, weights=[6, 4])

next(iter(loader(lambda: read(10_000, None))))
least, start = memory("VmHWM"), time.perf_counter()
first = loader(lambda: mix(8))
next(iter(first))
begun = time.perf_counter()
state = first.state_dict() | {"position": 256 * 8 * 200_000}
second = loader(lambda: mix(13))
second.load_state_dict(state)
next(iter(second))
print(json.dumps([begun - start, time.perf_counter() - begun, memory("VmHWM"), least]))
"""
TABLES = """
def two_epochs(size):
    values = np.random.default_rng(0).integers(1, 1000, size)
    before, start = memory("VmRSS"), time.process_time()
    with loader(lambda: read(size, samplers.{sampler})) as batches:
        for _ in range(2):
            next(iter(batches))
    return (time.process_time() - start) / 2, (memory("VmHWM") - before) / size

two_epochs(100_000)
print(json.dumps(two_epochs({size})))
"""
RELEASED = [
    *("Indices(np.arange(size))", "Weighted(values)", "Weighted(values, replacement=False)", "ClassBalanced(values)"),
    *("Buckets(values, num_buckets=8)", "ContiguousShards()", "BlockShuffle(1000)", "Distributed()"),
]


def run(job, checkout=None):
    paths = {"PYTHONPATH": os.pathsep.join(f"{checkout}/{part}" for part in ("", "operators", "plugins"))}
    options = {"cwd": checkout, "env": os.environ | paths} if checkout else {}
    return json.loads(subprocess.check_output([sys.executable, "-c", PRELUDE + job], **options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--other", metavar="CHECKOUT")
    options, _ = parser.parse_known_args()
    run(BILLION)  # which compiles the kernels
    first, resume, memory, least = run(BILLION)
    met = [max(first, resume) < 5 and memory < 200e6]
    print(f"a billion samples: first batch {first:.2f} s, resume {resume:.2f} s, {memory / 1e6:.0f} MB")
    print(f"a plain pipeline over 10,000 numbers, which ran first, took {least / 1e6:.0f} MB of that")
    for sampler in [*RELEASED, "Packed(values, capacity=4096)", "Budget(values, max_total=100_000)"]:
        job = TABLES.format(sampler=sampler, size=options.samples)
        seconds, each = run(job)
        met.append(each <= 40)
        line = f"{sampler:38} {seconds:5.2f} CPU s an epoch, at most {each:3.0f} bytes a sample"
        if options.other and sampler in RELEASED:
            theirs, their_bytes = run(job, options.other)
            met.append(seconds <= theirs / 5)
            line += f"; the other {theirs:5.2f} s and {their_bytes:3.0f} bytes: {seconds / theirs:.2f} of its time"
        print(line, flush=True)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
