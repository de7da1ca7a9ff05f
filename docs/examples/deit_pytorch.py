"""Train a small vision transformer with DeiT's recipe. It is a timm script in which one import has changed.

python deit_pytorch.py [ROOT] [--model deit_tiny_patch16_224 --size 224]
"""

import argparse
from pathlib import Path

import sample_data
import timm
import torch
from timm.data import Mixup, create_transform
from timm.loss import SoftTargetCrossEntropy
from torchvision.datasets import ImageFolder

from pipeflow.plugin.pytorch import DataLoader  # in place of torch.utils.data's


def datasets(root, size):
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    train = ImageFolder(root / "train", create_transform(size, is_training=True, **recipe))
    return train, ImageFolder(root / "val", create_transform(size, interpolation="bicubic"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, help="a folder with train/CLASS and val/CLASS")
    parser.add_argument("--model", help="one of timm's; by default a transformer that trains on a CPU in a minute")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--lr", type=float, default=0.002)
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    train, val = datasets(options.root or sample_data.make("images"), options.size)
    loader = DataLoader(train, options.batch_size, shuffle=True, drop_last=True, device=device)
    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=len(train.classes))

    shape = {"img_size": options.size, "num_classes": len(train.classes)}
    small = {} if options.model else {"patch_size": 4, "embed_dim": 32, "depth": 1, "num_heads": 2}
    model = timm.create_model(options.model or "deit_tiny_patch16_224", **shape, **small).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, options.epochs * len(loader))
    for _ in range(options.epochs):
        for images, labels in loader:
            images, targets = mixup(images, labels)
            optimizer.zero_grad()
            SoftTargetCrossEntropy()(model(images), targets).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        batches = DataLoader(val, options.batch_size, device=device)
        hits = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    print(f"accuracy {hits.float().mean():.1%} on {len(hits)} images")


if __name__ == "__main__":
    main()
