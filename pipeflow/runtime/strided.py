"""Copying boxes of any rank between flat arrays: slices, transposes, fills, broadcasts and joins are all this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import Ragged, address, starts, strides_of
from pipeflow.graph.extents import is_bulky
from pipeflow.graph.node import DataNode
from pipeflow.native.tasks import Task
from pipeflow.runtime import copy_kernels

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu
    from pipeflow.runtime.context import Context

_SMALL_BATCH = 1 << 14  # elements that NumPy moves, with nothing to compile
_ROWS_PER_LAUNCH = 65_535


@dataclass(frozen=True, eq=False)
class Strided:
    """Boxes in one flat array. Offsets and strides count elements."""

    data: Any
    offsets: Array  # [N]
    shapes: Array  # [N, ndim]
    strides: Array  # [N, ndim]

    @classmethod
    def of(cls, batch: Ragged) -> "Strided":
        return cls(batch.data, batch.offsets, batch.shapes, strides_of(batch.shapes))

    @classmethod
    def flat(cls, batch: Ragged) -> "Strided":
        return cls.of(replace(batch, shapes=batch.sizes[:, None]))

    def window(self, start: Array, shapes: Array, steps: Array | int = 1) -> "Strided":
        return Strided(self.data, self.offsets + (start * self.strides).sum(axis=1), shapes, self.strides * steps)

    def take(self, rows: Array) -> "Strided":
        return Strided(self.data, self.offsets[rows], self.shapes[rows], self.strides[rows])

    def axes(self, chosen: Sequence[int]) -> "Strided":
        return Strided(self.data, self.offsets, self.shapes[:, chosen], self.strides[:, chosen])

    def broadcast(self, shapes: Array) -> "Strided":
        strides = np.zeros_like(shapes)
        strides[:, shapes.shape[1] - self.shapes.shape[1] :] = self.strides * (self.shapes != 1)
        return Strided(self.data, self.offsets, shapes, strides)

    def positions(self) -> Array:
        """Where every element of every box is in `data`, in order."""
        if _rows_are_equal(self.shapes) and _rows_are_equal(self.strides):
            positions = self.offsets
            for extent, stride in zip(self.shapes[0].tolist(), self.strides[0].tolist(), strict=True):
                positions = positions if extent == 1 else positions[..., None] + np.arange(extent) * stride
            return positions.ravel()
        sizes = self.shapes.prod(axis=1)
        if (sizes == 1).all():
            return self.offsets
        positions, rest = self.offsets.repeat(sizes), np.arange(sizes.sum()) - starts(sizes).repeat(sizes)
        for axis in range(self.shapes.shape[1] - 1, 0, -1):
            rest, index = np.divmod(rest, self.shapes[:, axis].repeat(sizes))
            positions += index * self.strides[:, axis].repeat(sizes)
        return np.asarray(positions + rest * self.strides[:, 0].repeat(sizes))


def _rows_are_equal(table: Array) -> bool:
    return len(table) > 0 and table.tobytes() == table[0].tobytes() * len(table)


def constant_batch(value: Array, count: int) -> Ragged:
    """A batch whose samples all are the same memory."""
    return Ragged(value.ravel(), np.tile(np.array(value.shape, np.int64), (count, 1)), np.zeros(count, np.int64))


def prepare(value: DataNode, device: "Gpu | None", dtype: np.dtype[Any] | None = None) -> None:
    """Compile what copying samples like `value`'s will probably need."""
    itemsize = (dtype or value.spec.dtype).itemsize
    if device and value.device == "gpu":
        device.load(copy_kernels.on_gpu(itemsize))
    elif is_bulky(value):
        copy_kernels.on_cpu(itemsize).load()


def copy(ctx: "Context", *pairs: tuple[Strided, Strided]) -> None:
    """Copy each (source, target) in one pass. Targets are on one device and apart; sources may be on the host."""
    on_host, itemsize = isinstance(pairs[0][1].data, np.ndarray), pairs[0][1].data.itemsize
    if on_host and sum(int(target.shapes.prod(axis=1).sum()) for _, target in pairs) <= _SMALL_BATCH:
        for source, target in pairs:
            target.data[target.positions()] = source.data[source.positions()]
        return
    if not on_host:
        hosted = {id(source.data): source.data for source, _ in pairs if isinstance(source.data, np.ndarray)}
        uploaded = {key: ctx.gpu.upload(data) for key, data in hosted.items()}
        pairs = tuple((replace(s, data=uploaded.get(id(s.data), s.data)), target) for s, target in pairs)
    tables = [_table(source, target, on_host) for source, target in pairs]
    table = np.concatenate([part.view(np.int64) for part in tables]).view(copy_kernels.ROW)  # joining records is slow
    _run(ctx, table, itemsize, on_host=on_host)


