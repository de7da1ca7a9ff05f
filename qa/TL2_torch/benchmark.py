"""pipeflow's DataLoader beside torch's, on the same objects, arguments and cores."""

import argparse
import os

from qa.support import DATA
from qa.support.race import race

SMALL = ("TensorDataset", "small items", "small random items")  # these also run without workers, as by default
GOALS = {"torchvision": 4, "DeiT": 2.5, "Python data set": 1} | dict.fromkeys(SMALL, 1)  # times torch's rate
EPOCH = 1 << 18  # so long that few turns with workers meet its end, where both start new ones


class Rows:
    def __init__(self, values, labels, noise):
        self.values, self.labels, self.noise = values, labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        row = self.values[index]
        return row + self.noise(row) if self.noise else row, self.labels[index]


def dataset(job, root):
    import torch
    from timm.data import create_transform
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    if job in SMALL:
        table, noise = (torch.rand(EPOCH, 32), torch.arange(EPOCH)), torch.randn_like if "random" in job else None
        return torch.utils.data.TensorDataset(*table) if job == "TensorDataset" else Rows(*table, noise)
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.ToTensor()]
    steps += [T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), T.RandomErasing()]
    folder = ImageFolder(root, create_transform(224, True, **recipe) if job == "DeiT" else T.Compose(steps))
    folder.samples *= EPOCH // len(folder)
    return torch.utils.data.ConcatDataset([folder]) if job == "Python data set" else folder


def contender(library, job, root, workers, batch_size):
    import multiprocessing

    import torch

    from pipeflow.plugin import pytorch

    multiprocessing.set_start_method("fork", force=True)  # a user's default, which the race's own would replace
    kind = pytorch.DataLoader if library == "pipeflow" else torch.utils.data.DataLoader
    loader = kind(dataset(job, root), batch_size, shuffle=True, num_workers=workers)
    batches = (batch for _ in iter(int, 1) for batch in loader)

    def step():
        return len(next(batches)[1])

    step.prefetched = 2 * workers
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default=DATA / "imagenet")
    parser.add_argument("--jobs", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    options = parser.parse_args()
    print(f"Batches of {options.batch_size}, samples per second")
    print("| Job | Workers | torch | pipeflow | Ratio | Goal |\n|---|---|---|---|---|---|")
    for job in options.jobs:
        for workers in sorted({options.workers, 0 if job in SMALL else options.workers}):
            shared = {"job": job, "root": options.root, "workers": workers, "batch_size": options.batch_size}
            contenders = {name: (contender, {"library": name, **shared}) for name in ("torch", "pipeflow")}
            (theirs, _), (ours, _) = race(contenders, options.rounds, options.seconds).values()
            print(
                f"| {job} | {workers} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} | {GOALS[job]} |", flush=True
            )


if __name__ == "__main__":
    main()
