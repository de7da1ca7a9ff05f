"""The parts of nvjpeg.h that we use, which are the same for CUDA 12 and 13. A test checks them against the header."""

import ctypes
import functools
import os
from typing import Any

import numpy as np

from pipeflow.custom import record
from pipeflow.errors import DeviceError
from pipeflow.native.foreign import INT, LONG, POINTER, Library

PATH_VARIABLE = "PIPEFLOW_NVJPEG"

STATUSES = (
    *("SUCCESS", "NOT_INITIALIZED", "INVALID_PARAMETER", "BAD_JPEG", "JPEG_NOT_SUPPORTED", "ALLOCATOR_FAILURE"),
    *("EXECUTION_FAILED", "ARCH_MISMATCH", "INTERNAL_ERROR", "IMPLEMENTATION_NOT_SUPPORTED", "INCOMPLETE_BITSTREAM"),
)
# These blame the image, which another decoder may yet read. Any other failure is the GPU's, and is never hidden.
REFUSALS = (
    "INVALID_PARAMETER",
    "BAD_JPEG",
    "JPEG_NOT_SUPPORTED",
    "IMPLEMENTATION_NOT_SUPPORTED",
    "INCOMPLETE_BITSTREAM",
)
NVJPEG_BACKEND_DEFAULT, NVJPEG_BACKEND_HYBRID, NVJPEG_BACKEND_GPU_HYBRID, NVJPEG_BACKEND_HARDWARE = range(4)
NVJPEG_OUTPUT_Y, NVJPEG_OUTPUT_RGBI, NVJPEG_OUTPUT_BGRI = 2, 5, 6
NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION = 1 << 5
IMAGE = record(channel=(np.int64, 4), pitch=(np.int64, 4))

library = Library()


def _declare(name: str, *parameters: Any) -> Any:
    return library.function(f"nvjpeg{name}", INT, *parameters)


# Called from Python, through `invoke`.
_declare("GetProperty", INT, POINTER)
_declare("CreateEx", INT, POINTER, POINTER, INT, POINTER)
_declare("GetHardwareDecoderInfo", POINTER, POINTER, POINTER)
_declare("DecoderCreate", POINTER, INT, POINTER)
_declare("DecodeBatchedInitialize", POINTER, POINTER, INT, INT, INT)
_declare("DecodeBatchedEx", *[POINTER] * 7)
for _name in ("JpegState", "JpegStream", "DecodeParams"):
    _declare(f"{_name}Create", POINTER, POINTER)
for _name in ("DecoderState", "BufferPinned", "BufferDevice"):
    _declare(f"{_name}Create", POINTER, POINTER, POINTER)
for _name in ("", "Decoder", "JpegState", "JpegStream", "DecodeParams", "BufferPinned", "BufferDevice"):
    _declare(f"{_name}Destroy", POINTER)

# Called per image, from compiled code.
set_format = _declare("DecodeParamsSetOutputFormat", POINTER, INT)
set_roi = _declare("DecodeParamsSetROI", POINTER, INT, INT, INT, INT)
parse = _declare("JpegStreamParse", POINTER, POINTER, LONG, INT, INT, POINTER)
parse_header = _declare("JpegStreamParseHeader", POINTER, POINTER, LONG, POINTER)
frame_dimensions = _declare("JpegStreamGetFrameDimensions", POINTER, POINTER, POINTER)
decoder_supports = _declare("DecoderJpegSupported", *[POINTER] * 4)
hardware_supports = _declare("DecodeBatchedSupportedEx", *[POINTER] * 4)
attach_pinned = _declare("StateAttachPinnedBuffer", POINTER, POINTER)
attach_device = _declare("StateAttachDeviceBuffer", POINTER, POINTER)
decode_host = _declare("DecodeJpegHost", *[POINTER] * 5)
transfer = _declare("DecodeJpegTransferToDevice", *[POINTER] * 5)
decode_device = _declare("DecodeJpegDevice", *[POINTER] * 5)

driver = Library()
record_event = driver.function("cuEventRecord", INT, POINTER, POINTER)
await_event = driver.function("cuEventSynchronize", INT, POINTER)


@functools.cache
def load() -> ctypes.CDLL:
    """The library, from `$PIPEFLOW_NVJPEG` or wherever NVIDIA's path finder sees it. Raises OSError without one."""
    if not (path := os.environ.get(PATH_VARIABLE)):
        from cuda import pathfinder

        try:
            path = pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path
        except RuntimeError as error:
            raise OSError(f"it comes with the cuda12 or cuda13 extra, or set {PATH_VARIABLE} to its path") from error
    loaded = ctypes.CDLL(path)
    for symbol, (_, *parameters) in library.prototypes.items():
        getattr(loaded, symbol).argtypes = [ctypes.c_int32 if kind == INT else ctypes.c_int64 for kind in parameters]
    library.bind(loaded)
    return loaded


def invoke(name: str, *arguments: int) -> int:
    """Call `nvjpeg<name>`, and return its status."""
    return int(getattr(load(), f"nvjpeg{name}")(*arguments))


def status_name(status: int) -> str:
    return STATUSES[status] if 0 <= status < len(STATUSES) else f"status {status}"


def check(status: int, doing: str) -> None:
    if status:
        raise DeviceError(f"nvJPEG failed in {doing}: {status_name(status)}")
