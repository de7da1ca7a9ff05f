"""mixup, CutMix and mosaic."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    PerSample,
    Ragged,
    Spec,
    add_node,
    between,
    fits_float32,
    image_layout,
    operator,
    positive,
    require_nodes,
)
from pipeflow.types import Array
from pipeflow_operators.arguments import NOT_NEGATIVE
from pipeflow_operators.detection.boxes import BoxLayout, areas, fraction, on_device
from pipeflow_operators.mixing.kernels import BLEND, blender
from pipeflow_operators.mixing.mixture import Mixture, Recipe, partners, require_alike
from pipeflow_operators.random.gamma import BETA_DRAWS, beta_values
from pipeflow_operators.tensor.one_hot import one_hot

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_QUADRANTS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)], bool)  # whether each lies right of the centre, and below it


class Pair(Mixture):
    rules: ClassVar = {"alpha": positive(), "probability": between(0, 1)}

    def draw(self, ctx: Context, images: Ragged, alpha: Array, probability: Array) -> tuple[Array, Array, Array]:
        """Each sample with its partner, the partner's share, and two draws to spare."""
        require_alike("the images' shapes", images.shapes, ". Resize or crop them first")
        draws = ctx.uniform(4 + BETA_DRAWS)
        share = beta_values(draws[:, 4:], alpha, alpha) * (draws[:, 1] < probability) * (ctx.size > 1)
        return partners(draws[:, 0], 2), share, draws[:, 2:4]


class Mixup(Pair):
    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not fits_float32(inputs[0].dtype):
            raise ValueError(f"images are blended in float32, which cannot hold {inputs[0].dtype}. Cast them first")
        return super().infer(*inputs)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        blender(node.specs[0].dtype).prepare(node, device)

    def recipe(self, ctx: Context, images: Ragged, extents: Array, alpha: Array, probability: Array) -> Recipe:
        sources, share, _ = self.draw(ctx, images, alpha, probability)
        whole = np.broadcast_to([[0, 0], extents[0]], (ctx.size, 2, 1, 2, 2))
        return Recipe(extents, sources, whole[:, :, 0, 0], whole, np.stack([1 - share, share], axis=1))

    def paint(self, ctx: Context, recipe: Recipe, images: Ragged, output: Ragged, y_axis: int) -> None:
        rows = np.empty(ctx.size, BLEND)
        rows["own"], rows["target"], rows["share"] = images.offsets, output.offsets, recipe.weights[:, 1]
        rows["other"] = np.where(rows["share"] > 0, images.offsets[recipe.sources[:, 1]], images.offsets)
        rows["height"], rows["width"] = 1, images.sizes
        blender(images.data.dtype).run(ctx, rows, images.data, output.data)


class CutMix(Pair):
    def recipe(self, ctx: Context, images: Ragged, extents: Array, alpha: Array, probability: Array) -> Recipe:
        return self.patched(ctx, extents, *self.draw(ctx, images, alpha, probability))

    def patched(self, ctx: Context, extents: Array, sources: Array, share: Array, draws: Array) -> Recipe:
        centre, half = (draws * extents).astype(np.int64), (np.sqrt(share)[:, None] * extents / 2).astype(np.int64)
        (left, top), (right, bottom) = np.maximum(centre - half, 0).T, np.minimum(centre + half, extents).T
        (width, height), zero = extents.T, 0 * left
        around = [(zero, zero, width, top), (zero, top, left, bottom), (right, top, width, bottom)]
        around += [(zero, bottom, width, height)]
        patch = [(left, top, right, bottom), *[(zero,) * 4] * 3]
        windows = np.moveaxis(np.array([around, patch]), -1, 0).reshape(ctx.size, 2, 4, 2, 2)
        return Recipe.by_area(extents, sources, np.zeros((ctx.size, 2, 2), np.int64), windows)


