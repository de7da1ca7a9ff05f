"""Blending two samples, and copying rectangles. Neither needs to know the order of the axes."""

import functools
from typing import Any

import numpy as np

from pipeflow.custom import GridKernel, Row, grid_kernel, record
from pipeflow.custom.kernels import converters, storage_type
from pipeflow.types import Array

# Offsets, pitches and widths count elements.
BLEND = record(own=np.uint64, other=np.uint64, target=np.uint64, height=np.int64, width=np.int64, share=np.float32)
_PLACE = record(offset=np.uint64, pitch=np.uint64, plane_pitch=np.uint64)
# The same `lines` rows of each plane. Planes are whatever comes before the height: frames, or the channels of CHW.
COPY = record(source=_PLACE, target=_PLACE, height=np.int64, width=np.int64, lines=np.uint32)


@functools.cache
def blender(dtype: np.dtype[Any]) -> GridKernel:
    load, store = converters(dtype)

    @grid_kernel(BLEND, storage_type(dtype), storage_type(dtype), block=(1, 128))
    def blend(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        own, other = load(source[row.own + np.uint64(x)]), load(source[row.other + np.uint64(x)])
        target[row.target + np.uint64(x)] = store(own + (other - own) * row.share)

    return blend


@functools.cache
def copier(itemsize: int) -> GridKernel:
    @grid_kernel(COPY, f"u{itemsize}", f"u{itemsize}")
    def copy(row: Row, y: int, x: int, source: Array, target: Array) -> None:
        # The maximum spares the division its test for 0, which would keep the loop over x from vectorising.
        plane = np.uint64(np.uint32(y) // max(row.lines, np.uint32(1)))
        line = np.uint64(y) - plane * row.lines
        value = source[row.source.offset + plane * row.source.plane_pitch + line * row.source.pitch + np.uint64(x)]
        target[row.target.offset + plane * row.target.plane_pitch + line * row.target.pitch + np.uint64(x)] = value

    return copy
