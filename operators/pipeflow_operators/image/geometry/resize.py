"""Scaling images, volumes and any other tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    add_node,
    emit,
    image_layout,
    operator,
    require_nodes,
)
from pipeflow.types import DALIInterpType, DataType, as_dtype
from pipeflow_operators.image.geometry.class_ids import interpolation
from pipeflow_operators.image.geometry.resampling import RESAMPLING_HINTS, Resize, resize_axes
from pipeflow_operators.image.geometry.sizing import Sizing, filter_arguments, region_arguments
from pipeflow_operators.tensor.axes import chosen_axes


@dataclass(frozen=True)
class _Extents(Operator):
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int32), 1)

    def run_cpu(self, ctx: Context, images: Ragged) -> Ragged:
        return Ragged.dense(images.shapes[:, self.axes].astype(np.int32, order="C"))


@operator(gpu=True, hints=[*RESAMPLING_HINTS, "image_type"], passes={"resize_shorter": "size", "resize_longer": "size"})
def resize(
    images: DataNode,
    /,
    *,
    size: PerSample[Numbers] | None = None,
    resize_z: PerSample[float] | None = None,
    resize_y: PerSample[float] | None = None,
    resize_x: PerSample[float] | None = None,
    resize_shorter: PerSample[float] | None = None,
    resize_longer: PerSample[float] | None = None,
    mode: str = "default",
    max_size: PerSample[Numbers] | None = None,
    roi_start: PerSample[Numbers] | None = None,
    roi_end: PerSample[Numbers] | None = None,
    roi_relative: bool = False,
    subpixel_scale: bool = True,
    interp_type: PerSample[DALIInterpType] | None = None,
    min_filter: PerSample[DALIInterpType] | None = None,
    mag_filter: PerSample[DALIInterpType] | None = None,
    antialias: bool = True,
    dtype: DataType | None = None,
    save_attrs: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> Any:
    """Scale images, clips or volumes.

    >>> fn.resize(images, size=(24, 37))
    >>> fn.resize(images, resize_shorter=11, max_size=40, interp_type=types.INTERP_CUBIC)
    >>> fn.resize(images, resize_x=70, resize_y=-9, interp_type=types.INTERP_LANCZOS3, dtype=types.FLOAT)
    >>> fn.resize(images, size=15, roi_start=(0.1, 0.9), roi_end=(0.8, 0.2), roi_relative=True, antialias=False)
    >>> fn.resize(images, resize_longer=30, interp_type=types.INTERP_NN)
    >>> fn.resize(clips, size=(7, 16))
    >>> fn.resize(volumes, size=(7, 5, 9))

    Args:
        size: The output's (height, width) or (depth, height, width). An extent of 0 is left to `mode`, and a
            negative one flips.
        resize_z: The depth, instead of `size`.
        resize_y: The height, instead of `size`.
        resize_x: The width, instead of `size`.
        resize_shorter: The shorter side, keeping the aspect ratio.
        resize_longer: The longer side, keeping the aspect ratio.
        mode: "default" scales a missing extent like the others, and "stretch" leaves it as it is. "not_larger" and
            "not_smaller" keep the aspect ratio, and fit the image inside the size or around it.
        max_size: A limit on the output's extents.
        roi_start: The (y, x) corner of the region to scale. It may be fractional.
        roi_end: The opposite corner. An end before the start flips.
        roi_relative: The corners are fractions of the image.
        subpixel_scale: When a size has to be rounded, keep the exact scale and adjust the region instead.
        interp_type: The filter: INTERP_NN, INTERP_LINEAR, INTERP_TRIANGULAR, INTERP_CUBIC, INTERP_LANCZOS3 or
            INTERP_GAUSSIAN. By default INTERP_LINEAR, but INTERP_NN for class ids: what `palette_indices` or a COCO
            reader's `pixelwise_masks` gave, also after flips, crops, casts and integer arithmetic.
        min_filter: Another filter for axes that shrink.
        mag_filter: Another filter for axes that grow.
        antialias: Widen the filter when shrinking, so that every source pixel counts.
        dtype: The output's type. By default the input's.
        save_attrs: Add a second output: the input's (height, width) or (depth, height, width), as int32.
    """
    require_nodes(images)
    layout = image_layout(images.spec)
    axes = tuple(layout.index(axis) for axis in "DHW" if axis in layout)
    if resize_z is not None and len(axes) == 2:
        raise ValueError(f"resize_z is for volumes, but the input is {images.spec}")
    extents: dict[str, Any] = {"resize_z": resize_z, "resize_y": resize_y, "resize_x": resize_x}
    by_axis = any(extent is not None for extent in extents.values())
    if by_axis + sum(way is not None for way in (size, resize_shorter, resize_longer)) != 1:
        raise ValueError("give exactly one of size, resize_x and resize_y, resize_shorter, or resize_longer")
    for side, its_mode in ((resize_shorter, "not_smaller"), (resize_longer, "not_larger")):
        if side is not None:
            if mode not in ("default", its_mode):
                raise ValueError(f"resize_shorter and resize_longer cannot be combined with mode={mode!r}")
            size, mode = side, its_mode
    arguments = {key: 0 if value is None else value for key, value in extents.items()} if by_axis else {"size": size}
    arguments |= filter_arguments(interpolation(interp_type, images), min_filter, mag_filter) | region_arguments(
        roi_start, roi_end
    )
    sizing = Sizing(len(axes), mode, roi_relative, subpixel_scale)
    primitive = Resize(antialias, None if dtype is None else as_dtype(dtype), sizing)
    if len(axes) == 3:
        resized = resize_axes(images, axes, primitive, device, name, max_size=max_size, **arguments)
    else:
        resized = emit(primitive, images, max_size=max_size, device=device, name=name, **arguments)
    return (resized, add_node(_Extents(axes), (images,), "cpu")[0].to(resized.device)) if save_attrs else resized


@operator(gpu=True, hints=RESAMPLING_HINTS, passes={"sizes": "size"})
def tensor_resize(
    data: DataNode,
    /,
    *,
    sizes: PerSample[Numbers] | None = None,
    scales: PerSample[Numbers] | None = None,
    axes: int | Sequence[int] | None = None,
    axis_names: str | None = None,
    size_rounding: str = "round",
    alignment: PerSample[Numbers] = 0.5,
    mode: str = "default",
    max_size: PerSample[Numbers] | None = None,
    roi_start: PerSample[Numbers] | None = None,
    roi_end: PerSample[Numbers] | None = None,
    roi_relative: bool = False,
    subpixel_scale: bool = True,
    interp_type: PerSample[DALIInterpType] | None = None,
    min_filter: PerSample[DALIInterpType] | None = None,
    mag_filter: PerSample[DALIInterpType] | None = None,
    antialias: bool = True,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Scale any axes of a tensor. See `resize` for the other arguments, which here have a value for each such axis.

    >>> fn.tensor_resize(clips, sizes=(5, 9), axis_names="FW")
    >>> fn.tensor_resize(audio, scales=0.3, size_rounding="ceil", alignment=0)

    Args:
        sizes: The new extents.
        scales: Factors for the extents, instead of `sizes`.
        axes: The axes to scale. By default all of them.
        axis_names: Their letters in the layout, instead of `axes`.
        size_rounding: "round", "truncate" or "ceil" an extent that is not whole.
        alignment: Which point of the region `subpixel_scale` keeps in place, from 0 (its start) to 1 (its end).
    """
    require_nodes(data)
    if (sizes is None) == (scales is None):
        raise ValueError("give exactly one of sizes and scales")
    if not (chosen := chosen_axes(data.spec, axes, axis_names)):
        raise ValueError(f"there is no axis to scale in {data.spec}")
    sizing = Sizing(len(chosen), mode, roi_relative, subpixel_scale, size_rounding)
    primitive = Resize(antialias, None if dtype is None else as_dtype(dtype), sizing)
    arguments = filter_arguments(interpolation(interp_type, data), min_filter, mag_filter) | region_arguments(
        roi_start, roi_end
    )
    arguments |= {"size": sizes, "scales": scales, "alignment": alignment, "max_size": max_size}
    return resize_axes(data, chosen, primitive, device, name, **arguments)
