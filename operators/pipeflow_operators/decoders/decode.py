"""The image decoder: which library decodes which sample."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow import types
from pipeflow.families.image import Decoder, HostPixels, Window
from pipeflow.graph.node import Node, Spec
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged, address
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.decoders import libjpeg, nvjpeg, pillow
from pipeflow_operators.decoders.jpeg_header import OTHER
from pipeflow_operators.decoders.peek import as_headers
from pipeflow_operators.decoders.routing import Routing

if TYPE_CHECKING:
    from pipeflow.cuda.device import Device

_CHROMA_MARGIN = 2  # pixels at a window's edge get other chroma than they would inside the whole image


@dataclass(frozen=True)
class DecodeImage(Decoder):
    output_type: DALIImageType
    dtype: np.dtype[Any]
    palette_indices: bool
    fast_idct: bool
    routing: Routing

    def infer(self, *inputs: Spec) -> Spec:
        if self.dtype.kind == "b" or (self.dtype.itemsize == 8 and not self.palette_indices):
            raise ValueError(f"images cannot be decoded to {self.dtype}")
        return Spec(self.dtype, 3, "HWC")

    def prepare(self, node: Node, device: "Device | None") -> None:
        libjpeg.fast_huffman()
        if device and node.device == "gpu":
            HostPixels.prepare(self.dtype)
            if self._plain and self.routing.uses_nvjpeg:
                nvjpeg.prepare(device)

    def describe(self, node: Node, device: "Device | None") -> str:
        on_gpu = node.device == "gpu"
        host = "on the CPU, then uploaded" if on_gpu else "on the CPU"
        if not self._plain:
            return f"decodes with Pillow {host}, because of its output_type, dtype or palette_indices"
        lines = self.routing.describe(device) if device and on_gpu else []
        return "\n".join([*lines, f"JPEG {host}: {libjpeg.description()}", f"other formats {host}: Pillow"])

    def inspect(self, ctx: Context, encoded: Ragged, batch: Ragged) -> tuple[Array, Array]:
        headers = as_headers(ctx, batch)
        return self._shapes(headers), headers["orientation"]

    def decode_cpu(self, ctx: Context, region: Window, encoded: Ragged, batch: Ragged) -> HostPixels:
        return self._on_host(ctx, region, encoded, as_headers(ctx, batch), np.ones(ctx.size, bool))

    def decode_gpu(self, ctx: Context, region: Window, encoded: Ragged, batch: Ragged) -> tuple[Ragged, Array]:
        """Each decoder in turn takes what it can of what is left."""
        headers = as_headers(ctx, batch)
        on_hardware, on_workers = self.routing.choose(ctx, headers) & self._plain
        window, shapes = _widened(region, headers, axes=(0, 1)), self._shapes(headers)
        on_hardware &= shapes[:, 2] == pillow.output_channels(self.output_type, 3)  # they take one format a batch
        # The engines can get chroma wrong inside a window of a subsampled image, but not in the whole of it.
        whole = on_hardware & (headers["block_width"] > 8)
        window.start[whole], window.size[whole] = 0, shapes[whole, :2]
        shapes[:, :2] = window.size
        # In a block that the consumer has just dropped, decoding would have to wait for its training step.
        memory = ctx.gpu.allocate(int(shapes.prod(axis=1).sum()) * self.dtype.itemsize, unshared=True)
        output, left = Ragged.packed(memory.view(self.dtype), shapes), np.ones(ctx.size, bool)
        if (on_hardware | on_workers).any():
            ctx.gpu.hold(encoded.data)
            jobs = nvjpeg.describe_jobs(encoded, headers, window, output, self.output_type, self.routing.large(headers))
            for decode, eligible in ((nvjpeg.decode_on_hardware, on_hardware), (nvjpeg.decode_on_workers, on_workers)):
                if (chosen := eligible & left).any():
                    left[chosen] = ~decode(ctx, jobs[chosen])
        if left.any():
            self._on_host(ctx, window, encoded, headers, left).upload(ctx, output, left)
        return output, region.start - window.start

    def _on_host(self, ctx: Context, region: Window, encoded: Ragged, headers: Array, wanted: Array) -> HostPixels:
        shapes = self._shapes(headers)
        channels = shapes[:, 2]
        native = wanted & (headers["coding"] != OTHER) & (self._plain and libjpeg.obstacle() is None)
        window = _widened(region, headers, axes=(1,))
        pitches = np.where(native, window.size[:, 1], region.size[:, 1]) * channels
        addresses = libjpeg.PIXELS_OFFSET + (region.start[:, 1] - window.start[:, 1]) * channels

        others = (wanted & ~native).nonzero()[0].tolist()
        decoded = ctx.map(lambda index: self._with_pillow(encoded[index], shapes[index], region, index), others)
        ctx.stop_at_failures()
        addresses[others] = [address(decoded[index]) for index in others]
        if not native.any():
            return HostPixels(addresses, native, pitches, (), 0, decoded)
        files = encoded.addresses, encoded.shapes[:, 0] * native
        fast = libjpeg.fast_huffman()
        task, scratch = libjpeg.decoding(
            files, headers, window, channels, self.output_type, fast_idct=self.fast_idct, fast=fast
        )
        return HostPixels(addresses, native, pitches, (task,), scratch, decoded)

    @property
    def _plain(self) -> bool:
        """Whether a JPEG library gives this output directly."""
        return self.dtype == np.uint8 and self.output_type != types.YCbCr and not self.palette_indices

    def _shapes(self, headers: Array) -> Array:
        shapes = np.empty((len(headers), 3), np.int64)
        shapes[:, 0], shapes[:, 1] = headers["height"], headers["width"]
        shapes[:, 2] = 1 if self.palette_indices else pillow.output_channels(self.output_type, headers["channels"])
        return shapes

    def _with_pillow(self, encoded: Array, shape: Array, region: Window, index: int) -> Array:
        pixels = pillow.decode(encoded, self.output_type, self.dtype, self.palette_indices)
        if pixels.shape != tuple(shape) or pixels.dtype != self.dtype:
            raise ValueError(f"the header promises the shape {tuple(shape.tolist())}, but the image has {pixels.shape}")
        (top, left), (height, width) = region.start[index], region.size[index]
        return np.ascontiguousarray(pixels[top : top + height, left : left + width])


def _widened(region: Window, headers: Array, axes: tuple[int, ...]) -> Window:
    """What to decode so that the region equals the same part of the whole image: some margin, from a block's start."""
    start, size = region.start.copy(), region.size.copy()
    for axis in axes:
        extent, block = (headers[name] for name in (("height", "block_height"), ("width", "block_width"))[axis])
        # Windows of only a few pixels would make libjpeg choose another upsampling method.
        end = np.minimum(np.maximum(start[:, axis] + size[:, axis] + _CHROMA_MARGIN, 8), extent)
        start[:, axis] = np.maximum(np.minimum(start[:, axis] - _CHROMA_MARGIN, end - 8), 0) // block * block
        size[:, axis] = end - start[:, axis]
    return Window(start, size)
