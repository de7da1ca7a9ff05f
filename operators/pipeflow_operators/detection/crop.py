"""Random crops that keep boxes in view."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    address,
    between,
    emit_all,
    operator,
    require_nodes,
    starts,
)
from pipeflow.custom.kernels import Task
from pipeflow.types import Array
from pipeflow_operators.detection.boxes import (
    BoxLayout,
    box_specs,
    fraction,
    kept,
    kept_indices,
    on_device,
    owners,
    require_each,
)
from pipeflow_operators.detection.window_search import SEARCH, search
from pipeflow_operators.image.geometry.slice import slice_image

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

MAX_ATTEMPTS = 100_000  # unless `total_num_attempts` says otherwise; constraints may be impossible to meet
_NO_CROP = -1.0


@dataclass(frozen=True, eq=False)
class RandomBoxCrop(Operator):
    settings: Array  # a row of SEARCH, with what all samples share
    thresholds: Array
    layout: BoxLayout | None  # None: corners, in as many dimensions as the boxes have
    shape_layout: str
    output_indices: bool
    quiet: bool
    rules: ClassVar = dict.fromkeys(("crop_shape", "input_shape"), between(1, 2**24, width=None))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        window, indices = Spec(np.dtype(np.float32), 1), Spec(np.dtype(np.int32), 1)
        return window, window, *box_specs(*inputs), *[indices] * self.output_indices

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        search.load()

    def run_cpu(self, ctx: Context, boxes: Ragged, *labels: Ragged, **shapes: Array) -> tuple[Ragged, ...]:
        layout = self.layout or BoxLayout.of("xyzXYZ" if np.median(boxes.shapes[:, 1]) == 6 else "xyXY", (2, 3))
        ndim, owner, first = layout.ndim, owners(boxes), starts(boxes.shapes[:, 0])
        corners = layout.read(ctx, boxes, *labels)
        near = abs(corners - 0.5).max(axis=(1, 2)) <= 1
        require_each(ctx, boxes, near, "is far outside the image. Boxes must be in fractions of it, not pixels")
        corners, keep = np.ascontiguousarray(corners.clip(0, 1)), np.ones(len(corners), bool)

        rows = self.settings.repeat(ctx.size)
        rows["stream"], rows["ndim"], rows["count"] = ctx.streams(), ndim, boxes.shapes[:, 0]
        rows["corners"], rows["keep"] = address(corners) + first * 2 * ndim * corners.itemsize, address(keep) + first
        rows["thresholds"], rows["choices"] = address(self.thresholds), len(self.thresholds)
        for name, values in shapes.items():
            columns = _columns(name, values.shape[1], self.shape_layout, ndim)
            rows["fixed" if name == "crop_shape" else "pixels"][:, :ndim] = values[:, columns] // 1
        ctx.run(Task(search, rows), light=True)
        if not (self.quiet or rows["found"].all()):
            advice = "so the best one tried was taken. Give quiet=True if that is expected"
            warnings.warn(f"{ctx.node.origin}: no window met the constraints, {advice}", stacklevel=1)

        start, size = rows["start"][:, :ndim], rows["size"][:, :ndim]
        moved = ((corners - start[owner, None]) / size[owner, None]).clip(0, 1)
        outputs = kept(ctx, layout, moved, keep, boxes, *labels)
        if self.output_indices:
            outputs.append(kept_indices(boxes, keep))
        if "crop_shape" in shapes:
            start, size = np.round([start, size] * rows["pixels"][:, :ndim])
        return Ragged.dense(start.astype(np.float32)), Ragged.dense(size.astype(np.float32)), *outputs


def _columns(name: str, length: int, shape_layout: str, ndim: int) -> list[int]:
    """Where a shape has the width, the height and the depth."""
    axes = shape_layout or "WHD"[:ndim]
    if length != len(axes) or not set("WHD"[:ndim]) <= set(axes):
        raise ValueError(f"{name} has {length} values and the layout {axes}, which do not fit {ndim}-d boxes")
    return [axes.index(axis) for axis in "WHD"[:ndim]]


@operator
def random_bbox_crop(
    boxes: DataNode,
    labels: DataNode | None = None,
    /,
    *,
    thresholds: Numbers = (0.0,),
    threshold_type: Literal["iou", "overlap"] = "iou",
    all_boxes_above_threshold: bool = True,
    allow_no_crop: bool = True,
    scaling: Numbers | None = None,
    aspect_ratio: Numbers | None = None,
    crop_shape: PerSample[Numbers] | None = None,
    input_shape: PerSample[Numbers] | None = None,
    shape_layout: str = "",
    bbox_layout: str = "",
    ltrb: bool | None = None,
    bbox_prune_threshold: float | None = None,
    num_attempts: int = 1,
    total_num_attempts: int = -1,
    output_bbox_indices: bool = False,
    quiet: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, ...]:
    """Draw a window that overlaps the boxes. Gives its start and size, the boxes in it, and their labels if any.

    Boxes are in fractions of the image, in two or three dimensions. Start and size are float32 (x, y) or (x, y, z), as
    `slice` and `decoders.image_slice` take them: fractions, or pixels with `crop_shape`. A window must keep at least
    one box, if there are any.

    >>> fn.random_bbox_crop(boxes, box_labels, scaling=(0.3, 1), aspect_ratio=(0.5, 2), thresholds=(0.1, 0.3))
    >>> fn.random_bbox_crop(boxes, crop_shape=(30, 20), input_shape=(64, 48), output_bbox_indices=True)

    Args:
        thresholds: Least overlaps, of which one is drawn. After `num_attempts` windows have missed it, another is.
        threshold_type: "iou" is the intersection over the union, and "overlap" the intersection over the box.
        all_boxes_above_threshold: Every box must reach the threshold, and otherwise one.
        allow_no_crop: The whole image is drawn as often as each threshold, unless there is a `crop_shape`.
        scaling: The range of each side, as a share of the image's; by default (1, 1). Above 1 the window overhangs.
        aspect_ratio: The range of width over height, by default (1, 1): in pixels with `input_shape`, and otherwise
            in fractions. In 3-d it holds for x / y, x / z and y / z, or is those three ranges end to end.
        crop_shape: A fixed size in pixels, instead of those two. It needs `input_shape`, the image's size.
        shape_layout: The axes of both shapes, by default "WH" or "WHD". Other letters, as in "HWC", are passed over.
        bbox_layout: A box's values, in any order: the start x, y, z, and the end X, Y, Z or the size W, H, D. By
            default "xyXY" or "xyzXYZ".
        ltrb: The older way to choose: False is "xyWH".
        bbox_prune_threshold: Keep the boxes that have this share inside. By default, those whose centre is inside.
        total_num_attempts: When to give up, warn and take the best window so far. By default after 100,000.
        output_bbox_indices: Give the kept boxes' indices too, as int32.
        quiet: Do not warn on giving up.
    """
    if crop_shape is not None and (input_shape is None or scaling is not None or aspect_ratio is not None):
        raise ValueError("crop_shape needs input_shape, and takes the place of scaling and aspect_ratio")
    if threshold_type not in ("iou", "overlap"):
        raise ValueError(f'threshold_type must be "iou" or "overlap", not {threshold_type!r}')
    if ltrb is not None and bbox_layout:
        raise ValueError("give ltrb or bbox_layout, not both")
    choices = [fraction("each of thresholds", value) for value in np.ravel(thresholds).tolist()]
    if not choices:
        raise ValueError("thresholds is empty")
    choices += [_NO_CROP] if allow_no_crop and crop_shape is None else []

    row = np.zeros(1, SEARCH)
    row["scaling"], row["aspect"] = _ranges("scaling", scaling, 1), _ranges("aspect_ratio", aspect_ratio, 3)
    row["attempts"] = _count("num_attempts", num_attempts)
    total = MAX_ATTEMPTS if total_num_attempts == -1 else total_num_attempts
    row["total_attempts"] = _count("total_num_attempts", total)
    row["prune"] = -1 if bbox_prune_threshold is None else fraction("bbox_prune_threshold", bbox_prune_threshold)
    row["by_iou"], row["every_box"] = threshold_type == "iou", all_boxes_above_threshold
    row["pixels"] = row["size"] = 1

    letters = bbox_layout or ("xyWH" if ltrb is not None and not ltrb else "")
    layout = BoxLayout.of(letters, (2, 3)) if letters else None
    shapes = {"crop_shape": crop_shape, "input_shape": input_shape}
    for key, value in shapes.items():
        if layout and value is not None and not isinstance(value, DataNode):
            _columns(key, np.size(value), shape_layout, layout.ndim)
    primitive = RandomBoxCrop(row, np.array(choices), layout, shape_layout, bool(output_bbox_indices), quiet)
    inputs = (boxes,) if labels is None else (boxes, labels)
    return emit_all(primitive, *inputs, device=device, name=name, seed=seed, **shapes)


@operator(gpu=True)
def ssd_random_crop(
    images: DataNode,
    boxes: DataNode,
    labels: DataNode,
    /,
    *,
    num_attempts: int = 1,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, ...]:
    """Crop images as the SSD paper does. Gives the images, and the boxes (relative "xyXY") and labels that remain.

    It is `random_bbox_crop` with thresholds 0, 0.1, 0.3, 0.5, 0.7 and 0.9, sides from 0.3 to 1 and aspect ratios from
    0.5 to 2, and then a slice. Straight after a decoder, only the window is decoded. Boxes and labels are on the host.

    >>> fn.ssd_random_crop(squares, boxes, box_labels, num_attempts=20)
    """
    require_nodes(images, boxes, labels)
    start, size, *annotations = random_bbox_crop(
        boxes.cpu(),
        labels.cpu(),
        thresholds=(0, 0.1, 0.3, 0.5, 0.7, 0.9),
        scaling=(0.3, 1),
        aspect_ratio=(0.5, 2),
        bbox_layout="xyXY",
        num_attempts=num_attempts,
        seed=seed,
        name=name,
    )
    images = on_device(images, device)
    return slice_image(images, {}, {"start": (start, True), "shape": (size, True)}, None, "WH", None), *annotations


def _ranges(name: str, value: Numbers | None, most: int) -> Array:
    values = np.array(1 if value is None else value, np.float64).ravel()
    ranges = np.resize(values, (most, 2))
    if len(values) not in (1, 2, 2 * most) or not all(0 <= low <= high < np.inf and high for low, high in ranges):
        raise ValueError(f"{name} must be a range (low, high) that is not negative, not {value!r}")
    return ranges


def _count(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")
    return value
