"""CLIP's input from tar shards on loopback with latency, beside local shards and the webdataset library.

Exits non-zero under 90% of the local rate, or under three times webdataset's.
"""

import argparse
import io
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from qa.support import DATA, ROOT
from qa.support.race import race

OF_LOCAL, OVER_PEER = 0.9, 3
SIZE, AREA, CONTEXT = 224, (0.9, 1.0), 77  # as open_clip trains
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def write_shards(folder, photos, shards, size):
    """As img2dataset does by default: JPEGs of 256 x 256 at quality 95, each with a caption and its metadata."""
    import webdataset
    from PIL import Image, ImageOps

    def shrunk(path):
        ImageOps.fit(Image.open(path).convert("RGB"), (256, 256)).save(file := io.BytesIO(), "JPEG", quality=95)
        return file.getvalue(), f"a photo of {path.parent.name}, from the file {path.name}"

    paths = sorted(path for path in Path(photos).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    pairs = itertools.cycle(map(shrunk, paths))
    for shard in range(shards):
        with webdataset.TarWriter(f"{folder}/{shard:05}.tar") as writer:
            for n, (image, caption) in enumerate(itertools.islice(pairs, size)):
                writer.write(
                    {"__key__": f"{shard:05}{n:04}", "jpg": image, "txt": caption, "json": {"caption": caption}}
                )
        Path(folder, f"{shard:05}_stats.json").write_text(json.dumps({"count": size, "successes": size}))


def with_pipeflow(root, shards, window, threads, batch_size):
    from pipeflow import Loader, Pipeline, fn, samplers, types

    with Pipeline(batch_size, threads, seed=0) as pipe:
        jpegs, captions = fn.readers.webdataset(
            paths=f"{root}/{shards}.tar",
            ext=["jpg", "txt"],
            shard_sizes=f"{root}/{shards}_stats.json",
            sampler=samplers.ShardShuffle(window),
        )
        images = fn.decoders.image_random_crop(jpegs, random_area=AREA)
        images = fn.resize(images, size=SIZE, interp_type=types.INTERP_CUBIC)
        images = fn.crop_mirror_normalize(images, mean=np.multiply(MEAN, 255), std=np.multiply(STD, 255))
        pipe.set_outputs(images, fn.slice(captions, start=[0], shape=[CONTEXT], axes=[0], out_of_bounds_policy="pad"))
    batches = itertools.chain.from_iterable(itertools.repeat(Loader(pipe)))
    return lambda: len(next(batches)[0])


def with_webdataset(root, shards, window, threads, batch_size):
    import torch
    import webdataset
    from torchvision import transforms as T

    crop = T.RandomResizedCrop(SIZE, AREA, interpolation=T.InterpolationMode.BICUBIC)

    def padded(caption):
        return np.frombuffer(caption.encode()[:CONTEXT].ljust(CONTEXT, b"\0"), np.uint8)

    samples = webdataset.WebDataset(f"{root}/{shards}.tar", resampled=True, shardshuffle=False).shuffle(1000)
    pairs = samples.decode("pilrgb").to_tuple("jpg", "txt")
    pairs = pairs.map_tuple(T.Compose([crop, T.ToTensor(), T.Normalize(MEAN, STD)]), padded).batched(batch_size)
    batches = iter(torch.utils.data.DataLoader(pairs, None, num_workers=threads, multiprocessing_context="fork"))

    def step():
        return len(next(batches)[0])

    step.prefetched = 2 * threads
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", default=DATA / "imagenet")
    parser.add_argument("--shards", type=int, default=40, help="many windows' worth, or they would stay on disk")
    parser.add_argument("--shard-size", type=int, default=500)
    parser.add_argument("--window", type=int, default=4)
    parser.add_argument("--latency", type=float, default=0.03)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6.0)
    options = parser.parse_args()
    job = {name: getattr(options, name) for name in ("window", "threads", "batch_size")}
    job["shards"] = f"{{00000..{options.shards - 1:05}}}"
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder, options.photos, options.shards, options.shard_size)
        command = [sys.executable, "-m", "qa.support.server", folder, str(options.latency)]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            remote = job | {"root": server.stdout.readline().strip()}
            contenders = {
                "pipeflow, local": (with_pipeflow, job | {"root": folder}),
                "pipeflow, streamed": (with_pipeflow, remote),
                "webdataset, streamed": (with_webdataset, remote),
            }
            results = race(contenders, options.rounds, options.seconds)
    for name, (rate, _) in results.items():
        print(f"{name:22}{rate:8,.0f} pairs/s")
    local, ours, theirs = (rate for rate, _ in results.values())
    print(f"{ours / local:.0%} of local (goal {OF_LOCAL:.0%}), {ours / theirs:.1f}x webdataset (goal {OVER_PEER}x)")
    return ours < OF_LOCAL * local or ours < OVER_PEER * theirs


if __name__ == "__main__":
    raise SystemExit(main())
