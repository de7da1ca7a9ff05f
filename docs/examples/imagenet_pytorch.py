"""Train and evaluate on ImageNet in PyTorch, on any number of ranks. A stopped run resumes from its checkpoint.

python imagenet_pytorch.py [ROOT] [--checkpoint run.pt]
torchrun --nproc-per-node=8 imagenet_pytorch.py ROOT --model resnet50 --epochs 90 --checkpoint run.pt
python imagenet_pytorch.py ROOT --model resnet18.a1_in1k --pretrained --epochs 0
"""

import argparse
import math
from pathlib import Path

import sample_data
import torch
import torch.distributed as dist
from torch import nn

from pipeflow import distributed, recipes, types
from pipeflow.plugin.pytorch import Loader

WORLD = distributed.world()
DEVICE = torch.device("cuda", WORLD.device_id) if torch.cuda.is_available() else torch.device("cpu")


def small_network(classes):
    """A network, its input's size and normalisation, and how it is evaluated."""
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 32)]:
        layers += nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))
    return network, {"size": 48}, {"resize_shorter": 56}


def timm_network(name, classes, pretrained):
    """The same for a model of timm, which states its own preprocessing."""
    import timm

    network = timm.create_model(name, pretrained=pretrained, num_classes=classes)
    config = timm.data.resolve_model_data_config(network)
    size = config["input_size"][-1]
    inputs = {"size": size} | {key: [255 * value for value in config[key]] for key in ("mean", "std")}
    interp_type = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}[config["interpolation"]]
    return network, inputs, {"resize_shorter": int(size / config["crop_pct"]), "interp_type": interp_type}


def loader(recipe, root, batch_size, **settings):
    """This rank's share. All ranks take the same number of steps, and each image comes once in an epoch."""
    place = {"device": "auto", "device_id": DEVICE.index} if DEVICE.type == "cuda" else {"device": "cpu"}
    return Loader(recipe(root, batch_size=batch_size, seed=0, on_error="skip", **WORLD.shard, **place, **settings))


@torch.no_grad()
def evaluate(network, val):
    network.eval()
    totals = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    for batch in val:
        logits = network(batch["image"])
        hits = (logits.topk(min(5, logits.shape[1])).indices == batch["label"])[: val.info.valid]
        totals += torch.stack([hits[:, 0].sum(), hits.sum(), totals.new_tensor(len(hits))])
    if dist.is_initialized():
        dist.all_reduce(totals)
    top1, top5, count = totals.tolist()
    return f"top-1 {top1 / count:.1%}, top-5 {top5 / count:.1%} on {count} images"


def save(path, parts):
    if path and WORLD.rank == 0:  # one rank's loader state restores every rank
        partial = path.with_name(path.name + ".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)  # so that an interruption never leaves half a checkpoint


def report(text):
    if WORLD.rank == 0:
        print(text, flush=True)


def fit(network, train, val, options):
    optimizer = torch.optim.SGD(network.parameters(), options.lr, momentum=0.9, weight_decay=1e-4)
    parts = {"model": network, "optimizer": optimizer, "loader": train}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location=DEVICE).items():
            parts[name].load_state_dict(state)
        report("resuming in epoch {epoch} at sample {position}".format(**train.state_dict()))
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network

    steps = 0
    while (epoch := train.epoch) < options.epochs:
        model.train()
        optimizer.param_groups[0]["lr"] = options.lr * (1 + math.cos(math.pi * epoch / options.epochs)) / 2
        for batch in train:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"][:, 0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            if steps % 1000 == 0 or steps == options.max_steps:
                save(options.checkpoint, parts)
            if steps == options.max_steps:
                return
        save(options.checkpoint, parts)
        report(f"epoch {epoch}: loss {loss.item():.3f}, {evaluate(model, val)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, help="has train/ and val/, with one sub-folder per class")
    parser.add_argument("--model", help="a name from timm, instead of a small network")
    parser.add_argument("--pretrained", action="store_true", help="start from that model's published weights")
    parser.add_argument("--epochs", type=int, default=15, help="0 only evaluates")
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--max-steps", type=int, help="save and stop after this many steps")
    options = parser.parse_args()
    if options.pretrained and not options.model:
        parser.error("--pretrained needs --model")
    root = options.root or sample_data.make("images")

    torch.manual_seed(0)
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if WORLD.world_size > 1:
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    classes = len(recipes.evaluation(root / "val", batch_size=1, device="cpu").class_names)
    network, inputs, centre = (
        timm_network(options.model, classes, options.pretrained) if options.model else small_network(classes)
    )
    network.to(DEVICE)

    val = loader(recipes.evaluation, root / "val", options.batch_size, **inputs, **centre)
    if options.epochs:
        fit(network, loader(recipes.training, root / "train", options.batch_size, **inputs), val, options)
    else:
        if options.checkpoint:
            network.load_state_dict(torch.load(options.checkpoint, map_location=DEVICE)["model"])
        report(evaluate(network, val))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
