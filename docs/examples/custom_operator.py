"""A new operator in the Geometry family. It only plans a window; the kernels and fusion come with the family.

python custom_operator.py ROOT
"""

import sys
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow import Loader, fn, pipeline_def
from pipeflow.custom import Geometry, Window, between, emit, operator


@dataclass(frozen=True)
class SquareCrop(Geometry):
    # A constant that breaks a rule is an error while tracing; a node's value fails only its own sample.
    rules: ClassVar = {"position": between(0, 1)}

    def plan(self, ctx, sizes, position):
        """Called once per batch. `sizes` is `[N, 2]` and `position` is `[N]`, whether a constant or a node gave it."""
        size = sizes.min(axis=1, keepdims=True).repeat(2, axis=1)
        return Window(start=((sizes - size) * position[:, None]).astype(np.int64), size=size)


@operator(gpu=True)
def square_crop(images, /, *, position=0.5, device=None, name=None):
    """Cut out the largest square.

    >>> fn.square_crop(images, position=0.25)

    Args:
        position: Where it lies along the longer side, from 0 to 1.
    """
    return emit(SquareCrop(), images, position=position, device=device, name=name)


@pipeline_def(batch_size=16, seed=0)
def squares(root):
    jpegs, labels = fn.readers.file(file_root=root)
    images = fn.square_crop(fn.decoders.image(jpegs), position=fn.random.uniform(range=(0, 1)))
    return fn.resize(images, size=64), labels


if __name__ == "__main__":
    pipe = squares(sys.argv[1])
    print(pipe.explain())  # the decoder, square_crop and resize are one stage
    images, labels = next(iter(Loader(pipe)))
    print(images.shape)
