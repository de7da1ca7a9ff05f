"""From the numbers in an image file to the channels and the type that were asked for."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from pipeflow import types
from pipeflow.custom import saturated
from pipeflow.types import Array, DALIImageType

_LUMA = np.array([[0.299], [0.587], [0.114]])
# ITU-R BT.601 with studio range, for RGB from 0 to 1.
_TO_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]).T / 255
_YCBCR_BLACK = np.array([16, 128, 128]) / 255


class Request(NamedTuple):
    output_type: DALIImageType
    dtype: np.dtype[Any]
    ids: bool  # the stored numbers, unscaled

    @property
    def as_stored(self) -> bool:
        return self.ids or self.output_type == types.ANY_DATA


class Samples(NamedTuple):
    values: Array  # HWC
    white: int  # the value of full intensity


def converted(samples: Samples, request: Request) -> Array:
    (values, white), (output_type, dtype, ids) = samples, request
    if ids:
        return _ids(values, dtype)
    if output_type != types.ANY_DATA:
        values = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
        if output_type != types.GRAY and values.shape[2] == 1:
            values = values.repeat(3, axis=2)
        values = values[..., ::-1] if output_type == types.BGR else values
    to_grey = output_type == types.GRAY and values.shape[2] == 3
    unscaled = values.dtype == dtype and (dtype != np.uint8 or white == 255)
    if unscaled and output_type != types.YCbCr:
        return np.asarray(saturated(np, values @ _LUMA, dtype)) if to_grey else values
    _check_range(values, white, dtype)
    unit = values if values.dtype.kind == "f" else values / white
    if output_type == types.YCbCr:
        unit = unit @ _TO_YCBCR + _YCBCR_BLACK
    elif to_grey:
        unit = unit @ _LUMA
    return np.asarray(saturated(np, unit if dtype.kind == "f" else unit * np.float64(np.iinfo(dtype).max), dtype))


def _ids(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.shape[2] != 1:
        raise ValueError(f"palette_indices needs a palette or grey image, but this one has {values.shape[2]} channels")
    ids = np.asarray(saturated(np, values, dtype))
    if not np.can_cast(values.dtype, dtype) and len(lost := values[(ids != values) & ~np.isnan(ids)]):
        remedy = _spelling(values.dtype)
        raise ValueError(f"the image holds the id {lost.max()}, which {dtype} cannot. Decode it with {remedy}")
    return ids


def _check_range(values: Array, white: int, dtype: np.dtype[Any]) -> None:
    if values.dtype.kind == "f":
        if dtype.kind != "f" and ((values < -0.01) | (values > 1.01)).any():
            warnings.warn(
                f"a floating-point image has values outside 0 to 1, which are clipped when it is scaled to {dtype}. "
                "dtype=types.FLOAT gives them as written",
                stacklevel=1,
            )
    elif values.min() < 0 or values.max() > white:
        raise ValueError(
            f"the image has integers that are negative or beyond {white.bit_length()} bits, so it cannot be scaled to "
            f"{dtype}. {_spelling(values.dtype)} gives them as written"
        )


def _spelling(dtype: np.dtype[Any]) -> str:
    return f"dtype=types.{'FLOAT' if dtype == np.float32 else dtype.name.upper()}"
