"""Which decoder a GPU pipeline gives each JPEG to.

Ours and libjpeg give the same pixels, so speed may choose between them. nvJPEG's differ in the last bits, so whether
it gets a file never depends on timing.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import numpy as np

from pipeflow.custom import Context
from pipeflow.errors import DeviceError
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg import nvjpeg
from pipeflow_operators.codecs.jpeg.cuda import batch, trial
from pipeflow_operators.codecs.jpeg.header import BASELINE, OTHER, PROGRESSIVE

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

JpegBackend: TypeAlias = Literal["auto", "cuda", "nvjpeg", "libjpeg"]

LARGE_IMAGE = 1_000_000  # pixels
_SMALLEST_SIDE = 16  # in narrower images, nvJPEG and libjpeg upsample chroma differently


@dataclass(frozen=True)
class Routing:
    backend: JpegBackend
    hardware_share: float
    huffman_threshold: int
    fast_idct: bool  # then libjpeg's pixels are not the ones that our kernels give

    def __post_init__(self) -> None:
        if self.backend not in get_args(JpegBackend):
            raise ValueError(f'jpeg_backend must be "auto", "cuda", "nvjpeg" or "libjpeg", not {self.backend!r}')
        if not 0 <= self.hardware_share <= 1:
            raise ValueError(f"hw_decoder_load must be from 0 to 1, not {self.hardware_share}")
        if self.backend == "cuda" and self.fast_idct:
            raise ValueError('jpeg_backend="cuda" has only the exact transform, so it cannot be given use_fast_idct')

    def prepare(self, device: "Gpu") -> None:
        if self._has_cuda(device):
            batch.prepare(device)
        elif self.backend == "cuda":
            raise DeviceError(f'jpeg_backend="cuda" cannot be used on this card: {trial.trial_on(device).fault}')
        if self._uses_nvjpeg(device):
            nvjpeg.prepare(device)

    def large(self, headers: Array) -> Array:
        """The images whose Huffman stage is always worth running on the GPU."""
        pixels = headers["height"].astype(np.int64) * headers["width"]
        return np.asarray((pixels > self.huffman_threshold) & (headers["coding"] == BASELINE))

    def choose(self, ctx: Context, headers: Array) -> Array:
        """`[3, N]`: whether to try each image on nvJPEG's engines, with nvJPEG on the workers, and with our kernels."""
        device, coding, chosen = ctx.gpu.device, headers["coding"], np.zeros((3, ctx.size), bool)
        if self._uses_nvjpeg(device):
            if self._engines(device):
                chosen[0] = (coding == BASELINE) & (ctx.uniform(1)[:, 0] < self.hardware_share)
            # Otherwise nvJPEG's Huffman stage runs on the host, and costs more than all of our decoding there.
            chosen[1] = self.large(headers) & self._large_to_nvjpeg(device) | (self.backend == "nvjpeg")
            chosen &= (coding >= BASELINE) & (np.minimum(headers["height"], headers["width"]) >= _SMALLEST_SIDE)
        if self._has_cuda(device):
            chosen[2] = (
                (coding > OTHER) & (coding != PROGRESSIVE) if self._prefers_cuda(device) else self.large(headers)
            )
        return chosen

    def describe(self, device: "Gpu") -> list[str]:
        lines = []
        if self._uses_nvjpeg(device):
            name = f"nvJPEG {nvjpeg.version()}"
            if engines := self._engines(device):
                lines.append(f"{self.hardware_share:.0%} of baseline JPEGs: {name} on {engines} hardware engines")
            if self._large_to_nvjpeg(device):
                lines.append(f"{'JPEG' if self.backend == 'nvjpeg' else self._large_name}: {name} on the workers")
        elif self._wants_nvjpeg(device):
            lines.append(f"{nvjpeg.obstacle()}")
        if self.backend in ("auto", "cuda"):
            lines.append(self.describe_cuda(device))
        return [*lines, "whatever that leaves:"] if lines else []

    def describe_cuda(self, device: "Gpu") -> str:
        """Which files our kernels get, and why."""
        name = "pipeflow's CUDA decoder"
        if self.fast_idct:
            return f"{name} is not used: use_fast_idct is set"
        if (found := trial.trial_on(device)).fault:
            return f"{name} is not used: {found.fault}"
        if self.backend == "cuda":
            return f"baseline JPEG: {name}, as jpeg_backend asks"
        rates = f"{found.gpu_rate:,.0f} images/s, against {found.host_rate(device):,.0f} for {device.threads} threads"
        if self._prefers_cuda(device):
            return f"baseline JPEG: {name}, because its self-test ran at {rates}"
        return f"{self._large_name}: {name}, and no others, because its self-test ran at {rates}"

    @property
    def _large_name(self) -> str:
        return f"baseline JPEG over {self.huffman_threshold:,} pixels"

    def _has_cuda(self, device: "Gpu") -> bool:
        return self.backend in ("auto", "cuda") and not self.fast_idct and trial.trial_on(device).fault is None

    def _prefers_cuda(self, device: "Gpu") -> bool:
        found = trial.trial_on(device)
        return self.backend == "cuda" or found.gpu_rate > found.host_rate(device)

    def _large_to_nvjpeg(self, device: "Gpu") -> bool:
        return self.huffman_threshold != LARGE_IMAGE or not self._has_cuda(device)

    def _wants_nvjpeg(self, device: "Gpu") -> bool:
        return self.backend != "libjpeg" and bool(self.hardware_share or self._large_to_nvjpeg(device))

    def _uses_nvjpeg(self, device: "Gpu") -> bool:
        return self._wants_nvjpeg(device) and nvjpeg.obstacle() is None

    def _engines(self, device: "Gpu") -> int:
        return nvjpeg.hardware_engines(device) if self.hardware_share else 0
