"""One of two ranks under Accelerate and `Trainer`. It writes what it saw to the folder that it is given."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, skip_first_batches
from transformers import Trainer, TrainingArguments

from pipeflow import fn, pipeline_def, samplers
from pipeflow.plugin.pytorch import DataLoader, Loader

COUNT = 21
read = []


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        read.append(index)
        return {"index": index, "x": torch.rand(1), "labels": index}


@pipeline_def(batch_size=4, num_threads=1)
def numbers(shuffle=True):
    index = fn.readers.dataset(list(range(COUNT)), random_shuffle=shuffle)
    return {"index": index, "x": fn.random.uniform(shape=[1]), "labels": index}


class Model(torch.nn.Linear):
    def forward(self, index, x, labels):
        self.seen.append([index.tolist(), x.ravel().tolist()])
        return {"loss": (super().forward(x) - 1).square().mean(), "logits": index.float()}


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def prepared(accelerator, make):
    loader = accelerator.prepare(make(True))
    epochs = [indices(loader), indices(loader)]
    loader.set_epoch(1)
    read.clear()
    rest = indices(skip_first_batches(loader, 2))
    loaded, gathered, ends = list(read), [], []
    for batch in accelerator.prepare(make(False)):
        gathered += accelerator.gather_for_metrics(batch["index"]).tolist()
        ends.append(accelerator.gradient_state.end_of_dataloader)
    return {"epochs": epochs, "length": len(loader), "rest": rest, "loaded": loaded, "gathered": gathered, "ends": ends}


def trained(folder, make, checkpoint=None):
    class OnPipeflow(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(make(True))

        def get_test_dataloader(self, test_dataset):
            return self.accelerator.prepare(make(False))

    torch.manual_seed(0)
    model = Model(1, 1)
    model.seen = []
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "ddp_backend": "gloo", "logging_strategy": "no"}
    trainer = OnPipeflow(model, TrainingArguments(folder, num_train_epochs=3, save_steps=4, **quiet))
    trainer.train(resume_from_checkpoint=checkpoint)
    seen = list(model.seen)
    return {"seen": seen, "bias": model.bias.item(), "predicted": trainer.predict(Noisy()).predictions.tolist()}


def main(folder):
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(accelerator.process_index)  # the ranks must agree on the order all the same
    makers = {
        "DataLoader": lambda shuffle: DataLoader(Noisy(), 4, shuffle),
        "sampler": lambda shuffle: DataLoader(
            Noisy(), 4, sampler=torch.utils.data.SubsetRandomSampler(range(COUNT)) if shuffle else range(COUNT)
        ),
        "Loader": lambda shuffle: Loader(numbers(shuffle)),
    }
    report = {name: prepared(accelerator, make) for name, make in makers.items()}
    report["torch"] = indices(accelerator.prepare(torch.utils.data.DataLoader(Noisy(), 4)))
    report["ours"] = indices(accelerator.prepare(DataLoader(Noisy(), 4)))
    budget = samplers.Budget([n % 5 + 1 for n in range(COUNT)], max_total=8)
    report["budget"] = indices(DataLoader(Noisy(), 4, True, budget))
    report["prepared budget"] = indices(accelerator.prepare(DataLoader(Noisy(), 4, True, budget)))
    for name, make in makers.items():
        report[name]["whole"] = trained(folder / name, make)
        accelerator.wait_for_everyone()
        report[name]["resumed"] = trained(folder / "again", make, str(folder / name / "checkpoint-4"))
    (folder / f"{accelerator.process_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
