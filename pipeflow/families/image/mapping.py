"""Any chain of windows around one resampling, as a single map from output pixels to source pixels."""

from typing import NamedTuple

import numpy as np

from pipeflow.core.dtypes import Array
from pipeflow.families.image.base import Resampling, Window
from pipeflow.families.image.filters import HALF, ONE, SUPPORT, Filter


class Mapping(NamedTuple):
    """Pixel j of an axis is centred at `origin + j * step` in the source. Every array is `[N, 2]`, for y and x.

    Those two and `radius` are fixed-point numbers. So crops and flips fold in exactly, and nearest-neighbour
    sampling picks the same pixel fused or not, on the CPU or the GPU.
    """

    origin: Array
    step: Array
    radius: Array  # of the filter
    filter: Array
    low: Array  # the source pixels that may be read; the ones at the edge are repeated beyond it
    high: Array
    size: Array  # the part of the output that comes from the source
    inset: Array  # where that part starts; around it is padding
    canvas: Array  # the whole output

    @classmethod
    def identity(cls, sizes: Array) -> "Mapping":
        zero = sizes * 0
        return cls(zero + HALF, zero + ONE, zero + HALF, zero + Filter.NEAREST, zero, sizes, sizes, zero, sizes)

    def then(self, change: Window | Resampling) -> "Mapping":
        if isinstance(change, Resampling):
            return self._resampled(change)
        cropped = self._cropped(change.start, change.size)
        return cropped if change.flipped is None else cropped._flipped(change.flipped)

    def source_region(self) -> Window:
        """The source pixels that the output depends on."""
        last = self.origin + (self.size - 1) * self.step
        start = (np.minimum(self.origin, last) - self.radius + HALF) >> 32
        end = ((np.maximum(self.origin, last) - self.radius + HALF) >> 32) + self.taps
        start = np.maximum(np.minimum(start, self.high - 1), self.low)
        return Window(start, np.minimum(np.maximum(end, start + 1), self.high) - start)

    @property
    def taps(self) -> Array:
        return np.asarray((2 * self.radius + ONE - 1) >> 32)

    def mirrored_source(self, where: Array, extent: Array) -> "Mapping":
        """The same output, read from a source that is stored mirrored."""
        return self._replace(
            origin=np.where(where, extent * ONE - 1 - self.origin, self.origin),  # the 1 keeps ties on their pixel
            step=np.where(where, -self.step, self.step),
            low=np.where(where, extent - self.high, self.low),
            high=np.where(where, extent - self.low, self.high),
        )

    def reduced_source(self, factor: Array) -> "Mapping":
        """Nearly the same output, read from a source that is `[N]` times smaller."""
        factor = factor[:, None]
        return self._replace(
            origin=self.origin // factor,
            step=self.step // factor,
            radius=np.maximum(self.radius // factor, (SUPPORT[self.filter] * ONE).astype(np.int64)),
            low=self.low // factor,
            high=-(-self.high // factor),
        )

    def transposed(self, where: Array) -> "Mapping":
        return Mapping(*(np.where(where[:, None], array[:, ::-1], array) for array in self))

    def _cropped(self, start: Array, size: Array) -> "Mapping":
        first = np.minimum(np.maximum(start - self.inset, 0), self.size)
        end = np.minimum(np.maximum(start + size - self.inset, first), self.size)
        inset = np.minimum(np.maximum(self.inset - start, 0), size)
        return self._replace(origin=self.origin + first * self.step, size=end - first, inset=inset, canvas=size)

    def _flipped(self, where: Array) -> "Mapping":
        return self._replace(
            origin=self.origin + where * (self.size - 1) * self.step,
            step=np.where(where, -self.step, self.step),
            inset=np.where(where, self.canvas - self.inset - self.size, self.inset),
        )

    def _resampled(self, change: Resampling) -> "Mapping":
        """Only whole pixels have been moved so far, so `step` is one pixel, forwards or backwards."""
        scale = (change.end - change.start) / change.size
        # Rounding up lands exact ties, which are common, on the pixel that exact arithmetic would pick.
        step = np.ceil(scale * ONE).astype(np.int64)
        origin = np.ceil((change.start + scale / 2) * ONE).astype(np.int64)
        filters = self.filter * 0 + change.filter
        widening = np.where(change.antialias & (filters != Filter.NEAREST), np.maximum(abs(scale), 1), 1)
        backwards = self.step < 0
        edge = (self.origin >> 32) + backwards
        low = np.where(backwards, edge - self.size, edge)
        return Mapping(
            origin=np.where(backwards, edge * ONE - 1 - origin, edge * ONE + origin),
            step=np.where(backwards, -step, step),
            radius=(SUPPORT[filters] * widening * ONE).astype(np.int64),
            filter=filters,
            low=low,
            high=low + self.size,
            size=change.size,
            inset=self.inset,
            canvas=change.size,
        )
