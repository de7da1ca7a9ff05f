"""The kernels that copy a strided box of three axes. Rows hold addresses, so one pass can read many arrays."""

import functools

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.cuda.kernel import GpuKernel, gpu_kernel
from pipeflow.native.intrinsics import array_at, private_copy
from pipeflow.native.jit import Kernel, Row, helper, record, task
from pipeflow.native.terms import copy_run

# A flat array, the box's first element in it, and the strides.
_SIDE = record(address=np.int64, length=np.int64, offset=np.int64, z=np.int64, y=np.int64, x=np.int64)
# With `in_scratch`, the source's address counts from the start of the worker's scratch memory.
ROW = record(source=_SIDE, target=_SIDE, depth=np.int64, height=np.int64, width=np.int64, in_scratch=np.int64)
PLANES_PER_THREAD = 4  # on the GPU, so that an image's channels share the divisions that find their pixel
_STRIP = 256  # elements of a strided line whose cache lines stay put until the next line needs them


@functools.cache
def on_cpu(itemsize: int) -> Kernel:
    word = np.dtype(f"u{itemsize}").type

    @task(ROW)
    def copy_box(shared: Row, scratch: int) -> bool:
        row = private_copy(shared)
        source = array_at(row.source.address + row.in_scratch * scratch, row.source.length, word)
        target = array_at(row.target.address, row.target.length, word)
        step, leap = row.source.x, row.target.x
        interleaved = row.source.y == row.target.y == 1 and leap == row.height  # y runs over a pixel's channels
        if interleaved and (step == leap or step == -leap == -3):
            for z in range(row.depth):
                at, to = row.source.offset + z * row.source.z, row.target.offset + z * row.target.z
                if step == leap:
                    copy_run(target, to, source, at, row.width * leap)
                else:
                    _mirror_rgb(source[at - 3 * (row.width - 1) :], target[to:], row.width)
            return True
        strip = max(row.width, 1) if leap == 1 and 0 <= step <= 1 else _STRIP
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


@helper
def _mirror_rgb(read: Array, written: Array, width: int) -> None:
    for x in range(width):
        at, to = 3 * (width - 1 - x), 3 * x
        pixel = read[np.uint64(at)], read[np.uint64(at + 1)], read[np.uint64(at + 2)]
        written[np.uint64(to)], written[np.uint64(to + 1)], written[np.uint64(to + 2)] = pixel


@functools.cache
def on_gpu(itemsize: int) -> GpuKernel:
    word = np.dtype(f"u{itemsize}").type

    @gpu_kernel(ROW, block=(1, 256))
    def copy_element(sample: int, unused: int, element: int, rows: Array) -> None:
        row = rows[np.uint64(sample)]
        if element < (row.depth + PLANES_PER_THREAD - 1) // PLANES_PER_THREAD * row.height * row.width:
            line, x = _divided(element, row.width)
            group, y = _divided(line, row.height)
            z = group * PLANES_PER_THREAD
            source = array_at(row.source.address, row.source.length, word)
            target = array_at(row.target.address, row.target.length, word)
            at = row.source.offset + z * row.source.z + y * row.source.y + x * row.source.x
            to = row.target.offset + z * row.target.z + y * row.target.y + x * row.target.x
            step, leap = row.source.z, row.target.z
            for n in range(min(PLANES_PER_THREAD, row.depth - z)):
                target[np.uint64(to + n * leap)] = source[np.uint64(at + n * step)]

    return copy_element


@helper
def _divided(index: int, extent: int) -> tuple[int, int]:
    """A GPU has to emulate division, which a box of one line or of few planes can do without."""
    quotient = 0 if index < extent else int(np.int64(np.uint64(index) // np.uint64(extent)))
    return quotient, index - quotient * extent
