"""Warps that look their displacements up."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Numbers,
    PerSample,
    Ragged,
    Row,
    Warp,
    Warping,
    emit,
    operator,
    pixel_map,
    require_nodes,
    starts,
)
from pipeflow.types import Array, DALIInterpType
from pipeflow_operators.image.geometry.class_ids import interpolation
from pipeflow_operators.image.warps.base import centre_offset, sampling
from pipeflow_operators.tensor.cast import cast

f32, u64 = np.float32, np.uint64


@pixel_map(by_row=np.int64, by_column=np.int64)
def _ripple(own: Row, row: int, column: int, fields: Any) -> Any:
    return f32(row) + fields[0][u64(own.by_column + column)], f32(column) + fields[0][u64(own.by_row + row)]


@dataclass(frozen=True)
class Water(Warp):
    map = _ripple
    rules: ClassVar[dict[str, Argument]] = dict.fromkeys(
        ("mask", "ampl_x", "ampl_y", "freq_x", "freq_y", "phase_x", "phase_y"), Argument()
    )

    def plan(self, ctx: Context, sizes: Array, mask: Array, **given: Array) -> Warping:
        waves = []
        for counts, axis, function in ((sizes[:, 0], "x", np.sin), (sizes[:, 1], "y", np.cos)):
            owners = np.repeat(np.arange(ctx.size), counts)
            ampl, freq, phase = (given[f"{name}_{axis}"][owners] for name in ("ampl", "freq", "phase"))
            shift = ampl * function(freq * (np.arange(len(owners)) - starts(counts)[owners]) + phase)
            waves.append((shift - 0.5) * (mask != 0)[owners])  # DALI counts the shift from a pixel's corner
        table = self.map.table(ctx.size, by_row=starts(sizes[:, 0]), by_column=len(waves[0]) + starts(sizes[:, 1]))
        return Warping(sizes, table, (np.concatenate(waves).astype(f32),))


@pixel_map(ys=np.int64, xs=np.int64, width=np.int64, offset=f32)
def _look_up(own: Row, row: int, column: int, fields: Any) -> Any:
    at = row * own.width + column
    return fields[0][u64(own.ys + at)] - own.offset, fields[1][u64(own.xs + at)] - own.offset


@dataclass(frozen=True)
class Remap(Warp):
    offset: float
    map = _look_up

    def plan(self, ctx: Context, sizes: Array, xs: Ragged, ys: Ragged) -> Warping:
        size = xs.shapes[:, :2]
        alike = (ys.shapes[:, :2] == size).all(axis=1) & (xs.sizes == size.prod(axis=1)) & (ys.sizes == xs.sizes)
        ctx.require(alike, lambda i: f"the maps must have one shape (H, W), not {xs.shapes[i]} and {ys.shapes[i]}")
        table = self.map.table(ctx.size, ys=ys.offsets, xs=xs.offsets, width=size[:, 1], offset=self.offset)
        return Warping(size, table, (ys.data, xs.data))


@operator(gpu=True)
def water(
    images: DataNode,
    /,
    *,
    ampl_x: PerSample[float] = 10.0,
    ampl_y: PerSample[float] = 10.0,
    freq_x: PerSample[float] = 2 * np.pi / 128,
    freq_y: PerSample[float] = 2 * np.pi / 128,
    phase_x: PerSample[float] = 0.0,
    phase_y: PerSample[float] = 0.0,
    mask: PerSample[int] = 1,
    fill_value: Numbers = 0.0,
    interp_type: DALIInterpType = types.INTERP_NN,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Shift row y by `ampl_x * sin(freq_x * y + phase_x)`, and column x by `ampl_y * cos(freq_y * x + phase_y)`.

    >>> fn.water(images, ampl_x=2, ampl_y=3, freq_x=0.3, phase_y=1)

    Args:
        mask: 0 leaves the image as it is.
    """
    waves = {"ampl_x": ampl_x, "freq_x": freq_x, "phase_x": phase_x, "ampl_y": ampl_y, "freq_y": freq_y}
    primitive = Water(**sampling(interp_type, fill_value))
    return emit(primitive, images, mask=mask, phase_y=phase_y, device=device, name=name, **waves)


@operator(gpu=True)
def remap(
    images: DataNode,
    mapx: DataNode,
    mapy: DataNode,
    /,
    *,
    interp: DALIInterpType | None = None,
    pixel_origin: str = "corner",
    border_mode: str = "constant",
    fill_value: Numbers | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Make `output[y, x] = images[mapy[y, x], mapx[y, x]]`. See `warp_perspective` for the arguments.

    >>> fn.remap(images, masks, fn.flip(masks), pixel_origin="center")
    """
    require_nodes(mapx, mapy)
    if not {mapx.spec.ndim, mapy.spec.ndim} <= {2, 3}:
        raise ValueError(f"the maps must have the shape (H, W) or (H, W, 1), but are {mapx.spec} and {mapy.spec}")
    maps = (field if field.spec.dtype == f32 else cast(field, dtype=f32) for field in (mapx, mapy))
    primitive = Remap(
        centre_offset(pixel_origin), **sampling(interpolation(interp, images), fill_value, None, border_mode)
    )
    return emit(primitive, images, *maps, device=device, name=name)
