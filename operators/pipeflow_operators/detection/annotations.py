"""Boxes, their labels and keypoints, after their image has gone through an affine map."""

from dataclasses import dataclass, replace

import numpy as np

from pipeflow.custom import Context, Operator, Ragged, Spec, starts
from pipeflow.types import Array
from pipeflow_operators.coordinates import affine
from pipeflow_operators.detection.boxes import BoxLayout, box_specs, clipped, enclosing, kept, kept_indices, owners

_EDGE = 1e-6  # of the image: a point on its edge stays visible despite rounding


@dataclass(frozen=True, eq=False)
class MoveAnnotations(Operator):
    """Takes the matrix, the input's size, the output's, and then the annotations in the order of `names`."""

    names: tuple[str, ...]  # of the outputs
    layout: BoxLayout
    normalized: bool
    min_visibility: float
    min_size: float
    pairs: Array

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        specs = dict(zip(self.names, (*inputs[3:], Spec(np.dtype(np.int32), 1)), strict=False))
        if "boxes" in specs:
            specs["boxes"] = box_specs(*specs.values())[0]
        if masks := specs.get("instance_masks"):
            if masks.ndim != 3 or masks.layout[1:] not in ("", "HW"):
                raise ValueError(f"instance_masks must have the shape (boxes, height, width), not be {masks}")
            specs["instance_masks"] = replace(masks, layout="FHW")  # so that they are warped one by one
        if points := specs.get("keypoints"):
            if points.ndim not in (2, 3):
                raise ValueError(f"keypoints must be 2-d or 3-d, not {points}")
            specs["keypoints"] = replace(points, dtype=np.dtype(np.float32))
        return tuple(specs.values())

    def run_cpu(self, ctx: Context, *inputs: Ragged) -> tuple[Ragged, ...]:
        maps, before, after = (ctx.pack(batch).as_dense() for batch in inputs[:3])
        marks = dict(zip(self.names, inputs[3:], strict=False))
        if (masks := marks.get("instance_masks")) is not None:
            shapes = masks.shapes
            fits = (shapes[:, 1:] == before).all(axis=1) | (shapes[:, 0] == 0)
            ctx.require(fits, lambda i: f"the instance masks' size is {shapes[i, 1:]}, the image's {before[i]}")
            marks["instance_masks"] = replace(masks, shapes=np.column_stack([shapes[:, 0], before]))
        extent = after[:, ::-1]
        unit = extent if self.normalized else extent * 0 + 1
        maps = affine.chained(affine.scale(before[:, ::-1]), maps) if self.normalized else maps
        if "keypoints" in marks:
            marks["keypoints"] = self._points(ctx, marks["keypoints"], maps, extent, unit)
        if "boxes" in marks:
            per_box = [name for name, batch in marks.items() if name != "keypoints" or batch.shapes.shape[1] == 3]
            followers, owner = [marks[name] for name in per_box], owners(marks["boxes"])
            corners = enclosing(maps[owner], self.layout.read(ctx, *followers))
            corners, keep = clipped(corners, extent[owner], self.min_visibility)
            keep &= (corners[:, 1] - corners[:, 0] >= self.min_size).all(axis=1)
            marks["bbox_indices"] = kept_indices(marks["boxes"], keep)
            marks |= zip(per_box, kept(ctx, self.layout, corners / unit[owner, None], keep, *followers), strict=True)
        return tuple(marks[name] for name in self.names)

    def _points(self, ctx: Context, points: Ragged, maps: Array, extent: Array, unit: Array) -> Ragged:
        sizes, (lengths, widths) = points.sizes, points.shapes[:, -2:].T
        width = 3 if (widths[sizes > 0] == 3).any() else 2
        ctx.require((widths == width) | (sizes == 0), lambda i: f"a keypoint has {width} values, not {widths[i]}")
        last = self.pairs.max(initial=-1)
        ctx.require((lengths > last) | (sizes == 0), lambda i: f"flip_pairs names point {last} of only {lengths[i]}")
        counts = sizes // width
        owner, values = np.arange(ctx.size).repeat(counts), ctx.pack(points).data.reshape(-1, width).astype(np.float32)

        places = affine.applied(maps[owner], values[:, None, :2])[:, 0]
        values[:, :2] = places / unit[owner]
        if width == 3:
            values[~((abs(places / extent[owner] - 0.5) <= 0.5 + _EDGE).all(axis=1) & (values[:, 2] > 0))] = 0
        to_partner = np.zeros(max(lengths.max(), last + 1), np.int64)
        to_partner[self.pairs] = self.pairs[:, ::-1].astype(np.int64) - self.pairs.astype(np.int64)
        rows, mirrored = np.arange(len(values)), np.linalg.det(maps[..., :2]) < 0
        rows += mirrored[owner] * to_partner[(rows - starts(counts)[owner]) % lengths[owner]]
        return Ragged.packed(values[rows].ravel(), points.shapes)
