"""Pillow's and torchvision's colour adjustments. Each sample has its own list of them, and one stage runs them all."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pipeflow.custom import (
    Context,
    Frames,
    GridKernel,
    PixelOperator,
    Ragged,
    Row,
    Spec,
    frame_row,
    grid_kernel,
    helper,
    record,
)
from pipeflow.custom.kernels import divided
from pipeflow.types import Array
from pipeflow_operators.image.checks import white

f32, i32, u64 = np.float32, np.int32, np.uint64


class Edit(IntEnum):
    """What is done, with one amount."""

    NONE = 0
    BRIGHTNESS = 1  # the factor for distances from black,
    CONTRAST = 2  # from the image's mean grey,
    SATURATION = 3  # and from the pixel's own grey
    HUE = 4  # turns, from -0.5 to 0.5
    PILLOW_HUE = 5  # the same by way of 8-bit HSV, which changes the colours even if the turn is 0
    SOLARIZE = 6  # the value from which on to invert
    LIFT = 7  # what to add to the darker half of the levels
    POSTERIZE = 8  # the distance between the levels that remain


_NONE, _BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _PILLOW_HUE, _SOLARIZE, _LIFT, _POSTERIZE = map(int, Edit)
_STEP = record(kind=i32, amount=f32)
# A frame takes `count` steps from `first` on. `sums` is where the GPU adds up its lines.
_FRAME = frame_row(first=np.int64, count=np.int64, sums=np.int64)


@helper
def _truncated(value: Any) -> Any:
    return f32(i32(value))  # the GPU has no np.trunc


@helper
def _share(sixths: Any, offset: int) -> Any:
    """How much of the chroma a channel lacks, at a hue in sixths of a turn."""
    place = sixths + f32(offset)
    place = place - f32(6) if place >= f32(6) else place
    return max(f32(0), min(f32(1), min(place, f32(4) - place)))


@helper
def _turned(pixel: Any, turn: Any, coarse: bool) -> Any:
    red, green, blue = pixel
    top = max(red, max(green, blue))
    chroma = top - min(red, min(green, blue))
    by_green = blue - red + f32(2) * chroma if green == top else red - green + f32(4) * chroma
    along = green - blue if red == top else by_green
    along += f32(6) * chroma if along < f32(0) else f32(0)
    hue = divided(along * f32(42.5), max(chroma, f32(1e-12)))  # in 255ths of a turn
    if coarse:
        hue, period = _truncated(hue) + _truncated(turn * f32(255)), f32(256)
        chroma = _truncated(divided(chroma * f32(255), max(top, f32(1)))) * top * f32(1 / 255)
    else:
        hue, period = hue + turn * f32(255), f32(255)
    hue += period if hue < f32(0) else -period if hue >= period else f32(0)
    sixths = hue * f32(6 / 255)
    return top - chroma * _share(sixths, 5), top - chroma * _share(sixths, 3), top - chroma * _share(sixths, 1)


class _Kernels(NamedTuple):
    edit: GridKernel
    sum_lines: GridKernel
    sum_frame: GridKernel


@functools.cache
def _kernels(dtype: np.dtype[Any]) -> _Kernels:
    whole, full = dtype.kind == "u", f32(white(dtype))
    half, unit = f32(0.5 * whole), f32(1 if whole else 2**16)  # sums are integers, so that their order is free

    @helper
    def settled(value: Any) -> Any:
        """Pillow and torchvision round a blend down."""
        value = min(full, max(f32(0), value))
        return i32(value) if whole else value

    @helper
    def grey(pixel: Any) -> Any:
        luma = f32(0.299) * pixel[0] + f32(0.587) * pixel[1] + f32(0.114) * pixel[2]
        return _truncated(luma + half) if whole else luma

    @helper
    def read(values: Array, at: int) -> Any:
        return f32(values[u64(at)]), f32(values[u64(at + 1)]), f32(values[u64(at + 2)])

    @helper
    def write(values: Array, at: int, red: Any, green: Any, blue: Any) -> None:
        values[u64(at)], values[u64(at + 1)], values[u64(at + 2)] = settled(red), settled(green), settled(blue)

    @helper
    def saturate(values: Array, at: int, factor: Any) -> None:
        red, green, blue = pixel = read(values, at)
        own = grey(pixel)
        write(values, at, own + factor * (red - own), own + factor * (green - own), own + factor * (blue - own))

    @helper
    def turn(values: Array, at: int, amount: Any, coarse: bool) -> None:
        red, green, blue = _turned(read(values, at), amount, coarse)
        write(values, at, red + half, green + half, blue + half)

    @helper
    def scale(values: Array, at: int, factor: Any, pivot: Any) -> None:
        values[u64(at)] = settled(pivot + factor * (f32(values[u64(at)]) - pivot))

    @helper
    def bend(values: Array, at: int, kind: int, amount: Any) -> None:
        value = f32(values[u64(at)])
        if kind == _SOLARIZE:
            value = value if value < amount else full - value
        elif kind == _LIFT:
            value = min(full, value + amount) if value < f32(128) else value
        else:
            value = _truncated(divided(value, amount)) * amount
        values[u64(at)] = i32(value) if whole else value

    @helper
    def total_grey(values: Array, pixels: int, channels: int) -> Any:
        total = np.int64(0)
        if channels == 3:
            for x in range(pixels):
                total += i32(grey(read(values, 3 * x)) * unit)
        else:
            for x in range(pixels):
                total += i32(f32(values[u64(x)]) * unit)
        return total

    @helper
    def mean_grey(row: Row, total: int) -> Any:
        area = row.size_y * row.size_x
        return f32((2 * total + area) // (2 * area)) * (f32(1) / unit)

    @grid_kernel(_FRAME, dtype, np.int64, block=(1, 32))
    def sum_lines(row: Row, _y: int, line: int, target: Array, sums: Array) -> None:
        start = row.target + line * row.size_x * row.step
        sums[u64(row.sums + line)] = total_grey(target[start:], row.size_x, row.step)

    @grid_kernel(_FRAME, np.int64, block=(1, 32))
    def sum_frame(row: Row, _y: int, _x: int, sums: Array) -> None:
        for line in range(1, row.size_y):
            sums[u64(row.sums)] += sums[u64(row.sums + line)]

    @grid_kernel(_FRAME, _STEP, np.int64, dtype, dtype)
    def edit(row: Row, y: int, x: int, steps: Array, sums: Array, source: Array, target: Array) -> None:
        """One step on one pixel."""
        at, step = (y * row.size_x + x) * row.step, steps[u64(row.first)]
        for c in range(row.step):
            target[u64(row.target + at + c)] = source[u64(row.source + at + c)]
            if _BRIGHTNESS <= step.kind <= _CONTRAST:
                pivot = mean_grey(row, sums[u64(row.sums)]) if step.kind == _CONTRAST else f32(0)
                scale(target, row.target + at + c, step.amount, pivot)
            elif step.kind >= _SOLARIZE:
                bend(target, row.target + at + c, step.kind, step.amount)
        if step.kind == _SATURATION and row.step == 3:
            saturate(target, row.target + at, step.amount)
        elif _HUE <= step.kind <= _PILLOW_HUE and row.step == 3:
            turn(target, row.target + at, step.amount, step.kind == _PILLOW_HUE)

    def edit_frame(row: Row, steps: Array, sums: Array, source: Array, target: Array) -> None:
        """All steps on a frame, which stays in the cache. Each has a loop of its own, which vectorises."""
        pixels, given, values = row.size_y * row.size_x, source[row.source :], target[row.target :]
        for x in range(pixels * row.step):
            values[u64(x)] = given[u64(x)]
        for n in range(row.first, row.first + row.count):
            kind, amount = steps[n].kind, steps[n].amount
            if _BRIGHTNESS <= kind <= _CONTRAST:
                pivot = mean_grey(row, total_grey(values, pixels, row.step)) if kind == _CONTRAST else f32(0)
                for x in range(pixels * row.step):
                    scale(values, x, amount, pivot)
            elif kind >= _SOLARIZE:
                for x in range(pixels * row.step):
                    bend(values, x, kind, amount)
            elif kind == _SATURATION and row.step == 3:
                for x in range(pixels):
                    saturate(values, 3 * x, amount)
            elif kind != _NONE and row.step == 3:
                for x in range(pixels):
                    turn(values, 3 * x, amount, kind == _PILLOW_HUE)

    return _Kernels(edit.by_rows(edit_frame), sum_lines, sum_frame)


@dataclass(frozen=True)
class Editing(PixelOperator):
    """A member says which edits each sample takes. They keep the type, and clamp floats to the range from 0 to 1."""

    def edits(self, ctx: Context, frames: Frames, /, *unnamed: Any, **arguments: Any) -> tuple[Array, Array]:
        """The kinds and the amounts, each `[frames, steps]`."""
        raise NotImplementedError

    def layout(self, spec: Spec) -> str:
        if (layout := super().layout(spec)).endswith("CHW"):
            raise ValueError(f"the channels must come last, but the input is {spec}. Transpose it afterwards")
        return layout

    def check_type(self, dtype: np.dtype[Any]) -> None:
        if dtype not in (np.uint8, np.float32):
            raise ValueError(f"the input must be uint8, or float32 from 0 to 1, not {dtype}")

    def kernels_for(self, dtype: np.dtype[Any], device: str) -> Iterable[GridKernel]:
        return _kernels(dtype)[: 3 if device == "gpu" else 1]

    def apply(self, ctx: Context, frames: Frames, **arguments: Any) -> Ragged:
        channels = frames.step
        frames.require(ctx, (channels == 1) | (channels == 3), lambda i: f"expected 1 or 3 channels, not {channels[i]}")
        kinds, amounts = self.edits(ctx, frames, **arguments)
        steps, count = np.empty(kinds.size, _STEP), kinds.shape[1]
        steps["kind"], steps["amount"] = kinds.ravel(), amounts.ravel()
        output, kernels = ctx.allocate(frames.batch.shapes, frames.dtype), _kernels(frames.dtype)
        rows = frames.table(_FRAME, output, first=np.arange(len(frames)) * count, count=count)
        rows["width"] = rows["size_x"]
        if ctx.node.device == "cpu":
            kernels.edit.run(ctx, rows, steps, np.empty(0, np.int64), frames.batch.data, output.data)
            return output
        sums, source = ctx.allocate(rows["size_y"][:, None], np.int64), frames.batch.data
        rows["sums"] = sums.offsets
        for n, column in enumerate(kinds.T):  # a launch for each step, since a mean needs all of the step before
            lines = rows[column == Edit.CONTRAST]
            lines["target"], lines["height"], lines["width"] = lines["source"], 1, lines["size_y"]
            kernels.sum_lines.run(ctx, lines, source, sums.data)
            lines["width"] = 1
            kernels.sum_frame.run(ctx, lines, sums.data)
            kernels.edit.run(ctx, rows[(column != Edit.NONE) | (n == 0)], steps, sums.data, source, output.data)
            rows["first"], rows["source"], source = rows["first"] + 1, rows["target"], output.data
        return output
