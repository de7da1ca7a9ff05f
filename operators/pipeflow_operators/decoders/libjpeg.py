"""Decoding a region of a JPEG without the GIL, by calling the libjpeg-turbo that Pillow's wheel links."""

import ctypes
import functools
import io

import numba
import numpy as np
from PIL import Image, features

from pipeflow import types
from pipeflow.native.foreign import INT, LONG, POINTER, VOID, Library, c_function
from pipeflow.native.intrinsics import address_of, array_at, call, setjmp
from pipeflow.native.jit import Row, callback, record, task
from pipeflow.runtime.ragged import address
from pipeflow.runtime.tasks import Chain, Task
from pipeflow.types import Array, DALIImageType

# The fields that we use of libjpeg's public structures, in its 64-bit ABI version 62. A test checks them against
# jpeglib.h, and the library itself refuses another version or size.
VERSION = 62
DECOMPRESS = np.dtype(
    {
        "names": [
            *("err", "client_data", "image_width", "image_height", "out_color_space"),
            *("dct_method", "output_width", "output_components"),
        ],
        "formats": ["i8", "i8", "u4", "u4", "i4", "i4", "u4", "i4"],
        "offsets": [0, 24, 48, 52, 64, 96, 136, 148],
        "itemsize": 632,
    },
    align=True,
)
ERROR_MANAGER = np.dtype(
    {
        "names": ["error_exit", "output_message", "format_message"],
        "formats": ["i8", "i8", "i8"],
        "offsets": [0, 16, 24],
        "itemsize": 168,
    },
    align=True,
)
JCS_GRAYSCALE, JCS_RGB, JCS_EXT_BGR, JDCT_ISLOW, JDCT_IFAST, JMSG_LENGTH_MAX = 1, 2, 8, 0, 1, 200

