"""A GPU kernel as a barrier-free body of (sample, y, x), and how arguments reach it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.core.ragged import address
from pipeflow.native.jit import helper


@dataclass(frozen=True, eq=False)
class GpuKernel:
    """`body(sample, y, x, *arrays)` runs once per thread. The grid overhangs, so it must test y and x itself."""

    body: Callable[..., None]
    dtypes: tuple[np.dtype[Any], ...]  # of its flat arrays
    block: tuple[int, int]  # threads along y and x

    def grid(self, samples: int, height: int, width: int) -> tuple[int, int, int]:
        """Blocks along x, y and z."""
        return -(-width // self.block[1]), -(-height // self.block[0]), samples

    def pack(self, arrays: Sequence[Any]) -> tuple[np.int64, ...]:
        """Device arrays as Numba's parameters. Each is taken as raw memory, since CuPy has no record types."""
        fields: list[int] = []
        for array, dtype in zip(arrays, self.dtypes, strict=True):
            start, (count, rest) = address(array), divmod(array.nbytes, dtype.itemsize)
            if rest or start % dtype.alignment:  # nothing else would notice: CuPy checks no argument
                raise TypeError(f"{self.body.__name__} got {array.nbytes} bytes at {start:#x} as an array of {dtype}")
            fields += 0, 0, count, dtype.itemsize, start, count, dtype.itemsize
        return tuple(np.array(fields, np.int64))


def gpu_kernel(*dtypes: Any, block: tuple[int, int] = (4, 32)) -> Callable[[Callable[..., None]], GpuKernel]:
    """Declare a kernel over flat arrays of these dtypes."""
    return lambda body: GpuKernel(helper(body), tuple(map(np.dtype, dtypes)), block)
