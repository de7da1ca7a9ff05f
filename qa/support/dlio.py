"""The real DLIO, run many times in one process, because starting it is slow."""

import json
import logging
import os
import sys
from datetime import datetime
from pathlib import Path

from qa.support.iobench import LOOPBACK

os.environ |= LOOPBACK  # before MPI starts
os.environ["DFTRACER_ENABLE"] = "0"  # its profiler is on by default, and slows only its own readers

import dlio_benchmark
import hydra
from dlio_benchmark.main import DLIOBenchmark
from dlio_benchmark.utils.config import ConfigArguments
from dlio_benchmark.utils.utility import DLIOMPI

PLUGIN = {"reader.data_loader_classname": "pipeflow.plugin.dlio.DataLoader", "reader.data_loader_sampler": "index"}
GENERATE = {"workflow.generate_data": True, "workflow.train": False}
_BASE = {
    "workflow.generate_data": False,
    "workflow.train": True,
    "workflow.evaluation": False,
    "workflow.checkpoint": False,
}
_TFRECORD2IDX = f"""#!{sys.executable}
import sys
data, offset = open(sys.argv[1], "rb").read(), 0
with open(sys.argv[2], "w") as index:
    while offset < len(data):
        print(offset, size := int.from_bytes(data[offset : offset + 8], "little") + 16, file=index)
        offset += size
"""


def loader_for(format):
    """The settings for DLIO's PyTorch loader, if that reads the format."""
    framework = "tensorflow" if format == "tfrecord" else "pytorch"
    return {"dataset.format": format, "framework": framework, "reader.data_loader": framework}


def provide_tfrecord2idx(folder):
    """DLIO's TFRecord generator calls a program of this name, which comes with DALI."""
    (program := Path(folder, "tfrecord2idx")).write_text(_TFRECORD2IDX)
    program.chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def run_dlio(output, settings):
    """`settings` are the keys below `workload`."""
    logging.disable(logging.WARNING)
    DLIOMPI.reset()
    DLIOMPI.get_instance().initialize()
    ConfigArguments.reset()
    overrides = [f"++workload.{key}={value}" for key, value in (_BASE | {"output.folder": output} | settings).items()]
    with hydra.initialize_config_dir(str(Path(dlio_benchmark.__file__).with_name("configs")), version_base=None):
        benchmark = DLIOBenchmark(hydra.compose("config", overrides)["workload"])
    benchmark.args.generation_buffer_size = 1 << 20  # or each HDF5 file is cut from 2 GB of random numbers
    benchmark.initialize()
    benchmark.run()
    benchmark.finalize()


def epoch_starts(output):
    """In seconds, as DLIO logged them."""
    epochs = json.loads(Path(output, "per_epoch_stats.json").read_text()).values()
    return [datetime.fromisoformat(epoch["start"]).timestamp() for epoch in epochs]
