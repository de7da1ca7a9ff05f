"""Drawing from a list, and from the batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    emit,
    operator,
    starts,
)
from pipeflow.types import Array, Constant
from pipeflow_operators.random.shaped import Drawn, Shape, emit_drawn

_SUM_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Choice(Drawn):
    ragged_arguments: ClassVar[tuple[str, ...]] = ("p",)

    def infer(self, *inputs: Spec) -> Spec:
        items = inputs[0]
        if items.ndim == 0 and items.dtype.kind not in "iu":
            raise ValueError(f"a single number to choose below must be an integer, not {items.dtype}")
        return Spec(items.dtype, self.ndim + max(items.ndim - 1, 0))

    def known_shape(self, node: Node, index: int) -> tuple[int, ...] | None:
        outer, items = super().known_shape(node, index), node.inputs[0].known_shape
        inner = () if node.inputs[0].spec.ndim < 2 else items and items[1:]
        return None if outer is None or inner is None else outer + inner

    def run_cpu(
        self, ctx: Context, items: Ragged, *like: Ragged, shape: Array | None = None, p: Ragged | None = None
    ) -> Ragged:
        scalar = items.shapes.shape[1] == 0
        lengths = items.data[items.offsets].astype(np.int64) if scalar else items.shapes[:, 0]
        ctx.require(lengths > 0, lambda i: f"cannot choose from {lengths[i]} values")
        shapes = self.shapes(ctx, like, shape)
        counts = shapes.prod(axis=1)
        draws, owners = ctx.ragged_uniform(counts), np.arange(ctx.size).repeat(counts)
        picks = (draws * lengths[owners]).astype(np.int64) if p is None else _weighted(ctx, p, lengths, draws, owners)
        if scalar:
            return Ragged.packed(picks.astype(items.data.dtype), shapes)
        sizes = items.shapes[:, 1:].prod(axis=1)[owners]
        first = items.offsets[owners] + picks * sizes
        values = items.data[(first - starts(sizes)).repeat(sizes) + np.arange(sizes.sum())]
        return Ragged.packed(values, np.hstack([shapes, items.shapes[:, 1:]]))


def _weighted(ctx: Context, p: Ragged, lengths: Array, draws: Array, owners: Array) -> Array:
    ctx.require(p.sizes == lengths, lambda i: f"p has {p.sizes[i]} values, but there are {lengths[i]} to choose from")
    table = np.zeros((ctx.size, lengths.max()))
    table[np.arange(lengths.max()) < lengths[:, None]] = ctx.pack(p).data
    ctx.require(_are_probabilities(table), lambda i: _PROBABILITIES.complaint("p", p[i]))
    # Each sample's cumulative chances, in fixed point after its own number, make one sorted list for the whole batch.
    edges = table.cumsum(axis=1)
    edges = (edges / edges[:, -1:] * 2.0**40).astype(np.int64) + (np.arange(ctx.size)[:, None] << 40)
    found = np.searchsorted(edges.ravel(), (draws * 2.0**40).astype(np.int64) + (owners << 40), "right")
    return np.asarray(found - owners * table.shape[1])


def _are_probabilities(rows: Array) -> Array:
    return np.asarray((rows >= 0).all(axis=1) & (abs(rows.sum(axis=1) - 1) <= _SUM_TOLERANCE))


_PROBABILITIES = Argument(None, _are_probabilities, "probabilities that add up to 1")


@dataclass(frozen=True)
class BatchPermutation(Operator):
    repeats: bool
    deranged: bool

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int32), 0)

    def run_cpu(self, ctx: Context) -> Ragged:
        size, own = ctx.size, np.arange(ctx.size)
        avoid = self.deranged and size > 1
        if self.repeats:
            indices = (own + avoid + (ctx.uniform(1)[:, 0] * (size - avoid)).astype(np.int64)) % size
        else:
            generator = ctx.generator(0)
            indices = generator.permutation(size)
            while avoid and (indices == own).any():  # e tries on average, and every derangement is as likely
                indices = generator.permutation(size)
        return Ragged.dense(indices.astype(np.int32))


@operator(name="random.choice", gpu=True)
def choice(
    items: DataNode | npt.ArrayLike,
    shape_like: DataNode | None = None,
    /,
    *,
    p: PerSample[Numbers] | None = None,
    shape: Shape | None = None,
    ndim: int | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw from a list, with replacement. See `random.coin_flip` for the other arguments.

    >>> fn.random.choice([2.5, 4, 7], p=(0.2, 0.3, 0.5), shape=4, device=device)
    >>> fn.random.choice(boxes, shape=2)

    Args:
        items: What to choose from, along the first axis; the output has its type. An integer n stands for 0 to n - 1.
        p: Each item's probability. By default they are equal.
    """
    source = items if isinstance(items, DataNode) else Constant(items)
    if not isinstance(items, DataNode):
        _check_constant(np.asarray(items), p)
    device = device or (source.device if source.device == "gpu" else None)
    return emit_drawn(Choice(), shape_like, shape, ndim, device, source.cpu(), name=name, seed=seed, p=p)


def _check_constant(items: Array, p: Any) -> None:
    length = len(items) if items.ndim else items.item()
    if length <= 0:
        raise ValueError(f"cannot choose from {length} values")
    if p is not None and not isinstance(p, DataNode):
        chances = np.array(p, np.float64).ravel()
        if len(chances) != length or not _are_probabilities(chances[None])[0]:
            raise ValueError(f"p must be {length} probabilities that add up to 1, not {p!r}")


@operator(mixes=True)
def batch_permutation(
    *,
    allow_repetitions: bool = False,
    no_fixed_points: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give each sample the index of one in its batch, as int32, for `permute_batch`.

    >>> fn.batch_permutation(no_fixed_points=True)

    Args:
        allow_repetitions: Draw each index by itself, so that some may repeat.
        no_fixed_points: No sample gets its own index, unless it is alone in its batch.
    """
    return emit(BatchPermutation(bool(allow_repetitions), bool(no_fixed_points)), device=device, name=name, seed=seed)
