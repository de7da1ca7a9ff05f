"""The last step before a network."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeflow import types
from pipeflow.custom import (
    Argument,
    Arrangement,
    Context,
    DataNode,
    DeviceName,
    Numbers,
    PerSample,
    Pointwise,
    Spec,
    emit,
    fits_float32,
    image_layout,
    operator,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.image.geometry.crop import crop, crops
from pipeflow_operators.image.geometry.flip import flip
from pipeflow_operators.slips import warn_of_fractions


@dataclass(frozen=True)
class Normalize(Pointwise):
    dtype: np.dtype[Any]
    rules: ClassVar[dict[str, Argument]] = {
        "mean": Argument(None),
        "std": Argument(None, lambda std: np.isfinite(std) & (std != 0), "finite and not 0"),
        "scale": Argument(),
        "shift": Argument(),
    }

    def infer(self, *inputs: Spec) -> Spec:
        if not fits_float32(self.dtype):
            raise ValueError(
                f"dtype must be float32, float16, bfloat16 or an integer of 8 or 16 bits, not {self.dtype}"
            )
        return replace(super().infer(*inputs), dtype=self.dtype)

    def plan(
        self, ctx: Context, channels: Array, mean: Array, std: Array, scale: Array, shift: Array
    ) -> tuple[Any, Any]:
        for name, count in {"mean": mean.shape[1], "std": std.shape[1]}.items():
            if count != 1:
                _require_channels(ctx, channels, name, count)
        gain = scale[:, None] / std
        return gain, shift[:, None] - mean * gain


def _require_channels(ctx: Context, channels: Array, name: str, count: int) -> None:
    ctx.require(channels == count, lambda i: f"{name} has {count} values for {channels[i]} channels")


@operator(gpu=True, hints=["image_type"], forwards=[crop], passes={"mirror": "horizontal"})
def crop_mirror_normalize(
    images: DataNode,
    /,
    *,
    mean: PerSample[Numbers] = 0.0,
    std: PerSample[Numbers] = 1.0,
    scale: PerSample[float] = 1.0,
    shift: PerSample[float] = 0.0,
    mirror: PerSample[int] = 0,
    dtype: DataType = types.FLOAT,
    output_layout: str = "CHW",
    pad_output: bool = False,
    device: DeviceName | None = None,
    name: str | None = None,
    **window: Any,
) -> DataNode:
    """Crop, mirror, compute `scale * (x - mean) / std + shift`, and change the layout. Padding is not normalised.

    >>> fn.crop_mirror_normalize(images, mean=(124, 116, 104), std=(58, 57, 57), mirror=1)
    >>> fn.crop_mirror_normalize(images, std=64, dtype=types.FLOAT16, output_layout="HWC", pad_output=True)
    >>> fn.crop_mirror_normalize(images, crop=(20, 31), out_of_bounds_policy="pad", fill_values=-7, mirror=1)
    >>> fn.crop_mirror_normalize(clips, crop=(8, 7), std=64, output_layout="CFHW")

    Args:
        mean: For all channels or for each, in the input's units (0 to 255 for uint8).
        std: Likewise.
        mirror: Swap left and right, unless 0.
        dtype: The output's type.
        output_layout: Any order of the input's axes, or "" to keep it. For clips and volumes, "CHW" means FCHW and
            CDHW.
        pad_output: Add channels of zeros, up to a power of two.
    """
    counts = [np.size(values) for values in (mean, std) if not isinstance(values, DataNode)]
    if len(set(counts) - {1}) > 1:
        raise ValueError(f"mean has {counts[0]} values, but std has {counts[1]}")
    warn_of_fractions(images, mean, std)
    images = emit(Normalize(as_dtype(dtype)), images, mean=mean, std=std, scale=scale, shift=shift, device=device)
    if crops(window):
        images = crop(images, **window)
    if isinstance(mirror, DataNode) or np.any(mirror):
        images = flip(images, horizontal=mirror)
    layout = image_layout(images.spec)
    stacked = "".join(axis for axis in layout if axis in "FD")
    shorthands = {"CHW": stacked.replace("D", "") + "C" + stacked.replace("F", "") + "HW", "HWC": f"{stacked}HWC"}
    layout = shorthands.get(output_layout, output_layout) or (layout if "C" in layout else f"{layout}C")
    return emit(Arrangement(layout, pad_output), images, name=name)
