"""What to generate and how to train on it. Each field is a flag of the command."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self

from pipeflow import PipeflowError

IMAGES = ("png", "jpeg")
FORMATS = (*IMAGES, "npz", "npy", "hdf5", "csv", "tfrecord")
FRAMEWORKS = ("none", "pytorch", "tensorflow")

# MLPerf Storage 1.0's workloads.
PRESETS: dict[str, dict[str, Any]] = {
    "resnet50": {
        "format": "tfrecord",
        "files": 1024,
        "samples_per_file": 1251,
        "sample_bytes": 114_660,
        "framework": "tensorflow",
        "read_threads": 8,
        "epochs": 5,
        "shuffle": False,
    },
    "unet3d": {
        "format": "npz",
        "files": 168,
        "sample_bytes": 146_600_628,
        "size_deviation": 68_341_808,
        "framework": "pytorch",
        "read_threads": 4,
        "epochs": 5,
        "shuffle": True,
        "checkpoint_bytes": 499_153_191,
        "checkpoint_first_epoch": 5,
        "checkpoint_every_epochs": 2,
    },
}
# The batch size and the seconds of a step.
ACCELERATORS = {
    "v100": {"resnet50": (64, 0.195), "unet3d": (4, 1.3604)},
    "a100": {"resnet50": (400, 0.435), "unet3d": (7, 0.636)},
    "h100": {"resnet50": (400, 0.224), "unet3d": (7, 0.323)},
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(kind: type, text: str, default: Any = MISSING, *, least: int = 0, choices: Any = None) -> Any:
    return field(default=default, metadata={"kind": kind, "text": text, "least": least, "choices": choices})


class _Settings:
    def __post_init__(self: Any) -> None:
        for setting in fields(self):
            value, least = getattr(self, setting.name), setting.metadata["least"]
            if isinstance(value, int | float) and not least <= value < math.inf:
                raise PipeflowError(f"{flag(setting.name)} must be a number of at least {least}, not {value}")

    @classmethod
    def _of(cls: Any, values: Mapping[str, Any]) -> Any:
        if absent := [flag(f.name) for f in fields(cls) if f.default is MISSING and f.name not in values]:
            raise PipeflowError(f"give {' and '.join(absent)}, or a --preset")
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


@dataclass(frozen=True, kw_only=True)
class Contents(_Settings):
    """A data set to generate."""

    format: str = _setting(str, "the files' format", choices=FORMATS)
    files: int = _setting(int, "training files", least=1)
    sample_bytes: int = _setting(int, "a sample's size before encoding, rounded down to a square", least=1)
    valid_files: int | None = _setting(int, "validation files (default: a tenth as many, rounded up)", None)
    samples_per_file: int = _setting(int, "samples in each file", 1, least=1)
    size_deviation: int = _setting(int, "how much sample sizes vary between files, as DLIO's record_length_stdev", 0)
    subfolders: int = _setting(int, "how many folders each split's files are spread over", 1, least=1)
    seed: int = _setting(int, "keys the sizes and the contents", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format in IMAGES and self.samples_per_file != 1:
            raise PipeflowError(f"a {self.format} file holds one sample; give --samples-per-file 1")

    @classmethod
    def of(cls, given: Mapping[str, Any], preset: str | None = None) -> Self:
        """A preset's values, overridden by those given."""
        values = dict(PRESETS[preset]) if preset else {}
        if "size_deviation" in values and "sample_bytes" in given:  # or a small sample would have a huge deviation
            values["size_deviation"] = values["size_deviation"] * given["sample_bytes"] // values["sample_bytes"]
        contents: Self = cls._of(values | dict(given))
        return contents

    @property
    def counts(self) -> dict[str, int]:
        """The number of files in each split."""
        return {"train": self.files, "valid": -(-self.files // 10) if self.valid_files is None else self.valid_files}


@dataclass(frozen=True, kw_only=True)
class Workload(_Settings):
    """The training to emulate."""

    batch_size: int = _setting(int, "samples per step on each rank", least=1)
    compute_time: float = _setting(float, "seconds that an accelerator takes for a step")
    epochs: int = _setting(int, "passes over the training set", 1, least=1)
    read_threads: int = _setting(int, "threads on each rank; with 0, each batch is read within its step", 2)
    prefetch: int = _setting(int, "batches that the threads read ahead", 2, least=1)
    framework: str = _setting(str, "what the batches are handed to", "none", choices=FRAMEWORKS)
    shuffle: bool = _setting(bool, "read the training set in a new order each epoch", True)
    seed: int = _setting(int, "keys the shuffle", 0)
    eval_every: int = _setting(int, "evaluate after every N epochs; any evaluation flag makes the default 1", 0)
    eval_batch_size: int | None = _setting(int, "default: --batch-size", None, least=1)
    eval_time: float | None = _setting(float, "default: --compute-time", None)
    checkpoint_dir: str | None = _setting(str, "where to write checkpoints; without it there are none", None)
    checkpoint_bytes: int = _setting(int, "the size of each", 100_000_000)
    checkpoint_every_epochs: int = _setting(int, "epochs between checkpoints", 1, least=1)
    checkpoint_first_epoch: int | None = _setting(int, "default: --checkpoint-every-epochs", None, least=1)
    checkpoint_every_steps: int | None = _setting(int, "steps between checkpoints, instead of epochs", None, least=1)

    @classmethod
    def of(cls, given: Mapping[str, Any], preset: str | None = None, accelerator: str | None = None) -> Self:
        """A preset's values, overridden by those given."""
        if accelerator and not preset:
            raise PipeflowError("--accelerator chooses among a preset's values; give a --preset too")
        if (asked := [name for name in given if name.startswith("checkpoint_")]) and "checkpoint_dir" not in given:
            raise PipeflowError(f"{flag(asked[0])} needs --checkpoint-dir, which says where to write")
        if "checkpoint_every_steps" in given and given.keys() & {"checkpoint_every_epochs", "checkpoint_first_epoch"}:
            raise PipeflowError("give checkpoints in steps or in epochs, not both")
        values: dict[str, Any] = {"eval_every": int(any(name.startswith("eval_") for name in given))}
        if preset:
            values |= PRESETS[preset]
            values["batch_size"], values["compute_time"] = ACCELERATORS[accelerator or "h100"][preset]
        if "checkpoint_every_epochs" in given:  # a short run would otherwise never reach the preset's first
            values.pop("checkpoint_first_epoch", None)
        workload: Self = cls._of(values | dict(given))
        return workload

    def evaluates_after(self, epochs: int) -> bool:
        return bool(self.eval_every) and epochs % self.eval_every == 0

    def checkpoints_after(self, steps: int, steps_per_epoch: int) -> bool:
        """`steps` counts from the start of the run."""
        if self.checkpoint_dir is None:
            return False
        if self.checkpoint_every_steps:
            return steps % self.checkpoint_every_steps == 0
        epochs, rest = divmod(steps, steps_per_epoch)
        since_first = epochs - (self.checkpoint_first_epoch or self.checkpoint_every_epochs)
        return not rest and since_first >= 0 and since_first % self.checkpoint_every_epochs == 0
