"""Putting regions of several images on one canvas."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Frames,
    Numbers,
    PerSample,
    Ragged,
    Spec,
    Strided,
    between,
    emit,
    is_per_frame,
    operator,
    pixel_layout,
    require_nodes,
)
from pipeflow.types import Array, DataType
from pipeflow_operators.image import regions
from pipeflow_operators.image.effects.paste import LONGEST_SIDE, Pasting
from pipeflow_operators.tensor.cast import cast

f32 = np.float32

_REGIONS = tuple(key + unit for key in ("in_anchors", "shapes", "out_anchors") for unit in ("", "_rel"))


@dataclass(frozen=True)
class MultiPaste(Pasting):
    per_frame: frozenset[str]
    rules: ClassVar[dict[str, Argument]] = {"output_size": between(0, LONGEST_SIDE, width=2)}
    ragged_arguments: ClassVar[tuple[str, ...]] = ("in_ids", *_REGIONS)

    def infer(self, *inputs: Spec) -> Spec:
        for other in inputs[1:]:
            if (other.dtype, pixel_layout(other)) != (inputs[0].dtype, self.layout):
                raise ValueError(f"the inputs must have one type and layout, not {inputs[0]} and {other}")
        return inputs[0]

    def run_cpu(
        self,
        ctx: Context,
        *inputs: Ragged,
        in_ids: Ragged | None = None,
        output_size: Array | None = None,
        **places: Ragged,
    ) -> Ragged:
        if output_size is None:
            output_size = inputs[0].shapes[:, self.plane]
            if any((batch.shapes[:, self.plane] != output_size[0]).any() for batch in inputs):
                raise ValueError("output_size is needed, because the inputs differ in size")
        output = self.canvas(ctx, inputs[0], output_size.astype(np.int64))
        frames = Frames.of(output, self.layout, whole_pixels=True)
        if in_ids is None:
            ids, counts = np.tile(np.arange(ctx.size)[:, None], len(inputs)), np.full(ctx.size, len(inputs))
        else:
            ids, counts = replace(in_ids, shapes=in_ids.sizes[:, None]).padded(), in_ids.sizes
            ctx.require((ids >= 0) & (ids < 2**31), lambda i: f"in_ids must be indices, not {in_ids[i].tolist()}")
            ids = ids.astype(np.int64) % ctx.size
        ids, counts = ids[frames.sample], counts[frames.sample]
        given = {key: self._pairs(ctx, frames, key, values, counts) for key, values in places.items()}
        pastes, covered = [], np.zeros(len(frames), bool)
        for n in range(counts.max(initial=0)):
            used, batch = counts > n, inputs[n % len(inputs)]
            region = {key: pairs[used, n] for key, pairs in given.items()}
            pastes.append(self._plan(ctx, frames.take(used), batch, ids[used, n], n, region))
            covered[used] |= (pastes[-1][1].shapes[:, self.plane] == frames.size[used]).all(axis=1)
        bare, zeros = frames.take(~covered), np.zeros((ctx.size, 1))
        regions.fill(ctx, output, self.layout, bare.sample, bare.position, self._extents(bare, bare.size), zeros)
        for paste in pastes:  # one at a time, since they may overlap
            ctx.copy(paste)
        return output

    def _pairs(self, ctx: Context, frames: Frames, key: str, values: Ragged, counts: Array) -> Array:
        """An argument as `[frame, region, 2]`."""
        values = frames.spread(ctx, key, values, per_frame=key in self.per_frame)
        sizes = values.sizes
        frames.require(ctx, sizes == 2 * counts, lambda i: f"{key} has {sizes[i]} values for {counts[i]} regions")
        return replace(values, shapes=np.stack([counts, np.full_like(counts, 2)], axis=1)).padded()

    def _extents(self, frames: Frames, size: Array) -> Array:
        return np.where([axis == "F" for axis in self.layout], 1, self.within(frames.batch.shapes[frames.sample], size))

    def _plan(
        self, ctx: Context, frames: Frames, batch: Ragged, ids: Array, number: int, region: dict[str, Array]
    ) -> tuple[Strided, Strided]:
        """The source and the target of one region of each frame."""
        theirs, ours = batch.shapes[ids], frames.batch.shapes[frames.sample]
        size = theirs[:, self.plane]
        ok = self.within(ours, size) == theirs
        frames.require(ctx, ok, lambda i: f"cannot paste from shape {theirs[i].tolist()} into {ours[i].tolist()}")

        def pixels(key: str, unit: Array, rounding: np.ufunc, default: Array) -> Array:
            if f"{key}_rel" in region:
                return np.asarray(rounding(region[f"{key}_rel"].astype(f32) * unit.astype(f32)), np.float64)
            return np.floor(region.get(key, default))

        start = pixels("in_anchors", size, np.floor, size * 0)
        shape = pixels("shapes", size, np.ceil, size - start)
        place = pixels("out_anchors", frames.size, np.floor, size * 0)
        for side, corner, limit in (("source", start, size), ("canvas", place, frames.size)):
            ok = (corner >= 0) & (shape >= 0) & (corner + shape <= limit)
            text = f"region {number}, of size {{}} at {{}}, is outside its {side} of size {{}}".format
            frames.require(ctx, ok, lambda i: text(shape[i].tolist(), corner[i].tolist(), limit[i].tolist()))  # noqa: B023
        extents = self._extents(frames, shape)
        source = regions.boxes(batch, ids, self.within(frames.position, start), extents)
        return source, regions.boxes(frames.batch, frames.sample, self.within(frames.position, place), extents)


@operator(gpu=True, mixes=True)
def multi_paste(
    *images: DataNode,
    in_ids: PerSample[Numbers] | None = None,
    in_anchors: PerSample[Numbers] | None = None,
    in_anchors_rel: PerSample[Numbers] | None = None,
    shapes: PerSample[Numbers] | None = None,
    shapes_rel: PerSample[Numbers] | None = None,
    out_anchors: PerSample[Numbers] | None = None,
    out_anchors_rel: PerSample[Numbers] | None = None,
    output_size: PerSample[Numbers] | None = None,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Paste regions of several images on a black canvas, each over those before it.

    There is a region from each input or, with `in_ids`, from each of some samples of a single input. Anchors and shapes
    are `[regions, 2]`, for y and x, and may be per frame. A region must lie inside its source and its canvas.

    >>> fn.multi_paste(squares, in_ids=(0, 2), shapes=[[9, 9], [5, 16]], out_anchors=[[1, 2], [7, 3]], output_size=20)

    Args:
        in_ids: The samples of the batch to take the regions from. They wrap around at its end, since the last batch,
            or one that lost a bad sample, is short.
        in_anchors: Each region's top left corner in its source. By default 0.
        in_anchors_rel: The same in fractions of the source's size, rounded down.
        shapes: Each region's size. By default it reaches the end of the source.
        shapes_rel: The same in fractions of the source's size, rounded up.
        out_anchors: Each region's top left corner on the canvas. By default 0.
        out_anchors_rel: The same in fractions of the canvas's size, rounded down.
        output_size: The canvas's height and width, up to 65,535. By default the inputs', which must then all be equal.
        dtype: The output's type, by default the inputs'.
    """
    if not images or (in_ids is not None and len(images) > 1):
        raise ValueError(f"give one input with in_ids, or at least one without, not {len(images)}")
    require_nodes(*images)
    values = in_anchors, in_anchors_rel, shapes, shapes_rel, out_anchors, out_anchors_rel
    places = {key: value for key, value in zip(_REGIONS, values, strict=True) if value is not None}
    for key in places:
        if f"{key}_rel" in places:
            raise ValueError(f"give {key} or {key}_rel, not both")
    per_frame = frozenset(key for key, value in places.items() if is_per_frame(key, value, images[0]))
    primitive = MultiPaste(pixel_layout(images[0].spec), per_frame)
    pasted = emit(primitive, *images, in_ids=in_ids, output_size=output_size, **places, device=device, name=name)
    return pasted if dtype is None else cast(pasted, dtype=dtype)
