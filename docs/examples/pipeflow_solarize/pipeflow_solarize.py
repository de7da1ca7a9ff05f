"""`fn.example.solarize`, for the CPU and the GPU from one kernel. Installing this package is all that it takes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import GridOperator, between, emit, grid_kernel, operator, record

# One row per sample. The kernel runs for each y and x below `height` and `width`; here a sample is one long line.
ROW = record(source=np.uint64, target=np.uint64, height=np.int32, width=np.int32, threshold=np.float32)


@grid_kernel(ROW, np.uint8, np.uint8, block=(1, 128))
def invert_bright(row, y, x, source, target):
    value = source[row.source + np.uint64(x)]
    target[row.target + np.uint64(x)] = np.uint8(255) - value if np.float32(value) >= row.threshold else value


@dataclass(frozen=True)
class Solarize(GridOperator):
    rules: ClassVar = {"threshold": between(0, 256)}

    def infer(self, images):
        if images.dtype != np.uint8:
            raise ValueError(f"the input must be uint8, not {images.dtype}")
        return images

    def kernels(self, node):
        return [invert_bright]

    def compute(self, ctx, images, threshold):
        """Called once per batch. `threshold` is `[N]`, whether a constant or a node gave it."""
        output = ctx.allocate(images.shapes, np.uint8)
        rows = np.empty(ctx.size, ROW)
        rows["source"], rows["target"], rows["threshold"] = images.offsets, output.offsets, threshold
        rows["height"], rows["width"] = 1, images.sizes
        invert_bright.run(ctx, rows, images.data, output.data)
        return output


@operator(name="example.solarize", gpu=True)
def solarize(images, /, *, threshold=128, device=None, name=None):
    """Invert the values from a threshold upwards.

    >>> fn.example.solarize(images, threshold=100)

    Args:
        threshold: From 0 to 256.
    """
    return emit(Solarize(), images, threshold=threshold, device=device, name=name)