def copy_samples(ctx: "Context", output: Ragged, parts: Sequence[tuple[Array, Ragged]]) -> None:
    """Fill each part's rows of `output` from its batch, on the same device. Many parts cost no more than one."""
    on_host = isinstance(output.data, np.ndarray)
    if on_host and output.data.size <= _SMALL_BATCH:
        return copy(ctx, *((Strided.flat(batch), Strided.flat(output.take(rows))) for rows, batch in parts))
    table = np.zeros(len(output), copy_kernels.ROW)
    source, target = table["source"], table["target"]
    addresses, lengths, offsets = source["address"], source["length"], source["offset"]
    for rows, batch in parts:
        addresses[rows], lengths[rows], offsets[rows] = address(batch.data), batch.data.size, batch.offsets
    target["address"], target["length"], target["offset"] = address(output.data), output.data.size, output.offsets
    table["depth"], table["height"], table["width"], source["x"], target["x"] = 1, 1, output.sizes, 1, 1
    _run(ctx, table[table["width"] > 0], output.data.itemsize, on_host=on_host)


def _run(ctx: "Context", table: Array, itemsize: int, *, on_host: bool) -> None:
    if on_host:
        ctx.run(Task(copy_kernels.on_cpu(itemsize), table))
    else:
        launch(ctx, table, itemsize)


def launch(ctx: "Context", table: Array, itemsize: int) -> None:
    """Copy the boxes of a table of `copy_kernels.ROW` on the GPU."""
    ctx.gpu.device.load(kernel := copy_kernels.on_gpu(itemsize))
    for first in range(0, len(table), _ROWS_PER_LAUNCH):
        rows = table[first : first + _ROWS_PER_LAUNCH]
        largest = int((-(-rows["depth"] // copy_kernels.PLANES_PER_THREAD) * rows["height"] * rows["width"]).max())
        ctx.gpu.launch(kernel, (len(rows), 1, largest), *ctx.gpu.upload_tables(rows))


def gathered(ctx: "Context", source: Strided) -> Ragged:
    """The boxes as the samples of a new batch on the node's device."""
    output = ctx.allocate(source.shapes, source.data.dtype)
    copy(ctx, (source, Strided.of(output)))
    return output


def copied(ctx: "Context", batch: Ragged) -> Ragged:
    """A packed copy on the same device."""
    output = ctx.allocate(batch.shapes, batch.data.dtype, on_gpu=not isinstance(batch.data, np.ndarray))
    copy_samples(ctx, output, [(np.arange(len(batch)), batch)])
    return output


def packed(ctx: "Context", batch: Ragged) -> Ragged:
    """The batch without gaps, such as those that failed samples and other branches leave."""
    return batch if batch.is_packed else copied(ctx, batch)


def _table(source: Strided, target: Strided, on_host: bool) -> Array:
    """Rows of at most three axes, as long as can be."""
    filled = np.flatnonzero(target.shapes.all(axis=1))
    offsets = np.stack([source.offsets, target.offsets])[:, filled]
    axes: list[Array] = []  # each is [3, N]: the extents, and both sides' strides
    for axis in np.stack([target.shapes.T, source.strides.T, target.strides.T], axis=1)[..., filled]:
        if (axis[0] == 1).all():
            continue
        if axes and (axes[-1][1:] == axis[1:] * axis[0]).all():
            axis[0] *= axes.pop()[0]
        axes.append(axis)
    reach = [(axis[0] - 1) * axis[1:] for axis in axes]
    lowest, highest = (sum((side(part, 0) for part in reach), offsets) for side in (np.minimum, np.maximum))
    assert (lowest >= 0).all() and ((source.data.size, target.data.size) > highest.T).all(), "a box leaves its array"
    while len(axes) > 3:  # a row for each index of the outermost
        counts, strides = axes[0][0], axes[0][1:]
        index = np.arange(counts.sum()) - starts(counts).repeat(counts)
        offsets = offsets.repeat(counts, axis=1) + index * strides.repeat(counts, axis=1)
        axes = [axis.repeat(counts, axis=1) for axis in axes[1:]]
    z, y, x = [np.ones((3, offsets.shape[1]), np.int64)] * (3 - len(axes)) + axes
    if on_host:  # a loop over three channels costs more than they do
        y, x = np.where((x[0] < 8) & (y[0] > x[0]), (x, y), (y, x))
    table = np.zeros(offsets.shape[1], copy_kernels.ROW)
    table["depth"], table["height"], table["width"] = z[0], y[0], x[0]
    for n, (side, data) in enumerate(((table["source"], source.data), (table["target"], target.data)), 1):
        side["address"], side["length"], side["offset"] = address(data), data.size, offsets[n - 1]
        side["z"], side["y"], side["x"] = z[n], y[n], x[n]
    return table
