"""A batch's boxes as one array of corners, and the labels that follow them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeflow.custom import Context, DataNode, DeviceName, Ragged, Spec, starts
from pipeflow.types import Array

_LETTERS = {"xyXY": False, "xyWH": True, "xyzXYZ": False, "xyzWHD": True}  # and whether they give sizes
_SLIVER = 1e-3  # pixels


@dataclass(frozen=True)
class BoxLayout:
    """How a row of numbers describes a box."""

    columns: tuple[int, ...]  # where each start is, and then each end or size
    sized: bool

    @classmethod
    def of(cls, letters: str, ndims: Sequence[int] = (2,)) -> "BoxLayout":
        allowed = [known for known in _LETTERS if len(known) // 2 in ndims]
        for known in allowed:
            if sorted(letters) == sorted(known):
                return cls(tuple(map(letters.index, known)), _LETTERS[known])
        raise ValueError(f"bbox_layout must have the letters of {' or '.join(allowed)}, not {letters!r}")

    @property
    def ndim(self) -> int:
        return len(self.columns) // 2

    def read(self, ctx: Context, boxes: Ragged, *per_box: Ragged) -> Array:
        """All samples' boxes as float64 `[boxes, 2, ndim]`: the start, then the end. Bad ones fail their sample."""
        check_counts(ctx, boxes, 2 * self.ndim, *per_box)
        values = ctx.pack(boxes).data.reshape(-1, 2 * self.ndim)
        corners = values[:, self.columns].astype(np.float64).reshape(-1, 2, self.ndim)
        corners[:, 1] += corners[:, 0] if self.sized else 0
        sound = np.isfinite(corners).all(axis=(1, 2)) & (corners[:, 0] <= corners[:, 1]).all(axis=1)
        require_each(ctx, boxes, sound, "is not finite, or ends before it starts. Is bbox_layout right?")
        return np.asarray(corners)

    def write(self, corners: Array, counts: Array) -> Ragged:
        """The inverse of `read`, as float32, for samples of `counts` boxes."""
        values = np.empty((len(corners), 2 * self.ndim), np.float32)
        values[:, self.columns] = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0] * self.sized])
        return Ragged.packed(values.ravel(), np.column_stack([counts, np.full(len(counts), 2 * self.ndim)]))


def box_specs(boxes: Spec, *per_box: Spec) -> tuple[Spec, ...]:
    """Check boxes and what goes with them, and give their specs once some have been moved or dropped."""
    if boxes.ndim != 2:
        raise ValueError(f"boxes must be 2-d, with a row for each box, not {boxes}")
    if any(spec.ndim == 0 for spec in per_box):
        raise ValueError("labels must have an entry for each box, not be a scalar")
    return Spec(np.dtype(np.float32), 2), *per_box


def check_counts(ctx: Context, boxes: Ragged, width: int, *per_box: Ragged) -> None:
    counts, widths = boxes.shapes.T
    ctx.require((widths == width) | (counts == 0), lambda i: f"a box has {width} values, not {widths[i]}")
    if per_box:
        lengths = np.stack([batch.shapes[:, 0] for batch in per_box], axis=1)
        ctx.require(lengths == counts[:, None], lambda i: f"{counts[i]} boxes have {lengths[i].tolist()} labels")


def require_each(ctx: Context, batch: Ragged, ok: Array, complaint: str) -> None:
    """Fail the samples with a row that is not `ok`, which runs through the whole batch's rows."""
    if not ok.all():
        first = starts(batch.shapes[:, 0])
        bad = np.bincount(owners(batch), ~ok, ctx.size)
        ctx.require(bad == 0, lambda i: f"{batch[i][ok[first[i] :].argmin()]} {complaint}")


def owners(batch: Ragged) -> Array:
    """The sample that each row of a batch belongs to."""
    return np.arange(len(batch)).repeat(batch.shapes[:, 0])


