"""Flips, blurs and solarisation that make their own draws, so that a recipe needs no stages for its coins."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import Context, DataNode, Frames, Geometry, Pointwise, Ragged, Table, Window
from pipeflow.types import Array
from pipeflow_operators.image.filters.linear import Blur


@dataclass(frozen=True)
class RandomFlip(Geometry):
    vertical: float  # the probabilities
    horizontal: float

    def plan(self, ctx: Context, sizes: Array) -> Window:
        return Window(sizes * 0, sizes, flipped=ctx.uniform(2) < (self.vertical, self.horizontal))


@dataclass(frozen=True)
class RandomSolarize(Pointwise):
    """For uint8."""

    probability: float
    threshold: float
    affine: ClassVar[bool] = False

    def plan(self, ctx: Context, channels: Array) -> Table:
        levels = np.arange(256)
        return Table(np.where((ctx.uniform(1) < self.probability) & (levels >= self.threshold), 255 - levels, levels))


@dataclass(frozen=True)
class RandomBlur(Blur):
    probability: float
    sigmas: tuple[float, float]
    window: tuple[int, int]  # the largest height and width

    def apply(self, ctx: Context, frames: Frames) -> Ragged:  # type: ignore[override]
        (coin, share), (low, high) = ctx.uniform(2)[frames.sample].T, self.sigmas
        sigma = np.repeat(low + share[:, None] * (high - low), 2, axis=1)
        # Taps beyond three sigmas weigh less than a level in all.
        window = np.minimum(2 * np.ceil(3 * sigma).astype(np.int64) + 1, self.window)
        return super().apply(ctx, frames, sigma, np.where(coin[:, None] < self.probability, window, 1))


def random_blur(images: DataNode, probability: float, sigmas: tuple[float, float], window: tuple[int, int]) -> DataNode:
    """A Gaussian blur of HWC images, with a sigma that is drawn uniformly."""
    return RandomBlur("HWC", None, False, probability, sigmas, window).emit(images)
