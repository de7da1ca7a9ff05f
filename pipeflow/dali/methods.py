"""The attributes of `Pipeline` that only DALI's scripts and their subclasses use."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeflow.building.definition import Definition
from pipeflow.building.runner import Runner
from pipeflow.core.dtypes import DALIDataType, to_dali_type
from pipeflow.dali.checkpoints import CheckpointedRunner
from pipeflow.graph.node import DataNode
from pipeflow.inspection import reports


class _Derived:
    """Like a property, except that a subclass may use the name for a value of its own."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __get__(self, pipe: Any, owner: type) -> Any:
        return self if pipe is None else self._get(pipe)


class _Absent:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __get__(self, pipe: Any, owner: type) -> Any:
        raise AttributeError(f"pipeflow has no {self._reason}")


def _hint(name: str, default: Any) -> _Derived:
    return _Derived(lambda pipe: pipe._hints.get(name, default))


class DaliMethods:
    _definition: Definition
    _runner: Runner
    _scheduled = 0  # batches that were asked for ahead and are not yet taken

    _batch_size = _max_batch_size = _Derived(lambda pipe: pipe.batch_size)
    _num_threads, _device_id = _Derived(lambda pipe: pipe.num_threads), _Derived(lambda pipe: pipe.device_id)
    _seed, _built = _Derived(lambda pipe: pipe.seed), _Derived(lambda pipe: pipe._definition.program is not None)
    _prefetch_queue_depth = cpu_queue_size = gpu_queue_size = _Derived(lambda pipe: pipe.prefetch_queue_depth)
    num_outputs = _Derived(lambda pipe: len(pipe.program.graph.outputs))
    is_restored_from_checkpoint = _Derived(lambda pipe: getattr(pipe._runner, "restored", None) is not None)
    exec_async, exec_pipelined = _hint("exec_async", True), _hint("exec_pipelined", True)
    exec_dynamic, exec_separated = _hint("exec_dynamic", True), _hint("exec_separated", False)
    set_affinity, py_start_method = _hint("set_affinity", False), _hint("py_start_method", "spawn")
    enable_memory_stats, max_streams = _hint("enable_memory_stats", False), _hint("max_streams", -1)

    serialize = deserialize = deserialize_and_build = _Absent(
        "serialised graphs. Import or pickle the @pipeline_def function where the pipeline is needed"
    )
    executor_statistics = _Absent("executor_statistics. Use pipe.profile()")

    def checkpoint(self, filename: str | None = None) -> bytes:
        """The position after the last batch taken, for `Pipeline(checkpoint=...)`. It is also written to `filename`."""
        checkpoint = self._checkpointed().checkpoint()
        if filename is not None:
            Path(filename).write_bytes(checkpoint)
        return checkpoint

    def empty(self) -> bool:
        """Whether every batch that was scheduled has been taken."""
        return not self._scheduled

    def start_py_workers(self: Any) -> None:
        """The same as `build`, which starts the worker processes."""
        self.build()

    def output_dtype(self) -> list[DALIDataType]:
        """Each output's type."""
        return [to_dali_type(output.spec.dtype) for output in self._runner.program.graph.outputs]

    def output_ndim(self) -> list[int]:
        """Each output's rank."""
        return [output.spec.ndim for output in self._runner.program.graph.outputs]

    def add_sink(self, edge: DataNode) -> None:
        """Have a node run, though no output depends on it."""
        self._definition.keep(edge.node)

    def input_feed_count(self, input_name: str) -> int:
        """How many batches a source must be fed before the first run."""
        self._definition.feed_of(input_name)
        return 1

    def enable_api_check(self, enable: bool) -> None:
        """A hint without effect: `run` and `schedule_run` may always be mixed."""

    def save_graph_to_dot_file(self, filename: str, **style: Any) -> None:
        """Write `explain("dot")` to a file. DALI's choices of `style` are hints."""
        Path(filename).write_text(reports.explain(self._runner, "dot"), encoding="utf-8")

    @staticmethod
    def push_current(pipeline: Any) -> None:
        """Enter the pipeline's with-block."""
        pipeline.__enter__()

    @staticmethod
    def pop_current() -> None:
        """Leave the innermost with-block."""
        if definition := Definition.current():
            definition.__exit__(None, None, None)

    def _prefetch(self: Any) -> None:
        self.schedule_run()

    def _checkpointed(self) -> CheckpointedRunner:
        if not isinstance(self._runner, CheckpointedRunner):
            raise RuntimeError("checkpoints need a pipeline with enable_checkpointing=True")
        return self._runner