@dataclass(frozen=True, kw_only=True)
class MixupOrCutMix(Mixup, CutMix):
    """A sample that is blended has a weight for its partner, but no window on it."""

    smoothing: float
    per_batch: bool
    rules: ClassVar = {
        **dict.fromkeys(("mixup_alpha", "cutmix_alpha"), NOT_NEGATIVE),
        **dict.fromkeys(("probability", "switch_probability"), between(0, 1)),
    }

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        Mixup.prepare(self, node, device)
        CutMix.prepare(self, node, device)

    def check_ids(self, ctx: Context, in_range: Array, complaint: str) -> None:
        ctx.require(in_range, lambda i: f"its class id {complaint}")

    def mixed_labels(self, ctx: Context, recipe: Recipe, labels: Ragged) -> Ragged:
        mixed = super().mixed_labels(ctx, recipe, labels).as_dense()
        return Ragged.dense(mixed * np.float32(1 - self.smoothing) + np.float32(self.smoothing / mixed[0].size))

    def recipe(self, ctx: Context, images: Ragged, extents: Array, **given: Array) -> Recipe:  # type: ignore[override]
        require_alike("the images' shapes", images.shapes, ". Resize or crop them first")
        draws, blending, cutting = ctx.uniform(5 + BETA_DRAWS), given["mixup_alpha"], given["cutmix_alpha"]
        if self.per_batch:
            draws[:, 1:] = draws[0, 1:]
        cuts = (cutting > 0) & ((draws[:, 4] < given["switch_probability"]) | (blending == 0))
        alpha = np.where(cuts, cutting, blending)
        mixes = (draws[:, 1] < given["probability"]) & (alpha > 0) & (ctx.size > 1)
        share = beta_values(draws[:, 5:], alpha + ~mixes, alpha + ~mixes) * mixes
        recipe = self.patched(ctx, extents, partners(draws[:, 0], 2), share * cuts, draws[:, 2:4])
        return replace(recipe, weights=np.where(cuts[:, None], recipe.weights, np.stack([1 - share, share], axis=1)))

    def paint(self, ctx: Context, recipe: Recipe, images: Ragged, output: Ragged, y_axis: int) -> None:
        cuts = areas(recipe.windows[:, 1, 0]) > 0
        Mixup.paint(self, ctx, replace(recipe, weights=recipe.weights * ~cuts[:, None]), images, output, y_axis)
        if cuts.any():
            self.paste(
                ctx, replace(recipe, windows=recipe.windows * np.arange(2).reshape(2, 1, 1, 1)), images, output, y_axis
            )


class Mosaic(Mixture):
    rules: ClassVar = {
        "size": between(1, 2**15, width=2),
        "center_range": Argument(2, lambda r: np.diff(r, prepend=0, append=1) >= 0, "a range within 0 to 1"),
        "probability": between(0, 1),
    }

    def recipe(
        self, ctx: Context, images: Ragged, extents: Array, size: Array, center_range: Array, probability: Array
    ) -> Recipe:
        others = [n for n, axis in enumerate(image_layout(ctx.node.specs[0])) if axis not in "HW"]
        require_alike("the numbers of channels and frames", images.shapes[:, others])
        draws, canvas = ctx.uniform(8), size[:, ::-1].astype(np.int64)
        sources, after = partners(draws[:, 0], 4), _QUADRANTS[draws[:, 4:].argsort(axis=1)]
        low, high = np.hsplit(center_range, 2)
        centre = np.round((low + draws[:, 2:4] * (high - low)) * canvas).astype(np.int64)
        sides = extents[sources]
        origins = centre[:, None] - np.where(after, 0, sides)
        alone = draws[:, 1] >= probability
        origins[alone, 0], sides[alone, 1:] = (canvas - extents)[alone] // 2, 0
        windows = np.stack([origins, origins + sides], axis=2).clip(0, canvas[:, None, None])
        return Recipe.by_area(canvas, sources, origins, windows[:, :, None])


