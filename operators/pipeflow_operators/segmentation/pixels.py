"""A random pixel of a mask."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Node,
    Operator,
    PerSample,
    Ragged,
    Row,
    Spec,
    emit,
    helper,
    operator,
    record,
    require_nodes,
    saturated,
)
from pipeflow.custom.kernels import Kernel, Task, array_at, task
from pipeflow.types import Array
from pipeflow_operators.coordinates.points import as_float32

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_BLOCK = 4096  # pixels that are counted together, in a loop that vectorises


def _row(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The foreground is the values from `low` to `high`. `index` is replaced by one of its pixels, if it has any."""
    return record(mask=np.int64, size=np.int64, draw=np.float64, index=np.int64, low=dtype, high=dtype)


def _stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


@helper
def _count(mask: Array, start: int, end: int, low: Any, high: Any) -> int:
    count = np.int32(0)
    for n in range(start, min(end, len(mask))):
        count = np.int32(count + ((mask[np.uint64(n)] >= low) & (mask[np.uint64(n)] <= high)))
    return int(count)


@functools.cache
def _picker(dtype: np.dtype[Any]) -> Kernel:
    kind = dtype.type

    @task(_row(dtype))
    def pick(row: Row, scratch: int) -> bool:
        mask, total = array_at(row.mask, row.size, kind), 0
        counts = array_at(scratch, -(-row.size // _BLOCK), np.int64)
        for block in range(len(counts)):
            counts[block] = _count(mask, block * _BLOCK, (block + 1) * _BLOCK, row.low, row.high)
            total += counts[block]
        if total:
            ahead, block = int(row.draw * total), 0
            while ahead >= counts[block]:
                ahead, block = ahead - counts[block], block + 1
            row.index = block * _BLOCK - 1
            while ahead >= 0:
                row.index += 1
                ahead -= row.low <= mask[row.index] <= row.high
        return True

    return pick


@dataclass(frozen=True)
class RandomMaskPixel(Operator):
    rules: ClassVar = {"foreground": Argument(), "threshold": Argument(), "value": Argument()}

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int64), 1)

    def known_shape(self, node: Node, index: int) -> tuple[int, ...]:
        return (node.inputs[0].spec.ndim,)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        _picker(_stored(node.inputs[0].spec.dtype)).load()

    def run_cpu(self, ctx: Context, masks: Ragged, foreground: Array, **test: Array) -> Ragged:
        dtype, sizes = _stored(masks.data.dtype), masks.sizes
        ctx.require(sizes > 0, lambda i: f"a mask of shape {masks.shapes[i]} has no pixel")
        rows = np.zeros(ctx.size, _row(dtype))
        rows["mask"], rows["draw"] = masks.addresses, ctx.uniform(1)[:, 0]
        rows["index"] = rows["draw"] * sizes
        if "value" in test:
            rows["low"] = rows["high"] = saturated(np, test["value"], dtype)
            possible = rows["low"] == test["value"]
        elif dtype.kind == "f":
            rows["low"], rows["high"] = np.nextafter(saturated(np, test["threshold"], dtype), np.inf), np.inf
            possible = True
        else:
            rows["low"], rows["high"] = saturated(np, np.floor(test["threshold"]) + 1, dtype), np.iinfo(dtype).max
            possible = rows["low"] > test["threshold"]
        rows["size"] = sizes * ((foreground != 0) & possible)
        ctx.run(Task(_picker(dtype), rows), scratch=8 * (int(sizes.max()) // _BLOCK + 1))
        strides = sizes[:, None] // masks.shapes.cumprod(axis=1)
        return Ragged.dense(rows["index"][:, None] // strides % masks.shapes)


@operator(name="segmentation.random_mask_pixel")
def random_mask_pixel(
    masks: DataNode,
    /,
    *,
    foreground: PerSample[int] = 0,
    threshold: PerSample[float] | None = None,
    value: PerSample[int] | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Draw a pixel evenly, and give its index along each axis, as int64.

    >>> fn.segmentation.random_mask_pixel(masks, foreground=1, threshold=0.5)

    Args:
        foreground: Unless 0, draw from the foreground only, if the mask has any.
        threshold: The foreground is what lies above it. By default 0.
        value: The foreground is what equals it, instead. For masks of integers.
    """
    require_nodes(masks)
    if value is not None and (threshold is not None or masks.spec.dtype.kind == "f"):
        raise ValueError("value takes the place of threshold, and is for masks of integers")
    test = {"threshold": 0 if threshold is None else threshold} if value is None else {"value": value}
    masks = as_float32(masks) if masks.spec.dtype == np.float16 else masks
    return emit(RandomMaskPixel(), masks, foreground=foreground, device=device, name=name, seed=seed, **test)
