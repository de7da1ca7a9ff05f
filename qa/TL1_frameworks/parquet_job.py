"""A linear model on Parquet rows. As a script, it trains on torchrun's ranks and writes what each saw."""

import contextlib
import json
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeflow.plugin.lightning import PetastormDataModule
from qa.support.datasets.arrays import saved
from qa.support.handover import WEIGHTS
from qa.TL1_frameworks.lightning_job import Linear, trainer


class RowLinear(Linear):
    def __init__(self):
        super().__init__()
        self.ids = []

    def training_step(self, batch, index):
        self.ids.append(batch["id"].tolist())
        return super().training_step((batch["x"], batch["y"]), index)

    def validation_step(self, batch, index):
        self.validated += len(batch["id"])


def write_points(folder, rows, group=None):
    x = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    y = (x @ np.float32(WEIGHTS)).reshape(rows, 1)
    Path(folder).mkdir(exist_ok=True)
    table = pa.table({"id": np.arange(rows), "x": list(map(saved, x)), "y": list(map(saved, y))})
    pq.write_table(table, f"{folder}/part-0.parquet", row_group_size=group)
    return folder


def children():
    found = set()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            found.update((thread / "children").read_text().split())
    return found


def left_behind(threads):
    """Closing tells threads to end, but waits only briefly for them, and not at all for the process pool's."""
    deadline = time.monotonic() + 60
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("pipeflow"):
            thread.join(max(0, deadline - time.monotonic()))
    return [thread.name for thread in set(threading.enumerate()) - threads] + sorted(children())


if __name__ == "__main__":
    folder, parent, before = sys.argv[1], os.getpid(), set(threading.enumerate())

    def double(row):
        assert os.getpid() != parent
        return row | {"y": 2 * row["y"]}

    data = PetastormDataModule(
        f"file://{folder}/train",
        f"file://{folder}/val",
        train_batch_size=8,
        val_batch_size=3,
        transform_spec=double,
        reader_worker_count=1,
        steps_per_epoch_train=6,
        steps_per_epoch_val=2,
    )
    model, runner = RowLinear(), trainer(max_epochs=5, devices=2, strategy="ddp", num_sanity_val_steps=0)
    runner.fit(model, data)
    report = {"ids": model.ids, "validated": model.validated, "weights": model.weights.tolist()}
    Path(folder, f"{runner.global_rank}.json").write_text(json.dumps(report | {"left": left_behind(before)}))
