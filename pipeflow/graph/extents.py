"""The shapes that are known while tracing. A node that holds a shape needs its own known, to give its user a rank.

`Operator.known_shape` tells them, with None for each extent that only the data will tell.
"""

import math
from collections.abc import Iterable

from pipeflow.core.spec import Extents
from pipeflow.graph.node import DataNode

SMALL_SAMPLE = 512  # elements; up to here NumPy takes a whole batch in less time than waking the workers does


def is_bulky(value: DataNode) -> bool:
    """Whether samples are probably too large for NumPy. Otherwise a kernel is compiled when one first is."""
    image_like = value.extents.count(None) > 1 and (value.spec.ndim > 2 or bool(value.spec.layout))
    return image_like or math.prod(filter(None, value.extents)) > SMALL_SAMPLE


def broadcast_extents(shapes: Iterable[Extents]) -> Extents:
    """What is known of the shape that these broadcast to."""
    listed = list(shapes)
    result: list[int | None] = []
    for axis in range(-max(map(len, listed)), 0):
        extents = {shape[axis] for shape in listed if len(shape) >= -axis} - {1}
        if len(extents - {None}) > 1:
            raise ValueError(f"the shapes {' and '.join(map(str, listed))} cannot be broadcast together")
        result.append(next(iter(extents - {None} or extents), 1))
    return tuple(result)
