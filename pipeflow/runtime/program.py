"""A built graph and its opened sources."""

import operator
import os
from typing import TYPE_CHECKING

from pipeflow.errors import DatasetError
from pipeflow.families.source import Dataset, Source
from pipeflow.graph.node import Graph, Node
from pipeflow.runtime import random
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.sampler import LastBatch, Order, Sampler, Samples
from pipeflow.runtime.tasks import run_chain
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.cuda.device import Device

_ENDLESS = 1 << 62  # the length of an epoch in a pipeline without readers


class Program:
    def __init__(self, graph: Graph, device: "Device | None") -> None:
        self.graph = graph
        self.device = device
        self._owner: int | None = os.getpid()  # the process that has yet to close the data sets
        self.sources = {node: node.operator for node in graph.nodes if isinstance(node.operator, Source)}
        self.datasets: dict[Node, Dataset] = {node: _open(node, source) for node, source in self.sources.items()}
        self._check_readers_agree()
        random.prepare()
        run_chain.load()
        for node in graph.nodes:
            node.operator.prepare(node, device)

    def close(self) -> None:
        if self._owner == os.getpid():
            self._owner = None
            for dataset in self.datasets.values():
                dataset.close()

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

    def fetch(self, ctx: Context, sampler: Sampler, **arguments: Array) -> Ragged | tuple[Ragged, ...]:
        """What the reader `ctx.node` gives for the context's samples."""
        indices = self.indices(sampler, ctx.samples, self.reader_of(ctx.node))
        return self.datasets[ctx.node].fetch(ctx, indices, **arguments)

    def source_name(self, index: int, reader: int = 0) -> str:
        return list(self.datasets.values())[reader].name(index) if self.datasets else f"sample {index}"

    def reader_of(self, node: Node) -> int:
        """Which reader a node's data comes from."""
        while node not in self.sources and node.inputs:
            node = node.inputs[0].node
        return list(self.sources).index(node) if node in self.sources else 0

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
