"""The real DLIO with pipeflow's loader and with its own. Exits non-zero if pipeflow is ever slower.

Both run with no compute time on files that DLIO generated, which are in the page cache. DLIO's loader is the PyTorch
one, or for tfrecord, which that cannot read, the TensorFlow one. Other files hold one sample, so both loaders read and
decode all of every file in every epoch. DLIO's then delivers a prebuilt array, here of one byte, and ours the real
sample. The time runs from one epoch's start to another's, so it includes what a loader does between epochs, which
DLIO's own figure leaves out.
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from qa.support.dlio import GENERATE, PLUGIN, epoch_starts, loader_for, provide_tfrecord2idx, run_dlio


class Case(NamedTuple):
    format: str
    sample_bytes: int
    files: int  # few, because DLIO's cost for each sample grows with their number
    epochs: int  # timed ones
    samples_per_file: int = 1


CASES = [
    *(Case(format, 114_660, 128, 12) for format in ("jpeg", "png", "npy", "npz", "hdf5")),
    *(Case(format, 8 << 20, 64, 6) for format in ("npy", "npz", "hdf5")),
    Case("csv", 4096, 16, 2),
    Case("tfrecord", 114_660, 8, 6, samples_per_file=128),
]
LOADERS = {"pipeflow": PLUGIN, "DLIO": {}}


def rates(case, folder, threads, rounds):
    """Each loader's median samples/s."""
    samples = case.files * case.samples_per_file
    settings = loader_for(case.format) | {
        "dataset.data_folder": folder / "data",
        "dataset.record_length": case.sample_bytes,
        "dataset.record_length_resize": 1,
        "dataset.num_files_train": case.files,
        "dataset.num_files_eval": 0,
        "dataset.num_samples_per_file": case.samples_per_file,
        "dataset.num_subfolders_train": 0,
        "dataset.num_subfolders_eval": 0,
        "reader.batch_size": max(2, samples // 16),
        "reader.read_threads": threads,
        "reader.sample_shuffle": "off" if case.format == "tfrecord" else "seed",  # as MLPerf Storage's workloads do
        "train.epochs": case.epochs + 2,  # the first starts the workers, and the last marks the end
        "train.computation_time": 0,
    }
    provide_tfrecord2idx(folder)
    run_dlio(folder / "log", settings | GENERATE)
    found = {name: [] for name in LOADERS}
    for turn in range(rounds):
        for name in list(LOADERS)[:: -1 if turn % 2 else 1]:
            run_dlio(folder / "log", settings | LOADERS[name])
            starts = epoch_starts(folder / "log")
            found[name].append(samples * case.epochs / (starts[-1] - starts[1]))
    return [statistics.median(values) for values in found.values()]


def main():
    formats = list(dict.fromkeys(case.format for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    options = parser.parse_args()
    goals = []
    for case in (case for case in CASES if case.format in options.formats):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            ours, theirs = rates(case, Path(folder), options.threads, options.rounds)
        goals.append(ours >= theirs)
        figures = f"{ours / theirs:.2f}x DLIO's loader (goal 1x). Samples/s: pipeflow {ours:,.0f}; DLIO {theirs:,.0f}"
        print("ok  " if goals[-1] else "MISS", f"{case.format} of {case.sample_bytes:,} bytes: {figures}", flush=True)
    return 0 if all(goals) else 1


if __name__ == "__main__":
    sys.exit(main())
