"""DINO's 2 + 8 views beside torchvision's DataLoader, in images a second. Exits non-zero under five times its rate."""

import argparse
import itertools

from qa.support import DATA
from qa.support.race import race

GOAL = 5


def with_pipeflow(root, threads, batch_size):
    from pipeflow import Loader, recipes

    loader = Loader(recipes.dino(root, device="cpu", batch_size=batch_size, num_threads=threads))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return lambda: len(next(batches)["views"][0])


def with_torchvision(root, threads, batch_size):
    import torch
    from torchvision.datasets import ImageFolder

    from qa.TL2_dino.peer import Views

    images = ImageFolder(root, Views())
    endless = torch.utils.data.RandomSampler(images, num_samples=10**9)
    options = {"sampler": endless, "num_workers": threads, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(images, batch_size, **options))

    def step():
        return len(next(batches)[1])

    step.prefetched = 2 * threads
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=DATA / "imagenet")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    job = {"root": options.root, "threads": options.threads, "batch_size": options.batch_size}
    both = {"pipeflow": (with_pipeflow, job), "torchvision": (with_torchvision, job)}
    (ours, _), (theirs, _) = race(both, options.rounds, options.seconds).values()
    print(f"pipeflow {ours:,.0f} images/s, torchvision {theirs:,.0f}: {ours / theirs:.1f}x (goal {GOAL}x)")
    return ours < GOAL * theirs


if __name__ == "__main__":
    raise SystemExit(main())
