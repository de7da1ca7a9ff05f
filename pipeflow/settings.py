"""A pipeline's settings, checked."""

import inspect
import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pipeflow.errors import GraphError
from pipeflow.graph.node import DataNode
from pipeflow.graph.registry import refuse_unknown
from pipeflow.graph.trace import as_seed, calling
from pipeflow.runtime.delivery import OnError
from pipeflow.runtime.workers import usable_cores
from pipeflow.types import DataType, as_dtype

# DALI's settings for its own executor, which are accepted and have no effect.
_HINTS = (
    *("exec_async", "exec_dynamic", "experimental_exec_dynamic", "concurrency", "stream_policy"),
    *("bytes_per_sample", "set_affinity", "max_streams", "default_cuda_stream_priority", "enable_memory_stats"),
    "py_start_method",
)


class Settings:
    """See `Pipeline`."""

    def __init__(
        self,
        batch_size: int | None = None,
        num_threads: int | None = None,
        device_id: int | None = None,
        seed: int | None = None,
        exec_pipelined: bool = True,  # a hint, named here to keep DALI's positions
        prefetch_queue_depth: int | Mapping[str, int] = 2,
        *,
        enable_conditionals: bool = False,
        on_error: OnError = "raise",
        error_budget: int | None = None,
        optimize: bool = True,
        py_num_workers: int | None = None,
        output_dtype: DataType | Sequence[DataType | None] | None = None,
        output_ndim: int | Sequence[int | None] | None = None,
        output_layout: str | Sequence[str | None] | None = None,
        **hints: Any,
    ) -> None:
        with calling("Pipeline"):
            refuse_unknown(hints, SETTINGS)
            if on_error not in get_args(OnError):
                raise ValueError(f'on_error must be "raise", "skip" or "replace", not {on_error!r}')
            if isinstance(prefetch_queue_depth, Mapping):  # DALI's separate CPU and GPU queues
                prefetch_queue_depth = max(prefetch_queue_depth.values())
            self.batch_size = self.max_batch_size = _integer("batch_size", batch_size)
            self.num_threads = usable_cores() if num_threads in (None, -1) else _integer("num_threads", num_threads)
            self.prefetch_queue_depth = _integer("prefetch_queue_depth", prefetch_queue_depth, least=0)
            workers = self.num_threads if py_num_workers is None else py_num_workers
            self.py_num_workers = _integer("py_num_workers", workers, least=0)
            self.error_budget = None if error_budget is None else _integer("error_budget", error_budget, least=0)
            seed = as_seed(seed)
            if device_id is not None and not hasattr(device_id, "__index__"):
                raise TypeError(f"device_id must be an integer or None, not {device_id!r}")
        self.device_id = None if device_id == -1 else device_id
        self.seeded = seed is not None
        self.seed = secrets.randbits(52) if seed is None else seed  # small enough for any JSON reader
        self.optimize = optimize
        self.enable_conditionals = enable_conditionals
        self.on_error: OnError = on_error
        self._expected: dict[str, Any] = {"dtype": output_dtype, "ndim": output_ndim, "layout": output_layout}
        self._begin()

    def _begin(self) -> None:
        """Subclasses set up their state here, and so need not repeat the signature above."""

    def _check_outputs(self, outputs: Sequence[DataNode]) -> None:
        for aspect, setting in self._expected.items():
            expected = setting if isinstance(setting, list | tuple) else [setting] * len(outputs)
            if len(expected) != len(outputs):
                raise GraphError(f"output_{aspect} has {len(expected)} values, but there are {len(outputs)} outputs")
            for n, (wanted, output) in enumerate(zip(expected, outputs, strict=True)):
                actual = getattr(output.spec, aspect)
                if wanted is not None and actual != (wanted := as_dtype(wanted) if aspect == "dtype" else wanted):
                    raise GraphError(f"output {n} has the {aspect} {actual!r}, but output_{aspect} says {wanted!r}")


SETTINGS = {*inspect.signature(Settings).parameters, *_HINTS} - {"hints"}


def _integer(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)
