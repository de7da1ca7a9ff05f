"""What the audio operators share: checks, float32 input, and a sample's largest value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    GridOperator,
    Node,
    Ragged,
    Row,
    Spec,
    grid_kernel,
    record,
    require_nodes,
    starts,
)
from pipeflow.custom.kernels import Kernel
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.tensor.cast import cast

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

FLOAT = np.dtype(np.float32)
LINE = (1, 128)  # the GPU's block for kernels whose height is 1
PIECES = 256  # how many cells share the search of one sample

_PIECE = record(source=np.int64, size=np.int64, length=np.int64, target=np.int64, height=np.int32, width=np.int32)


@dataclass(frozen=True)
class TwoForms(GridOperator):
    """An operator with grid kernels for the GPU, and another algorithm, as one task, for the CPU."""

    cpu_task: ClassVar[Kernel]

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        if node.device == "gpu":
            super().prepare(node, device)
        else:
            self.cpu_task.load()


class GivesRate:
    """An operator whose first two outputs are sounds and their sample rates."""


def converted(data: DataNode, dtype: DataType = FLOAT) -> DataNode:
    """The same numbers in another type, so that kernels exist for float32 alone."""
    require_nodes(data)
    return data if data.spec.dtype == as_dtype(dtype) else cast(data, dtype=dtype)


def axis_of(spec: Spec, axis: int) -> int:
    if not hasattr(axis, "__index__") or not -spec.ndim <= axis < spec.ndim:
        raise ValueError(f"axis {axis!r} is not among the input's {spec.ndim}")
    return int(axis) % spec.ndim


def time_first(spec: Spec) -> Spec:
    if spec.ndim not in (1, 2) or spec.layout[1:] == "t":
        raise ValueError(f"the input must have the shape (time,) or (time, channels), but is {spec}")
    return spec


def mono_lengths(ctx: Context, signals: Ragged) -> Array:
    """The signals' lengths. Axes of size 1 are ignored."""
    shapes = signals.shapes
    complaint = "expected one channel, not the shape {}. Decode with downmix=True"
    ctx.require((shapes != 1).sum(axis=1) <= 1, lambda i: complaint.format(tuple(shapes[i].tolist())))
    return signals.sizes


def table(row: np.dtype[Any], count: int, /, **fields: Any) -> Array:
    rows = np.zeros(count, row)
    for name, values in fields.items():
        rows[name] = values
    return rows


def joined(parts: Sequence[Array]) -> tuple[Array, Array]:
    """Arrays end to end, and where each begins."""
    flat = parts[0].ravel() if len(parts) == 1 else np.concatenate([part.ravel() for part in parts])
    return flat, starts(np.array([part.size for part in parts]))


def largest(ctx: Context, batch: Ragged) -> Any:
    """Each float32 sample's largest value, or 0 if that is more, on the node's device. It runs `largest_of_piece`."""
    for pieces in (PIECES, 1) if ctx.node.device == "gpu" else (1,):
        found = ctx.allocate(np.full((len(batch), 1), pieces), FLOAT)
        rows = table(_PIECE, len(batch), source=batch.offsets, size=batch.sizes, target=found.offsets, height=1)
        rows["length"], rows["width"] = -(-batch.sizes // pieces), pieces
        largest_of_piece.run(ctx, rows, batch.data.view(np.int32), found.data.view(np.int32))
        batch = found
    return batch.data


@grid_kernel(_PIECE, np.int32, np.int32, block=LINE)
def largest_of_piece(row: Row, y: int, x: int, bits: Array, found: Array) -> None:
    # Positive floats are ordered as their bits are, and a maximum of integers vectorises.
    best = np.int32(0)
    for n in range(x * row.length, min((x + 1) * row.length, row.size)):
        best = max(best, bits[np.uint64(row.source + n)])
    found[np.uint64(row.target + x)] = best
