"""Train a PyTorch network on class folders. Stop it at any time: the next run carries on from the last checkpoint.

python train_pytorch.py ROOT --checkpoint run.pt
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from pipeflow import fn, pipeline_def, types
from pipeflow.plugin.pytorch import Loader
from pipeflow.recipes import IMAGENET_MEAN, IMAGENET_STD


@pipeline_def(batch_size=32, seed=0, on_error="skip")
def training(root, device):
    jpegs, labels = fn.readers.file(file_root=root, random_shuffle=True)
    images = fn.decoders.image_random_crop(jpegs, random_area=(0.3, 1.0), device=device)
    images = fn.resize(images, size=(64, 64))
    images = fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return {"image": images, "label": fn.cast(labels, dtype=types.INT64)}


def network(classes):
    return nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def save(path, parts):
    partial = path.with_name(path.name + ".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)  # so that an interruption never leaves half a checkpoint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="one sub-folder of images per class")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--max-steps", type=int, help="save and stop after this many steps")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = Loader(training(options.root, device="auto" if device == "cuda" else "cpu"))
    model = network(classes=sum(path.is_dir() for path in options.root.iterdir())).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    # The loader saves and restores like the other two.
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)
        print("resuming in epoch {epoch} at sample {position}".format(**loader.state_dict()))

    steps = 0
    while (epoch := loader.epoch) < options.epochs:
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"].to(device)), batch["label"][:, 0].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            if steps % 100 == 0 or steps == options.max_steps:
                save(options.checkpoint, parts)
            if steps == options.max_steps:
                return
        save(options.checkpoint, parts)
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
