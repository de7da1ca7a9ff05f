"""What the warps share."""

from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import Border, Numbers, between
from pipeflow.types import Array, DALIInterpType, DataType, as_dtype

_TAPS = {types.INTERP_NN: 1, types.INTERP_LINEAR: 2, types.INTERP_CUBIC: 4}


def size_rule(axes: int) -> Any:
    return between(0.5, 2**26, width=axes)


def whole_size(size: Array | None, default: Array) -> Array:
    return default if size is None else (size + 0.5).astype(np.int64)


def sampling(
    interp_type: DALIInterpType, fill_value: Numbers | None, dtype: DataType | None = None, border: str | None = None
) -> dict[str, Any]:
    """The fields of a `Warp`. Without a fill value or a border, the image's edge is repeated."""
    if not isinstance(interp_type, int) or interp_type not in _TAPS:
        raise ValueError(f"interp_type must be INTERP_NN, INTERP_LINEAR or INTERP_CUBIC, not {interp_type!r}")
    borders = [kind.name.lower() for kind in Border]
    if border is not None and border not in borders:
        raise ValueError(f"border_mode must be one of {borders}, not {border!r}")
    fill = np.array(() if fill_value is None else fill_value).ravel()
    if len(fill) > 4 or fill.dtype.kind not in "biuf":
        raise ValueError(f"fill_value must be a number, or one for each of up to 4 channels, not {fill_value!r}")
    return {
        "taps": _TAPS[interp_type],
        "border": Border[(border or ("constant" if len(fill) else "replicate")).upper()],
        "fill_values": tuple(fill.astype(np.float64).tolist()) or (0.0,),
        "dtype": None if dtype is None else as_dtype(dtype),
    }


def centre_offset(pixel_origin: str) -> float:
    """Where a pixel's centre lies in coordinates that begin at the first one's corner or centre."""
    if pixel_origin not in ("corner", "center"):
        raise ValueError(f'pixel_origin must be "corner" or "center", not {pixel_origin!r}')
    return 0.5 if pixel_origin == "corner" else 0.0
