"""A built graph, and how one set of samples goes through it."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.errors import DatasetError, SampleError
from pipeflow.families.source import Dataset, Source
from pipeflow.graph.node import DataNode, Graph, Node, Slot
from pipeflow.runtime import random
from pipeflow.runtime.context import Cancelled, Context, Rejected, Resources
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.sampler import LastBatch, Order, Sampler, Samples
from pipeflow.runtime.tasks import run_chain
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.cuda.device import Device

_ENDLESS = 1 << 62  # the length of an epoch in a pipeline without readers


@dataclass
class Result:
    """The outputs for the samples that survived."""

    rows: Array  # which of the requested rows they are
    outputs: list[Ragged] = field(default_factory=list)
    failures: dict[int, SampleError] = field(default_factory=dict)  # by requested row


class Program:
    def __init__(self, graph: Graph, device: "Device | None") -> None:
        self.graph = graph
        self.device = device
        self.sources = {node: node.operator for node in graph.nodes if isinstance(node.operator, Source)}
        self.datasets: dict[Node, Dataset] = {node: _open(node, source) for node, source in self.sources.items()}
        self._check_readers_agree()
        random.prepare()
        run_chain.load()
        for node in graph.nodes:
            node.operator.prepare(node, device)

    def sampler(self, batch_size: int, seed: int, last_batch: LastBatch) -> Sampler:
        if not self.sources:
            return Sampler(_ENDLESS, batch_size, 0, 1, last_batch, seed, ())
        node, source = next(iter(self.sources.items()))
        # Scripts often seed each rank differently, but all ranks must shuffle alike.
        default = seed if source.num_shards == 1 else 0
        orders = tuple(Order(s.shuffle, default if n.seed is None else n.seed) for n, s in self.sources.items())
        rank, ranks = operator.index(source.shard_id), operator.index(source.num_shards)  # states must be plain JSON
        return Sampler(len(self.datasets[node]), batch_size, rank, ranks, last_batch, seed, orders)

    def indices(self, sampler: Sampler, samples: Samples, reader: int = 0) -> Array:
        """The samples' indices in a reader's data set."""
        if not self.sources:
            return samples.picks
        return sampler.orders[reader].indices(samples.epochs, samples.picks, sampler.length)

    def source_name(self, index: int, reader: int = 0) -> str:
        return list(self.datasets.values())[reader].name(index) if self.datasets else f"sample {index}"

    def run(self, sampler: Sampler, samples: Samples, resources: Resources) -> Result:
        """Run every node. A sample that fails is taken out of all values at once, so no operator sees it again."""
        result = Result(np.arange(len(samples)))
        values: dict[Slot, Ragged] = {}
        uses_left = Counter(self.graph.uses)
        for node in self.graph.nodes:
            outputs = None
            while outputs is None:
                ctx = Context(resources, node, samples, sampler.seed)
                outputs = self._run_node(ctx, sampler, values)
                values.update({(node, n): batch for n, batch in enumerate(outputs or ()) if uses_left[node, n]})
                if ctx.failures:
                    result.failures |= {int(result.rows[i]): self._error(ctx, sampler, i) for i in ctx.failures}
                    kept = np.delete(np.arange(len(samples)), list(ctx.failures))
                    ctx.failures.clear()  # their tracebacks refer to `ctx`, and the cycle would hold buffers
                    result.rows, samples = result.rows[kept], samples.take(kept)
                    values = {slot: batch.take(kept) for slot, batch in values.items()}
                    if not len(kept):
                        return result
            for value in node.dependencies:
                uses_left[value.slot] -= 1
                if not uses_left[value.slot]:
                    del values[value.slot]
        result.outputs = [values[output.slot] for output in self.graph.outputs]
        return result

    def _run_node(self, ctx: Context, sampler: Sampler, values: dict[Slot, Ragged]) -> tuple[Ragged, ...] | None:
        node = ctx.node
        try:
            if node in self.datasets:
                outputs = self.datasets[node].fetch(ctx, self.indices(sampler, ctx.samples, self._reader_of(node)))
            else:
                run = node.operator.run_gpu if node.device == "gpu" else node.operator.run_cpu
                arguments = {name: _per_sample(ctx, name, value, values) for name, value in node.arguments.items()}
                inputs = (values[value.slot] for value in node.inputs)
                outputs = run(ctx, *inputs, **ctx.checked(arguments))
            return outputs if isinstance(outputs, tuple) else (outputs,)
        except Rejected:
            return None
        except Cancelled:
            raise
        except Exception as error:
            error.add_note(f"in {node.origin}")
            raise

    def _reader_of(self, node: Node) -> int:
        """Which reader a node's data comes from."""
        while node not in self.sources and node.inputs:
            node = node.inputs[0].node
        return list(self.sources).index(node) if node in self.sources else 0

    def _error(self, ctx: Context, sampler: Sampler, row: int) -> SampleError:
        culprit, cause = ctx.failures[row]
        reader = self._reader_of(ctx.node)
        index = int(self.indices(sampler, ctx.samples.take(np.array([row])), reader)[0])
        source, epoch, origin = self.source_name(index, reader), int(ctx.samples.epochs[row]), culprit.origin
        error = SampleError(source, index, epoch, origin.operator, origin.location, str(cause) or repr(cause))
        error.__cause__ = cause
        return error

    def _check_readers_agree(self) -> None:
        kinds = {n: (len(self.datasets[n]), s.shard_id, s.num_shards) for n, s in self.sources.items()}
        if len(set(kinds.values())) > 1:
            listed = "; ".join("{} has {} samples, shard {} of {}".format(n.origin, *kind) for n, kind in kinds.items())
            raise DatasetError(f"the readers of one pipeline share its epochs, so they must agree: {listed}")


def _open(node: Node, source: Source) -> Dataset:
    try:
        return source.open()
    except (DatasetError, OSError) as error:
        raise DatasetError(f"{node.origin}: {error}") from error


def _per_sample(ctx: Context, name: str, value: DataNode | Array, values: dict[Slot, Ragged]) -> Array:
    if not isinstance(value, DataNode):
        return np.broadcast_to(value, (ctx.size, *value.shape))
    batch = values[value.slot]
    if not batch.is_uniform:
        raise ValueError(f"{name} must have the same shape for every sample of a batch")
    return np.asarray(ctx.pack(batch).as_dense())
