"""The last step before a network."""

import warnings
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
    calling,
    emit,
    fits_float32,
    image_layout,
    operator,
)
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.image.geometry.crop import crop, crops
from pipeflow_operators.image.geometry.flip import flip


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
        counts = {mean.shape[1], std.shape[1]} - {1}
        for count in counts:
            ctx.require(channels == count, lambda i: f"mean and std have {counts} values for {channels[i]} channels")
        gain = scale[:, None] / std
        return gain, shift[:, None] - mean * gain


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
    if images.spec.dtype == np.uint8 and _are_fractions(mean, std):
        _warn_at_call(
            f"crop_mirror_normalize has mean={mean} and std={std}, which suit pixels from 0 to 1, but its input is "
            "uint8, from 0 to 255. Multiply both by 255"
        )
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


def _warn_at_call(message: str) -> None:
    """The user's line may have left the stack, since a call can wait for `build`."""
    with calling("crop_mirror_normalize") as origin:
        file, _, line = origin.location.rpartition(":")
    warnings.warn_explicit(message, UserWarning, file, int(line))


def _are_fractions(mean: Any, std: Any) -> bool:
    """Whether these are statistics such as torchvision's `Normalize` takes."""
    if isinstance(mean, DataNode) or isinstance(std, DataNode):
        return False
    means, stds = np.asarray(mean), np.asarray(std)
    return bool(means.size and ((means > 0) & (means < 1)).all() and ((stds > 0) & (stds <= 1)).all())
