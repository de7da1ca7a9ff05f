"""A window of a given size."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.families.image import Geometry, Window
from pipeflow.graph.node import DataNode
from pipeflow.graph.operator import Argument, between
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import Device, Numbers, PerSample, emit
from pipeflow.runtime.context import Context
from pipeflow.types import Array, DataType
from pipeflow_operators.tensor.cast import cast

_POLICIES = ("error", "pad", "constant", "trim_to_shape")


@dataclass(frozen=True)
class Crop(Geometry):
    policy: str
    fill_values: tuple[float, ...]
    truncate: bool
    rules: ClassVar[dict[str, Argument]] = {
        "crop": between(0, 2**30, width=2),
        **dict.fromkeys(("crop_h", "crop_w"), between(0, 2**30)),
        **dict.fromkeys(("crop_pos_y", "crop_pos_x"), between(0, 1)),
    }

    @property
    def fill(self) -> tuple[float, ...] | None:
        return self.fill_values if self.policy in ("pad", "constant") else None

    def plan(self, ctx: Context, sizes: Array, crop_pos_y: Array, crop_pos_x: Array, **extents: Array) -> Window:
        size = sizes * 0
        size[:] = extents.get("crop", 0)
        for axis, name in enumerate(("crop_h", "crop_w")):
            size[:, axis] = extents.get(name, size[:, axis])
        size = np.where(size > 0, size, sizes)
        if self.policy == "trim_to_shape":
            size = np.minimum(size, sizes)
        # DALI's positions are float32, which decides which way a near tie goes.
        start = np.stack([crop_pos_y, crop_pos_x], axis=1).astype(np.float32) * (sizes - size)
        return Window((start if self.truncate else start + np.copysign(0.5, start)).astype(np.int64), size)


@operator(gpu=True)
def crop(
    images: DataNode,
    /,
    *,
    crop: PerSample[Numbers] | None = None,
    crop_h: PerSample[float] | None = None,
    crop_w: PerSample[float] | None = None,
    crop_pos_y: PerSample[float] = 0.5,
    crop_pos_x: PerSample[float] = 0.5,
    rounding: str = "round",
    out_of_bounds_policy: str = "error",
    fill_values: Numbers = 0.0,
    dtype: DataType | None = None,
    device: Device | None = None,
    name: str | None = None,
) -> DataNode:
    """Cut a window out of images.

    >>> fn.crop(images, crop=(9, 12), crop_pos_x=0.25, out_of_bounds_policy="trim_to_shape")
    >>> fn.crop(images, crop_h=40, crop_w=30, out_of_bounds_policy="pad", fill_values=(10, 20, 30))

    Args:
        crop: The window's (height, width). An extent that is 0 or not given is the image's.
        crop_h: The height, instead of `crop`.
        crop_w: The width, instead of `crop`.
        crop_pos_y: Where the window lies, from 0 (at the top) to 1 (at the bottom).
        crop_pos_x: Likewise, from left to right.
        rounding: "round" or "truncate" that position to a whole pixel.
        out_of_bounds_policy: For a window larger than the image: "error", "pad" (or "constant"), or "trim_to_shape".
        fill_values: The padding, for all channels or for each.
        dtype: Cast the output to this type.
    """
    if crop is not None and (crop_h is not None or crop_w is not None):
        raise ValueError("give crop, or crop_h and crop_w, but not both")
    if out_of_bounds_policy not in _POLICIES:
        raise ValueError(f"out_of_bounds_policy must be one of {_POLICIES}, not {out_of_bounds_policy!r}")
    if rounding not in ("round", "truncate"):
        raise ValueError(f'rounding must be "round" or "truncate", not {rounding!r}')
    if dtype is not None:
        images = cast(images, dtype=dtype, device=device)
    fill = tuple(np.array(fill_values, np.float64).ravel().tolist()) or (0.0,)
    window = {"crop": crop, "crop_h": crop_h, "crop_w": crop_w, "crop_pos_y": crop_pos_y, "crop_pos_x": crop_pos_x}
    return emit(Crop(out_of_bounds_policy, fill, rounding == "truncate"), images, device=device, name=name, **window)
