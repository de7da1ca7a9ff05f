"""Parquet rows as NumPy batches, beside plain pyarrow. Exits non-zero if an epoch decodes a row group too often."""

import argparse
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeflow import Loader, fn, pipeline_def, samplers
from qa.support.race import race

WIDTH = 128


def write(path, rows, group):
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(0, 1000, rows)} | {f"f{n}": rng.random(rows, np.float32) for n in range(8)}
    columns["embedding"] = pa.FixedSizeListArray.from_arrays(rng.random(rows * WIDTH, np.float32), WIDTH)
    pq.write_table(pa.table(columns), path, row_group_size=group)


def loader(path, batch_size, threads, **arguments):
    define = pipeline_def(lambda: fn.readers.parquet(files=path, **arguments), batch_size=batch_size, seed=0)
    return Loader(define(num_threads=threads))


def stepping(epoch):
    def batches():
        while True:
            yield from epoch()

    stream = batches()
    return lambda: len(next(stream)["label"])


def with_pipeflow(**job):
    epochs = loader(**job)
    return stepping(lambda: epochs)


def with_pyarrow(path, batch_size, threads, shuffle, keep):
    """`keep` holds the whole table in memory. Without it, a shuffle mixes the row groups and the rows within each."""
    pa.set_cpu_count(threads)
    file, rng = pq.ParquetFile(path), np.random.default_rng(0)
    kept = [file.read().combine_chunks()] if keep else None

    def order(count):
        return rng.permutation(count) if shuffle else range(count)

    def epoch():
        for table in kept or map(file.read_row_group, order(file.num_row_groups)):
            (whole,), rows = table.to_batches(), order(len(table))
            for first in range(0, len(whole), batch_size):
                batch = whole.take(rows[first : first + batch_size]) if shuffle else whole.slice(first, batch_size)
                yield {name: as_numpy(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}

    return stepping(epoch)


def as_numpy(column):
    """An array that the caller may keep and change, as pipeflow's are."""
    if pa.types.is_fixed_size_list(column.type):
        return as_numpy(column.flatten()).reshape(-1, WIDTH)
    return column.to_numpy(zero_copy_only=False, writable=True)


def decodes_in_an_epoch(**job):
    calls, original = [], pq.ParquetFile.read_row_group
    pq.ParquetFile.read_row_group = lambda *call, **keywords: calls.append(1) or original(*call, **keywords)
    try:
        with loader(**job) as epochs:
            for _ in epochs:
                pass
    finally:
        pq.ParquetFile.read_row_group = original
    return len(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--group", type=int, default=10_000, help="rows in a row group")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0)
    options, _ = parser.parse_known_args()
    window = 4
    tight = {"memory_bytes": (window + 3) * options.group * (4 * WIDTH + 64)}
    blocks = {"sampler": samplers.BlockShuffle(options.group, window)}
    cases = {  # pipeflow's arguments, and whether pyarrow shuffles and keeps the table
        "in order, decoded each epoch": (tight, False, False),
        "in order, in memory": ({}, False, True),
        "shuffled, in memory": ({"random_shuffle": True}, True, True),
        "shuffled by blocks, decoded each epoch": (tight | blocks, True, False),
        "shuffled from disk (pyarrow: by blocks)": (tight | {"random_shuffle": True}, True, False),
    }
    with tempfile.TemporaryDirectory() as folder:
        job = {"path": f"{folder}/table.parquet", "batch_size": options.batch_size, "threads": options.threads}
        write(job["path"], options.rows, options.group)
        for title, (arguments, shuffle, keep) in cases.items():
            ours, theirs = (with_pipeflow, job | arguments), (with_pyarrow, job | {"shuffle": shuffle, "keep": keep})
            (rate, memory), (plain, plain_memory) = race({0: ours, 1: theirs}, options.rounds, options.seconds).values()
            ratio = f"{rate / plain:.2f}x pyarrow. {rate:,.0f} rows/s in {memory:.0f} MB"
            print(f"     {title}: {ratio}; pyarrow {plain:,.0f} in {plain_memory:.0f} MB", flush=True)
        groups = -(-options.rows // options.group)
        decodes = decodes_in_an_epoch(**job, random_shuffle=True, memory_bytes=0)
    met = decodes == groups
    print("ok  " if met else "MISS", f"a shuffled epoch with no memory: {decodes} decodes of {groups} row groups")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
