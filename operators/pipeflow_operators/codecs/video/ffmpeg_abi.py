"""The parts of FFmpeg's public 64-bit ABI that we use, in the libraries that PyAV links."""

import ctypes
import errno
import functools
from typing import Any

import numpy as np

from pipeflow.native.foreign import INT, POINTER, VOID, Library

_VERSIONS = (62, 60), (63, 61)  # of libavcodec and libavutil in FFmpeg 8 and 9. A layout lasts for a major version.


def _start_of_struct(**fields: tuple[int, Any]) -> np.dtype[Any]:
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets}, align=True)


CODEC_CONTEXT = _start_of_struct(extradata=(72, "i8"), extradata_size=(80, "i4"))
PACKET = _start_of_struct(pts=(8, "i8"), data=(24, "i8"))
FRAME = _start_of_struct(
    data=(0, ("i8", 8)),
    linesize=(64, ("i4", 8)),
    width=(104, "i4"),
    height=(108, "i4"),
    format=(116, "i4"),
    pict_type=(120, "i4"),
    pts=(136, "i8"),
    flags=(276, "i4"),
    color_primaries=(284, "i4"),
    color_trc=(288, "i4"),
    decode_error_flags=(320, "i4"),
)

AGAIN, END = -errno.EAGAIN, -int.from_bytes(b"EOF ", "little")
CORRUPT, KEY, INTERLACED = 1, 2, 8  # a frame's flags
I_FRAME = 1
YUV420P, RGB24, YUVJ420P = 0, 2, 12
UNSPECIFIED = 2  # primaries, or transfer characteristic
PADDING = 64  # zeros that decoders may read beyond their input

library = Library()
send_packet = library.function("avcodec_send_packet", INT, POINTER, POINTER)
receive_frame = library.function("avcodec_receive_frame", INT, POINTER, POINTER)
flush_buffers = library.function("avcodec_flush_buffers", VOID, POINTER)
new_packet = library.function("av_new_packet", INT, POINTER, INT)
packet_unref = library.function("av_packet_unref", VOID, POINTER)
frame_ref = library.function("av_frame_ref", INT, POINTER, POINTER)
frame_unref = library.function("av_frame_unref", VOID, POINTER)
frame_clone = library.function("av_frame_clone", POINTER, POINTER)
frame_move_ref = library.function("av_frame_move_ref", VOID, POINTER, POINTER)
frame_free = library.function("av_frame_free", VOID, POINTER)
frame_copy_props = library.function("av_frame_copy_props", INT, POINTER, POINTER)
scale_frame = library.function("sws_scale_frame", INT, POINTER, POINTER, POINTER)

_ADDRESS, _TEXT = ctypes.c_void_p, ctypes.c_char_p
_CALLED_FROM_PYTHON: dict[str, tuple[Any, ...]] = {
    "avcodec_find_decoder_by_name": (_ADDRESS, _TEXT),
    "avcodec_alloc_context3": (_ADDRESS, _ADDRESS),
    "avcodec_open2": (ctypes.c_int, _ADDRESS, _ADDRESS, _ADDRESS),
    "av_opt_set": (ctypes.c_int, _ADDRESS, _TEXT, _TEXT, ctypes.c_int),
    "av_mallocz": (_ADDRESS, ctypes.c_size_t),
    **dict.fromkeys(("av_packet_alloc", "av_frame_alloc", "sws_alloc_context"), (_ADDRESS,)),
    **dict.fromkeys(("avcodec_free_context", "av_packet_free", "av_frame_free", "sws_free_context"), (None, _ADDRESS)),
}


@functools.cache
def load() -> Any:
    """The functions for Python, which keep the GIL as they are short. Raises if they are not those described here."""
    import av

    versions = tuple(av.library_versions[name][0] for name in ("libavcodec", "libavutil"))
    if versions not in _VERSIONS:
        raise OSError(f"pipeflow does not know FFmpeg {av.ffmpeg_version_info}")
    functions = ctypes.PyDLL(av._core.__file__)
    for name, (result, *parameters) in _CALLED_FROM_PYTHON.items():
        function = getattr(functions, name)
        function.restype, function.argtypes = result, parameters
    library.bind(functions)
    return functions