def spans(first: Array, counts: Array) -> Array:
    """`counts[i]` consecutive integers from each `first[i]`, end to end."""
    return np.asarray((first - starts(counts)).repeat(counts) + np.arange(counts.sum()))


def take_rows(ctx: Context, batch: Ragged, rows: Array, counts: Array) -> Ragged:
    """Samples of `counts` rows each, chosen by their numbers among all the batch's rows."""
    sources, data = owners(batch), ctx.pack(batch).data
    sizes = batch.shapes[:, 1:].prod(axis=1)[sources]
    shapes = np.column_stack([counts, batch.shapes[:, 1:]])
    takers, taken = np.arange(ctx.size).repeat(counts), batch.shapes[sources[rows], 1:]
    shapes[takers, 1:] = taken
    if (shapes[takers, 1:] != taken).any():
        raise ValueError("labels that are put together must have the same shape for every box")
    if len(sizes) and (sizes == sizes[0]).all():
        return Ragged.packed(data.reshape(len(sizes), sizes[0])[rows].ravel(), shapes)
    pieces = zip(starts(sizes)[rows].tolist(), sizes[rows].tolist(), strict=True)
    return Ragged.packed(np.concatenate([data[:0], *(data[start : start + size] for start, size in pieces)]), shapes)


def kept(ctx: Context, layout: BoxLayout, corners: Array, keep: Array, boxes: Ragged, *per_box: Ragged) -> list[Ragged]:
    """The outputs for `boxes`, now at `corners`, and for what goes with them, without those not to `keep`."""
    counts, rows = np.bincount(owners(boxes)[keep], minlength=ctx.size), np.flatnonzero(keep)
    return [layout.write(corners[rows], counts), *(take_rows(ctx, batch, rows, counts) for batch in per_box)]


def kept_indices(boxes: Ragged, keep: Array) -> Ragged:
    """The places that the boxes to `keep` have in their samples."""
    owner = owners(boxes)[keep]
    indices = np.flatnonzero(keep) - starts(boxes.shapes[:, 0])[owner]
    return Ragged.packed(indices.astype(np.int32), np.bincount(owner, minlength=len(boxes))[:, None])


def clipped(corners: Array, size: Array, least: float) -> tuple[Array, Array]:
    """Boxes cut to their image's `size`, and which still have some area, and at least that share of it."""
    inside = corners.clip(0, size[:, None])
    return inside, survive(visible_areas(inside), areas(corners), least)


def survive(visible: Array, whole: Array, least: float) -> Array:
    return np.asarray((visible > 0) & (visible >= (least - 1e-6) * whole))


def visible_areas(corners: Array) -> Array:
    """Of boxes in pixels. The slivers that rounding leaves of a box that ends at an edge have none."""
    return np.asarray(areas(corners) * (corners[..., 1, :] - corners[..., 0, :] > _SLIVER).all(axis=-1))


def areas(corners: Array) -> Array:
    return np.asarray(np.maximum(corners[..., 1, :] - corners[..., 0, :], 0).prod(axis=-1))


def enclosing(maps: Array, corners: Array) -> Array:
    """The upright boxes around boxes that have each gone through an affine map."""
    middle = maps[..., :-1] @ corners.mean(axis=1)[..., None] + maps[..., -1:]
    half = abs(maps[..., :-1]) @ (corners[:, 1] - corners[:, 0])[..., None] / 2
    return np.stack([middle - half, middle + half], axis=1)[..., 0]


def fraction(name: str, value: float) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a constant from 0 to 1, not {value!r}")
    return float(value)


def on_device(images: DataNode, device: DeviceName | None) -> DataNode:
    """Images where a `device` argument puts them, for an operator whose other inputs stay on the host."""
    if device == "mixed" or (device == "cpu" and images.device == "gpu"):
        raise ValueError(f"device={device!r} does not fit images on the {images.device.upper()}")
    return images if images.device == "gpu" else images.to(device or "cpu")