@operator(gpu=True, mixes=True)
def mixup(
    images: DataNode,
    /,
    *targets: DataNode,
    num_classes: int | None = None,
    alpha: PerSample[float] = 1.0,
    probability: PerSample[float] = 1.0,
    bbox_layout: str = "xyXY",
    normalized: bool = True,
    output_weights: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode | tuple[DataNode, ...]:
    """Blend each image or clip with another of its batch. All must have one shape. Gives them, and then the targets.

    Each sample draws its own weight, and one that is alone in its batch stays as it is. All outputs are on the
    images' device.

    >>> fn.mixup(squares, labels, num_classes=3, alpha=0.4)
    >>> fn.mixup(squares, boxes, box_labels, alpha=32.0, output_weights=True)

    Args:
        targets: One input is the labels, which are mixed by the same weights into float32: class ids, or vectors of
            floats. Two or more are boxes and what has an entry for each box; both samples' are put together.
        num_classes: The length of the vectors that class ids become.
        alpha: The partner's weight is drawn from Beta(alpha, alpha).
        probability: The chance that a sample is mixed at all.
        bbox_layout: "xyXY" for corners, or "xyWH" for a corner and a size.
        normalized: Boxes are in fractions of their image, and otherwise in pixels.
        output_weights: With boxes, add an output: the weight of each box's image.
        seed: Operators of one kind with the same seed and arguments mix alike, as an image and its mask need.
    """
    if output_weights and len(targets) < 2:
        raise ValueError("output_weights needs boxes and their labels")
    primitive = Mixup(normalized=normalized, output_weights=bool(output_weights))
    options = {"alpha": alpha, "probability": probability, "seed": seed, "name": name}
    return _emit(primitive, images, targets, num_classes, bbox_layout, device, options)


@operator(gpu=True, mixes=True)
def cutmix(
    images: DataNode,
    /,
    *targets: DataNode,
    num_classes: int | None = None,
    alpha: PerSample[float] = 1.0,
    probability: PerSample[float] = 1.0,
    bbox_layout: str = "xyXY",
    normalized: bool = True,
    min_visibility: float = 0.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode | tuple[DataNode, ...]:
    """Replace a rectangle of each image or clip by that of another of its batch. See `mixup` for the other arguments.

    >>> fn.cutmix(squares, labels, num_classes=3, alpha=2.0)
    >>> fn.cutmix(squares, boxes, box_labels, min_visibility=0.3)

    Args:
        alpha: The rectangle's share of the area is drawn from Beta(alpha, alpha). Its centre is anywhere in the image,
            whose edges cut it; labels are weighted by the area that is left.
        min_visibility: Boxes shrink to what is seen of them, and are dropped if that is nothing or below this share.
    """
    primitive = CutMix(normalized=normalized, min_visibility=fraction("min_visibility", min_visibility))
    options = {"alpha": alpha, "probability": probability, "seed": seed, "name": name}
    return _emit(primitive, images, targets, num_classes, bbox_layout, device, options)


@operator(gpu=True, mixes=True)
def mixup_cutmix(
    images: DataNode,
    labels: DataNode,
    /,
    *,
    num_classes: int | None = None,
    mixup_alpha: PerSample[float] = 0.8,
    cutmix_alpha: PerSample[float] = 1.0,
    probability: PerSample[float] = 1.0,
    switch_probability: PerSample[float] = 0.5,
    label_smoothing: float = 0.1,
    per_batch: bool = False,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode | tuple[DataNode, ...]:
    """Apply `mixup` or `cutmix` and smooth the labels, as timm's `Mixup` does. Gives images and float32 labels.

    The defaults are DeiT's.

    >>> fn.mixup_cutmix(squares, labels, num_classes=3)

    Args:
        labels: Class ids, or vectors of floats.
        num_classes: The length of the vectors that class ids become.
        mixup_alpha: The partner's weight in a blend is drawn from Beta(alpha, alpha). With 0, nothing is blended.
        cutmix_alpha: Likewise for the area of a patch. With 0, nothing is patched.
        probability: The chance that a sample is mixed at all.
        switch_probability: The chance that it then gets a patch, and not a blend.
        label_smoothing: The share of each label that is spread evenly over all classes.
        per_batch: Draw once for the whole batch, as timm's default mode does, and not for each sample.
    """
    smoothing = fraction("label_smoothing", label_smoothing)
    primitive = MixupOrCutMix(smoothing=smoothing, per_batch=bool(per_batch))
    options = {"mixup_alpha": mixup_alpha, "cutmix_alpha": cutmix_alpha, "seed": seed, "name": name}
    options |= {"probability": probability, "switch_probability": switch_probability}
    return _emit(primitive, images, (labels,), num_classes, "xyXY", device, options)


@operator(gpu=True, mixes=True)
def mosaic(
    images: DataNode,
    /,
    *targets: DataNode,
    size: PerSample[Numbers],
    center_range: PerSample[Numbers] = (0.25, 0.75),
    fill_value: float = 0,
    num_classes: int | None = None,
    probability: PerSample[float] = 1.0,
    bbox_layout: str = "xyXY",
    normalized: bool = True,
    min_visibility: float = 0.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode | tuple[DataNode, ...]:
    """Lay each image and three others of its batch corner to corner on a canvas. See `cutmix` for the other arguments.

    The images may differ in size. They are not scaled, and the canvas cuts them. A batch of fewer than four repeats
    some. A sample that is not mixed is alone in the middle.

    >>> fn.mosaic(images, boxes, box_labels, size=(150, 170), fill_value=114)

    Args:
        size: The canvas's (height, width), usually twice the images'.
        center_range: The range, in fractions of the canvas, from which x and y of the shared corner are drawn.
        fill_value: The canvas where no image covers it.
    """
    least = fraction("min_visibility", min_visibility)
    primitive = Mosaic(normalized=normalized, min_visibility=least, fill=float(fill_value))
    options = {"size": size, "center_range": center_range, "probability": probability, "seed": seed, "name": name}
    return _emit(primitive, images, targets, num_classes, bbox_layout, device, options)


def _emit(
    primitive: Mixture,
    images: DataNode,
    targets: tuple[DataNode, ...],
    num_classes: int | None,
    bbox_layout: str,
    device: DeviceName | None,
    options: dict[str, Any],
) -> DataNode | tuple[DataNode, ...]:
    require_nodes(images, *targets)
    if "HW" not in image_layout(images.spec):
        raise ValueError(f"the width must come straight after the height, unlike in {images.spec}")
    images, targets = on_device(images, device), tuple(target.cpu() for target in targets)
    if len(targets) == 1 and targets[0].spec.ndim > 1:
        advice = "Boxes need their labels after them, and masks a call of their own with the same seed"
        raise ValueError(f"a single target must be a class id or a vector, not {targets[0].spec}. {advice}")
    ids = len(targets) == 1 and targets[0].spec.dtype.kind != "f"
    if ids != (num_classes is not None):
        raise ValueError("labels that are class ids need num_classes, and no other targets take it")
    if num_classes is not None:
        primitive, targets = replace(primitive, takes_ids=True), (one_hot(targets[0], num_classes=num_classes),)
    if len(targets) > 1:
        primitive = replace(primitive, boxes=BoxLayout.of(bbox_layout))
    outputs = add_node(primitive, (images, *targets), images.device, **options)
    return outputs if targets else outputs[0]
