"""The image decoder: which library decodes which sample."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, Decoder, HostPixels, Node, Ragged, Spec, Window, address
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.codecs import pillow, png
from pipeflow_operators.codecs.jpeg import libjpeg
from pipeflow_operators.codecs.jpeg.header import OTHER
from pipeflow_operators.codecs.jpeg.routing import Routing
from pipeflow_operators.decoders import on_gpu
from pipeflow_operators.decoders.cache import ImageCache
from pipeflow_operators.decoders.peek import as_headers

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_CHROMA_MARGIN = 2  # pixels at a window's edge get other chroma than they would inside the whole image


@dataclass(frozen=True)
class DecodeImage(Decoder):
    output_type: DALIImageType
    dtype: np.dtype[Any]
    palette_indices: bool
    fast_idct: bool
    routing: Routing
    reduced_scale: bool
    cache: ImageCache | None

    @property
    def class_ids(self) -> tuple[int, ...]:
        return (0,) if self.palette_indices else ()

    def infer(self, *inputs: Spec) -> Spec:
        as_stored = self.palette_indices or self.output_type == types.ANY_DATA
        if self.dtype.kind == "b" or (self.dtype.itemsize == 8 and not as_stored):
            raise ValueError(f"images cannot be decoded to {self.dtype}")
        return Spec(self.dtype, 3, "HWC")

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        libjpeg.prepare()
        if self.cache:
            self.cache.prepare()
            HostPixels.prepare(self.dtype)
        if device and node.device == "gpu":
            HostPixels.prepare(self.dtype)
            if self._plain:
                self.routing.prepare(device)

    def describe(self, node: Node, device: "Gpu | None") -> str:
        uploads = node.device == "gpu"
        host = "on the CPU, then uploaded" if uploads else "on the CPU"
        if not self._plain:
            return f"decodes JPEGs with Pillow {host}, because of its output_type, dtype or palette_indices"
        lines = self.routing.describe(device) if device and uploads else []
        if self.reduced_scale:
            lines.append("JPEGs that this stage shrinks are decoded at a half, a quarter or an eighth of their size")
        if self.cache:
            lines.append(f"keeps decoded images: {self.cache.used >> 20:,} of {self.cache.budget >> 20:,} MB in use")
        others = "zlib without the GIL for plain 8-bit PNGs, else Pillow" if png.available() else "Pillow"
        return "\n".join([*lines, f"JPEG {host}: {libjpeg.description()}", f"other formats {host}: {others}"])

    def inspect(self, ctx: Context, encoded: Ragged, batch: Ragged) -> tuple[Array, Array]:
        headers = as_headers(ctx, batch)
        return self._shapes(headers), headers["orientation"]

    def largest_reduction(self, ctx: Context, encoded: Ragged, batch: Ragged) -> Array | None:
        return np.where(self._for_libjpeg(as_headers(ctx, batch)), 8, 1) if self.reduced_scale else None

    def decode_cpu(
        self, ctx: Context, region: Window, encoded: Ragged, batch: Ragged, reduction: Array | int = 1
    ) -> HostPixels:
        headers = _reduced(as_headers(ctx, batch), reduction)
        return self._on_host(ctx, region, encoded, headers, reduction, np.ones(ctx.size, bool))

    def decode_gpu(
        self, ctx: Context, region: Window, encoded: Ragged, batch: Ragged, reduction: Array | int = 1
    ) -> tuple[Ragged, Array]:
        headers = _reduced(as_headers(ctx, batch), reduction)
        # Without libjpeg, the host makes grey from RGB, where a JPEG library takes the luma.
        plain = self._plain and not (self.output_type == types.GRAY and libjpeg.obstacle())
        images = on_gpu.Images(
            *(encoded, headers, self._shapes(headers), self.output_type, self.dtype, plain),
            widened=lambda: _widened(region, headers, axes=(0, 1)),
            on_host=lambda window, wanted: self._on_host(ctx, window, encoded, headers, reduction, wanted),
        )
        return on_gpu.decode(ctx, self.routing, images, region)

    def _on_host(
        self, ctx: Context, region: Window, encoded: Ragged, headers: Array, reduction: Array | int, wanted: Array
    ) -> HostPixels:
        if self.cache is None:
            return self._decoded(ctx, region, encoded, headers, reduction, wanted)
        shapes, itemsize = self._shapes(headers), self.dtype.itemsize

        def fill(places: Array) -> None:
            whole = Window(shapes[:, :2] * 0, shapes[:, :2])
            pixels = self._decoded(ctx, whole, encoded, headers, reduction, places > 0)
            pixels.write(ctx, places, shapes * (places > 0)[:, None], self.dtype)

        kept = self.cache.addresses(ctx, encoded, np.asarray(reduction), shapes.prod(axis=1) * itemsize, fill)
        pixels, pitches = self._decoded(ctx, region, encoded, headers, reduction, kept == 0), shapes[:, 1:].prod(axis=1)
        corners = kept + (region.start[:, 0] * pitches + region.start[:, 1] * shapes[:, 2]) * itemsize
        return replace(
            pixels, addresses=np.where(kept, corners, pixels.addresses), pitches=np.where(kept, pitches, pixels.pitches)
        )

    def _decoded(
        self, ctx: Context, region: Window, encoded: Ragged, headers: Array, reduction: Array | int, wanted: Array
    ) -> HostPixels:
        shapes = self._shapes(headers)
        channels = shapes[:, 2]
        jpegs, pngs = wanted & self._for_libjpeg(headers), wanted & self._for_zlib(headers, channels)
        native, window = jpegs | pngs, _widened(region, headers, axes=(1,))
        pitches = np.where(jpegs, window.size[:, 1], region.size[:, 1]) * channels
        addresses = libjpeg.PIXELS_OFFSET + (region.start[:, 1] - window.start[:, 1]) * channels * jpegs

        others = (wanted & ~native).nonzero()[0].tolist()
        decoded = ctx.map(lambda index: self._with_pillow(encoded[index], shapes[index], region, index), others)
        ctx.stop_at_failures()
        addresses[others] = [address(decoded[index]) for index in others]
        work = []
        if jpegs.any():
            files, speed = (encoded.addresses, encoded.shapes[:, 0] * jpegs), libjpeg.fast_huffman()
            options: Any = {"reduction": reduction, "fast_idct": self.fast_idct, "fast": speed}
            work.append(libjpeg.decoding(files, headers, window, channels, self.output_type, **options))
        if pngs.any():
            files = encoded.addresses, encoded.shapes[:, 0] * pngs
            options = {
                "bgr": self.output_type == types.BGR and not self.palette_indices,
                "indices": self.palette_indices,
            }
            work.append(png.decoding(files, headers, region, channels, libjpeg.PIXELS_OFFSET, **options))
        tasks, scratch = tuple(task for task, _ in work), max((size for _, size in work), default=0)
        return HostPixels(addresses, native, pitches, tasks, scratch, decoded)

    @property
    def _plain(self) -> bool:
        """Whether a JPEG library gives this output directly."""
        return self.dtype == np.uint8 and self.output_type != types.YCbCr and not self.palette_indices

    def _for_libjpeg(self, headers: Array) -> Array:
        return np.asarray((headers["coding"] > OTHER) & (self._plain and libjpeg.obstacle() is None))

    def _for_zlib(self, headers: Array, channels: Array) -> Array:
        """The PNGs whose stored channels need only be picked."""
        coding, grey = headers["coding"], headers["channels"] == 1
        pickable = grey | (coding == png.PALETTE) if self.palette_indices else grey | (channels > 1)
        usable = self.dtype == np.uint8 and self.output_type != types.YCbCr and png.available()
        return np.asarray((coding < OTHER) & pickable & usable)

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


def _reduced(headers: Array, reduction: Array | int) -> Array:
    if isinstance(reduction, int):
        return headers
    headers = headers.copy()
    for name in ("height", "width", "block_height", "block_width"):
        headers[name] = -(-headers[name] // reduction)
    return headers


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
