"""What an encoded image's header says."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, DataNode, DeviceName, Node, Operator, Ragged, Spec, emit, operator, saturated
from pipeflow.custom.kernels import Task
from pipeflow.types import Array, DALIImageType, DataType, as_dtype
from pipeflow_operators.codecs import pillow
from pipeflow_operators.codecs.jpeg.header import FILE, HEADER, OTHER, read_header

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

# Encoders write about ten. Each is a pass over the whole image, and can take as little as ten bytes of the file.
_MOST_SCANS = 500


@dataclass(frozen=True)
class ReadHeaders(Operator):
    """A stage of its own, because all later shapes depend on it. `as_headers` reads its output."""

    adjust_orientation: bool
    max_pixels: int | None
    phase = "decode"

    def infer(self, *inputs: Spec) -> Spec:
        if not inputs[0].is_bytes:
            raise ValueError(f"the input must be an encoded file (uint8 1-d), not {inputs[0]}")
        return Spec(np.dtype(np.int32), 1)

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        read_header.load()
        # A reader that knows what size its photos should have needs to know which way up they are seen.
        getattr(node.inputs[0].node.operator, "decoded_upright", set[bool]()).add(self.adjust_orientation)

    def describe(self, node: Node, device: "Gpu | None") -> str:
        return "reads the headers"

    def run_cpu(self, ctx: Context, encoded: Ragged) -> Ragged:
        files = np.empty(ctx.size, FILE)
        files["data"], files["size"] = encoded.addresses, encoded.shapes[:, 0]
        ctx.run(Task(read_header, files), light=True)
        headers, scans = files["header"].copy(), files["scans"]
        ctx.require(scans <= _MOST_SCANS, lambda i: f"the JPEG file has {scans[i]:,} scans; the limit is {_MOST_SCANS}")

        def inspect(index: int) -> None:
            if headers["coding"][index] == OTHER:
                headers[index] = (*pillow.inspect(encoded[index], self.max_pixels), OTHER, 1, 1)
            pillow.check_size(int(headers["height"][index]), int(headers["width"][index]), self.max_pixels)

        too_large = headers["height"].astype(np.int64) * headers["width"] > (self.max_pixels or np.inf)
        ctx.map(inspect, (too_large | (headers["coding"] == OTHER)).nonzero()[0].tolist())
        if not self.adjust_orientation:
            headers["orientation"] = 1
        return Ragged.dense(headers.view(np.int32).reshape(ctx.size, -1))


def as_headers(ctx: Context, batch: Ragged) -> Array:
    return np.asarray(ctx.pack(batch).data.view(HEADER))


@dataclass(frozen=True)
class UprightShape(Operator):
    image_type: DALIImageType
    dtype: np.dtype[Any]

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.dtype, 1)

    def known_shape(self, node: Node, index: int) -> tuple[int, ...]:
        return (3,)

    def run_cpu(self, ctx: Context, batch: Ragged) -> Ragged:
        headers = as_headers(ctx, batch)
        shapes = np.empty((ctx.size, 3), np.int64)
        stored = headers["height"], headers["width"]
        shapes[:, 0], shapes[:, 1] = np.where(headers["orientation"] >= 5, stored[::-1], stored)
        shapes[:, 2] = pillow.output_channels(self.image_type, headers["channels"])
        return Ragged.dense(saturated(np, shapes, self.dtype))


@operator
def peek_image_shape(
    encoded: DataNode,
    /,
    *,
    adjust_orientation: bool = True,
    image_type: DALIImageType = types.RGB,
    dtype: DataType = types.INT64,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Give the (height, width, channels) that decoding would give, from the header alone.

    >>> fn.peek_image_shape(encoded)

    Args:
        adjust_orientation: Apply the EXIF orientation.
        image_type: The decoder's `output_type`, which decides the channels.
        dtype: The output's type.
    """
    headers = emit(ReadHeaders(adjust_orientation, None), encoded)
    return emit(UprightShape(DALIImageType(image_type), as_dtype(dtype)), headers, device=device, name=name)
