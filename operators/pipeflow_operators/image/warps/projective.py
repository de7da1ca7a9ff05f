"""Warps that a matrix describes. It acts on (x, y, 1), or on (x, y, z, 1) for volumes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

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
    image_layout,
    operator,
    pixel_map,
    require_nodes,
)
from pipeflow.types import Array, DALIInterpType, DataType
from pipeflow_operators.image.geometry.class_ids import interpolation
from pipeflow_operators.image.warps import matrices
from pipeflow_operators.image.warps.base import centre_offset, sampling, size_rule, whole_size
from pipeflow_operators.image.warps.volume import AffineVolume, RotateVolume

f32 = np.float32


@pixel_map(matrix=(f32, 9))
def _project(own: Row, row: int, column: int, fields: Any) -> Any:
    m, x, y = own.matrix, f32(column), f32(row)
    scale = f32(1) / (m[6] * x + (m[7] * y + m[8]))
    return (m[3] * x + (m[4] * y + m[5])) * scale, (m[0] * x + (m[1] * y + m[2])) * scale


@dataclass(frozen=True)
class Project(Warp):
    rows: int  # of the matrix
    inverse: bool
    offset: float = 0.5
    map = _project
    rules: ClassVar[dict[str, Argument]] = {"size": size_rule(2), "matrix": Argument(None)}

    def plan(self, ctx: Context, sizes: Array, matrix: Array, size: Array | None = None) -> Warping:
        backward = matrices.backward(ctx, matrices.square(matrix, self.rows, 3), self.inverse)
        by_index = matrices.by_index(backward, self.offset)
        return Warping(whole_size(size, sizes), self.map.table(ctx.size, matrix=by_index.reshape(-1, 9)))


@dataclass(frozen=True)
class Rotate(Warp):
    keep_size: bool
    map = _project
    rules: ClassVar[dict[str, Argument]] = {"size": size_rule(2), "angle": Argument()}

    def plan(self, ctx: Context, sizes: Array, angle: Array, size: Array | None = None) -> Warping:
        turn = matrices.rotation(angle, np.array([[0, 0, 1.0]]))[:, :2, :2]
        # The frames of a clip share one canvas, even if each has its own angle.
        size = whole_size(size, sizes if self.keep_size else ctx.largest_of_sample(matrices.canvas(turn, sizes)))
        by_index = matrices.by_index(matrices.centred(turn, sizes, size), 0.5)
        return Warping(size, self.map.table(ctx.size, matrix=by_index.reshape(-1, 9)))


@operator(gpu=True)
def rotate(
    images: DataNode,
    /,
    *,
    angle: PerSample[float],
    axis: PerSample[Numbers] | None = None,
    keep_size: bool = False,
    size: PerSample[Numbers] | None = None,
    fill_value: Numbers | None = None,
    interp_type: DALIInterpType | None = None,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Turn images or volumes about their centres. The output is as large as it must be to hold them.

    >>> fn.rotate(images, angle=25, fill_value=(255, 0, 0))
    >>> fn.rotate(clips, angle=-100, keep_size=True)
    >>> fn.rotate(volumes, angle=20, axis=(1, 2, 3), fill_value=9)

    Args:
        angle: In degrees. Images turn counter-clockwise.
        axis: For volumes, the (x, y, z) direction to turn about.
        keep_size: Keep the input's size, and lose the corners.
        size: The output's size instead: (height, width), or (depth, height, width).
        fill_value: What lies outside the input, for all channels or for each. By default its edge is repeated.
        interp_type: INTERP_NN, INTERP_LINEAR or INTERP_CUBIC. By default as in `resize`: linear, except for class ids.
        dtype: The output's type. By default the input's.
    """
    if keep_size and size is not None:
        raise ValueError("give keep_size or size, not both")
    if _is_volume(images) != (axis is not None):
        raise ValueError("volumes need an axis, and images take none")
    kind = Rotate if axis is None else RotateVolume
    primitive = kind(keep_size, **sampling(interpolation(interp_type, images), fill_value, dtype))
    return emit(primitive, images, angle=angle, axis=axis, size=size, device=device, name=name)


@operator(gpu=True)
def warp_affine(
    images: DataNode,
    mtx: DataNode | None = None,
    /,
    *,
    matrix: PerSample[Any] | None = None,
    inverse_map: bool = True,
    size: PerSample[Numbers] | None = None,
    fill_value: Numbers | None = None,
    interp_type: DALIInterpType | None = None,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Apply an affine map to images or volumes. See `rotate` for the other arguments.

    >>> fn.warp_affine(images, matrix=(0.9, 0.3, -2, -0.1, 1.1, 1.5), size=(20, 30), fill_value=0)
    >>> fn.warp_affine(masks, matrix=(2, 0.3, 0, 0, 2, 1), inverse_map=False, interp_type=types.INTERP_NN)
    >>> fn.warp_affine(volumes, matrix=(1, 0.2, 0, 0, 0, 1, 0.1, 0, 0.1, 0, 1, -0.5))

    Args:
        mtx: The matrix as a second input.
        matrix: 2x3 for (x, y, 1), or 3x4 for (x, y, z, 1). The first pixel's centre is at 0.5.
        inverse_map: The matrix leads from the output to the input. If False, from the input to the output.
    """
    fields, volume = sampling(interpolation(interp_type, images), fill_value, dtype), _is_volume(images)
    primitive = AffineVolume(inverse_map, **fields) if volume else Project(2, inverse_map, **fields)
    matrix = _one_matrix(mtx, matrix, *((3, 4) if volume else (2, 3)))
    return emit(primitive, images, matrix=matrix, size=size, device=device, name=name)


@operator(gpu=True)
def warp_perspective(
    images: DataNode,
    matrix_input: DataNode | None = None,
    /,
    *,
    matrix: PerSample[Any] | None = None,
    inverse_map: bool = True,
    pixel_origin: str = "corner",
    size: PerSample[Numbers] | None = None,
    border_mode: str = "constant",
    fill_value: Numbers | None = None,
    interp_type: DALIInterpType | None = None,
    dtype: DataType | None = None,
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Apply a 3x3 homography to images. See `warp_affine` for the other arguments.

    >>> fn.warp_perspective(images, matrix=(1, 0.1, -3, 0, 1.2, -2, 0.002, 0.001, 1), border_mode="reflect")

    Args:
        pixel_origin: Whether (0, 0) is the first pixel's "corner", or its "center" as in OpenCV.
        border_mode: What lies outside the input: "constant" (`fill_value`, or 0), "replicate", "reflect",
            "reflect_101" (which does not repeat the edge) or "wrap".
    """
    fields = sampling(interpolation(interp_type, images), fill_value, dtype, border_mode)
    primitive = Project(3, inverse_map, centre_offset(pixel_origin), **fields)
    return emit(primitive, images, matrix=_one_matrix(matrix_input, matrix, 3, 3), size=size, device=device, name=name)


def _is_volume(images: DataNode) -> bool:
    require_nodes(images)
    return "D" in image_layout(images.spec)


def _one_matrix(as_input: Any, as_argument: Any, rows: int, columns: int) -> Any:
    if (as_input is None) == (as_argument is None):
        raise ValueError("give the matrix once, as the second input or as matrix=")
    matrix = as_argument if as_input is None else as_input
    if isinstance(matrix, DataNode):
        return matrix.cpu()
    matrices.square(np.reshape(matrix, (1, -1)), rows, columns)
    return matrix
