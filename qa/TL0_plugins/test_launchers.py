"""Rank, world size and device from each launcher's environment."""

import math
import os

import pytest

from pipeflow import Loader, distributed
from pipeflow.distributed import World
from qa.support.engine import epoch_labels, numbers

BATCH_SCRIPT = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0"
SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2"
TORCHRUN = "RANK=11 WORLD_SIZE=16 LOCAL_RANK=3"


@pytest.fixture
def launch(monkeypatch):
    return lambda text: monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", World(0, 1, 0, None)),
        ("RANK= WORLD_SIZE=", World()),
        ("WORLD_SIZE=1", World()),
        (TORCHRUN, World(11, 16, 3, "torchrun")),
        (OPEN_MPI, World(6, 8, 2, "Open MPI")),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", World(3, 4, 1, "MPICH")),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1", World(3, 4, 1, "MVAPICH")),
        ("PADDLE_TRAINER_ID=3 PADDLE_TRAINERS_NUM=4 PADDLE_LOCAL_RANK=1", World(3, 4, 1, "Paddle")),
        (SRUN, World(5, 6, 1, "Slurm")),
        (BATCH_SCRIPT, World()),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=6", World(5, 6, 1, "MPICH")),
        (f"{SRUN} {OPEN_MPI}", World(6, 8, 2, "Open MPI")),
        (f"{SRUN} {OPEN_MPI} {TORCHRUN}", World(11, 16, 3, "torchrun")),
    ],
)
def test_the_innermost_launcher_counts(launch, variables, expected):
    launch(variables)
    assert distributed.world() == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=2 LOCAL_RANK=1", "WORLD_SIZE is 2, but RANK is not set"),
        ("WORLD_SIZE=2 RANK=2", "WORLD_SIZE is 2, but RANK is 2"),
        ("WORLD_SIZE=two RANK=0", "WORLD_SIZE must be a whole number, not 'two'"),
    ],
)
def test_an_environment_that_makes_no_sense(launch, variables, message):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        distributed.world()


@pytest.mark.parametrize(("visible", "expected"), [("", 3), ("4,5,6,7", 3), ("7", 0), ("GPU-8f2c", 0), ("0,1", 1)])
def test_the_device_is_among_those_visible(launch, visible, expected):
    launch(f"{TORCHRUN} CUDA_VISIBLE_DEVICES={visible}")
    assert distributed.world().device_id == expected


@pytest.mark.parametrize(("node", "expected"), [(0, 16), (1, 16), (2, 32)])
def test_slurms_ranks_share_their_machine(launch, node, expected):
    launch(f"SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID={node}")
    assert distributed.share_of_cores(64, 64, math.inf) == expected


def test_a_reader_takes_the_shard():
    assert epoch_labels([Loader(numbers(7, reader=World(1, 3).shard))]) == [1, 4]
