"""The kernels that copy a strided box of three axes. Rows hold addresses, so one pass can read many arrays."""

import functools

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.cuda.kernel import GpuKernel, gpu_kernel
from pipeflow.native.intrinsics import array_at, private_copy
from pipeflow.native.jit import Kernel, Row, record, task
from pipeflow.native.terms import copy_run

# A flat array, the box's first element in it, and the strides.
_SIDE = record(address=np.int64, length=np.int64, offset=np.int64, z=np.int64, y=np.int64, x=np.int64)
ROW = record(source=_SIDE, target=_SIDE, depth=np.int64, height=np.int64, width=np.int64)
_STRIP = 256  # elements of a strided line whose cache lines stay put until the next line needs them


@functools.cache
def on_cpu(itemsize: int) -> Kernel:
    word = np.dtype(f"u{itemsize}").type

    @task(ROW)
    def copy_box(shared: Row, scratch: int) -> bool:
        row = private_copy(shared)
        source = array_at(row.source.address, row.source.length, word)
        target = array_at(row.target.address, row.target.length, word)
        step, leap = row.source.x, row.target.x
        strip = row.width if leap == 1 and 0 <= step <= 1 else _STRIP
        for z in range(row.depth):
            for first in range(0, row.width, strip):
                count = min(strip, row.width - first)
                for y in range(row.height):
                    at = row.source.offset + z * row.source.z + y * row.source.y + first * step
                    to = row.target.offset + z * row.target.z + y * row.target.y + first * leap
                    # Each constant stride gets a vectorised loop.
                    if leap == 1 and step == 1:
                        copy_run(target, to, source, at, count)
                    elif leap == 1 and step == 0:
                        value = source[np.uint64(at)]
                        for x in range(count):
                            target[np.uint64(to + x)] = value
                    elif leap == 1 and step == 3:
                        for x in range(count):
                            target[np.uint64(to + x)] = source[np.uint64(at + 3 * x)]
                    else:
                        for x in range(count):
                            target[np.uint64(to + x * leap)] = source[np.uint64(at + x * step)]
        return True

    return copy_box


@functools.cache
def on_gpu(itemsize: int) -> GpuKernel:
    word = np.dtype(f"u{itemsize}").type

    @gpu_kernel(ROW, block=(1, 256))
    def copy_element(sample: int, unused: int, element: int, rows: Array) -> None:
        row = rows[np.uint64(sample)]
        if element < row.depth * row.height * row.width:
            line = np.int64(np.uint64(element) // np.uint64(row.width))
            z = np.int64(np.uint64(line) // np.uint64(row.height))
            y, x = line - z * row.height, element - line * row.width
            at = row.source.offset + z * row.source.z + y * row.source.y + x * row.source.x
            to = row.target.offset + z * row.target.z + y * row.target.y + x * row.target.x
            value = array_at(row.source.address, row.source.length, word)[np.uint64(at)]
            array_at(row.target.address, row.target.length, word)[np.uint64(to)] = value

    return copy_element
