"""A built graph and its opened sources."""

import contextlib
import copy
import itertools
import operator
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged
from pipeflow.errors import DatasetError, GraphError
from pipeflow.graph.builtin import Merge
from pipeflow.graph.flow import Interleave, Keep, Pack
from pipeflow.graph.node import DataNode, Graph, Node
from pipeflow.native.tasks import run_chain
from pipeflow.runtime import agreement, strided
from pipeflow.runtime.context import Context
from pipeflow.runtime.scopes import scopes_of
from pipeflow.runtime.source import Dataset, ReaderOptions, Source
from pipeflow.runtime.streamed import Streamed
from pipeflow.runtime.streams import Streams
from pipeflow.sampling import mix, random
from pipeflow.sampling.order import Order
from pipeflow.sampling.sampler import Sampler, Samples
from pipeflow.sampling.sharding import LastBatch

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

_ENDLESS = 1 << 62  # the length of an epoch in a pipeline without readers


class Located(NamedTuple):
    """Where each of some samples is stored."""

    readers: Array
    indices: Array  # in those readers' data sets
    sources: Array | None = None  # if sources are interleaved


class OpenDatasets:
    """A pipeline's data sets. Its trial runs share them, so that each is listed only once."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._datasets: dict[int, tuple[Source, Dataset]] = {}  # by the identity of the source, which this keeps alive
        self.others = contextlib.ExitStack()  # what else ends with the pipeline, such as an operator's processes

    def open(self, node: Node, source: Source) -> Dataset:
        if id(source) not in self._datasets:
            with _blaming(node):
                self._datasets[id(source)] = source, source.open()
        return self._datasets[id(source)][1]

    def close(self) -> None:
        while self._datasets and self._pid == os.getpid():  # a forked child leaves them to its parent
            _, (_, dataset) = self._datasets.popitem()
            dataset.close()
        if self._pid == os.getpid():
            self.others.close()


class Program:
    def __init__(self, graph: Graph, device: "Gpu | None", opened: OpenDatasets, *, trial: bool = False) -> None:
        self.graph = graph
        self.device = device
        self._opened = opened
        self._trial = trial
        self._leader: Node | None = None  # see `like_dali`
        self.scopes = scopes_of(graph)
        self.packs = any(isinstance(node.operator, Pack) for node in graph.nodes)
        self.filters = any(isinstance(node.operator, Keep) for node in graph.nodes)
        self.sources = {node: node.operator for node in graph.nodes if isinstance(node.operator, Source)}
        self._readers = {node: number for number, node in enumerate(self.sources)}
        self.options = {node: source.reader_options for node, source in self.sources.items()}
        self.datasets: dict[Node, Dataset] = {node: opened.open(node, source) for node, source in self.sources.items()}
        self.streams = Streams([node.operator.stream for node in graph.nodes if isinstance(node.operator, Streamed)])
        self.orders = {node: _order(node, self.options[node], dataset) for node, dataset in self.datasets.items()}
        self._interleave = next((node for node in graph.nodes if isinstance(node.operator, Interleave)), None)
        self._check_readers_agree()
        self._leaders, self._quotas = self._shares(self._interleave) if self._interleave else ((), ())
        random.prepare()
        run_chain.load()
        for node in graph.nodes:
            node.operator.prepare(node, device)
            if isinstance(node.operator, Merge):
                strided.prepare(DataNode(node), device)

    def borrowed(self) -> "Program":
        """The same program, which closing leaves open."""
        other = copy.copy(self)
        other._trial = True
        return other

    def close(self) -> None:
        if not self._trial:
            self._opened.close()

    @property
    def fingerprints(self) -> list[str]:
        return [dataset.fingerprint for dataset in self.datasets.values()]

    def sampler(self, batch_size: int, seed: int, last_batch: LastBatch) -> Sampler:
        if not self.sources:
            return Sampler(_ENDLESS, batch_size, 0, 1, last_batch, seed, ())
        if self._leader is None and not self._interleave:
            self._check_lengths(list(self.sources))
        return self._sampler(batch_size, seed, last_batch, self._leader)

    def endless_sampler(self, batch_size: int, seed: int) -> Sampler:
        """`Pipeline.run`'s. Its batches run on into the next epoch, unless epochs are to be kept apart."""
        if not self.sources:
            return self.sampler(batch_size, seed, "wrap")
        apart = self._steps_are_shaped or self._repeats_last
        return self._sampler(batch_size, seed, "pad" if apart else "wrap", next(iter(self.sources)))

    @contextlib.contextmanager
    def like_dali(self, reader_name: str) -> Iterator[None]:
        """Loaders that are made in this block follow one reader's epochs, in the order that DALI's scripts expect."""
        self._leader = next(node for node in self.sources if reader_name == (node.name or node.key))
        try:
            yield
        finally:
            self._leader = None

    def locate(self, sampler: Sampler, samples: Samples, node: Node | None = None) -> Located:
        """As a node has the samples, or else as the outputs do."""
        reader = 0 if node is None else self.reader_of(node)
        own_reader = node is not None and self._root(node) in self.sources
        if own_reader or (sources := sampler.sources(samples)) is None:
            indices = sampler.indices(samples, reader) if self.sources else samples.picks
            return Located(np.full(len(samples), reader), indices)
        indices = np.empty_like(sources)
        for source in set(sources.tolist()):
            rows = np.flatnonzero(sources == source)
            indices[rows] = sampler.indices(samples.take(rows), self._leaders[source])
        return Located(np.array(self._leaders)[sources], indices, sources)

    def names(self, sampler: Sampler, samples: Samples, node: Node | None = None) -> list[str]:
        readers, indices, _ = self.locate(sampler, samples, node)
        return list(map(self.source_name, indices.tolist(), readers.tolist()))

    def fetch(
        self, ctx: Context, sampler: Sampler, located: Array, /, **arguments: Array
    ) -> Ragged | tuple[Ragged, ...]:
        """What the reader `ctx.node` gives for the context's samples, whose indices `locate` gave as `located`."""
        if packing := sampler.ordering._packing:
            lengths, limit = sampler.lengths(ctx.samples), "capacity" if packing.of_rows else "max_total"
            complaint = f"its length, {{:.10g}}, is more than the sampler's {limit} of {packing.capacity:.10g}"
            ctx.require(lengths <= packing.capacity, lambda i: complaint.format(lengths[i]))
        reader = self._readers[ctx.node]
        indices = (
            located if reader in (sampler.leaders if sampler.quotas else (0,)) else sampler.indices(ctx.samples, reader)
        )
        return self.datasets[ctx.node].fetch(ctx, indices, **arguments)

    def reader_meta(self) -> dict[str, dict[str, Any]]:
        readers = {}
        for node, options in self.options.items():
            length = sum(self._quotas) or self.orders[node].length
            readers[node.name or node.key] = {
                "epoch_size": length,
                "epoch_size_padded": length + (-length % options.num_shards if options.pad_last_batch else 0),
                "number_of_shards": options.num_shards,
                "shard_id": options.shard_id,
                "pad_last_batch": options.pad_last_batch,
                "stick_to_shard": options.stick_to_shard,
            }
        return readers

    def source_name(self, index: int, reader: int = 0) -> str:
        if not self.datasets:
            return f"sample {index}"
        node, dataset = list(self.datasets.items())[reader]
        return dataset.name(index) + f" of source {self.scopes.get(node)}" * self._names_are_ambiguous

    @cached_property
    def _names_are_ambiguous(self) -> bool:
        """Whether two interleaved sources call their samples alike, as Python data sets of one class do."""
        firsts = [list(self.datasets.values())[reader].name(0) for reader in self._leaders]
        return len(set(firsts)) < len(firsts)

    def reader_of(self, node: Node) -> int:
        """Which reader a node's data comes from."""
        return self._readers.get(self._root(node), 0)

    def _root(self, node: Node) -> Node:
        while node not in self.sources and node.inputs and not isinstance(node.operator, Interleave):
            node = node.inputs[0].node
        return node

    def _sampler(self, batch_size: int, seed: int, last_batch: LastBatch, leader: Node | None) -> Sampler:
        like_dali, leader = leader is not None, leader or next(iter(self.sources))
        seeds = agreement.order_seeds(self.options, seed, like_dali=like_dali)
        orders = tuple(replace(order, seed=key) for order, key in zip(self.orders.values(), seeds, strict=True))
        options, length = self.options[leader], sum(self._quotas) or self.orders[leader].length
        rank, ranks = operator.index(options.shard_id), operator.index(options.num_shards)  # states must be plain JSON
        repeats_last = like_dali and last_batch == "pad" and self._repeats_last
        sampler = Sampler(length, batch_size, rank, ranks, last_batch, seed, orders, like_dali, repeats_last)
        sampler = replace(sampler, leaders=self._leaders, quotas=self._quotas)
        if not sampler.steps:
            raise ValueError(sampler.emptiness(0))
        return sampler

    @property
    def _repeats_last(self) -> bool:
        return any(options.pad_last_batch for options in self.options.values())

    @property
    def _steps_are_shaped(self) -> bool:
        return any(s.sampler and (s.sampler.deals or s.sampler.rounding) for s in self.options.values())

    def _check_alike(self, descriptions: dict[Node, str]) -> None:
        if len(set(descriptions.values())) > 1:
            listed = "; ".join(f"{node.origin} has {description}" for node, description in descriptions.items())
            raise DatasetError(f"the readers of one pipeline share its epochs, so they must agree: {listed}")

    def _check_lengths(self, readers: list[Node]) -> None:
        self._check_alike({node: f"{self.orders[node].length} samples" for node in readers})

    def _shares(self, merge: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Each interleaved source's first reader, and how many samples it gives to an epoch."""
        leaders = [value.node for value in merge.inputs[len(merge.inputs) // 2 :]]
        for source in range(len(leaders)):
            self._check_lengths([node for node in self.sources if self.scopes[node] == source])
        assert isinstance(merge.operator, Interleave)
        with _blaming(merge):
            quotas = mix.quotas(
                [self.orders[node] for node in leaders], merge.operator.weights, merge.operator.num_samples
            )
        return tuple(map(self.reader_of, leaders)), quotas

    def _check_readers_agree(self) -> None:
        self._check_alike({node: f"shard {s.shard_id} of {s.num_shards}" for node, s in self.options.items()})
        for node in self.graph.nodes:
            samplers = [options.sampler and options.sampler._packing for options in self.options.values()]
            if isinstance(node.operator, Pack) and not (samplers and all(one and one.of_rows for one in samplers)):
                raise GraphError(
                    f"{node.origin} needs its reader to have sampler=samplers.Packed(lengths, capacity=...)"
                )
        for pair in itertools.combinations(self.sources, 2):
            if self.scopes.get(pair[0]) != self.scopes.get(pair[1]):
                continue
            first, second = (self.options[node].sampler for node in pair)
            alike = len({(self.orders[node].fingerprint, self.orders[node].size) for node in pair}) == 1
            shaped = any(one and (one.deals or one.rounding) for one in (first, second))
            if not alike and (shaped or (first and first is second)):
                raise DatasetError(
                    f"{pair[0].origin} and {pair[1].origin} must have the same sampler, over the same labels or keys"
                )


def _order(node: Node, options: ReaderOptions, dataset: Dataset) -> Order:
    with _blaming(node):
        ordering = options.sampler and options.sampler.bound(dataset)
    return Order(len(dataset), options.shuffle, 0, ordering, ordering.fingerprint() if ordering else "")


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (DatasetError, OSError) as error:
        raise DatasetError(f"{node.origin}: {error}") from error
