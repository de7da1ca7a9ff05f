"""Mirroring."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.families.image import Geometry, Window
from pipeflow.graph.node import DataNode
from pipeflow.graph.operator import Argument
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, PerSample, emit
from pipeflow.runtime.context import Context
from pipeflow.types import Array


@dataclass(frozen=True)
class Flip(Geometry):
    rules: ClassVar[dict[str, Argument]] = {"horizontal": Argument(), "vertical": Argument()}

    def plan(self, ctx: Context, sizes: Array, horizontal: Array, vertical: Array) -> Window:
        return Window(sizes * 0, sizes, flipped=np.stack([vertical, horizontal], axis=1) != 0)


@operator(gpu=True)
def flip(
    images: DataNode,
    /,
    *,
    horizontal: PerSample[int] = 1,
    vertical: PerSample[int] = 0,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Mirror images.

    >>> fn.flip(images, horizontal=1, vertical=1)

    Args:
        horizontal: Swap left and right, unless 0.
        vertical: Swap top and bottom, unless 0.
    """
    return emit(Flip(), images, horizontal=horizontal, vertical=vertical, device=device, name=name)
