"""Blending two samples, whatever the order of their axes."""

import functools
from typing import Any

import numpy as np

from pipeflow.custom import GridKernel, Row, grid_kernel, record
from pipeflow.custom.kernels import converters, storage_type
from pipeflow.types import Array

# Offsets and widths count elements.
BLEND = record(own=np.uint64, other=np.uint64, target=np.uint64, height=np.int64, width=np.int64, share=np.float32)


@functools.cache
def blender(dtype: np.dtype[Any]) -> GridKernel:
    load, store = converters(dtype)

    @grid_kernel(BLEND, storage_type(dtype), storage_type(dtype), block=(1, 128))
    def blend(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        own, other = load(source[row.own + np.uint64(x)]), load(source[row.other + np.uint64(x)])
        target[row.target + np.uint64(x)] = store(own + (other - own) * row.share)

    return blend
