"""Kernels that are written once, as a function of one cell of a grid, and run on either device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numba
import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.core.ragged import address
from pipeflow.cuda.kernel import GpuKernel, gpu_kernel
from pipeflow.graph.node import Node
from pipeflow.graph.operator import Operator
from pipeflow.native.intrinsics import arrays_at, private_copy
from pipeflow.native.jit import Kernel, Row, helper, record, task
from pipeflow.native.rgb import as_rgb
from pipeflow.native.tasks import Task
from pipeflow.runtime.context import Context

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu

ROWS_PER_LAUNCH = 65_535  # CUDA's limit on blocks along z


@dataclass(frozen=True, eq=False)
class GridKernel:
    """`body(row, y, x, *arrays)` runs for each row of a table and each y and x below its `height` and `width`."""

    row: np.dtype[Any]
    on_cpu: Kernel
    on_gpu: GpuKernel

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        if device and node.device == "gpu":
            device.load(self.on_gpu)
        else:
            self.on_cpu.load()

    def by_rows(self, function: Callable[..., None]) -> "GridKernel":
        """The same kernel, except that the CPU does all of a row's cells with `function(row, *arrays)`."""
        return replace(self, on_cpu=_task(helper(function), self.row, self.on_gpu.dtypes[1:]))

    def run(self, ctx: Context, rows: Array, *arrays: Any, light: bool = False) -> None:
        """Run on the node's device. Arrays are contiguous; on the GPU, host ones are uploaded and cannot be written.

        `light` is as in `Context.run`.
        """
        if not len(rows):
            return
        if ctx.node.device == "gpu":
            parts = [rows[first : first + ROWS_PER_LAUNCH] for first in range(0, len(rows), ROWS_PER_LAUNCH)]
            passed = ctx.gpu.upload_tables(*parts, *arrays)
            for part, table in zip(parts, passed, strict=False):
                extent = len(part), int(part["height"].max()), int(part["width"].max())
                ctx.gpu.launch(self.on_gpu, extent, table, *passed[len(parts) :])
            return
        spans = np.empty((len(arrays), 2), np.int64)
        for span, array, dtype in zip(spans, arrays, self.on_gpu.dtypes[1:], strict=True):
            assert array.flags.c_contiguous and array.itemsize == dtype.itemsize, f"expected contiguous {dtype}"
            span[:] = address(array), array.size
        table = np.empty(len(rows), _job(self.row))
        table["row"], table["arrays"] = rows, address(spans)
        ctx.run(Task(self.on_cpu, table), light=light)


def grid_kernel(
    row: np.dtype[Any], *dtypes: Any, block: tuple[int, int] = (4, 32)
) -> Callable[[Callable[..., None]], GridKernel]:
    """Declare a kernel over flat arrays of these dtypes. Cells run in any order, so none may read what another writes.

    `block` is the GPU's threads along y and x: use (1, 128) where `height` is always 1. If rows have a field named
    `channels`, the CPU gets a second copy of the body in which it is the constant 3, so that loops over it unroll.
    """

    def declare(function: Callable[..., None]) -> GridKernel:
        body = helper(function)

        @gpu_kernel(row, *dtypes, block=block)
        def cell(sample: int, y: int, x: int, rows: Array, *arrays: Array) -> None:
            own = rows[np.uint64(sample)]
            if y < own.height and x < own.width:
                body(own, y, x, *arrays)

        return GridKernel(row, _task(_sweep(body, row), row, dtypes), cell)

    return declare


def _job(row: np.dtype[Any]) -> np.dtype[Any]:
    return record(row=row, arrays=np.int64)


def _sweep(body: Callable[..., None], row_type: np.dtype[Any]) -> Callable[..., None]:
    @helper
    def cells(row: Row, *arrays: Array) -> None:
        for y in range(np.int64(row.height)):
            for x in range(np.int64(row.width)):
                body(row, y, x, *arrays)

    @helper
    def rgb_apart(row: Row, *arrays: Array) -> None:
        if row.channels == 3:
            cells(as_rgb(row), *arrays)
        else:
            cells(row, *arrays)

    return rgb_apart if "channels" in (row_type.names or ()) else cells


def _task(run: Callable[..., None], row_type: np.dtype[Any], dtypes: Iterable[Any]) -> Kernel:
    array_types = numba.types.Tuple([numba.from_dtype(np.dtype(dtype))[::1] for dtype in dtypes])

    @task(_job(row_type))
    def sweep(job: Row, scratch: int) -> bool:
        run(private_copy(job.row), *arrays_at(job.arrays, array_types))
        return True

    return sweep


@dataclass(frozen=True)
class GridOperator(Operator):
    """An operator whose work, on either device, is done by grid kernels."""

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        """Those that `compute` will run for this node."""
        raise NotImplementedError

    def compute(self, ctx: Context, /, *inputs: Any, **arguments: Any) -> Any:
        raise NotImplementedError

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        for kernel in self.kernels(node):
            kernel.prepare(node, device)

    def run_cpu(self, ctx: Context, *inputs: Any, **arguments: Any) -> Any:
        return self.compute(ctx, *inputs, **arguments)

    run_gpu = run_cpu
