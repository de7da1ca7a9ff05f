"""Writing a tensor into memory that the caller owns."""

import contextlib
import ctypes
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from pipeflow.core.ragged import address
from pipeflow.cuda.export import Export

_LEGACY_STREAM = 1


class Conversion(TypedDict, total=False):
    """The keywords of `Tensor.copy_to`."""

    scale: float | Sequence[float]
    offset: float | Sequence[float]
    reverse_channels: bool
    layout: str


def to_address(array: Any, export: Export | None, pointer: Any, stream: Any, *, wait: bool) -> None:
    target = handle(pointer)
    if not array.nbytes:
        return
    if not target:
        raise ValueError("cannot copy to a null pointer")
    if not export:
        ctypes.memmove(target, address(array), array.nbytes)
        return
    stream, device = handle(stream) or _LEGACY_STREAM, export.device
    with device.selected():
        export.dlpack(array, stream)  # orders the stream after the batch, and the buffer's reuse after the stream
        device.copy(stream, target, address(array), array.nbytes)
        if wait:
            device.record(stream).synchronize()


def handle(value: Any) -> int:
    """The number behind a pointer, or behind a stream of torch, Paddle or CuPy. None is 0."""
    for name in ("cuda_stream", "ptr", "value"):
        value = getattr(value, name, value)
    return 0 if value is None else operator.index(value)


def to_tensor(array: Any, own_layout: str, export: Export | None, target: Any, **conversion: Any) -> None:
    if unknown := conversion.keys() - Conversion.__annotations__:
        raise TypeError(f"copy_to has no argument {min(unknown)!r}")
    if not hasattr(target, "__dlpack_device__"):
        raise TypeError(f"the target must be a NumPy array or a DLPack tensor, not {type(target).__name__}")
    kind, device_id = target.__dlpack_device__()
    if int(kind) != Export.CUDA:
        _convert(np, export.download(array) if export else array, own_layout, _writable(target), **conversion)
    elif export and export.device.id == device_id:
        with _ordered_after(export):
            _convert(export.device.xp, array, own_layout, export.device.from_dlpack(target), **conversion)
    else:
        raise ValueError(f"the target is on GPU {device_id}, but the data is not. Make the output there, with .gpu()")


def _writable(target: Any) -> Any:
    array = target if isinstance(target, np.ndarray) else np.from_dlpack(target)
    if array.flags.writeable:
        return array
    # An unversioned capsule is always read-only. An older torch shares writable memory this way, but JAX does not.
    view = np.asarray(target)
    if not (view.flags.writeable and address(view) == address(array)):
        raise ValueError(f"the target, a {type(target).__name__}, is read-only")
    return view


@contextlib.contextmanager
def _ordered_after(export: Export) -> Iterator[None]:
    device = export.device
    with device.selected(), device.new_stream() as stream:
        device.wait(stream, export.ready)
        yield
        device.record(stream).synchronize()


def _convert(
    xp: Any,
    values: Any,
    own_layout: str,
    target: Any,
    scale: Any = 1,
    offset: Any = 0,
    reverse_channels: bool = False,
    layout: str | None = None,
) -> None:
    if layout is None:
        layout = own_layout
    elif sorted(layout) != sorted(own_layout) or len(set(layout)) < len(layout):
        raise ValueError(f"the layout {layout!r} is not an order of the data's axes, {own_layout!r}")
    elif layout != own_layout:
        values = xp.transpose(values, [own_layout.index(axis) for axis in layout])
    if values.shape != target.shape:
        raise ValueError(f"the target has shape {target.shape}, but the data has {values.shape}")
    channel = layout.index("C") if "C" in layout else values.ndim - 1
    if reverse_channels:
        values = xp.flip(values, channel)
    if np.ndim(scale) or np.ndim(offset) or scale != 1 or offset != 0:
        exact = np.result_type(values.dtype, target.dtype, np.float32)
        gain, bias = (xp.asarray(_per_channel(v, values.shape, channel), exact) for v in (scale, offset))
        values = values * gain + bias
    if target.dtype.kind in "iu" and not np.can_cast(values.dtype, target.dtype):
        values = _saturated(xp, values, np.iinfo(target.dtype))
    target[...] = values


def _per_channel(values: Any, shape: tuple[int, ...], channel: int) -> Any:
    numbers = np.asarray(values, np.float64)
    if numbers.size == 1:
        return numbers.item()
    if not shape or numbers.shape != (shape[channel],):
        raise ValueError(f"scale and offset take one value or one per channel, not {values} for shape {shape}")
    return numbers.reshape(-1, *(1,) * (len(shape) - 1 - channel)).tolist()


def _saturated(xp: Any, values: Any, limits: "np.iinfo[Any]") -> Any:
    if values.dtype.kind != "f":
        own = np.iinfo(values.dtype)
        return xp.clip(values, max(limits.min, own.min), min(limits.max, own.max))
    exact = np.result_type(values.dtype, limits.dtype, np.float32)
    highest = np.nextafter(limits.max, 0) if limits.bits == 64 else limits.max  # as a float, that maximum rounds up
    return xp.clip(xp.rint(xp.nan_to_num(values.astype(exact))), float(limits.min), float(highest))
