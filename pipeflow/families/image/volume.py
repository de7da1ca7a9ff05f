"""The kernel of affine warps of volumes. These mix slices, so they are no stack of images."""

import functools
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.families.grid import GridKernel, grid_kernel
from pipeflow.families.image.warp import first_tap, folded, tap_weight
from pipeflow.native.jit import Row, record
from pipeflow.native.values import converters, storage_type

f32, u64 = np.float32, np.uint64

# The grid has one y for each slice of the output, and one x for each voxel in it.
VOLUME = record(
    **dict.fromkeys(("source", "target"), np.int64),
    **dict.fromkeys(("height", "width", "row_length", "planes", "taps", "border"), np.int32),
    extents=(np.int32, 3),
    matrix=(f32, 12),
)


@functools.cache
def volume_warper(source_dtype: np.dtype[Any], target_dtype: np.dtype[Any]) -> GridKernel:
    """A kernel over a table of its `row` type, four fill values, the source and the target."""
    load, convert = converters(source_dtype)[0], converters(target_dtype)[1]

    @grid_kernel(VOLUME, f32, storage_type(source_dtype), storage_type(target_dtype), block=(1, 128))
    def warp(row: Row, layer: int, cell: int, fills: Array, source: Array, target: Array) -> None:
        line = np.int32(np.uint32(cell) // np.uint32(row.row_length))
        m, taps, x, y, z = row.matrix, row.taps, f32(cell - line * row.row_length), f32(line), f32(layer)
        left, across = first_tap(m[0] * x + m[1] * y + m[2] * z + m[3], taps)
        top, down = first_tap(m[4] * x + m[5] * y + m[6] * z + m[7], taps)
        front, inward = first_tap(m[8] * x + m[9] * y + m[10] * z + m[11], taps)
        depth, height, width = row.extents[0], row.extents[1], row.extents[2]
        for c in range(row.planes):
            total, fill = f32(0), fills[min(c, 3)]
            for i in range(taps):
                d = folded(front + i, depth, row.border)
                for j in range(taps):
                    h = folded(top + j, height, row.border)
                    weight = tap_weight(i, taps, inward) * tap_weight(j, taps, down)
                    for k in range(taps):
                        w = folded(left + k, width, row.border)
                        at = row.source + ((d * height + h) * width + w) * row.planes + c
                        value = fill if min(d, h, w) < 0 else load(source[u64(at)])
                        total += weight * tap_weight(k, taps, across) * value
            target[u64(row.target + (layer * row.width + cell) * row.planes + c)] = convert(total)

    return warp
