"""Warps about a centre."""

import math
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
    Row,
    Warp,
    Warping,
    emit,
    operator,
    pixel_map,
)
from pipeflow.types import Array, DALIInterpType
from pipeflow_operators.image.geometry.class_ids import interpolation
from pipeflow_operators.image.warps.base import sampling

f32 = np.float32


@pixel_map(cy=f32, cx=f32, per_pixel=f32, unwarped=f32)
def _sphere(own: Row, row: int, column: int, fields: Any) -> Any:
    y, x = f32(row) - own.cy, f32(column) - own.cx
    scale = f32(math.sqrt(y * y + x * x)) * own.per_pixel + own.unwarped
    return own.cy + y * scale, own.cx + x * scale


@dataclass(frozen=True)
class Sphere(Warp):
    map = _sphere
    rules: ClassVar[dict[str, Argument]] = {"mask": Argument()}

    def plan(self, ctx: Context, sizes: Array, mask: Array) -> Warping:
        (cy, cx), per_pixel = (sizes.T - 1) / 2, (mask != 0) / np.maximum(sizes.max(axis=1) // 2, 1)
        return Warping(sizes, self.map.table(ctx.size, cy=cy, cx=cx, per_pixel=per_pixel, unwarped=mask == 0))


@pixel_map(cy=f32, cx=f32, per_row=f32, per_column=f32)
def _fish_eye(own: Row, row: int, column: int, fields: Any) -> Any:
    y, x = f32(row) - own.cy, f32(column) - own.cx
    square = y * y * own.per_row * own.per_row + x * x * own.per_column * own.per_column
    # (r + 1 - sqrt(1 - r^2)) / 2r, in a form that is defined at the centre.
    scale = f32(0.5) + f32(0.5) * f32(math.sqrt(square)) / (f32(1) + f32(math.sqrt(max(f32(1) - square, f32(0)))))
    return (own.cy + y * scale if square <= f32(1) else f32(-8)), own.cx + x * scale


@dataclass(frozen=True)
class FishEye(Warp):
    map = _fish_eye

    def plan(self, ctx: Context, sizes: Array) -> Warping:
        (cy, cx), (per_row, per_column) = (sizes.T - 1) / 2, 2 / np.maximum(sizes.T, 1)
        return Warping(sizes, self.map.table(ctx.size, cy=cy, cx=cx, per_row=per_row, per_column=per_column))


_CAMERA, _DISTORTION = ("fx", "cx", "fy", "cy"), ("k1", "k2", "p1", "p2", "k3")


@pixel_map(**dict.fromkeys(_CAMERA + _DISTORTION, f32))
def _distort(own: Row, row: int, column: int, fields: Any) -> Any:
    y, x = (f32(row) - own.cy) / own.fy, (f32(column) - own.cx) / own.fx
    square, twice = x * x + y * y, f32(2)
    radial = f32(1) + square * (own.k1 + square * (own.k2 + square * own.k3))
    return (
        own.cy + own.fy * (y * radial + own.p1 * (square + twice * y * y) + twice * own.p2 * x * y),
        own.cx + own.fx * (x * radial + own.p2 * (square + twice * x * x) + twice * own.p1 * x * y),
    )


@dataclass(frozen=True)
class Undistort(Warp):
    map = _distort
    rules: ClassVar[dict[str, Argument]] = {
        "camera_matrix": Argument(
            4,
            lambda m: np.isfinite(m) & m[:, ::2].all(axis=1, keepdims=True),
            "finite, with no focal length of 0",
        ),
        "distortion_coeffs": Argument(5),
    }

    def plan(self, ctx: Context, sizes: Array, camera_matrix: Array, distortion_coeffs: Array) -> Warping:
        values = dict(zip(_CAMERA + _DISTORTION, np.hstack([camera_matrix, distortion_coeffs]).T, strict=True))
        return Warping(sizes, self.map.table(ctx.size, **values))


@operator(gpu=True)
def sphere(
    images: DataNode,
    /,
    *,
    mask: PerSample[int] = 1,
    fill_value: Numbers = 0.0,
    interp_type: DALIInterpType = types.INTERP_NN,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Magnify the centre: a pixel at distance r comes from distance r^2, in units of half the longer side.

    >>> fn.sphere(images, mask=1, interp_type=types.INTERP_LINEAR)

    Args:
        mask: 0 leaves the image as it is.
    """
    return emit(Sphere(**sampling(interp_type, fill_value)), images, mask=mask, device=device, name=name)


@operator(gpu=True)
def fish_eye(
    images: DataNode,
    /,
    *,
    fill_value: Numbers = 0.0,
    interp_type: DALIInterpType = types.INTERP_NN,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Bulge the ellipse that fits in the image, and fill the corners. Radius r shows `(r + 1 - sqrt(1 - r^2)) / 2`.

    >>> fn.fish_eye(images, fill_value=40, interp_type=types.INTERP_LINEAR)
    """
    return emit(FishEye(**sampling(interp_type, fill_value)), images, device=device, name=name)


@operator(gpu=True)
def lens_correction(
    images: DataNode,
    /,
    *,
    camera_matrix: PerSample[Numbers],
    distortion_coeffs: PerSample[Numbers],
    fill_value: Numbers = 0.0,
    interp_type: DALIInterpType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Undo a lens's radial and tangential distortion, by the Brown-Conrady model that OpenCV calibrates.

    >>> fn.lens_correction(images, camera_matrix=(60, 25, 60, 20), distortion_coeffs=(-0.2, 0.05, 0.01, 0, 0))

    Args:
        camera_matrix: (fx, cx, fy, cy), in pixels.
        distortion_coeffs: (k1, k2, p1, p2, k3).
    """
    arguments = {"camera_matrix": camera_matrix, "distortion_coeffs": distortion_coeffs}
    return emit(
        Undistort(**sampling(interpolation(interp_type, images), fill_value)),
        images,
        device=device,
        name=name,
        **arguments,
    )
