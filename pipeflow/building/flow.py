"""Mixing data sets, dropping samples and packing them into rows."""

import math
import operator as builtin
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeflow.building.definition import Definition
from pipeflow.building.structure import flatten
from pipeflow.graph.branches import Fork
from pipeflow.graph.flow import Interleave, Keep, Pack
from pipeflow.graph.node import DataNode, Graph, Node, Place
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import add_node, as_node, calling, emit_all, transfer
from pipeflow.runtime.source import Source
from pipeflow.runtime.streamed import Streamed, Unattached


@operator(gpu=True)
def interleave(sources: Any, /, *, weights: Sequence[float] | None = None, num_samples: int | None = None) -> Any:
    """Mix data sets by weight. Each goes through its own order, and carries on in the next epoch where it stopped.

    An epoch has the exact proportions, spread evenly. A source's operators run only on its own samples, and
    `loader.info.source_ids` tells which source each sample is from.

    Args:
        sources: A list. Each source is a node, or a tuple or dict of nodes, that comes from a reader of its own. All
            have one structure, which is returned, and agree in type and rank.
        weights: One for each source. They need not sum to 1. By default, the sources' lengths.
        num_samples: The epoch's length over all ranks. By default, the sum of the sources' lengths.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"sources must be a list of one or more nodes, tuples or dicts, not {sources!r}")
    if weights is not None:
        if isinstance(weights, Mapping) or np.ndim(weights) != 1:
            raise TypeError(f"weights must be a list with a number for each source, not {weights!r}")
        if len(weights) != len(sources):
            raise ValueError(f"there are {len(sources)} sources, but {len(weights)} weights")
        if not (all(math.isfinite(weight) and weight >= 0 for weight in weights) and any(weights)):
            raise ValueError("weights must be finite and not negative, and one must be positive")
    if num_samples is not None and builtin.index(num_samples) < 1:
        raise ValueError(f"num_samples must be a positive integer, not {num_samples}")
    readers, taken = [], dict[Node, int]()
    for number, source in enumerate(sources):
        nodes = _ancestors(source)
        if any(isinstance(node.operator, Interleave) for node in nodes):
            raise ValueError(f"source {number} is interleaved itself. List all sources in one call, with their weights")
        if any(isinstance(node.operator, Streamed | Unattached) for node in nodes):
            raise ValueError(f"source {number} is an external source. For data from Python, use fn.readers.dataset")
        if not (own := [node for node in nodes if isinstance(node.operator, Source)]):
            raise ValueError(f"source {number} must come from a reader")
        if shared := [node for node in own if node in taken]:
            raise ValueError(f"each source needs its own reader, but two use {shared[0].origin}")
        taken |= dict.fromkeys(own, number)
        readers.append(DataNode(own[0]))
    for filtered in definition.filtered_together if (definition := Definition.current()) else ():
        if len({taken[node] for node in filtered if node in taken}) > 1:
            raise ValueError("one fn.keep_if was given several sources. Filter each by itself, or after fn.interleave")
    shares = None if weights is None else tuple(map(float, weights))
    return _Sources(Interleave(shares, num_samples and builtin.index(num_samples)), readers).merge(sources)


class _Sources(Fork):
    """Branches that were traced before it was known that they are branches."""

    def __init__(self, primitive: Interleave, readers: list[DataNode]) -> None:
        with calling("interleave") as self.origin:
            self.guards, self._primitive = tuple(readers), primitive

    def _joined(self, values: list[DataNode], place: Place) -> DataNode:
        for value in values:
            value.check_visible(None)
        return add_node(self._primitive, (*(transfer(value, place) for value in values), *self.guards), place)[0]


@operator(gpu=True)
def keep_if(outputs: Any, /, condition: DataNode, *, name: str | None = None) -> Any:
    """Drop the samples for which a condition is false. The batch is shorter, and no error is counted.

    The condition is computed first, so that no operator that it does not need sees a dropped sample. If a whole batch
    is dropped, a sample that passes is given as padding, with `loader.info.valid` 0, so that ranks stay in step.

    >>> fn.keep_if(images, fn.random.coin_flip(probability=0.9))

    Args:
        outputs: A node, or a tuple or dict of nodes, which is returned.
        condition: One value per sample, which is true unless it is zero.
    """
    if (definition := Definition.current()) is None:
        raise ValueError("it needs its pipeline: call it in a @pipeline_def function or under `with pipe:`")
    inputs = transfer(as_node(condition), "cpu"), *_anchor(definition, outputs, condition)
    definition.keep(add_node(Keep(None), inputs, "cpu", name=name)[0].node)
    return outputs


def _anchor(definition: Definition, outputs: Any, condition: DataNode) -> Sequence[DataNode]:
    """What tells a filter whose samples the outputs are. It is computed first, so it must need nothing but readers."""
    nodes = _ancestors(outputs)
    if not (merge := next((node for node in nodes if isinstance(node.operator, Interleave)), None)):
        definition.filtered_together.append(paired := [node for node in nodes if isinstance(node.operator, Source)])
        return [DataNode(node) for node in paired[:1]]
    if any(node.operator is merge.operator for node in _ancestors(condition)):
        return ()
    readers = merge.inputs[len(merge.inputs) // 2 :]
    return add_node(merge.operator, (*[transfer(as_node(0), "cpu")] * len(readers), *readers), "cpu")


@operator(mixes=True)
def pack(tokens: DataNode, /, *, fill_value: float = 0, name: str | None = None) -> tuple[DataNode, DataNode, DataNode]:
    """Join samples along their first axis into the rows that `samplers.Packed` planned.

    Other outputs still have an item for each sample, in the order of the rows and of the segments in each.

    Args:
        tokens: Each sample must have the length that the sampler was given for it.
        fill_value: What the rest of each row holds, such as -100 for labels.

    Returns:
        The rows; the segment ids, which count a row's samples from 1; and each token's position in its sample. Both
        are int32, and 0 where the row is padding.
    """
    dtype = tokens.spec.dtype
    if dtype.kind in "iu" and not (np.iinfo(dtype).min <= fill_value <= np.iinfo(dtype).max and fill_value % 1 == 0):
        raise ValueError(f"fill_value {fill_value} does not fit the tokens' type, {dtype}")
    rows, segments, positions = emit_all(Pack(fill_value), tokens, name=name)
    return rows, segments, positions


def _ancestors(structure: Any) -> Sequence[Node]:
    leaves = [leaf.node for leaf in flatten([structure])[0] if isinstance(leaf, DataNode)]
    return Graph((), effects=tuple(leaves)).nodes
