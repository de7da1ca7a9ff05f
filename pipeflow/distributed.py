"""Where this process stands among a job's ranks, as its launcher says in the environment."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple


class _Launcher(NamedTuple):
    name: str
    rank: str
    world_size: str
    local_rank: str
    local_size: str
    shares_cores: bool = False  # whether its ranks inherit one affinity mask, instead of each being given its own


def _mpi(name: str, prefix: str) -> _Launcher:
    return _Launcher(name, f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE")


# Innermost first: torchrun and mpirun may themselves have been started by srun.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", shares_cores=True),
    _Launcher("DeepSpeed", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", shares_cores=True),
    _Launcher("Paddle", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE", True),
    _mpi("Open MPI", "OMPI_COMM_WORLD"),
    _mpi("MVAPICH", "MV2_COMM_WORLD"),
    _Launcher("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Not SLURM_NTASKS: a batch script has that too, and is one process until it calls srun.
    _Launcher("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


@dataclass(frozen=True)
class World:
    """One process's place in a job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    launcher: str | None = None

    @property
    def shard(self) -> dict[str, int]:
        """A reader's keywords: `fn.readers.file(file_root=root, **world.shard)`."""
        return {"shard_id": self.rank, "num_shards": self.world_size}

    @property
    def device_id(self) -> int:
        """This rank's GPU: the one that Paddle selects, else its local rank, or 0 if it is shown only its own."""
        if self.launcher == "Paddle" and (selected := os.environ.get("FLAGS_selected_gpus", "")).isdecimal():  # noqa: SIM112
            return int(selected)
        visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        return self.local_rank % len(visible) if visible else self.local_rank


def world() -> World:
    """What torchrun, Paddle's launcher, mpirun or srun says of this process. Without any, it is rank 0 of 1."""
    for n, launcher in enumerate(_LAUNCHERS):
        if (size := _number(launcher.world_size)) is None:
            continue
        rank = _number(launcher.rank)
        if rank is None and size == 1:
            continue
        if rank is None or rank >= size:  # a guess would make ranks repeat each other's data
            raise ValueError(
                f"{launcher.world_size} is {size}, but {launcher.rank} is {'not set' if rank is None else rank}. "
                "Take shard_id and num_shards from the framework that started this process"
            )
        # srun sets MPICH's rank and size, but only its own local rank.
        local_ranks = (_number(outer.local_rank) for outer in _LAUNCHERS[n:])
        return World(rank, size, next((local for local in local_ranks if local is not None), 0), launcher.name)
    return World()


def share_of_cores(allowed: int, machine: int, quota: float) -> int:
    """This rank's threads, given the cores in its affinity mask, on its machine and in its container's quota."""
    launcher = next(filter(_local_size, _LAUNCHERS), _LAUNCHERS[-1])
    if not launcher.shares_cores and (granted := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        return max(1, min(allowed, int(granted)))
    bound = launcher.name == "DeepSpeed" and os.environ.get("OMP_NUM_THREADS") == str(allowed)  # --bind_cores_to_rank
    shared = min(allowed if launcher.shares_cores and not bound else machine, quota)
    return max(1, min(allowed, int(shared // (_local_size(launcher) or 1))))


def _local_size(launcher: _Launcher) -> int:
    """The ranks on this machine, or 0 if the launcher does not say. Slurm lists all machines', as in "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(launcher.local_size, ""))
    sizes = [int(size) for size, repeats in runs for _ in range(int(repeats or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return sizes[min(int(node) if node.isdecimal() else 0, len(sizes) - 1)] if sizes else 0


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"the environment variable {variable} must be a whole number, not {value!r}")
    return int(value) if value else None
