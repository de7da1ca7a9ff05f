"""Everything that pipeflow raises or warns with, and the parts of its messages."""

import difflib
import importlib
import re
from collections.abc import Collection
from types import ModuleType
from typing import Any


class PipeflowError(Exception):
    """The base of pipeflow's exceptions. Their text has escapes for whatever could steer a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__())  # line breaks too, because a name may hold one


class GraphError(PipeflowError, ValueError, TypeError):
    """A mistake in the definition of a pipeline, found while tracing."""


class DatasetError(PipeflowError, ValueError):
    """A reader cannot list its samples."""


class StateError(PipeflowError, ValueError):
    """A saved loader state is damaged or belongs to other data."""


class DeviceError(PipeflowError, RuntimeError):
    """The GPU is missing or has failed."""


class ErrorBudgetExceeded(PipeflowError, RuntimeError):
    """Too many samples failed for skipping or replacing them to be sensible."""


class SampleError(PipeflowError, RuntimeError):
    """One sample failed. `__cause__` is the original exception."""

    count = 1  # in `Pipeline.failures`, how often this sample has failed

    def __init__(self, source: str, index: int, epoch: int, operator: str, location: str, reason: str) -> None:
        lines = "\n".join(map(printable, reason.split("\n")))
        super().__init__(printable(f"{source}: {operator} ({location}) failed: ") + lines)
        self.source = source
        self.index = index
        self.epoch = epoch
        self.operator = operator
        self.location = location
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[0])  # with the lines of its cause

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.source, self.index, self.epoch, self.operator, self.location, self.reason
        return SampleError, arguments, vars(self)


class DataWarning(UserWarning):
    """Something in a data set is odd, or was left out. The names in its text are escaped as in errors."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SampleWarning(UserWarning):
    """A sample was skipped or replaced."""


_PACKAGES = {"google": "protobuf", "paddle": "paddlepaddle", "pillow_heif": "pillow-heif"}  # by module, if they differ
_TORCH_ARGUMENTS = {
    "batch_size": "Give it to the pipeline",
    "collate_fn": "Return the structure that you want from the pipeline's function",
    "device": 'Give device="auto" to the decoder, or call .gpu() on a node',
    "drop_last": 'Give the Loader last_batch="drop"',
    "num_workers": "Give the pipeline num_threads, or py_num_workers for processes that run your own Python",
    "prefetch_factor": "Give the pipeline prefetch_queue_depth",
    "sampler": "Give the reader a sampler from pipeflow.samplers",
    "shuffle": "Give the reader random_shuffle=True",
}


def refuse_torch_arguments(given: Collection[str]) -> None:
    """Say where the arguments of torch's `DataLoader` go in a pipeline."""
    for name in given:
        if name in _TORCH_ARGUMENTS:
            raise TypeError(f"the argument {name!r} is not supported here. {_TORCH_ARGUMENTS[name]}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        package = _PACKAGES.get(top := module.partition(".")[0], top)
        raise ModuleNotFoundError(
            f"{package} is not installed. Run pip install {package}, or get all of pipeflow's {extra!r} extra: "
            f'in the pipeflow checkout, run pip install ".[{extra}]"',
            name=module,
        ) from None


def printable(text: str) -> str:
    """With escapes for whatever could steer a terminal, start a line of its own or fail to encode."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggestion(name: str, known: Collection[str]) -> str:
    """The known name that is spelt most alike, or else the shortest that has this one at the start of a word."""
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    if not close and len(name) > 2:
        close = sorted((k for k in known if re.search(rf"(^|[\W_]){re.escape(name)}", k)), key=lambda k: (len(k), k))
    return f". Did you mean {close[0]!r}?" if close else ""
