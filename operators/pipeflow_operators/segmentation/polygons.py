"""Masks as polygons."""

from dataclasses import dataclass

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Operator, Ragged, Spec, emit_all, operator, starts
from pipeflow_operators.detection.boxes import owners, require_each, spans, take_rows


@dataclass(frozen=True)
class SelectMasks(Operator):
    reindex: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        ids, polygons, vertices = inputs
        if (ids.ndim, polygons.ndim, vertices.ndim) != (1, 2, 2) or {ids.dtype.kind, polygons.dtype.kind} - {"i", "u"}:
            expected = "1-d integer ids, 2-d integer polygons and 2-d vertices"
            raise ValueError(f"it takes {expected}, not {ids}, {polygons} and {vertices}")
        return polygons, vertices

    def run_cpu(self, ctx: Context, ids: Ragged, polygons: Ragged, vertices: Ragged) -> tuple[Ragged, Ragged]:
        counts, widths = polygons.shapes.T
        ctx.require((widths == 3) | (counts == 0), lambda i: f"a polygon has 3 values, not {widths[i]}")
        mask, first, end = ctx.pack(polygons).data.reshape(-1, 3).astype(np.int64).T
        owner, asker = owners(polygons), owners(ids)
        inside = (first >= 0) & (first <= end) & (end <= vertices.shapes[owner, 0])
        require_each(ctx, polygons, inside, "is a polygon with vertices that do not exist")

        # One key for each pair of a sample and an id lets a single sort serve the whole batch.
        names, numbers = np.unique(np.append(mask, ctx.pack(ids).data.astype(np.int64)), return_inverse=True)
        keys, wanted = np.split(np.append(owner, asker) * len(names) + numbers, [len(mask)])
        order = np.argsort(keys, kind="stable")
        low, high = (np.searchsorted(keys[order], wanted, side) for side in ("left", "right"))
        _, distinct, repeats = np.unique(wanted, return_inverse=True, return_counts=True)
        require_each(ctx, ids, repeats[distinct] == 1, "is among the ids twice")
        chosen = order[spans(low, high - low)]

        owner, lengths = owner[chosen], (end - first)[chosen]
        totals = np.bincount(owner, lengths, ctx.size).astype(np.int64)
        places = (np.arange(len(asker)) - starts(ids.sizes)[asker]).repeat(high - low)
        start = starts(lengths) - starts(totals)[owner]
        table = np.column_stack([places if self.reindex else mask[chosen], start, start + lengths])
        shapes = np.column_stack([np.bincount(owner, minlength=ctx.size), np.full(ctx.size, 3)])
        rows = spans(starts(vertices.shapes[:, 0])[owner] + first[chosen], lengths)
        return Ragged.packed(table.astype(polygons.data.dtype).ravel(), shapes), take_rows(ctx, vertices, rows, totals)


@operator(name="segmentation.select_masks")
def select_masks(
    mask_ids: DataNode,
    polygons: DataNode,
    vertices: DataNode,
    /,
    *,
    reindex_masks: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, ...]:
    """Keep the polygons of some masks, in the order of their ids. Gives the polygons and the vertices that remain.

    >>> fn.segmentation.select_masks(types.Constant([4]), types.Constant([[3, 0, 1], [4, 1, 2]]), points)

    Args:
        mask_ids: The masks to keep, each once, such as the indices from `random_bbox_crop`. One that has no
            polygon, like a crowd in COCO, adds nothing.
        polygons: A row for each polygon: its mask's id, its first vertex, and one past its last.
        vertices: A row for each vertex.
        reindex_masks: Replace each id by its place in `mask_ids`.
    """
    return emit_all(SelectMasks(reindex_masks), mask_ids, polygons, vertices, device=device, name=name)
