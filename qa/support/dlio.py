"""The real DLIO, run many times in one process, because starting it is slow."""

import json
import logging
import os
from datetime import datetime
from pathlib import Path

os.environ["DFTRACER_ENABLE"] = "0"  # its profiler is on by default, and slows only its own readers

import dlio_benchmark
import hydra
from dlio_benchmark.main import DLIOBenchmark
from dlio_benchmark.utils.config import ConfigArguments
from dlio_benchmark.utils.utility import DLIOMPI

PLUGIN = {"reader.data_loader_classname": "pipeflow.plugin.dlio.DataLoader", "reader.data_loader_sampler": "index"}
GENERATE = {"workflow.generate_data": True, "workflow.train": False}
_BASE = {
    "framework": "pytorch",
    "reader.data_loader": "pytorch",
    "workflow.generate_data": False,
    "workflow.train": True,
    "workflow.evaluation": False,
    "workflow.checkpoint": False,
}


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
