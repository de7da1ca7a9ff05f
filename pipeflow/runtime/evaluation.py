"""How one set of samples goes through a built graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged, address
from pipeflow.errors import SampleError
from pipeflow.graph.builtin import Merge, SourceNames, Split
from pipeflow.graph.flow import Keep, Pack
from pipeflow.graph.node import DataNode, Graph, Node, Slot
from pipeflow.graph.registry import entries
from pipeflow.runtime import strided
from pipeflow.runtime.context import Cancelled, Context, Rejected, Resources, Uneven
from pipeflow.runtime.program import Located, Program
from pipeflow.runtime.scopes import ROWS
from pipeflow.sampling.sampler import Sampler, Samples

_QUICKER_TO_COPY = 8  # values of a constant, for which broadcasting costs more
_schedules: WeakKeyDictionary[Graph, Sequence["_Turn"]] = WeakKeyDictionary()


@dataclass
class Result:
    """The outputs for the samples that survived."""

    rows: Array  # which of the requested rows they are
    outputs: list[Ragged] = field(default_factory=list)
    failures: dict[int, SampleError] = field(default_factory=dict)  # by requested row


class _Turn(NamedTuple):
    node: Node
    kept: list[int]  # the outputs that something uses
    freed: list[Slot]  # the values that nothing uses after it


class _Value(NamedTuple):
    """A node's output, for the requested rows that were alive and in its branch. A guard has only rows."""

    rows: Array
    batch: Any = None

    def at(self, rows: Array) -> Ragged:
        batch: Ragged = self.batch if len(rows) == len(self.rows) else self.batch.take(self.rows.searchsorted(rows))
        return batch


class _Pass(NamedTuple):
    """What all nodes share."""

    program: Program
    sampler: Sampler
    indices: Array  # of the requested rows, as `Program.locate` gives them
    values: dict[Slot, _Value]


def evaluate(
    program: Program, sampler: Sampler, samples: Samples, resources: Resources, located: Located | None = None
) -> Result:
    """Run every node on the samples of its branch. No operator sees a sample again once it has failed.

    A packed row counts as its first sample. If it fails, all of its samples do, since any may be the cause.
    """
    count, (_, indices, sources) = len(samples), located or program.locate(sampler, samples)
    result, alive, packed = Result(np.arange(count)), np.ones(count, bool), False
    values: dict[Slot, _Value] = {}
    shared = _Pass(program, sampler, indices, values)
    for node, kept, freed in _schedule(program.graph):
        outputs: Sequence[_Value] | None = None
        started = resources.counters.start_stage()
        while outputs is None:
            rows = result.rows if node.guard is None else values[node.guard.slot].rows
            rows = rows if len(result.rows) == count else rows[alive[rows]]
            scope = program.scopes.get(node)
            if on_rows := scope == ROWS and not isinstance(node.operator, Pack):
                rows = np.intersect1d(rows, _leaders(samples, result.rows), assume_unique=True)
            elif scope is not None and scope != ROWS and sources is not None:
                rows = rows[sources[rows] == scope]
            ctx = Context(resources, node, samples if len(rows) == count else samples.take(rows), sampler.seed)
            try:
                outputs = _run_node(shared, ctx, rows)
            except MemoryError:
                if not _blame_for_memory(shared, ctx, rows):
                    raise
            if ctx.failures:
                for i in ctx.failures:
                    lost = _companions(samples, result.rows, rows[i]) if on_rows else rows[i : i + 1]
                    errors = _errors(program, sampler, samples.take(lost), node, *ctx.failures[i])
                    result.failures.update(zip(lost.tolist(), errors, strict=True))
                    alive[lost] = False
                ctx.failures.clear()  # their tracebacks refer to `ctx`, and the cycle would hold buffers
                result.rows = np.flatnonzero(alive)
                if not len(result.rows):
                    return result
                if packed:  # the rows hold a sample that is gone
                    return _again(program, sampler, samples, resources, result)
        if isinstance(node.operator, Keep) and len(outputs[1].rows):
            alive[outputs[1].rows] = False
            ctx.tally("dropped", len(outputs[1].rows))
            result.rows = np.flatnonzero(alive)
            if not len(result.rows):
                return result
        elif isinstance(node.operator, Pack):
            packed, outputs = True, [_Value(_leaders(samples, rows), value.batch) for value in outputs]
        batches = [value.batch for value in outputs if value.batch is not None]
        resources.counters.end_stage(node, started, sum(batch.data.nbytes for batch in batches))
        if resources.observer:
            resources.observer(ctx, outputs[0].rows, batches)
        for n in kept:
            values[node, n] = outputs[n]
        for slot in freed:
            del values[slot]
    taken: set[int] = set()  # reshaping shares memory, and writing to one output must not change another
    for output in program.graph.outputs:
        rows, batch = value = values[output.node, output.index]
        if len(rows) != len(result.rows) and program.scopes.get(output.node) != ROWS:
            batch = value.at(result.rows)
        if (start := address(batch.data)) in taken:
            batch = strided.copied(Context(resources.unlimited, output.node, samples, sampler.seed), batch)
        taken.add(start)
        result.outputs.append(batch)
    return result


