"""DDP training for torchrun: `FOLDER [STEP]`. It resumes from FOLDER, and its last rank is killed in step STEP."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from pipeflow import distributed, fn, pipeline_def
from pipeflow.plugin.pytorch import Loader

folder, fatal_step = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
world = distributed.world()
dist.init_process_group("gloo")
assert (world.rank, world.world_size, world.device_id) == (dist.get_rank(), dist.get_world_size(), dist.get_rank())


@pipeline_def(batch_size=4, seed=world.rank, on_error="skip")
def images():
    jpegs, _ = fn.readers.file(file_root=folder / "data", random_shuffle=True, **world.shard)
    return fn.crop_mirror_normalize(fn.decoders.image(jpegs), crop=(2, 2), std=[255.0])


torch.manual_seed(0)
loader, layer, step = Loader(images()), torch.nn.Linear(12, 1), 0
if (checkpoint := folder / "checkpoint.pt").exists():
    saved = torch.load(checkpoint)
    layer.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    step = saved["step"]
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for _ in range(loader.epoch, 3):
    for batch in loader:
        if step == fatal_step and world.rank == world.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        (model(batch.flatten(1)) - 1).square().mean().backward()  # waits for every rank
        optimizer.step()
        info, step = loader.info, step + 1
        record = {"step": step, "epoch": info.epoch, "indices": info.indices[: info.valid].tolist()}
        with (folder / f"rank{world.rank}.jsonl").open("a") as log:
            print(json.dumps(record | {"bias": layer.bias.item()}), file=log)
        if world.rank == 0:
            torch.save({"model": layer.state_dict(), "loader": loader.state_dict(), "step": step}, checkpoint)
        dist.barrier()
dist.destroy_process_group()
os._exit(0)  # a thread of Gloo's aborts the process if it frees its last work while the interpreter shuts down
