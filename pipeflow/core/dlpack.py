"""Passing tensors through DLPack. NumPy reads the strides and owns the deleter; this module only guards the way in."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.core.dtypes import Array, bfloat16, is_bfloat16

_HOST_DEVICES = (1, 3)  # kDLCPU, and kDLCUDAHost for pinned memory
_CUDA = 2
# Where `DLTensor.device` is in each kind of capsule: after the data pointer, and in a versioned one after the header.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}
_TYPE_CODE = 12  # how far `DLTensor.dtype` lies beyond the device
_UNSIGNED, _BFLOAT = 1, 4

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class _Capsule:
    """A bare capsule as a producer, which is all that NumPy and CuPy take."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = (ctypes.c_int32 * 2).from_address(self._device_address())
        return kind, number

    def retype(self, old: int, new: int) -> bool:
        """Change the code of a 16-bit type, and say whether it was `old`. NumPy's DLPack knows no bfloat16."""
        dtype = (ctypes.c_uint8 * 2).from_address(self._device_address() + _TYPE_CODE)
        if found := list(dtype) == [old, 16]:
            dtype[0] = new
        return found

    def _device_address(self) -> int:
        name = _capsule_name(self.capsule) or b""
        if name.startswith(b"used_dltensor"):
            raise ValueError("this DLPack capsule has been consumed already; each can be taken only once")
        if name not in _DEVICE_OFFSETS:
            raise TypeError(f"the capsule {name.decode()!r} is not a DLPack tensor")
        return int(_capsule_pointer(self.capsule, name) + _DEVICE_OFFSETS[name])


def producer_of(value: Any) -> Any | None:
    """`value` as something with `__dlpack__`, or None if it is neither a tensor nor a capsule."""
    if type(value).__name__ == "PyCapsule":
        return _Capsule(value)
    if not hasattr(value, "__dlpack__"):
        return None
    if hasattr(value, "resolve_neg"):  # torch keeps the sign of a view such as `x.conj().imag` outside its memory
        value = value.resolve_neg()
    tracks_gradients = getattr(value, "requires_grad", False) or not getattr(value, "stop_gradient", True)
    return value.detach() if tracks_gradients else value  # torch and Paddle would refuse to export it


def is_on_gpu(producer: Any) -> bool:
    kind, _ = producer.__dlpack_device__()
    if kind != _CUDA and kind not in _HOST_DEVICES:
        raise ValueError(
            f"the tensor is on DLPack device type {int(kind)}, but only host memory and CUDA are supported"
        )
    return bool(kind == _CUDA)


def view(producer: Any) -> Array:
    """A host tensor's own memory, with whatever strides it has."""
    try:
        return np.from_dlpack(producer)
    except (RuntimeError, BufferError) as error:
        advice = ". Convert 8-bit floats to float16 or float32" if "dtype" in str(error) else ""
        if advice and (capsule := _Capsule(producer.__dlpack__())).retype(_BFLOAT, _UNSIGNED):
            return np.from_dlpack(capsule).view(bfloat16())
        raise TypeError(f"the tensor cannot be taken through DLPack: {str(error).rstrip('.')}{advice}") from error


def exported(array: Array, **options: Any) -> Any:
    """The capsule of a host array."""
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _Capsule(capsule).retype(_UNSIGNED, _BFLOAT)
    return capsule
