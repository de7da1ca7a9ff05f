"""SpecAugment (Park and others, 2019)."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    GridKernel,
    GridOperator,
    Node,
    PerSample,
    Ragged,
    Row,
    Spec,
    between,
    emit,
    grid_kernel,
    operator,
    record,
    starts,
)
from pipeflow.types import Array
from pipeflow_operators.audio.common import FLOAT, converted, table

_MAX_MASKS = 64  # each has two draws of its own, so that a sample's masks depend on no other sample's count
# `y` and `x` are where the axes' flags start. Frame `moved` of the output is frame `anchor` of the input.
_ROW = record(
    **dict.fromkeys(("source", "target", "y", "x"), np.int64),
    **dict.fromkeys(("fill", "anchor", "moved", "slope_before", "slope_after"), np.float32),
    height=np.int32,
    width=np.int32,
)


@functools.cache
def _kernel(warped_axis: int | None) -> GridKernel:
    warped, along_y = warped_axis is not None, warped_axis == 0

    @grid_kernel(_ROW, FLOAT, np.uint8, FLOAT)
    def augment(row: Row, y: int, x: int, source: Array, masked: Array, target: Array) -> None:
        at = y * row.width + x
        if warped:
            time, last, stride = (y, row.height - 1, np.int64(row.width)) if along_y else (x, row.width - 1, 1)
            distance = np.float32(time) - row.moved
            position = row.anchor + distance * (row.slope_before if distance < 0 else row.slope_after)
            frame = min(max(int(position), 0), last)
            before = source[np.uint64(row.source + at + (frame - time) * stride)]
            after = source[np.uint64(row.source + at + (min(frame + 1, last) - time) * stride)]
            value = before + (after - before) * (position - np.float32(frame))
        else:
            value = source[np.uint64(row.source + at)]
        hidden = masked[np.uint64(row.y + y)] | masked[np.uint64(row.x + x)]
        target[np.uint64(row.target + at)] = row.fill if hidden else value

    return augment


@dataclass(frozen=True)
class SpecAugment(GridOperator):
    time_axis: int
    warps: bool

    rules: ClassVar[Mapping[str, Argument]] = {
        **dict.fromkeys(("freq_masks", "time_masks"), between(0, _MAX_MASKS)),
        **dict.fromkeys(("freq_width", "time_width", "time_warp"), between(0, np.inf)),
        "time_fraction": between(0, 1),
        "fill_value": Argument(),
    }

    def infer(self, *inputs: Spec) -> Spec:
        if inputs[0].ndim != 2 or inputs[0].layout not in ("", "ft", "tf"):
            raise ValueError(f'the input must be a spectrogram of layout "ft" or "tf", not {inputs[0]}')
        return inputs[0]

    def kernels(self, node: Node) -> Iterable[GridKernel]:
        return [_kernel(self.time_axis if self.warps else None)]

    def compute(self, ctx: Context, batch: Ragged, **given: Array) -> Ragged:
        frames, bands = batch.shapes[:, self.time_axis], batch.shapes[:, 1 - self.time_axis]
        draws = ctx.uniform(2 + 4 * _MAX_MASKS)
        in_time, in_frequency = np.split(draws[:, 2:], 2, axis=1)
        longest = np.minimum(given["time_width"], given["time_fraction"] * frames)
        masked_frames = _masks(frames, given["time_masks"], longest, in_time)
        masked = np.concatenate([masked_frames, _masks(bands, given["freq_masks"], given["freq_width"], in_frequency)])
        flags = starts(frames), len(masked_frames) + starts(bands)
        output = ctx.allocate(batch.shapes, FLOAT)
        rows = table(_ROW, ctx.size, source=batch.offsets, target=output.offsets, fill=given["fill_value"])
        rows["y"], rows["x"] = flags[::-1] if self.time_axis else flags
        rows["height"], rows["width"] = batch.shapes.T
        # Both points stay off the first and the last frame, which do not move.
        room = frames - 2 - 2 * np.floor(given["time_warp"])
        reach = np.where(room > 0, np.floor(given["time_warp"]), 0)
        anchor = 1 + reach + np.floor(draws[:, 0] * room.clip(0))
        moved = anchor - reach + np.floor(draws[:, 1] * (2 * reach + 1))
        rows["anchor"], rows["moved"], rows["slope_before"] = anchor, moved, anchor / moved
        rows["slope_after"] = (frames - 1 - anchor).clip(1) / (frames - 1 - moved).clip(1)
        (kernel,) = self.kernels(ctx.node)
        kernel.run(ctx, rows, batch.data, masked, output.data)
        return output


def _masks(sizes: Array, counts: Array, widest: Array, draws: Array) -> Array:
    """A flag for each place on one axis of each sample, end to end."""
    sample, mask = np.nonzero(np.arange(1, _MAX_MASKS + 1) <= counts[:, None])
    widths = (draws[sample, 2 * mask] * (np.floor(np.minimum(widest, sizes)) + 1)[sample]).astype(np.int64)
    begins = starts(sizes)[sample] + (draws[sample, 2 * mask + 1] * (sizes[sample] - widths + 1)).astype(np.int64)
    flags = np.zeros(sizes.sum(), np.uint8)
    flags[np.repeat(begins - starts(widths), widths) + np.arange(widths.sum())] = 1
    return flags


@operator(gpu=True)
def spec_augment(
    spectrogram: DataNode,
    /,
    *,
    freq_masks: PerSample[int] = 2,
    freq_width: PerSample[int] = 27,
    time_masks: PerSample[int] = 2,
    time_width: PerSample[int] = 100,
    time_fraction: PerSample[float] = 1.0,
    time_warp: PerSample[int] = 0,
    fill_value: PerSample[float] = 0.0,
    seed: int | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """SpecAugment: warp time, then hide random runs of bands and of frames. Without a layout, "ft" is assumed.

    >>> fn.spec_augment(fn.spectrogram(audio, window_length=64), freq_width=8, time_fraction=0.3, time_warp=1)

    Args:
        freq_masks: How many runs of bands to hide, up to 64. Runs may overlap.
        freq_width: Each has from 0 to this many bands.
        time_masks: How many runs of frames to hide, up to 64.
        time_width: Each has from 0 to this many frames.
        time_fraction: Nor is any longer than this share of the sample's frames.
        time_warp: Move a random frame by up to this many frames, and stretch both sides linearly to follow it.
            A sample of fewer than `2 * time_warp + 3` frames is not warped.
        fill_value: What hidden values become. 0 suits normalised features, but is the loudest level in decibels.
    """
    spectrogram = converted(spectrogram)
    primitive = SpecAugment(int(spectrogram.spec.layout != "tf"), isinstance(time_warp, DataNode) or bool(time_warp))
    return emit(
        primitive,
        spectrogram,
        freq_masks=freq_masks,
        freq_width=freq_width,
        time_masks=time_masks,
        time_width=time_width,
        time_fraction=time_fraction,
        time_warp=time_warp,
        fill_value=fill_value,
        seed=seed,
        device=device,
        name=name,
    )