def _leaders(samples: Samples, rows: Array) -> Array:
    assert samples.groups is not None
    return np.asarray(rows[np.diff(samples.groups[rows], prepend=-1) != 0])


def _companions(samples: Samples, rows: Array, leader: int) -> Array:
    assert samples.groups is not None
    return np.asarray(rows[samples.groups[rows] == samples.groups[leader]])


def _again(program: Program, sampler: Sampler, samples: Samples, resources: Resources, first: Result) -> Result:
    second = evaluate(program, sampler, samples.take(first.rows), resources)
    failures = first.failures | {int(first.rows[row]): error for row, error in second.failures.items()}
    return Result(first.rows[second.rows], second.outputs, failures)


def _schedule(graph: Graph) -> Sequence[_Turn]:
    """Filters run early, so that nothing is spent on what they drop.

    Operators that mix samples run late and together, so that they see the same survivors in the same rows.
    """
    if graph not in _schedules:
        filters = tuple(node for node in graph.effects if isinstance(node.operator, Keep))
        turns: dict[Node, int] = {}
        earliest = 0
        for node in dict.fromkeys([*Graph((), effects=filters).nodes, *graph.nodes]):
            latest = max([earliest, *(turns[value.node] for value in node.dependencies)])
            turns[node] = latest + latest % 2 + _mixes(node)  # odd turns are for those that mix
            earliest = turns[node] if isinstance(node.operator, Keep) else earliest
        schedule, uses_left = [], dict(graph.uses)
        for node in sorted(turns, key=turns.__getitem__):
            schedule.append(_Turn(node, [n for n in range(len(node.specs)) if (node, n) in uses_left], []))
            for value in node.dependencies:
                uses_left[value.slot] -= 1
                if not uses_left[value.slot]:
                    schedule[-1].freed.append(value.slot)
        _schedules[graph] = schedule
    return _schedules[graph]


def _mixes(node: Node) -> bool:
    entry = entries.get(node.origin.operator)
    return isinstance(node.operator, Pack) or (entry is not None and entry.mixes)


def _run_node(shared: _Pass, ctx: Context, rows: Array) -> list[_Value] | None:
    node, (program, sampler, indices, values) = ctx.node, shared
    if not len(rows):
        return [_Value(rows)] * len(node.specs)
    try:
        given = {name: _per_sample(ctx, name, value, rows, values) for name, value in node.arguments.items()}
        if node in program.sources:
            outputs: Any = program.fetch(ctx, sampler, indices[rows], **ctx.checked(given))
        else:
            run = node.operator.run_gpu if node.device == "gpu" else node.operator.run_cpu
            outputs = run(ctx, *_inputs(shared, ctx, rows), **ctx.checked(given))
    except Uneven as uneven:
        return _run_in_groups(shared, ctx, rows, uneven.shapes)
    except Rejected:
        return None
    except Cancelled:
        raise
    except Exception as error:
        error.add_note(f"in {node.origin}")
        raise
    if isinstance(node.operator, Split):
        return [_Value(rows[taken]) for taken in outputs]
    batches = outputs if isinstance(outputs, tuple) else (outputs,)
    if wrong := [type(batch).__name__ for batch in batches if not isinstance(batch, Ragged)]:
        method = "fetch" if node in program.sources else f"run_{node.device}"
        raise TypeError(
            f"{node.origin}: {method} must return a Ragged, such as ctx.stack(samples), or a tuple of them, "
            f"not {wrong[0]}"
        )
    return [_Value(rows, batch) for batch in batches]


