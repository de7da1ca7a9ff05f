"""What the image operators need to know of their inputs' types and layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeflow.custom import Arrangement, DataNode, emit, is_per_frame


def require_uint8(dtype: np.dtype[Any]) -> None:
    if dtype != np.uint8:
        raise ValueError(f"the input must be uint8, not {dtype}")


def bits_of(dtype: np.dtype[Any]) -> type[Any]:
    """The unsigned type of the same size."""
    unsigned: type[Any] = np.dtype(f"u{dtype.itemsize}").type
    return unsigned


def white(dtype: np.dtype[Any]) -> int:
    """The value of full brightness."""
    return 1 if dtype.kind in "fb" else int(np.iinfo(dtype).max)


def with_channels_last(images: DataNode, change: Callable[[DataNode], DataNode]) -> DataNode:
    """Apply a change that needs whole pixels, in any layout. The transposes fuse with the stages around them."""
    layout = images.spec.layout
    if not layout.endswith("CHW"):
        return change(images)
    return emit(Arrangement(layout), change(emit(Arrangement(layout.replace("CHW", "HWC")), images)))


def refuse_per_frame(images: DataNode, **arguments: Any) -> None:
    """For operators that treat a clip as one array, and would take the frames' values for something else."""
    for name, value in arguments.items():
        if is_per_frame(name, value, images):
            raise ValueError(f"{name} cannot have a value for each frame, only one for the whole clip")
