"""A user's function as a node."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeflow.building.definition import Definition
from pipeflow.core import dlpack
from pipeflow.core.dtypes import DataType
from pipeflow.core.ragged import Ragged
from pipeflow.core.spec import Spec
from pipeflow.errors import GraphError
from pipeflow.external.declared import Declared, current_definition
from pipeflow.external.suppliers import parameters_of
from pipeflow.graph.node import DataNode, DeviceName
from pipeflow.graph.operator import Operator
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import emit, emit_all
from pipeflow.runtime.context import Context, Rejected
from pipeflow.runtime.inputs import Converter, gather, placed, split_outputs


@dataclass(frozen=True, eq=False)
class Call:
    """How a function is called. The node's last inputs are passed as the keywords in `named`."""

    function: Callable[..., Any]
    outputs: Sequence[Declared]
    batched: bool = False
    lock: contextlib.AbstractContextManager[Any] = field(default_factory=contextlib.nullcontext)
    named: Sequence[str] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)
    has_effects: bool = False  # whether it is made even if nothing uses its outputs

    def results(self, ctx: Context, inputs: Sequence[Ragged]) -> list[Sequence[Any]]:
        """For each output, its samples. One that failed is None."""
        draws = any(parameter.name == "rng" for parameter in parameters_of(self.function))
        xp = ctx.gpu.xp if ctx.node.device == "gpu" else np

        def arguments(row: int) -> list[Any]:  # copies, because functions often write to their inputs
            return [xp.array(batch[row]) for batch in inputs] + ([ctx.generator(row)] if draws else [])

        def call(values: Sequence[Any], convert: Callable[..., Any]) -> list[Any]:
            keywords = [*self.named, *["rng"] * draws]
            count = len(values) - len(keywords)
            with self.lock:
                result = self.function(
                    *values[:count], **dict(zip(keywords, values[count:], strict=True)), **self.constants
                )
                if not self.outputs:
                    return []
                several = len(self.outputs) > 1 or (isinstance(result, tuple) and len(result) == 1)
                parts = split_outputs(result, len(self.outputs)) if several else [result]
                return [convert(ctx, part, output) for part, output in zip(parts, self.outputs, strict=True)]

        if self.batched:
            try:
                return call([list(column) for column in zip(*map(arguments, range(ctx.size)), strict=True)], _batch)
            except StopIteration as error:  # it would pass for the end of the epoch
                raise RuntimeError("the function raised StopIteration") from error
        rows = _each(ctx, lambda row: call(arguments(row), _sample))
        return [[None if row is None else row[n] for row in rows] for n in range(len(self.outputs))]


def _each(ctx: Context, function: Callable[[int], Any]) -> list[Any]:
    if ctx.node.device == "cpu":
        return ctx.map(function)
    results: list[Any] = [None] * ctx.size
    for row in range(ctx.size):  # on the lane, whose stream is the current one
        try:
            results[row] = function(row)
        except Exception as error:
            ctx.fail(row, error)
    return results


def _sample(ctx: Context, value: Any, output: Declared) -> Any:
    if ctx.node.device == "gpu" and (producer := dlpack.producer_of(value)) is not None and dlpack.is_on_gpu(producer):
        is_cupy = hasattr(getattr(producer, "data", None), "ptr")  # and so made on the lane's stream
        return ctx.gpu.xp.array(producer if is_cupy else ctx.gpu.borrow(producer))
    return Converter().sample(value, output.dtype)


def _batch(ctx: Context, values: Any, output: Declared) -> list[Any]:
    if not hasattr(values, "__len__") or len(values) != ctx.size:
        raise ValueError(f"with batch_processing, each output must be a list of {ctx.size} samples")
    return [_sample(ctx, values[row], output) for row in range(ctx.size)]


