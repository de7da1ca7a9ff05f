"""From what the ranks measured to the figures and the warnings."""

import contextlib
import os
import re
import socket
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeflow_operators.storage import is_url
from pipeflow_plugins.iobench.reading import Split
from pipeflow_plugins.iobench.settings import Workload
from pipeflow_plugins.iobench.training import Record, Stretch

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host() -> tuple[str, int]:
    """This machine's name, and the most that its page cache can hold."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # not in a container, or "max"
            limits.append(int(Path(path).read_text()))
    return socket.gethostname(), min(limits)


def doubts(train: Split, stored_bytes: int, memory_bytes: int) -> Iterator[str]:
    """Why the figures may not be those of the storage. These are known before the run."""
    if stored_bytes <= memory_bytes and not is_url(train.paths[0]):
        yield (
            f"the training set ({size_text(stored_bytes)}) fits in the page cache ({size_text(memory_bytes)}), so this "
            "may measure memory and not storage. MLPerf Storage asks for 5 times the hosts' memory"
        )
    if (match := re.search(r"_of_(\d+)\.[\w.]+$", train.paths[0])) and int(match[1]) != len(train.paths):
        yield f"the names say that there are {int(match[1]):,} training files, but there are {len(train.paths):,}"
    if not train.paths[0].endswith(train.format):
        yield "compressed CSV files are unpacked once into the cache directory, so this measures that disk"


def summarise(
    workload: Workload, train: Split, stored_bytes: int, records: Sequence[Record], warnings: Sequence[str]
) -> dict[str, Any]:
    """The report, as JSON data. There is a record for each rank."""
    training, evaluation = ([record.stretches[split] for record in records] for split in ("train", "valid"))
    checkpoints, notes = records[0].checkpoints, list(warnings)
    for name, stretches in (("training", training[0]), ("evaluation", evaluation[0])):
        if stretches and all(stretch.utilization is None for stretch in stretches):
            notes.append(f"{name} never takes two steps in a row, so its utilization is unknown and is given as 0")
    if workload.checkpoint_dir is not None and not checkpoints:
        notes.append("the run ended before its first checkpoint was due")
    written, seconds = len(checkpoints) * workload.checkpoint_bytes, sum(seconds for _, seconds in checkpoints)
    return _figures(training) | {
        "epochs": [_figures(_of_epoch(training, epoch)) for epoch in range(workload.epochs)],
        "evaluation": _figures(evaluation) if evaluation[0] else None,
        "checkpoints": {
            "files": [path for path, _ in checkpoints],
            "bytes": written,
            "seconds": seconds,
            "megabytes_per_second": _rate(written, seconds) / 1e6,
        },
        "dataset": {"format": train.format, "files": len(train.paths), "stored_bytes": stored_bytes},
        "ranks": len(records),
        "workload": asdict(workload),
        "warnings": notes,
    }


def _figures(ranks: Sequence[Sequence[Stretch]]) -> dict[str, Any]:
    """Utilization is averaged over an epoch's stretches, and then over epochs and ranks."""
    epochs = {stretch.epoch for stretch in ranks[0]}
    shares = [
        [stretch.utilization for stretch in stretches if stretch.utilization is not None]
        for epoch in epochs
        for stretches in _of_epoch(ranks, epoch)
    ]
    seconds = max(sum(stretch.seconds for stretch in stretches) for stretches in ranks)
    samples = sum(stretch.samples for stretches in ranks for stretch in stretches)
    size = sum(stretch.bytes for stretches in ranks for stretch in stretches)
    return {
        "accelerator_utilization": statistics.fmean([statistics.fmean(share) for share in shares if share] or [0]),
        "samples_per_second": _rate(samples, seconds),
        "megabytes_per_second": _rate(size, seconds) / 1e6,
        "steps": sum(stretch.steps for stretch in ranks[0]),
        "samples": samples,
        "bytes": size,
        "seconds": seconds,
    }


def _of_epoch(ranks: Sequence[Sequence[Stretch]], epoch: int) -> list[list[Stretch]]:
    return [[stretch for stretch in stretches if stretch.epoch == epoch] for stretches in ranks]


def _rate(amount: int, seconds: float) -> float:
    return amount / seconds if seconds else 0.0


def size_text(size: float) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"


def as_text(report: dict[str, Any]) -> str:
    data, checkpoints = report["dataset"], report["checkpoints"]
    rows = {f"epoch {n}": figures for n, figures in enumerate(report["epochs"], 1)} | {"training": report}
    lines = [
        f"{data['files']:,} {data['format']} files, {size_text(data['stored_bytes'])}, on {report['ranks']} rank(s)",
        f"{'':<12}{'steps':>8}{'samples/s':>13}{'MB/s':>11}{'accelerator utilization':>26}",
    ]
    for name, row in (rows | {"evaluation": report["evaluation"]}).items():
        if row:
            rates = f"{row['samples_per_second']:>13,.1f}{row['megabytes_per_second']:>11,.1f}"
            lines.append(f"{name:<12}{row['steps']:>8,}{rates}{row['accelerator_utilization']:>26.3f}")
    if files := checkpoints["files"]:
        speed = f"{checkpoints['megabytes_per_second']:,.1f} MB/s"
        lines.append(f"{len(files):,} checkpoint(s) at {speed}, in {os.path.dirname(files[0])}")
    return "\n".join(lines)
