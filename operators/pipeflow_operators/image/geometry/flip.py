"""Mirroring."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Geometry,
    PerSample,
    Window,
    emit,
    image_layout,
    operator,
    require_nodes,
)
from pipeflow.types import Array
from pipeflow_operators.slips import warn_of_probability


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
    depthwise: PerSample[int] = 0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Mirror images, clips or volumes.

    >>> fn.flip(images, horizontal=1, vertical=1)
    >>> fn.flip(volumes, depthwise=1)

    Args:
        horizontal: Swap left and right, unless 0.
        vertical: Swap top and bottom, unless 0.
        depthwise: Swap a volume's front and back, unless 0.
    """
    require_nodes(images)
    for flag in (horizontal, vertical, depthwise):
        warn_of_probability(flag)
    if "D" in image_layout(images.spec):
        images = emit(Flip(depthwise=True), images, horizontal=0, vertical=depthwise, device=device)
    elif isinstance(depthwise, DataNode) or depthwise:
        raise ValueError(f"depthwise is for volumes, but the input is {images.spec}")
    return emit(Flip(), images, horizontal=horizontal, vertical=vertical, device=device, name=name)
