"""A built graph and its opened sources."""

import contextlib
import copy
import itertools
import operator
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipeflow.errors import DatasetError
from pipeflow.families.source import Dataset, Source
from pipeflow.families.streamed import Streamed
from pipeflow.graph.node import Graph, Node
from pipeflow.runtime import random
from pipeflow.runtime.context import Context
from pipeflow.runtime.dealing import LastBatch
from pipeflow.runtime.order import Order
from pipeflow.runtime.ragged import Ragged
from pipeflow.runtime.sampler import Sampler, Samples
from pipeflow.runtime.streams import Streams
from pipeflow.runtime.tasks import run_chain
from pipeflow.types import Array

if TYPE_CHECKING:
    from pipeflow.cuda.device import Device

_ENDLESS = 1 << 62  # the length of an epoch in a pipeline without readers


class Opened:
    """A pipeline's data sets. Its trial runs share them, so that each is listed only once."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._datasets: dict[int, tuple[Source, Dataset]] = {}  # by the identity of the source, which this keeps alive

    def open(self, node: Node, source: Source) -> Dataset:
        if id(source) not in self._datasets:
            with _blaming(node):
                self._datasets[id(source)] = source, source.open()
        return self._datasets[id(source)][1]

    def close(self) -> None:
        while self._datasets and self._pid == os.getpid():  # a forked child leaves them to its parent
            _, (_, dataset) = self._datasets.popitem()
            dataset.close()


class Program:
    def __init__(self, graph: Graph, device: "Device | None", opened: Opened, *, trial: bool = False) -> None:
        self.graph = graph
        self.device = device
        self._opened = opened
        self._trial = trial
        self.sources = {node: node.operator for node in graph.nodes if isinstance(node.operator, Source)}
        self.datasets: dict[Node, Dataset] = {node: opened.open(node, source) for node, source in self.sources.items()}
        self.streams = Streams([node.operator.stream for node in graph.nodes if isinstance(node.operator, Streamed)])
        self.orders = {node: _order(node, source, self.datasets[node]) for node, source in self.sources.items()}
        self._check_readers_agree()
        random.prepare()
        run_chain.load()
        for node in graph.nodes:
            node.operator.prepare(node, device)

    def borrowed(self) -> "Program":
        """The same program, which closing leaves open."""
        other = copy.copy(self)
        other._trial = True
        return other

    def close(self) -> None:
        if not self._trial:
            self._opened.close()

    def sampler(self, batch_size: int, seed: int, last_batch: LastBatch) -> Sampler:
        if not self.sources:
            return Sampler(_ENDLESS, batch_size, 0, 1, last_batch, seed, ())
        source = next(iter(self.sources.values()))
        # Scripts often seed each rank differently, but all ranks must shuffle alike.
        default = seed if source.num_shards == 1 else 0
        orders = tuple(replace(order, seed=default if n.seed is None else n.seed) for n, order in self.orders.items())
        rank, ranks = operator.index(source.shard_id), operator.index(source.num_shards)  # states must be plain JSON
        sampler = Sampler(orders[0].length, batch_size, rank, ranks, last_batch, seed, orders)
        if not sampler.steps:
            raise ValueError(f"dropping leaves nothing: a step takes {sampler.span} of {sampler.length} samples")
        return sampler

    def endless_sampler(self, batch_size: int, seed: int) -> Sampler:
        """`Pipeline.run`'s. Its batches run on into the next epoch, unless epochs are to be kept apart."""
        apart = self._steps_are_shaped or any(source.pad_last_batch for source in self.sources.values())
        return self.sampler(batch_size, seed, "pad" if apart else "wrap")

    def indices(self, sampler: Sampler, samples: Samples, reader: int = 0) -> Array:
        """The samples' indices in a reader's data set."""
        if not self.sources:
            return samples.picks
        return sampler.orders[reader].indices(samples.epochs, samples.picks)

    def fetch(self, ctx: Context, sampler: Sampler, **arguments: Array) -> Ragged | tuple[Ragged, ...]:
        """What the reader `ctx.node` gives for the context's samples."""
        indices = self.indices(sampler, ctx.samples, self.reader_of(ctx.node))
        return self.datasets[ctx.node].fetch(ctx, indices, **arguments)

    def reader_meta(self) -> dict[str, dict[str, Any]]:
        readers = {}
        for node, source in self.sources.items():
            length = self.orders[node].length
            readers[node.name or node.key] = {
                "epoch_size": length,
                "epoch_size_padded": length + (-length % source.num_shards if source.pad_last_batch else 0),
                "number_of_shards": source.num_shards,
                "shard_id": source.shard_id,
                "pad_last_batch": source.pad_last_batch,
                "stick_to_shard": source.stick_to_shard,
            }
        return readers

    def source_name(self, index: int, reader: int = 0) -> str:
        return list(self.datasets.values())[reader].name(index) if self.datasets else f"sample {index}"

    def reader_of(self, node: Node) -> int:
        """Which reader a node's data comes from."""
        while node not in self.sources and node.inputs:
            node = node.inputs[0].node
        return list(self.sources).index(node) if node in self.sources else 0

    @property
    def _steps_are_shaped(self) -> bool:
        return any(s.sampler and (s.sampler.deals or s.sampler.rounding) for s in self.sources.values())

    def _check_readers_agree(self) -> None:
        kinds = {n: (self.orders[n].length, s.shard_id, s.num_shards) for n, s in self.sources.items()}
        if len(set(kinds.values())) > 1:
            listed = "; ".join("{} has {} samples, shard {} of {}".format(n.origin, *kind) for n, kind in kinds.items())
            raise DatasetError(f"the readers of one pipeline share its epochs, so they must agree: {listed}")
        for pair in itertools.combinations(self.sources, 2):
            first, second = (self.sources[node].sampler for node in pair)
            alike = len({(self.orders[node].fingerprint, self.orders[node].size) for node in pair}) == 1
            if not alike and (self._steps_are_shaped or (first and first is second)):
                raise DatasetError(
                    f"{pair[0].origin} and {pair[1].origin} must have the same sampler, over the same labels or keys"
                )


def _order(node: Node, source: Source, dataset: Dataset) -> Order:
    with _blaming(node):
        ordering = source.sampler and source.sampler.bound(dataset)
    return Order(len(dataset), source.shuffle, 0, ordering, ordering.fingerprint() if ordering else "")


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (DatasetError, OSError) as error:
        raise DatasetError(f"{node.origin}: {error}") from error
