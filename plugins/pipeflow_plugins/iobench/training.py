"""The emulated training loop: real reads and writes, and a sleep in place of the accelerator's work."""

import math
import os
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeflow_plugins.iobench.ranks import Ranks
from pipeflow_plugins.iobench.reading import Reading, Split
from pipeflow_plugins.iobench.settings import Workload
from pipeflow_plugins.iobench.timeline import Timeline

_WRITE_BYTES, _PAGE_WORDS = 16 << 20, 512


@dataclass
class Stretch:
    """Steps with no checkpoint between them."""

    epoch: int
    compute_time: float
    steps: int = 0
    samples: int = 0
    bytes: int = 0
    seconds: float = 0
    first_step_seconds: float = 0

    @property
    def utilization(self) -> float | None:
        """DLIO's: the compute time over the wall time, both without the first step."""
        if self.steps < 2:
            return None
        busy = (self.steps - 1) * self.compute_time
        return busy / max(busy, self.seconds - self.first_step_seconds) if busy else 0.0


@dataclass
class Record:
    """What one rank measured."""

    stretches: dict[str, list[Stretch]] = field(default_factory=lambda: {"train": [], "valid": []})
    checkpoints: list[tuple[str, float]] = field(default_factory=list)  # each one's path and seconds


class Training:
    def __init__(self, workload: Workload, train: Split, valid: Split | None, ranks: Ranks, timeline: Timeline) -> None:
        self._workload, self._valid, self._ranks, self._timeline = workload, valid, ranks, timeline
        self._reading = Reading(
            split=train,
            ranks=ranks,
            batch_size=workload.batch_size,
            threads=workload.read_threads,
            prefetch=workload.prefetch,
            framework=workload.framework,
            shuffle=workload.shuffle,
            seed=workload.seed,
        )
        self._checkpoints = _Checkpoints(workload) if workload.checkpoint_dir is not None and not ranks.rank else None
        self._record = Record()

    def run(self) -> Record:
        workload = self._workload
        for epoch in range(workload.epochs):
            self._epoch("train", self._reading, epoch, workload.compute_time)
            if self._valid and workload.evaluates_after(epoch + 1):
                size = workload.eval_batch_size or workload.batch_size
                reading = replace(
                    self._reading, split=self._valid, batch_size=size, shuffle=False, last_batch="partial"
                )
                seconds = workload.compute_time if workload.eval_time is None else workload.eval_time
                self._epoch("valid", reading, epoch, seconds)
        return self._record

    def _epoch(self, split: str, reading: Reading, epoch: int, compute_time: float) -> None:
        timeline = self._timeline
        with timeline.span("open", split=split, epoch=epoch + 1):
            loader = reading.loader(epoch)
        with loader:
            timeline.watch(loader.pipe, split)
            batches, steps, stretch = iter(loader), len(loader), None
            for step in range(1, steps + 1):
                if stretch is None:
                    self._ranks.barrier()
                    self._record.stretches[split].append(stretch := Stretch(epoch, compute_time))
                    start = timeline.now()
                with timeline.span("wait", split=split, epoch=epoch + 1, step=step):
                    batch = next(batches)
                assert loader.info is not None
                stretch.steps += 1
                stretch.samples += loader.info.valid
                stretch.bytes += _bytes(batch, loader.info.valid)
                with timeline.span("compute"):
                    timeline.sleep(compute_time)
                if stretch.steps == 1:
                    stretch.first_step_seconds = timeline.now() - start
                if split == "train" and self._ranks.size > 1:  # in place of the exchange of gradients
                    with timeline.span("barrier"):
                        self._ranks.barrier()
                stretch.seconds = timeline.now() - start
                if split == "train" and self._workload.checkpoints_after(epoch * steps + step, steps):
                    self._checkpoint(f"model-{epoch + 1}-{step}.bin")
                    stretch = None

    def _checkpoint(self, name: str) -> None:
        if self._checkpoints:
            start = self._timeline.now()
            with self._timeline.span("checkpoint", file=name, bytes=self._workload.checkpoint_bytes):
                path = self._checkpoints.write(name)
            self._record.checkpoints.append((str(path), self._timeline.now() - start))


class _Checkpoints:
    """Written to a new sub-folder, so that no run replaces another's files."""

    def __init__(self, workload: Workload) -> None:
        parent = Path(workload.checkpoint_dir or "").expanduser()
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix=time.strftime("iobench-%Y%m%d-%H%M%S-"), dir=parent))
        self._size = workload.checkpoint_bytes
        self._words = np.random.default_rng().bit_generator.random_raw(_WRITE_BYTES // 8)

    def write(self, name: str) -> Path:
        with (path := self._folder / name).open("xb") as file:
            for start in range(0, self._size, _WRITE_BYTES):
                self._words[::_PAGE_WORDS] += 1  # no two pages alike, for storage that removes duplicates
                file.write(self._words.view(np.uint8)[: self._size - start].data)
            file.flush()
            os.fsync(file.fileno())
        return path


def _bytes(batch: tuple[Any, ...], valid: int) -> int:
    """Of the first `valid` samples. Each output is a tensor of any framework, or a list of them."""

    def size(tensor: Any) -> int:
        return int(math.prod(tensor.shape) * (getattr(tensor.dtype, "itemsize", 0) or tensor.dtype.size))

    return sum(
        sum(map(size, output[:valid])) if isinstance(output, list) else size(output) // len(output) * valid
        for output in batch
    )
