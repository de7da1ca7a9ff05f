"""A linear model for Lightning. As a script, it trains on the ranks that torchrun started and writes what each saw."""

import json
import sys
from pathlib import Path

import lightning
import torch

from pipeflow.plugin.lightning import DataModule
from qa.support.handover import regression


class Linear(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(3, 1))
        self.seen, self.validated = [], 0

    def training_step(self, batch, index):
        x, y = batch
        self.seen.append(x[:, 0].tolist())
        return torch.nn.functional.mse_loss(x @ self.weights, y)

    def validation_step(self, batch, index):
        self.validated += len(batch[0])

    def predict_step(self, batch, index):
        return batch[0] @ self.weights

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(accelerator="cpu", **quiet | options)


if __name__ == "__main__":
    model, runner = Linear(), trainer(max_epochs=5, devices=2, strategy="ddp", num_sanity_val_steps=0)
    runner.fit(
        model, DataModule(lambda **shard: regression(65, reader=shard), lambda **shard: regression(9, reader=shard))
    )
    report = {"seen": model.seen, "validated": model.validated, "weights": model.weights.tolist()}
    Path(sys.argv[1], f"{runner.global_rank}.json").write_text(json.dumps(report))
