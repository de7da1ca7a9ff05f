"""Random windows as numbers, for `slice` and `decoders.image_slice`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Numbers,
    Operator,
    PerSample,
    Ragged,
    Spec,
    add_node,
    emit_all,
    operator,
)
from pipeflow.types import Array
from pipeflow_operators.image.geometry.random_crop import RandomCrop

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_POSITION = Argument(None, lambda values: (abs(values) < 2**52) & (values == np.round(values)), "integers")
_EXTENT = Argument(None, lambda values: _POSITION.test(values) & (values >= 0), "integers, none negative")


@dataclass(frozen=True)
class RandomCropGenerator(Operator):
    window: RandomCrop

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if inputs[0].ndim != 1 or inputs[0].dtype.kind not in "iu":
            raise ValueError(f"the input must be an image's shape, a list of integers, not {inputs[0]}")
        return (Spec(np.dtype(np.int32), 1),) * 2

    def known_shape(self, node: Node, index: int) -> tuple[int, ...]:
        return (2,)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        self.window.prepare(node, device)

    def run_cpu(self, ctx: Context, shapes: Ragged) -> tuple[Ragged, ...]:
        def complaint(index: int) -> str:
            return f"a shape must start with a positive height and width, not be {shapes[index]}"

        ctx.require(shapes.sizes >= 2, complaint)
        sizes = shapes.data[shapes.offsets[:, None] + np.arange(2)].astype(np.int64)
        ctx.require((sizes > 0) & (sizes < 2**31), complaint)
        window = self.window.plan(ctx, sizes)
        return Ragged.dense(window.start.astype(np.int32)), Ragged.dense(window.size.astype(np.int32))


@dataclass(frozen=True)
class RoiRandomCrop(Operator):
    rules: ClassVar = dict.fromkeys(("roi_start", "roi_end"), _POSITION) | dict.fromkeys(
        ("crop_shape", "roi_shape", "in_shape"), _EXTENT
    )

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int64), 1)

    def run_cpu(self, ctx: Context, *data: Ragged, **arguments: Array) -> Ragged:
        given = {name: values.astype(np.int64) for name, values in arguments.items()}
        given |= {"the input's shape": data[0].shapes} if data else {}
        _check_lengths({name: values.shape[1] for name, values in given.items()})
        crop, start = given["crop_shape"], given["roi_start"]
        end = given["roi_end"] if "roi_end" in given else start + given["roi_shape"]
        ctx.require(start <= end, lambda i: f"the region from {start[i]} to {end[i]} ends before it starts")
        # Between these two, the window holds the region or the region holds the window.
        low, high = np.minimum(start, end - crop), np.maximum(start, end - crop)
        if (extent := data[0].shapes if data else given.get("in_shape")) is not None:
            inside = (start >= 0) & (end <= extent)
            ctx.require(inside, lambda i: f"the region from {start[i]} to {end[i]} is not inside {extent[i]}")
            ctx.require(crop <= extent, lambda i: f"a window of {crop[i]} does not fit in {extent[i]}")
            low, high = np.maximum(low, 0), np.minimum(high, extent - crop)
        return Ragged.dense((low + np.floor(ctx.uniform(crop.shape[1]) * (high - low + 1))).astype(np.int64))


@operator
def random_crop_generator(
    shapes: DataNode,
    /,
    *,
    random_area: Numbers = (0.08, 1.0),
    random_aspect_ratio: Numbers = (3 / 4, 4 / 3),
    num_attempts: int = 10,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> tuple[DataNode, ...]:
    """Draw the window of `random_resized_crop`, whose arguments it takes. Gives int32 (y, x) and (height, width).

    >>> fn.random_crop_generator(fn.peek_image_shape(encoded), random_area=(0.2, 0.9))

    Args:
        shapes: Each image's shape, starting with its height and width.
    """
    window = RandomCrop.of(random_area, random_aspect_ratio, num_attempts)
    return emit_all(RandomCropGenerator(window), shapes, device=device, name=name, seed=seed)


@operator
def roi_random_crop(
    data: DataNode | None = None,
    /,
    *,
    crop_shape: PerSample[Numbers],
    roi_start: PerSample[Numbers],
    roi_end: PerSample[Numbers] | None = None,
    roi_shape: PerSample[Numbers] | None = None,
    in_shape: PerSample[Numbers] | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw where a window of a fixed size starts, as int64, so that it covers as much of a region as it can.

    >>> fn.roi_random_crop(squares, crop_shape=(8, 4, 3), roi_start=(5, 2, 0), roi_end=(9, 12, 3))

    Args:
        data: A tensor that the window must stay inside. Only its shape is read.
        crop_shape: The window's size, with one value for each axis like the others.
        roi_start: The region's first corner.
        roi_end: Its end, or else `roi_shape`, its size.
        in_shape: The shape to stay inside, instead of `data`. With neither, the window may start below 0.
    """
    if (roi_end is None) == (roi_shape is None):
        raise ValueError("give either roi_end or roi_shape")
    if data is not None and in_shape is not None:
        raise ValueError("give an input or in_shape, but not both")
    inputs = () if data is None else (data,)
    region = {"roi_start": roi_start, "roi_end": roi_end, "roi_shape": roi_shape}
    (start,) = add_node(
        RoiRandomCrop(), inputs, "cpu", name=name, seed=seed, crop_shape=crop_shape, in_shape=in_shape, **region
    )
    lengths = {key: value.size for key, value in start.node.arguments.items() if not isinstance(value, DataNode)}
    _check_lengths(lengths | ({} if data is None else {"the input's shape": data.spec.ndim}))
    return start.to(device or "cpu")


def _check_lengths(lengths: dict[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        raise ValueError("the numbers of axes differ: " + ", ".join(f"{n} in {name}" for name, n in lengths.items()))