_ROWS_PER_CALL = 16
_STATE = record(
    jump=(np.int64, 64),  # room for any platform's jmp_buf; first, so that it is aligned as the scratch memory is
    info=DECOMPRESS,
    errors=ERROR_MANAGER,
    message=np.int64,
    crop=(np.uint32, 2),
    rows=(np.int64, _ROWS_PER_CALL),
)
_STATE_TYPE = numba.from_dtype(_STATE)
STATE_BYTES = -(-_STATE.itemsize // 64) * 64  # the pixels follow it in the scratch memory

_JOB = record(
    data=np.int64,
    size=np.int64,  # 0 for a sample that is decoded elsewhere
    image_height=np.int64,
    image_width=np.int64,
    top=np.int64,
    left=np.int64,
    height=np.int64,
    width=np.int64,
    channels=np.int64,
    color_space=np.int64,
    dct_method=np.int64,
    on_error=np.int64,
    on_warning=np.int64,
    message=(np.uint8, JMSG_LENGTH_MAX),
)

_library = Library()
_std_error = _library.function("jpeg_std_error", POINTER, POINTER)
_create = _library.function("jpeg_CreateDecompress", VOID, POINTER, INT, LONG)
_mem_src = _library.function("jpeg_mem_src", VOID, POINTER, POINTER, LONG)
_read_header = _library.function("jpeg_read_header", INT, POINTER, INT)
_start = _library.function("jpeg_start_decompress", INT, POINTER)
_crop_scanline = _library.function("jpeg_crop_scanline", VOID, POINTER, POINTER, POINTER)
_skip_scanlines = _library.function("jpeg_skip_scanlines", INT, POINTER, INT)
_read_scanlines = _library.function("jpeg_read_scanlines", INT, POINTER, POINTER, INT)
_destroy = _library.function("jpeg_destroy_decompress", VOID, POINTER)
_longjmp = c_function("_longjmp", VOID, POINTER, INT)
_DECOMPRESS_BYTES = DECOMPRESS.itemsize


@functools.cache
def obstacle() -> str | None:
    """Why JPEGs must go through Pillow instead, or None. Tries the library on a small image."""
    try:
        _library.bind(ctypes.CDLL(Image.core.__file__))
    except (OSError, AttributeError) as error:
        return f"this Pillow does not expose libjpeg-turbo ({error})"
    encoded = io.BytesIO()
    Image.fromarray(np.arange(32 * 48 * 3).astype(np.uint8).reshape(32, 48, 3)).save(encoded, "JPEG")
    data, expected = np.frombuffer(encoded.getvalue(), np.uint8), np.asarray(Image.open(encoded))[9:30, 18:]
    start, size, image_size = np.array([[9, 16]]), np.array([[21, 32]]), np.array([[32, 48]])
    chain = Chain([job(address(data), data.size, image_size, start, size, 3, types.RGB, False)], np.zeros(1, np.int64))
    scratch = np.zeros(STATE_BYTES + 21 * 32 * 3, np.uint8)
    chain.run(address(scratch))
    if failures := chain.failures():
        return f"Pillow's libjpeg is not the build expected ({failures[0]})"
    same = np.array_equal(scratch[STATE_BYTES:].reshape(21, 32, 3)[:, 2:], expected)
    return None if same else "Pillow's libjpeg gives other pixels when it is called directly"


def description() -> str:
    if reason := obstacle():
        return f"Pillow, one Python call per image, because {reason}"
    return f"libjpeg-turbo {features.version('libjpeg_turbo')}, without the GIL"


def job(
    data: Array | int,
    sizes: Array | int,
    image_sizes: Array,
    start: Array,
    size: Array,
    channels: Array | int,
    output_type: DALIImageType,
    fast_idct: bool,
) -> Task:
    """A task that decodes windows, whose left edges lie on block boundaries, to `STATE_BYTES` into the scratch memory."""
    jobs = np.empty(len(start), _JOB)
    jobs["data"], jobs["size"], jobs["channels"] = data, sizes, channels
    jobs["image_height"], jobs["image_width"] = image_sizes.T
    (jobs["top"], jobs["left"]), (jobs["height"], jobs["width"]) = start.T, size.T
    jobs["color_space"] = np.where(channels == 1, JCS_GRAYSCALE, JCS_EXT_BGR if output_type == types.BGR else JCS_RGB)
    jobs["dct_method"] = JDCT_IFAST if fast_idct else JDCT_ISLOW
    jobs["on_error"], jobs["on_warning"] = _on_error.address, _on_warning.address

    def explain(index: int) -> Exception:
        message = jobs["message"][index].tobytes().partition(b"\0")[0].decode(errors="replace")
        return ValueError(f"a damaged JPEG file: {message or 'its headers contradict each other'}")

    return Task(_decode, jobs, explain)


@callback(DECOMPRESS)
def _on_error(info: Row) -> int:
    """libjpeg reports an error by calling this, which must not return."""
    state = array_at(info.client_data, 1, _STATE_TYPE)[0]
    call(state.errors.format_message, (info, state.message))
    _longjmp(address_of(state.jump), 1)
    return 0


@callback(DECOMPRESS)
def _on_warning(info: Row) -> int:
    """Like Pillow, decode what libjpeg can recover from, and print nothing."""
    return 0


@task(_JOB)
def _decode(job: Row, scratch: int) -> bool:
    if job.size == 0:
        return True
    state = array_at(scratch, 1, _STATE_TYPE)[0]
    info, handle = state.info, address_of(state.info)
    for n in range(STATE_BYTES):
        array_at(scratch, STATE_BYTES, np.uint8)[n] = 0
    info.err, info.client_data = _std_error(address_of(state.errors)), scratch
    state.errors.error_exit, state.errors.output_message = job.on_error, job.on_warning
    state.message, job.message[0] = address_of(job.message), 0
    if setjmp(address_of(state.jump)):
        _destroy(handle)
        return False

    _create(handle, VERSION, _DECOMPRESS_BYTES)
    _mem_src(handle, job.data, job.size)
    _read_header(handle, 1)
    # The buffer was sized from our own reading of the header, so nothing is decoded unless libjpeg agrees with it.
    ok = info.image_height == job.image_height and info.image_width == job.image_width
    if ok:
        info.out_color_space, info.dct_method = job.color_space, job.dct_method
        _start(handle)
        state.crop[0], state.crop[1] = job.left, job.width
        _crop_scanline(handle, address_of(state.crop), address_of(state.crop[1:]))
        ok = state.crop[0] == job.left and info.output_width == job.width and info.output_components == job.channels
    ok = ok and _skip_scanlines(handle, job.top) == job.top
    done = 0
    while ok and done < job.height:
        wanted = min(_ROWS_PER_CALL, job.height - done)
        for n in range(wanted):
            state.rows[n] = scratch + STATE_BYTES + (done + n) * job.width * job.channels
        count = _read_scanlines(handle, address_of(state.rows), wanted)
        ok, done = count > 0, done + count
    _destroy(handle)
    return bool(ok)
