"""Resizing together with the steps that usually follow it. Each of these is one pass."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Filter,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Resampling,
    Spec,
    add_node,
    as_node,
    between,
    emit,
    image_layout,
    operator,
    require_nodes,
)
from pipeflow.types import Array, DataType
from pipeflow_operators.image.geometry.class_ids import holds_ids
from pipeflow_operators.image.geometry.crop import crop, crops
from pipeflow_operators.image.geometry.flip import flip
from pipeflow_operators.image.geometry.normalize import crop_mirror_normalize
from pipeflow_operators.image.geometry.random_crop import random_crop
from pipeflow_operators.image.geometry.resampling import RESAMPLING_HINTS, Resample
from pipeflow_operators.image.geometry.resize import resize

_EXTENTS = {"resize_width": "resize_x", "resize_height": "resize_y"}


@operator(gpu=True, hints=RESAMPLING_HINTS, forwards=[resize, crop])
def resize_crop_mirror(
    images: DataNode,
    /,
    *,
    mirror: PerSample[int] = 0,
    device: DeviceName | None = None,
    name: str | None = None,
    **options: Any,
) -> Any:
    """Resize, crop and mirror.

    >>> fn.resize_crop_mirror(images, resize_shorter=20, crop=(16, 18), crop_pos_x=0.2, mirror=3)

    Args:
        mirror: A sum of 1 to swap left and right, 2 for top and bottom, and 4 for a volume's front and back.
    """
    window = {key: options.pop(key) for key in list(options) if key not in inspect.signature(resize).parameters}
    images, *attrs = _resized(images, device=device, **options)
    images = crop(images, **window) if crops(window) else images
    if (spec := as_node(mirror).spec).dtype.kind == "f":
        raise TypeError(f"mirror must be an integer, not {spec}")
    bits: Any = mirror if isinstance(mirror, DataNode) else np.asarray(mirror)
    depthwise = bits & 4 if "D" in image_layout(images.spec) else 0
    images = flip(images, horizontal=bits & 1, vertical=bits & 2, depthwise=depthwise, name=name)
    return (images, *attrs) if attrs else images


@operator(gpu=True, hints=RESAMPLING_HINTS, forwards=[resize], passes=_EXTENTS)
def resize_mirror_normalize(
    images: DataNode,
    /,
    *,
    resize_width: PerSample[float] | None = None,
    resize_height: PerSample[float] | None = None,
    mean: PerSample[Numbers] = 0.0,
    std: PerSample[Numbers] = 1.0,
    mirror: PerSample[int] = 1,
    output_dtype: DataType = types.FLOAT,
    output_layout: str = "",
    device: DeviceName | None = None,
    name: str | None = None,
    **options: Any,
) -> Any:
    """Resize, mirror (by default, as in rocAL), and compute `(x - mean) / std`. See `crop_mirror_normalize`.

    >>> fn.resize_mirror_normalize(images, resize_width=21, resize_height=14, mean=120, std=60, mirror=0)

    Args:
        resize_width: rocAL's name for `resize_x`.
        resize_height: rocAL's name for `resize_y`.
        output_dtype: The output's type, unless `dtype` gives it.
    """
    extents: Any = {"resize_x": resize_width, "resize_y": resize_height}
    dtype = output_dtype if (given := options.pop("dtype", None)) is None else given
    images, *attrs = _resized(
        images, device=device, **{key: v for key, v in extents.items() if v is not None}, **options
    )
    images = crop_mirror_normalize(
        images, mean=mean, std=std, mirror=mirror, dtype=dtype, output_layout=output_layout, name=name
    )
    return (images, *attrs) if attrs else images


def _resized(images: DataNode, **options: Any) -> tuple[DataNode, ...]:
    """With what `save_attrs` adds."""
    outputs = resize(images, **options)
    return outputs if isinstance(outputs, tuple) else (outputs,)


@operator(gpu=True, passes=_EXTENTS | {"x_drift": "crop_pos_x", "y_drift": "crop_pos_y"})
def resize_crop(
    images: DataNode,
    /,
    *,
    resize_width: PerSample[float],
    resize_height: PerSample[float],
    crop_area_factor: Numbers = (0.08, 0.99),
    crop_aspect_ratio: Numbers = (3 / 4, 4 / 3),
    x_drift: PerSample[float] | None = None,
    y_drift: PerSample[float] | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """`random_crop` and then `resize`, as in rocAL. The drifts are its `crop_pos_x` and `crop_pos_y`.

    >>> fn.resize_crop(images, resize_width=17, resize_height=12, crop_area_factor=(0.3, 0.6), x_drift=0.1)
    """
    window: Any = {"crop_area_factor": crop_area_factor, "crop_aspect_ratio": crop_aspect_ratio, "seed": seed}
    images = random_crop(images, crop_pos_x=x_drift, crop_pos_y=y_drift, device=device, name=name, **window)
    return _resized(images, resize_x=resize_width, resize_y=resize_height)[0]


@dataclass(frozen=True)
class Shrink(Resample):
    filter: Filter
    rules: ClassVar[dict[str, Argument]] = {"pixelate_percent": between(0, 100)}

    def plan(self, ctx: Context, sizes: Array, pixelate_percent: Array) -> Resampling:
        size = np.maximum(sizes * (100 - pixelate_percent[:, None]) // 100, 1).astype(np.int64)
        return Resampling(size, sizes * 0, sizes, self.filter, self.antialias)


@dataclass(frozen=True)
class ImageSize(Operator):
    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int64), 1)

    def run_cpu(self, ctx: Context, images: Ragged) -> Ragged:
        layout = image_layout(ctx.node.inputs[0].spec)
        return Ragged.dense(images.shapes[:, [layout.index("H"), layout.index("W")]])


@dataclass(frozen=True)
class Enlarge(Resample):
    def plan(self, ctx: Context, sizes: Array, size: Array) -> Resampling:
        return Resampling(size, sizes * 0, sizes, Filter.NEAREST, self.antialias)


@operator(gpu=True)
def pixelate(
    images: DataNode,
    /,
    *,
    pixelate_percent: PerSample[float] = 50,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Shrink each side by `pixelate_percent`, and grow it back by repeating pixels.

    >>> fn.pixelate(images, pixelate_percent=75)
    """
    require_nodes(images)
    shrink = Shrink(True, None, Filter.NEAREST if holds_ids(images) else Filter.TRIANGLE)
    small = emit(shrink, images, pixelate_percent=pixelate_percent, device=device)
    return emit(Enlarge(False, None), small, size=add_node(ImageSize(), (images,), "cpu")[0], name=name)
