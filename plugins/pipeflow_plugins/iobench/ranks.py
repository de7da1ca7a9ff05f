"""The processes of a benchmark: one, or those that mpirun started."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pipeflow import PipeflowError
from pipeflow.distributed import world

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    communicator: Any = None

    def barrier(self) -> None:
        if self.communicator:
            self.communicator.Barrier()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return list(self.communicator.allgather(value)) if self.communicator else [value]


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """This process's place. If it fails, the job is aborted at its exit, or the others would wait for ever."""
    try:
        place = world()
    except ValueError as error:
        raise PipeflowError(str(error)) from None
    if place.world_size == 1:
        yield Ranks()
        return
    started = f"{place.launcher} started {place.world_size} ranks"
    try:
        communicator = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        reason = str(error).partition("\n")[0]
        raise PipeflowError(f"{started}, which need MPI ({reason}). Run pip install mpi4py mpich") from None
    try:
        if communicator.size != place.world_size:
            raise PipeflowError(f"{started}, but MPI sees {communicator.size}. Use the mpirun of mpi4py's MPI library")
        yield Ranks(communicator.rank, communicator.size, communicator)
    except BaseException:
        importlib.import_module("mpi4py.run").set_abort_status(1)
        raise
