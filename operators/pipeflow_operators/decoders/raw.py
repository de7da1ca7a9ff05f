"""Bytes that already are pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Argument, Context, DataNode, DeviceName, Operator, PerSample, Ragged, Spec, emit, operator
from pipeflow.types import UINT8, Array, DataType, as_dtype

_SIDE = Argument(1, lambda values: (values >= 1) & (values < 2**31) & (values % 1 == 0), "a positive integer")


@dataclass(frozen=True)
class RawImage(Operator):
    dtype: np.dtype[Any]

    rules = dict.fromkeys(("height", "width", "channels"), _SIDE)
    phase = "decode"

    def infer(self, *inputs: Spec) -> Spec:
        if not inputs[0].is_bytes:
            raise ValueError(f"the input must be bytes, which is 1-d uint8, not {inputs[0].ndim}-d {inputs[0].dtype}")
        return Spec(self.dtype, 3, "HWC")

    def run_cpu(
        self, ctx: Context, data: Ragged, *, height: Array, width: Array, channels: Array | None = None
    ) -> Ragged:
        sizes, plane = data.sizes, height * width * self.dtype.itemsize
        depth = np.maximum(sizes // plane, 1) if channels is None else channels

        def complaint(i: int) -> str:
            sides = f"{height[i]:.0f}x{width[i]:.0f}" + ("" if channels is None else f"x{channels[i]:.0f}")
            return f"{sizes[i]} bytes do not make a {sides} image of {self.dtype}"

        ctx.require(plane * depth == sizes, complaint)
        shapes = np.stack([height, width, depth], axis=1).astype(np.int64)
        if self.dtype.itemsize == 1:
            return Ragged(data.data.view(self.dtype), shapes, data.offsets)
        return Ragged.packed(ctx.pack(data).data.view(self.dtype), shapes)  # packing aligns them


@operator(name="decoders.image_raw")
def image_raw(
    data: DataNode,
    /,
    *,
    height: PerSample[int],
    width: PerSample[int],
    channels: PerSample[int] | None = None,
    dtype: DataType = UINT8,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Take bytes, such as a TFRecord feature, as the pixels of an HWC image.

    >>> fn.decoders.image_raw(types.Constant(np.arange(24, dtype=np.uint8)), height=2, width=4)

    Args:
        height: The number of rows.
        width: The number of columns.
        channels: By default, as many as the bytes make.
        dtype: The type of the values, which are little-endian.
    """
    return emit(
        RawImage(as_dtype(dtype)), data, height=height, width=width, channels=channels, device=device, name=name
    )
