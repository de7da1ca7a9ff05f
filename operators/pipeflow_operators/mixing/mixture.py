"""What the mixing operators share. A member says which parts of which samples go where; pixels and labels follow."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import Context, CopyOperator, Ragged, Spec, Strided, image_layout, saturated, starts
from pipeflow.errors import DataWarning
from pipeflow.types import Array
from pipeflow_operators.detection.boxes import BoxLayout, areas, box_specs, spans, survive, take_rows, visible_areas


@dataclass(frozen=True)
class Recipe:
    """Each of N outputs shows K samples, each through R rectangles. Positions are (x, y) in the output's pixels."""

    extent: Array  # [N, 2], the output's width and height
    sources: Array  # [N, K]
    origins: Array  # [N, K, 2], where each source's first pixel would be
    windows: Array  # [N, K, R, 2, 2], the start and the end of what is seen; all within the source and the output
    weights: Array  # [N, K], which add up to 1

    @classmethod
    def by_area(cls, extent: Array, sources: Array, origins: Array, windows: Array) -> "Recipe":
        shown = areas(windows).sum(axis=2)
        return cls(extent, sources, origins, windows, shown / np.maximum(shown.sum(axis=1, keepdims=True), 1))


def partners(draws: Array, count: int) -> Array:
    """`[N, count]`: each sample and those after it in a random circle, so that all are used equally often."""
    circle = draws.argsort()
    return np.asarray(circle[(circle.argsort()[:, None] + np.arange(count)) % len(draws)])


@dataclass(frozen=True, kw_only=True)
class Mixture(CopyOperator):
    """Takes images on either device, and on the host either class vectors, or boxes and their labels.

    All outputs come from one node, since a sample that failed between two nodes would renumber the others.
    """

    boxes: BoxLayout | None = None
    normalized: bool = True
    min_visibility: float = 0.0
    output_weights: bool = False
    fill: float = 0.0
    takes_ids: bool = False  # they come as one-hot vectors, so one that is out of range is all zeros

    def recipe(self, ctx: Context, images: Ragged, extents: Array, /, *unnamed: Any, **arguments: Any) -> Recipe:
        """`extents` are the images' widths and heights."""
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        image_layout(inputs[0])
        if self.boxes is None:
            return inputs[0], *(replace(spec, dtype=np.dtype(np.float32)) for spec in inputs[1:])
        return inputs[0], *box_specs(*inputs[1:]), *[Spec(np.dtype(np.float32), 1)] * self.output_weights

    def run_cpu(self, ctx: Context, images: Ragged, *marks: Ragged, **arguments: Array) -> tuple[Ragged, ...]:
        layout = image_layout(ctx.node.specs[0])
        axes = [layout.index("W"), layout.index("H")]
        extents = images.shapes[:, axes]
        ctx.require(images.sizes > 0, lambda i: "the image is empty")
        corners = self.boxes.read(ctx, *marks) if self.boxes else None
        recipe = self.recipe(ctx, images, extents, **arguments)
        if corners is None:
            mixed = [self.mixed_labels(ctx, recipe, labels) for labels in marks]
        else:
            mixed = self._gathered(ctx, recipe, extents, corners, *marks)
        if ctx.node.device == "gpu":
            mixed = [batch.with_data(ctx.gpu.upload(batch.data)) for batch in mixed]
        shapes = images.shapes.copy()
        shapes[:, axes] = recipe.extent
        output = ctx.allocate(shapes, images.data.dtype)
        self.paint(ctx, recipe, images, output, axes[1])
        return output, *mixed

    def mixed_labels(self, ctx: Context, recipe: Recipe, labels: Ragged) -> Ragged:
        require_alike("the labels' shapes", labels.shapes)
        vectors = ctx.pack(labels).as_dense().astype(np.float32, copy=False)
        if self.takes_ids:
            self.check_ids(ctx, vectors.any(axis=1), f"is not from 0 to {vectors.shape[1] - 1}. Is num_classes right?")
        return Ragged.dense(np.einsum("nk,nk...->n...", recipe.weights.astype(np.float32), vectors[recipe.sources]))

    def check_ids(self, ctx: Context, in_range: Array, complaint: str) -> None:
        if not in_range.all():
            warnings.warn(
                f"{ctx.node.origin} gives no weight to a class id that {complaint}", DataWarning, stacklevel=1
            )

    def paint(self, ctx: Context, recipe: Recipe, images: Ragged, output: Ragged, y_axis: int) -> None:
        if areas(recipe.windows).sum() < recipe.extent.prod(axis=1).sum():
            output.data[...] = saturated(np, np.array(self.fill), output.data.dtype)[()]
        self.paste(ctx, recipe, images, output, y_axis)

    def paste(self, ctx: Context, recipe: Recipe, images: Ragged, output: Ragged, y_axis: int) -> None:
        sample, part, window = np.nonzero(areas(recipe.windows))
        start, end = recipe.windows[sample, part, window].swapaxes(0, 1)
        plane, extents = [y_axis + 1, y_axis], output.shapes[sample]
        extents[:, plane] = end - start
        corners = np.zeros((2, *extents.shape), np.int64)
        corners[..., plane] = start - recipe.origins[sample, part], start
        source = Strided.of(images).take(recipe.sources[sample, part]).window(corners[0], extents)
        ctx.copy((source, Strided.of(output).take(sample).window(corners[1], extents)))

    def _gathered(self, ctx: Context, recipe: Recipe, extents: Array, corners: Array, *marks: Ragged) -> list[Ragged]:
        """The sources' boxes, each shrunk to what is seen of it, and their labels."""
        assert self.boxes is not None
        lengths = marks[0].shapes[:, 0]
        taken = (lengths[recipe.sources] * (recipe.weights > 0)).ravel()
        rows = spans(starts(lengths)[recipe.sources].ravel(), taken)
        sample, part = np.divmod(np.arange(len(taken)).repeat(taken), recipe.sources.shape[1])
        placed = corners[rows] * (extents[recipe.sources[sample, part], None] if self.normalized else 1)
        placed += recipe.origins[sample, part, None]
        windows = recipe.windows[sample, part]
        pieces = placed[:, None].clip(windows[:, :, :1], windows[:, :, 1:])
        seen = visible_areas(pieces)
        keep = survive(seen.sum(axis=1), areas(placed), self.min_visibility)
        pieces = np.where(seen[..., None, None] > 0, pieces, np.nan)[keep]
        sample, part, rows = sample[keep], part[keep], rows[keep]
        around = np.stack([np.fmin.reduce(pieces[:, :, 0], axis=1), np.fmax.reduce(pieces[:, :, 1], axis=1)], axis=1)
        counts = np.bincount(sample, minlength=ctx.size)
        boxes = self.boxes.write(around / recipe.extent[sample, None] if self.normalized else around, counts)
        weights = Ragged.packed(recipe.weights[sample, part].astype(np.float32), counts[:, None])
        return [boxes, *(take_rows(ctx, batch, rows, counts) for batch in marks[1:]), *[weights] * self.output_weights]


def require_alike(what: str, shapes: Array, advice: str = "") -> None:
    """No sample is to blame here, so it is the batch that fails."""
    if (odd := (shapes != shapes[0]).any(axis=1)).any():
        raise ValueError(f"{what} must be the same in a batch, not {shapes[0]} and {shapes[odd.argmax()]}{advice}")
