"""`ParquetDataModule` beside Petastorm: shuffled batches of 32 torch tensors from the same files, which Petastorm's
codecs wrote. Exits non-zero if a value differs from Petastorm's, or a case is less than 3 times as fast.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np

from pipeflow.samplers import BlockShuffle
from qa.support import ROOT
from qa.support.race import race
from qa.TL2_petastorm import work

GOAL = 3
CASES = {  # the table, and the transform
    "scalar columns": ("scalars", ""),
    "ndarray cells": ("arrays", ""),
    "JPEG cells": ("images", ""),
    "ndarray cells with a per-row transform": ("arrays", "standardise"),
}


def peer(python, *arguments):
    """The arguments of `subprocess.run`. Petastorm's own workers import from the path too."""
    command = [python, "-m", "qa.TL2_petastorm.peer", *map(str, arguments)]
    return {"args": command, "env": os.environ | {"PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "ignore"}, "text": True}


def loader(path, **arguments):
    from pipeflow.plugin.lightning import ParquetDataModule

    return ParquetDataModule(path, has_val=False, verbose=False, **arguments).train_dataloader()


def with_pipeflow(folder, table, transform, workers, anew):
    """With `anew`, it decodes every row group in every pass and shuffles by blocks, as Petastorm does."""
    import pyarrow.parquet as pq

    group = pq.read_metadata(f"{folder}/{table}/part-0.parquet").row_group(0)
    blocks = {"sampler": BlockShuffle(group.num_rows, 1), "memory_bytes": 8 * group.total_byte_size}
    epochs = loader(
        f"{folder}/{table}",
        steps_per_epoch_train=None,
        transform_spec=getattr(work, transform, None),
        reader_worker_count=workers,
        reader_options=blocks if anew else {},
    )
    batches = itertools.chain.from_iterable(itertools.repeat(epochs))
    next(batches)
    return stepping(lambda: work.rows_in_a_slice(batches))


def with_petastorm(python, folder, table, transform, workers):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(**peer(python, "serve", folder, table, transform, workers), **pipes)
    if not (best := process.stdout.readline().strip()):
        raise RuntimeError("Petastorm did not start")
    print(f"     Petastorm is fastest with {best}", flush=True)

    def step():
        print(file=process.stdin, flush=True)
        return int(process.stdout.readline())

    return stepping(step)


def stepping(step):
    step.prefetched = 2
    return step


def differences(folder):
    """The columns whose type or values are not those that Petastorm reads from its own cells."""
    expected = np.load(f"{folder}/codecs.npz")
    epochs = loader(f"{folder}/codecs", shuffle_size=0, train_batch_size=len(expected["label"]))
    (batch,) = epochs
    epochs.close()
    same = {k for k, v in batch.items() if v.numpy().dtype == expected[k].dtype and np.array_equal(v, expected[k])}
    return sorted({*expected, *batch} - same), len(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--petastorm-python", default=ROOT / ".venv-petastorm/bin/python")
    parser.add_argument("--threads", type=int, default=2, help="workers on each side")
    parser.add_argument("--scale", type=float, default=1.0, help="of the tables' sizes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.8)
    parser.add_argument("--case", default="", help="only the cases with this in their names")
    parser.add_argument("--anew", action="store_true", help="keep no row group for the next pass, as Petastorm does")
    options, _ = parser.parse_known_args()
    python, results = options.petastorm_python, []

    def report(met, text):
        results.append(met)
        print("ok  " if met else "MISS", text, flush=True)

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(**peer(python, "write", folder, options.scale), check=True)
        wrong, count = differences(folder)
        report(not wrong, f"{count - len(wrong)} of {count} columns equal Petastorm's reading {', '.join(wrong)}")
        for title, (table, transform) in CASES.items():
            if options.case in title:
                job = {"folder": folder, "table": table, "transform": transform, "workers": options.threads}
                contenders = {
                    "ours": (with_pipeflow, job | {"anew": options.anew}),
                    "theirs": (with_petastorm, job | {"python": python}),
                }
                (ours, _), (theirs, _) = race(contenders, options.rounds, options.seconds).values()
                ratio = ours / theirs
                report(ratio >= GOAL, f"{title}: {ratio:.2f}x Petastorm, {ours:,.0f} rows/s against {theirs:,.0f}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
