"""A window of a given size."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Geometry,
    Numbers,
    PerSample,
    Window,
    between,
    emit,
    image_layout,
    operator,
    require_nodes,
)
from pipeflow.types import Array, DataType
from pipeflow_operators.tensor.cast import cast

_POLICIES = ("error", "pad", "constant", "trim_to_shape")


@dataclass(frozen=True)
class Crop(Geometry):
    policy: str
    fill_values: tuple[float, ...]
    truncate: bool
    rules: ClassVar[dict[str, Argument]] = {
        "crop": between(0, 2**30, width=None),
        **dict.fromkeys(("crop_d", "crop_h", "crop_w"), between(0, 2**30)),
        **dict.fromkeys(("crop_pos_z", "crop_pos_y", "crop_pos_x"), between(0, 1)),
    }

    @property
    def fill(self) -> tuple[float, ...] | None:
        return self.fill_values if self.policy in ("pad", "constant") else None

    def plan(self, ctx: Context, sizes: Array, **given: Array) -> Window:
        size, position = sizes * 0, np.zeros(sizes.shape, np.float32)  # as in DALI; it decides near ties
        if "crop" in given:
            _check_count(count := given["crop"].shape[1], "D" in image_layout(ctx.node.specs[0]))
            if self.depthwise:
                size[:, 0] = given["crop"][:, 0] * (count != 2)
            else:
                size[:] = given["crop"][:, -2:]
        for axis, (extent, place) in enumerate([("d", "z")] if self.depthwise else [("h", "y"), ("w", "x")]):
            size[:, axis], position[:, axis] = given.get(f"crop_{extent}", size[:, axis]), given[f"crop_pos_{place}"]
        size = np.where(size > 0, size, sizes)
        if self.policy == "trim_to_shape":
            size = np.minimum(size, sizes)
        start = position * (sizes - size)
        return Window((start if self.truncate else start + np.copysign(0.5, start)).astype(np.int64), size)


def crops(options: dict[str, Any]) -> bool:
    return any(options.get(extent) is not None for extent in ("crop", "crop_d", "crop_h", "crop_w"))


@operator(gpu=True, hints=["image_type"])
def crop(
    images: DataNode,
    /,
    *,
    crop: PerSample[Numbers] | None = None,
    crop_d: PerSample[float] | None = None,
    crop_h: PerSample[float] | None = None,
    crop_w: PerSample[float] | None = None,
    crop_pos_z: PerSample[float] = 0.5,
    crop_pos_y: PerSample[float] = 0.5,
    crop_pos_x: PerSample[float] = 0.5,
    rounding: str = "round",
    out_of_bounds_policy: str = "error",
    fill_values: Numbers = 0.0,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Cut a window out of images, clips or volumes.

    >>> fn.crop(images, crop=(9, 12), crop_pos_x=0.25, out_of_bounds_policy="trim_to_shape")
    >>> fn.crop(images, crop_h=40, crop_w=30, out_of_bounds_policy="pad", fill_values=(10, 20, 30))
    >>> fn.crop(volumes, crop=(5, 7, 6), crop_pos_z=1, out_of_bounds_policy="pad", fill_values=3)

    Args:
        crop: The window's (height, width) or (depth, height, width). An extent that is 0 or not given is kept.
        crop_d: The depth, instead of `crop`.
        crop_h: The height, instead of `crop`.
        crop_w: The width, instead of `crop`.
        crop_pos_y: Where the window lies, from 0 (at the top) to 1 (at the bottom).
        crop_pos_x: Likewise, from left to right.
        crop_pos_z: Likewise, from front to back.
        rounding: "round" or "truncate" that position to a whole pixel.
        out_of_bounds_policy: For a window larger than the image: "error", "pad" (or "constant"), or "trim_to_shape".
        fill_values: The padding, for all channels or for each.
        dtype: Cast the output to this type.
    """
    if crop is not None and any(extent is not None for extent in (crop_d, crop_h, crop_w)):
        raise ValueError("give crop, or crop_d, crop_h and crop_w, but not both")
    require_nodes(images)
    volume = "D" in image_layout(images.spec)
    if crop_d is not None and not volume:
        raise ValueError(f"crop_d is for volumes, but the input is {images.spec}")
    if crop is not None and not isinstance(crop, DataNode):
        _check_count(np.size(crop), volume)
    if out_of_bounds_policy not in _POLICIES:
        raise ValueError(f"out_of_bounds_policy must be one of {_POLICIES}, not {out_of_bounds_policy!r}")
    if rounding not in ("round", "truncate"):
        raise ValueError(f'rounding must be "round" or "truncate", not {rounding!r}')
    if dtype is not None:
        images = cast(images, dtype=dtype, device=device)
    fill = tuple(np.array(fill_values, np.float64).ravel().tolist()) or (0.0,)
    if volume and (crop is not None or crop_d is not None):
        along_depth = Crop(out_of_bounds_policy, fill, rounding == "truncate", depthwise=True)
        images = emit(along_depth, images, crop=crop, crop_d=crop_d, crop_pos_z=crop_pos_z, device=device)
    window = {"crop": crop, "crop_h": crop_h, "crop_w": crop_w, "crop_pos_y": crop_pos_y, "crop_pos_x": crop_pos_x}
    return emit(Crop(out_of_bounds_policy, fill, rounding == "truncate"), images, device=device, name=name, **window)


@operator(gpu=True, forwards=[crop])
def center_crop(
    images: DataNode,
    /,
    *,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
    **window: Any,
) -> DataNode:
    """rocAL's name for `crop`, whose window is central by default.

    >>> fn.center_crop(squares, crop=(9, 12))
    """
    return crop(images, dtype=dtype, device=device, name=name, **window)


def _check_count(count: int, volume: bool) -> None:
    if not 1 <= count <= 2 + volume:
        raise ValueError(f"crop takes {'1 to 3' if volume else '1 or 2'} values, not {count}")
