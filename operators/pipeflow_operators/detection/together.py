"""One geometric transform for an image and everything that is marked on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    add_node,
    image_layout,
    operator,
    positive,
    require_nodes,
)
from pipeflow.types import Array, DALIInterpType
from pipeflow_operators.coordinates import affine
from pipeflow_operators.detection.annotations import MoveAnnotations
from pipeflow_operators.detection.boxes import BoxLayout, fraction, on_device
from pipeflow_operators.image.warps.base import size_rule, whole_size
from pipeflow_operators.image.warps.projective import warp_affine
from pipeflow_operators.tensor.cast import cast

_FITS = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}


@dataclass(frozen=True)
class Placement(Operator):
    """From the shapes of an image and its masks: the matrix, the output's size, and the image's."""

    mode: str
    rules: ClassVar = {
        **dict.fromkeys(("horizontal", "vertical", "angle"), Argument()),
        **dict.fromkeys(("crop_start", "translate"), Argument(2)),
        **dict.fromkeys(("crop_shape", "scale"), positive(2)),
        "shear": Argument(2, lambda degrees: abs(degrees) < 90, "between -90 and 90"),
        "matrix": Argument(6),
        "size": size_rule(2),
    }

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if "D" in image_layout(inputs[0]):
            raise ValueError("it moves images and clips, not volumes")
        return Spec(np.dtype(np.float64), 2), Spec(np.dtype(np.int64), 1), Spec(np.dtype(np.int64), 1)

    def run_cpu(self, ctx: Context, *pictures: Ragged, **given: Array) -> tuple[Ragged, ...]:
        layouts = [image_layout(value.spec) for value in ctx.node.inputs]
        sizes = [batch.shapes[:, [*map(axes.index, "HW")]] for batch, axes in zip(pictures, layouts, strict=True)]
        ctx.require(sizes[-1] == sizes[0], lambda i: f"the mask's size is {sizes[-1][i]}, the image's {sizes[0][i]}")
        ctx.require(sizes[0] > 0, lambda i: "the image is empty")

        extent = sizes[0][:, ::-1]
        start = given.get("crop_start", 0) * extent
        window = given["crop_shape"] * extent if "crop_shape" in given else extent - start
        ctx.require(window > 0, lambda i: "crop_start is beyond the image")
        size = whole_size(given.get("size"), np.maximum(window[:, ::-1] + 0.5, 1).astype(np.int64))
        middle, gain = size[:, ::-1] / 2, size[:, ::-1] / window
        if fit := _FITS[self.mode]:
            gain = fit(gain, axis=1, keepdims=True).repeat(2, axis=1)
        fitted = affine.stretch(gain, middle - gain * (start + window / 2))
        mirror = np.where(np.stack([given["horizontal"], given["vertical"]], axis=1), -1, 1)
        maps = affine.chained(
            given["matrix"].reshape(-1, 2, 3) if "matrix" in given else fitted,
            affine.scale(mirror * given["scale"], middle),
            affine.shear(angles=given["shear"], center=middle),
            affine.rotation(-given["angle"][:, None], center=middle),
            affine.translation(given["translate"] * size[:, ::-1]),
        )
        spread = abs(np.linalg.det(maps[..., :2])) > 1e-12
        ctx.require(spread, lambda i: f"the transform {maps[i].tolist()} flattens the image to a line")
        return Ragged.dense(maps), Ragged.dense(size), Ragged.dense(sizes[0])


@operator(gpu=True)
def warp_together(
    images: DataNode,
    /,
    *,
    boxes: DataNode | None = None,
    labels: DataNode | None = None,
    masks: DataNode | None = None,
    instance_masks: DataNode | None = None,
    keypoints: DataNode | None = None,
    size: PerSample[Numbers] | None = None,
    mode: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    crop_start: PerSample[Numbers] | None = None,
    crop_shape: PerSample[Numbers] | None = None,
    matrix: PerSample[Any] | None = None,
    horizontal: PerSample[int] = 0,
    vertical: PerSample[int] = 0,
    scale: PerSample[Numbers] = 1.0,
    shear: PerSample[Numbers] = 0.0,
    angle: PerSample[float] = 0.0,
    translate: PerSample[Numbers] = 0.0,
    bbox_layout: str = "xyXY",
    normalized: bool = True,
    min_visibility: float = 0.0,
    min_size: float = 0.0,
    flip_pairs: Sequence[tuple[int, int]] = (),
    output_bbox_indices: bool = False,
    fill_value: Numbers | None = 0,
    mask_fill_value: float = 0,
    interp_type: DALIInterpType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> dict[str, DataNode]:
    """Move images with their boxes, masks and keypoints. Gives a dict: "images", and each of those under its own name.

    A window is fitted to the output. It is then mirrored, scaled, sheared and rotated about the output's centre, and
    shifted. Pixels are resampled once, without antialiasing. Each output is on the device that its input was on.

    >>> fn.warp_together(images, boxes=boxes, labels=box_labels, masks=masks, size=(20, 24), horizontal=1, angle=15.0)

    Args:
        labels: Anything with an entry for each box. It loses those of the boxes that are dropped.
        masks: Class ids for each pixel, such as HW or HWC. Masks take the nearest pixel.
        instance_masks: (boxes, height, width), with a mask for each box.
        keypoints: (points, 2) of (x, y), or (points, 3) with a visibility. A point that is invisible or leaves the
            image becomes (0, 0, 0), as in COCO. With three axes, the first has an entry for each box.
        size: The output's (height, width). By default the window's.
        mode: The window is stretched to fill the output. With "not_larger" it keeps its aspect ratio and is padded,
            and with "not_smaller" it keeps it and is cut.
        crop_start: The window's (x, y), in fractions of the image as `random_bbox_crop` gives. By default 0.
        crop_shape: Its (width, height), likewise. By default the rest of the image.
        matrix: A 2x3 map from the input's pixels to the output's, as the `transforms` operators give, instead of
            fitting a window.
        horizontal: Swap left and right, unless 0. `vertical` swaps top and bottom.
        scale: A factor, or one for x and one for y.
        shear: Degrees, as the `angles` of `transforms.shear`. One value stands for both.
        angle: Degrees counter-clockwise.
        translate: (x, y), in fractions of the output.
        bbox_layout: "xyXY" for corners, or "xyWH" for a corner and a size.
        normalized: Boxes and keypoints are in fractions of their image, and otherwise in pixels.
        min_visibility: Boxes are clipped, and dropped if none of their area is left, or less than this share.
        min_size: They are dropped too if a side is then shorter than this, in the output's pixels.
        flip_pairs: The keypoints, such as (left eye, right eye), that trade places whenever the image is mirrored.
        output_bbox_indices: Add "bbox_indices": the int32 places that the remaining boxes had.
        fill_value: What lies outside the image. None repeats its edge.
        mask_fill_value: What lies outside `masks`. Outside `instance_masks` it is 0.
    """
    given = {"boxes": boxes, "labels": labels, "instance_masks": instance_masks, "keypoints": keypoints}
    marks = {key: value for key, value in given.items() if value is not None}
    dense = [images] if masks is None else [images, masks]
    require_nodes(*dense, *marks.values())
    if mode not in _FITS:
        raise ValueError(f"mode must be one of {', '.join(_FITS)}, not {mode!r}")
    if matrix is not None and (crop_start is not None or crop_shape is not None or mode != "stretch"):
        raise ValueError("matrix takes the place of crop_start, crop_shape and mode")
    if boxes is None and (labels is not None or output_bbox_indices):
        raise ValueError("labels and output_bbox_indices need boxes")
    window = {"size": size, "crop_start": crop_start, "crop_shape": crop_shape, "matrix": matrix}
    steps = {"horizontal": horizontal, "vertical": vertical, "scale": scale, "shear": shear, "angle": angle}
    arguments: dict[str, Any] = window | steps | {"translate": translate}
    maps, output_size, input_size = add_node(Placement(mode), tuple(dense), "cpu", name=name, **arguments)

    def warped(pixels: DataNode, fill: Numbers | None, kind: DALIInterpType | None = types.INTERP_NN) -> DataNode:
        flags = pixels.spec.dtype.kind == "b"
        source = cast(pixels, dtype=types.UINT8) if flags else pixels
        result = warp_affine(source, maps, inverse_map=False, size=output_size, fill_value=fill, interp_type=kind)
        return cast(result, dtype=types.BOOL) if flags else result

    moved = {"images": warped(on_device(images, device), fill_value, interp_type)}
    if marks:
        names = (*marks, *["bbox_indices"] * output_bbox_indices)
        limits = fraction("min_visibility", min_visibility), float(min_size)
        primitive = MoveAnnotations(names, BoxLayout.of(bbox_layout), normalized, *limits, _pairs(flip_pairs))
        inputs = (maps, input_size, output_size, *(value.cpu() for value in marks.values()))
        for key, value in zip(names, add_node(primitive, inputs, "cpu"), strict=True):
            value = value.to(marks.get(key, value).device)
            moved[key] = warped(value, 0) if key == "instance_masks" else value
    return moved if masks is None else moved | {"masks": warped(masks, mask_fill_value)}


def _pairs(flip_pairs: Sequence[tuple[int, int]]) -> Array:
    pairs = np.array(flip_pairs if len(flip_pairs) else np.zeros((0, 2), int))
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu" or len(np.unique(pairs[pairs >= 0])) < pairs.size:
        raise ValueError(f"flip_pairs must be pairs of indices, each index at most once, not {flip_pairs!r}")
    return pairs