@dataclass(frozen=True)
class PythonFunction(Operator):
    call: Call
    specs: tuple[Spec, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.specs

    def run_cpu(self, ctx: Context, *inputs: Ragged) -> tuple[Ragged, ...]:
        return tuple(gather(ctx, samples, n) for n, samples in enumerate(self.call.results(ctx, inputs)))

    run_gpu = run_cpu


@dataclass(frozen=True)
class Effect(Operator):
    """A call that gives nothing. Every node has an output, so this has a byte that nothing reads."""

    call: Call

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.uint8), 0)

    def run_cpu(self, ctx: Context, *inputs: Ragged) -> Ragged:
        self.call.results(ctx, inputs)
        return placed(ctx, Ragged.dense(np.zeros(ctx.size, np.uint8)))

    run_gpu = run_cpu


class _Learned(Exception):
    """Ends a trial run with what the function gave."""


@dataclass(frozen=True)
class _Trial(Effect):
    def run_cpu(self, ctx: Context, *inputs: Ragged) -> Ragged:
        everything = np.arange(ctx.size)
        for rows in [everything] if self.call.batched else everything[:, None]:
            some = replace(ctx, samples=ctx.samples.take(rows), failures={})
            results = self.call.results(some, [batch.take(rows) for batch in inputs])
            if not some.failures:
                raise _Learned(results)
            ctx.fail(int(rows[0]), some.failures[0][1])
        raise Rejected

    run_gpu = run_cpu


def emit_call(
    call: Call, *inputs: DataNode, device: DeviceName | None, name: str | None, seed: int | None, inherit: bool = False
) -> Any:
    """Add the node of a call. If its outputs are not all declared, a trial run shows them.

    With `inherit`, a single output has the first input's layout if it has its rank.
    """
    results: Sequence[Any] = [()] * len(call.outputs)
    if not all(output.is_complete for output in call.outputs):
        try:
            current_definition().try_out(emit(_Trial(call), *inputs, device=device))
            raise GraphError("no sample of the first batches reaches it, so its outputs' types must be declared")
        except _Learned as learned:
            (results,) = learned.args
    specs = tuple(output.spec(samples) for output, samples in zip(call.outputs, results, strict=True))
    if inherit and inputs and len(specs) == 1 and specs[0].ndim == inputs[0].spec.ndim:
        specs = (replace(specs[0], layout=inputs[0].spec.layout),)
    primitive = PythonFunction(call, specs) if specs else Effect(call)
    nodes = emit_all(primitive, *inputs, device=device, name=name, seed=seed)
    if not specs or (call.has_effects and Definition.current()):
        current_definition().keep(nodes[0].node)
    return nodes[0] if len(specs) == 1 else list(nodes[: len(specs)])


@operator(gpu=True)
def python_function(
    *inputs: DataNode,
    function: Callable[..., Any],
    num_outputs: int = 1,
    batch_processing: bool = False,
    output_layouts: str | Sequence[str | None] | None = None,
    output_dtypes: DataType | Sequence[DataType | None] | None = None,
    output_ndims: int | Sequence[int | None] | None = None,
    thread_safe: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> Any:
    """Call a Python function on each sample, as NumPy arrays or on the GPU as CuPy arrays.

    >>> fn.python_function(images, function=lambda image: image[::-1], output_layouts="HWC")

    Args:
        function: It gets a copy of each input, and returns an array or a tuple of them. If it has a parameter `rng`,
            that is a NumPy generator of the sample's own, which makes its draws reproducible.
        num_outputs: How many arrays it returns. It is called even if that is 0, or if nothing uses them.
        batch_processing: Call it once per batch, with lists in place of the arrays and the generator.
        output_layouts: The outputs' axes: one for all, or a list.
        output_dtypes: Likewise their types. Unless types and ranks are given, the function is tried once while tracing.
        output_ndims: Likewise their ranks.
        thread_safe: Let several threads call it at once. Otherwise they take turns, in no fixed order.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    outputs = Declared.for_each(num_outputs, output_dtypes, output_ndims, output_layouts, least=0)
    lock = contextlib.nullcontext() if thread_safe else threading.Lock()
    call = Call(function, outputs, batch_processing, lock, has_effects=True)
    return emit_call(call, *inputs, device=device, name=name, seed=seed)