def _run_in_groups(shared: _Pass, ctx: Context, rows: Array, shapes: Array) -> list[_Value] | None:
    """Run the samples whose arguments are alike in shape together. Those that the operator refuses fail alone."""
    node, groups = ctx.node, dict[bytes, list[int]]()
    for index, shape in enumerate(shapes):
        groups.setdefault(shape.tobytes(), []).append(index)
    made: dict[int, list[Any]] = {}
    for group in groups.values():
        part = Context(ctx.resources, node, ctx.samples.take(np.array(group)), ctx.seed)
        try:
            outputs = _run_node(shared, part, rows[group]) or []
        except ValueError as error:
            outputs = []
            part.fail_all(dict.fromkeys(range(len(group)), error))
        ctx.failures.update({group[index]: part.failures.pop(index) for index in list(part.failures)})
        made |= {index: [output.batch[n] for output in outputs] for n, index in enumerate(group)}
    if _mixes(node) and not ctx.failures:  # it must see all samples at once
        most = max(groups.values(), key=len)
        odd = ValueError("an argument has another shape than for most samples of the batch")
        ctx.fail_all(dict.fromkeys(made.keys() - most, odd))
    if ctx.failures:
        return None
    ctx = Context(ctx.resources.unlimited, node, ctx.samples, ctx.seed)
    return [_Value(rows, ctx.stack([made[i][n] for i in range(ctx.size)], n)) for n in range(len(node.specs))]


def _blame_for_memory(shared: _Pass, ctx: Context, rows: Array) -> bool:
    """Fail the samples that find no room even alone. If all or none do, the machine is at fault instead."""
    errors: dict[int, BaseException] = {}
    for index in range(ctx.size):
        alone = Context(ctx.resources, ctx.node, ctx.samples.take(np.array([index])), ctx.seed)
        try:
            _run_node(shared, alone, rows[index : index + 1])
        except MemoryError as error:
            errors[index] = error.with_traceback(None)
    if guilty := 0 < len(errors) < ctx.size:
        ctx.fail_all(errors)
    return guilty


def _inputs(shared: _Pass, ctx: Context, rows: Array) -> list[Any]:
    node, (program, sampler, _, values) = ctx.node, shared
    if isinstance(node.operator, SourceNames):
        return program.names(sampler, ctx.samples, node)
    inputs = [values[value.slot] for value in node.inputs]
    if isinstance(node.operator, Pack) and (packing := sampler.ordering._packing):
        return [inputs[0].at(rows), sampler.lengths(ctx.samples), packing.capacity]
    if not isinstance(node.operator, Merge):
        return [value.at(rows) for value in inputs]
    results, branches = inputs[: len(inputs) // 2], [guard.rows for guard in inputs[len(inputs) // 2 :]]
    if sum(map(len, branches)) > len(rows):  # some have failed since
        branches = [np.intersect1d(taken, rows, assume_unique=True) for taken in branches]
    return [(rows.searchsorted(t), result.at(t)) for result, t in zip(results, branches, strict=True) if len(t)]


def _errors(
    program: Program, sampler: Sampler, samples: Samples, node: Node, culprit: Node, cause: BaseException
) -> Iterator[SampleError]:
    readers, indices, _ = program.locate(sampler, samples, node)
    for reader, index, epoch in zip(readers.tolist(), indices.tolist(), samples.epochs.tolist(), strict=True):
        source, origin = program.source_name(index, reader), culprit.origin
        error = SampleError(source, index, epoch, origin.operator, origin.location, str(cause) or repr(cause))
        error.__cause__ = cause
        yield error


def _per_sample(ctx: Context, name: str, value: DataNode | Array, rows: Array, values: dict[Slot, _Value]) -> Any:
    if not isinstance(value, DataNode):
        small = value.size <= _QUICKER_TO_COPY
        repeated = value[None].repeat(ctx.size, 0) if small else np.broadcast_to(value, (ctx.size, *value.shape))
        return Ragged.dense(repeated) if name in ctx.node.operator.ragged_arguments else repeated
    batch = values[value.slot].at(rows)
    if name in ctx.node.operator.ragged_arguments:
        return batch
    if not batch.is_uniform:
        raise Uneven(batch.shapes)
    if batch.is_packed:
        return np.asarray(batch.as_dense())
    shape = batch.shapes[0].tolist()
    return batch.data[batch.offsets[:, None] + np.arange(batch.sizes[0])].reshape(ctx.size, *shape)
