"""Which JPEGs a GPU pipeline gives to nvJPEG. The decoders differ in the last bits, so timing never decides."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import numpy as np

from pipeflow.custom import Context
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg import nvjpeg
from pipeflow_operators.codecs.jpeg.header import BASELINE

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

JpegBackend: TypeAlias = Literal["auto", "nvjpeg", "libjpeg"]

_SMALLEST_SIDE = 16  # in narrower images, nvJPEG and libjpeg upsample chroma differently


@dataclass(frozen=True)
class Routing:
    backend: JpegBackend
    hardware_share: float
    huffman_threshold: int

    def __post_init__(self) -> None:
        if self.backend not in get_args(JpegBackend):
            raise ValueError(f'jpeg_backend must be "auto", "nvjpeg" or "libjpeg", not {self.backend!r}')
        if not 0 <= self.hardware_share <= 1:
            raise ValueError(f"hw_decoder_load must be from 0 to 1, not {self.hardware_share}")

    @property
    def uses_nvjpeg(self) -> bool:
        return self.backend != "libjpeg" and nvjpeg.obstacle() is None

    def large(self, headers: Array) -> Array:
        """The images whose Huffman stage nvJPEG runs on the GPU."""
        pixels = headers["height"].astype(np.int64) * headers["width"]
        return np.asarray((pixels > self.huffman_threshold) & (headers["coding"] == BASELINE))

    def choose(self, ctx: Context, headers: Array) -> Array:
        """`[2, N]`: whether to try each image on the hardware engines, and whether with nvJPEG on the workers."""
        chosen = np.zeros((2, ctx.size), bool)
        if self.uses_nvjpeg:
            if self._engines(ctx.gpu.device):
                chosen[0] = (headers["coding"] == BASELINE) & (ctx.uniform(1)[:, 0] < self.hardware_share)
            # Otherwise nvJPEG's Huffman stage runs on the host, and costs more than all of our decoding there.
            chosen[1] = self.large(headers) | (self.backend == "nvjpeg")
        smallest = np.minimum(headers["height"], headers["width"])
        return np.asarray(chosen & (headers["coding"] >= BASELINE) & (smallest >= _SMALLEST_SIDE))

    def describe(self, device: "Gpu") -> list[str]:
        if not self.uses_nvjpeg:
            return [] if self.backend == "libjpeg" else [f"{nvjpeg.obstacle()}"]
        name, engines = f"nvJPEG {nvjpeg.version()}", self._engines(device)
        which = "JPEG" if self.backend == "nvjpeg" else f"baseline JPEG over {self.huffman_threshold:,} pixels"
        hardware = [f"{self.hardware_share:.0%} of baseline JPEGs: {name} on {engines} hardware engines"]
        return [*(hardware if engines else []), f"{which}: {name} on the workers", "whatever that leaves:"]

    def _engines(self, device: "Gpu") -> int:
        return nvjpeg.hardware_engines(device) if self.hardware_share else 0
