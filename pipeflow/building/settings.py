"""A pipeline's settings, checked."""

import operator
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from pipeflow.core.dtypes import as_dtype
from pipeflow.errors import GraphError
from pipeflow.graph.node import DataNode
from pipeflow.graph.trace import as_seed
from pipeflow.runtime.delivery import OnError
from pipeflow.runtime.workers import usable_cores

# DALI's settings for its own executor, which are accepted and have no effect.
HINTS = (
    *("exec_async", "exec_dynamic", "experimental_exec_dynamic", "concurrency", "stream_policy"),
    *("bytes_per_sample", "set_affinity", "max_streams", "default_cuda_stream_priority", "enable_memory_stats"),
    *("py_start_method", "py_callback_pickler"),
)
MAX_SAMPLE_BYTES = 4 << 30


@dataclass
class Settings:
    """The arguments of `Pipeline`, with the defaults filled in."""

    batch_size: Any
    num_threads: Any
    device_id: int | None
    seed: Any
    prefetch_queue_depth: Any
    enable_conditionals: bool
    on_error: OnError
    error_budget: int | None
    optimize: bool
    py_num_workers: Any
    expected: dict[str, Any]  # of the outputs, by the field of `Spec`
    max_sample_bytes: int | None = MAX_SAMPLE_BYTES
    seeded: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.on_error not in get_args(OnError):
            raise ValueError(f'on_error must be "raise", "skip" or "replace", not {self.on_error!r}')
        depth, threads, workers = self.prefetch_queue_depth, self.num_threads, self.py_num_workers
        depth = max(depth.values()) if isinstance(depth, Mapping) else depth  # DALI's separate CPU and GPU queues
        self.batch_size = _integer("batch_size", self.batch_size)
        self.num_threads = usable_cores() if threads in (None, -1) else _integer("num_threads", threads)
        self.prefetch_queue_depth = _integer("prefetch_queue_depth", depth, least=0)
        self.py_num_workers = _integer("py_num_workers", self.num_threads if workers is None else workers, least=0)
        if self.max_sample_bytes is not None:
            self.max_sample_bytes = _integer("max_sample_bytes", self.max_sample_bytes)
        if self.error_budget is not None:
            self.error_budget = _integer("error_budget", self.error_budget, least=0)
        seed = as_seed(self.seed)
        self.seeded = seed is not None
        self.seed = secrets.randbits(52) if seed is None else seed  # small enough for any JSON reader
        if self.device_id is not None and not hasattr(self.device_id, "__index__"):
            raise TypeError(f"device_id must be an integer or None, not {self.device_id!r}")
        self.device_id = None if self.device_id == -1 else self.device_id

    def check_outputs(self, outputs: Sequence[DataNode]) -> None:
        for aspect, setting in self.expected.items():
            expected = setting if isinstance(setting, list | tuple) else [setting] * len(outputs)
            if len(expected) != len(outputs):
                raise GraphError(f"output_{aspect} has {len(expected)} values, but there are {len(outputs)} outputs")
            for n, (wanted, output) in enumerate(zip(expected, outputs, strict=True)):
                actual = getattr(output.spec, aspect)
                if wanted is not None and actual != (wanted := as_dtype(wanted) if aspect == "dtype" else wanted):
                    raise GraphError(f"output {n} has the {aspect} {actual!r}, but output_{aspect} says {wanted!r}")


def _integer(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)
