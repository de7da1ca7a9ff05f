"""Training targets for detectors that have anchors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from pipeflow import types
from pipeflow.custom import (
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    Operator,
    Ragged,
    Spec,
    address,
    emit,
    emit_all,
    operator,
    require_nodes,
)
from pipeflow.custom.kernels import Task
from pipeflow.types import Array
from pipeflow_operators.coordinates.points import as_float32
from pipeflow_operators.detection import matching
from pipeflow_operators.detection.boxes import box_specs, check_counts, fraction
from pipeflow_operators.tensor.cast import cast

if TYPE_CHECKING:
    from pipeflow.custom import Gpu


@dataclass(frozen=True, eq=False)
class Anchored(Operator):
    anchors: Array  # as the kernels read them
    settings: Array  # a row of the kernel's table, with what all samples share

    @property
    def count(self) -> int:
        return int(self.settings["anchor_count"][0])

    def rows(self, ctx: Context, boxes: Ragged, *labels: Ragged) -> Array:
        check_counts(ctx, boxes, 4, *labels)
        rows = self.settings.repeat(ctx.size)
        rows["count"], rows["anchors"] = boxes.shapes[:, 0], address(self.anchors)
        return rows


class BoxEncoder(Anchored):
    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return box_specs(*inputs)[0], Spec(np.dtype(np.int32), 1)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        if node.device == "cpu":
            matching.encode_sample.load()
        else:
            matching.find_favourite.prepare(node, device)
            matching.encode_anchor.prepare(node, device)

    def run_cpu(self, ctx: Context, boxes: Ragged, labels: Ragged) -> tuple[Ragged, Ragged]:
        rows, encoded, matches = self._plan(ctx, boxes, labels, "addresses")
        ctx.run(Task(matching.encode_sample, rows), scratch=self.count * matching.SCRATCH_PER_ANCHOR, light=True)
        return encoded, matches

    def run_gpu(self, ctx: Context, boxes: Ragged, labels: Ragged) -> tuple[Ragged, Ragged]:
        rows, encoded, matches = self._plan(ctx, boxes, labels, "offsets")
        favourites = ctx.allocate(boxes.shapes[:, :1], np.int32)
        shared = ctx.gpu.upload(self.anchors), boxes.data, favourites.data
        rows["favourites"], rows["height"], rows["width"] = favourites.offsets, 1, rows["count"]
        matching.find_favourite.run(ctx, rows, *shared)
        rows["width"] = self.count
        matching.encode_anchor.run(ctx, rows, *shared, labels.data, encoded.data, matches.data)
        return encoded, matches

    def _plan(self, ctx: Context, boxes: Ragged, labels: Ragged, places: str) -> tuple[Array, Ragged, Ragged]:
        rows = self.rows(ctx, boxes, labels)
        ctx.require(labels.sizes == rows["count"], lambda i: f"each box takes one label, not {labels.shapes[i, 1:]}")
        encoded = ctx.allocate(np.tile([self.count, 4], (ctx.size, 1)), np.float32)
        matches = ctx.allocate(np.full((ctx.size, 1), self.count), np.int32)
        for field, batch in {"boxes": boxes, "labels": labels, "encoded": encoded, "matches": matches}.items():
            rows[field] = getattr(batch, places)
        return rows, encoded, matches


class BoxIouMatcher(Anchored):
    def infer(self, *inputs: Spec) -> Spec:
        box_specs(*inputs)
        return Spec(np.dtype(np.int32), 1)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        matching.match_sample.load()

    def run_cpu(self, ctx: Context, boxes: Ragged) -> Ragged:
        rows, matches = self.rows(ctx, boxes), ctx.allocate(np.full((ctx.size, 1), self.count), np.int32)
        rows["boxes"], rows["matches"] = boxes.addresses, matches.addresses
        ctx.run(Task(matching.match_sample, rows), scratch=self.count * matching.SCRATCH_PER_ANCHOR, light=True)
        return matches


@operator(gpu=True)
def box_encoder(
    boxes: DataNode,
    labels: DataNode,
    /,
    *,
    anchors: npt.ArrayLike,
    criteria: float = 0.5,
    offset: bool = False,
    means: Numbers = (0.0, 0.0, 0.0, 0.0),
    stds: Numbers = (1.0, 1.0, 1.0, 1.0),
    scale: float = 1.0,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, ...]:
    """Give each anchor a box, as float32 (centre x, centre y, width, height), and an int32 label, as SSD trains on.

    An anchor takes the box that it overlaps most, if their IoU is above `criteria`. Each box also takes its own best
    anchor. Later ones win ties, and boxes without area are passed over. Other anchors get themselves and the label 0.

    >>> fn.box_encoder(boxes, box_labels, anchors=[(0, 0, 0.6, 0.6), (0.2, 0.3, 0.9, 1), (0, 0, 1, 1)], offset=True)

    Args:
        anchors: (left, top, right, bottom) in the boxes' units, like the boxes; as rows, or end to end.
        offset: Give each box relative to its anchor: the centre's shift over the anchor's size, and the logarithms of
            the sizes' ratios. Unmatched anchors then get zeros.
        means: Subtracted from those four values, which are then divided by `stds`.
        scale: A positive factor on boxes and anchors alike. It cancels out of the offsets.
    """
    require_nodes(boxes, labels)
    if labels.spec.dtype.kind not in "iu":
        raise ValueError(f"labels must be integers, not {labels.spec}")
    if not (np.shape(means) == np.shape(stds) == (4,) and np.isfinite([means, stds]).all() and np.all(stds)):
        raise ValueError(f"means and stds take 4 finite values each, and stds no 0, not {means!r} and {stds!r}")
    if not 0 < scale < np.inf:
        raise ValueError(f"scale must be positive, not {scale!r}")
    planes = _planes(anchors)
    start, end = planes[:2], planes[2:4]
    unmatched = np.zeros_like(planes[:4]) if offset else np.vstack([(start + end) / 2, end - start]).T
    row = np.zeros(1, matching.ENCODING)
    row["anchor_count"], row["criteria"], row["offset"] = planes.shape[1], fraction("criteria", criteria), offset
    row["means"], row["stds"] = tuple(np.asarray(means)), tuple(np.asarray(stds))
    labels = labels if labels.spec.dtype == np.int32 else cast(labels, dtype=types.INT32)
    primitive = BoxEncoder(np.concatenate([planes, unmatched], axis=None), row)
    return emit_all(primitive, as_float32(boxes), labels, device=device, name=name)


@operator
def box_iou_matcher(
    boxes: DataNode,
    /,
    *,
    anchors: npt.ArrayLike,
    high_threshold: float = 0.5,
    low_threshold: float = 0.4,
    allow_low_quality_matches: bool = True,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give each anchor the int32 index of the box that it overlaps most, as RetinaNet trains on. The first wins a tie.

    >>> fn.box_iou_matcher(boxes, anchors=[(0, 0, 0.6, 0.6), (0.2, 0.3, 0.9, 1), (0, 0, 1, 1)])

    Args:
        anchors: (left, top, right, bottom) in the boxes' units, like the boxes; as rows, or end to end.
        high_threshold: With an IoU below it, an anchor gets -2, to be ignored.
        low_threshold: With an IoU below this too, or with no boxes, it gets -1, for background.
        allow_low_quality_matches: Anchors that overlap some box as much as any does keep their index regardless.
    """
    low, high = fraction("low_threshold", low_threshold), fraction("high_threshold", high_threshold)
    if low > high:
        raise ValueError(f"low_threshold, {low}, is above high_threshold, {high}")
    planes, row = _planes(anchors), np.zeros(1, matching.MATCHING)
    row["anchor_count"], row["low"], row["high"], row["rescue"] = planes.shape[1], low, high, allow_low_quality_matches
    return emit(BoxIouMatcher(planes.ravel(), row), as_float32(boxes), device=device, name=name)


def _planes(anchors: npt.ArrayLike) -> Array:
    if isinstance(anchors, DataNode):
        raise TypeError("anchors must be constant")
    values = np.asarray(anchors, np.float32)
    if not values.size or values.size % 4 or (values.ndim > 1 and values.shape[-1] != 4):
        raise ValueError(f"anchors must have 4 values each, but their shape is {values.shape}")
    left, top, right, bottom = values.reshape(-1, 4).T
    if not (np.isfinite(values).all() and (left <= right).all() and (top <= bottom).all()):
        raise ValueError("anchors must be finite (left, top, right, bottom), and not end before they start")
    return np.stack([left, top, right, bottom, (right - left) * (bottom - top)])
