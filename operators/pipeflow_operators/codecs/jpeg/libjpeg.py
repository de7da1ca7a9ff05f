"""Decoding a window of a JPEG without the GIL, by calling the libjpeg-turbo that Pillow links."""

import ctypes
import functools
import io
import warnings

import numba
import numpy as np
from PIL import Image, _imaging, features

from pipeflow import types
from pipeflow.custom import Row, Window, address, helper, record
from pipeflow.custom.kernels import Chain, Task, array_at, task
from pipeflow.native.foreign import INT, POINTER, VOID, address_of, c_function, call, callback, once_compiled, setjmp
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.codecs.jpeg import huffman
from pipeflow_operators.codecs.jpeg import libjpeg_abi as abi
from pipeflow_operators.codecs.jpeg.header import BASELINE, HEADER

_ROWS_PER_CALL = 16
_FILES_PER_DECOMPRESSOR = 16  # each leaves its tables in a list that libjpeg walks for every allocation
_SMALL_FILE = 6000  # bytes; below this, building the fast Huffman tables costs more than it saves
_STATE = record(
    huffman=huffman.STATE,  # first, so that `client_data` points at both
    jump=(np.int64, 64),  # room for any platform's jmp_buf
    info=abi.DECOMPRESS,
    errors=abi.ERROR_MANAGER,
    files=np.int64,  # that `info` has decoded
    message=np.int64,
    crop=(np.uint32, 2),
    rows=(np.int64, _ROWS_PER_CALL),
)
_STATE_TYPE, _ENTROPY_DECODER = numba.from_dtype(_STATE), numba.from_dtype(abi.ENTROPY_DECODER)
_DECOMPRESS_BYTES, _HUFFMAN_BYTES = abi.DECOMPRESS.itemsize, huffman.STATE.itemsize
PIXELS_OFFSET = -(-_STATE.itemsize // 64) * 64  # the scratch memory holds the state, the pixels, then Huffman's memory

_JOB = record(
    data=np.int64,
    size=np.int64,  # 0 for a sample that is decoded elsewhere
    header=HEADER,  # as it is after the reduction
    reduction=np.int64,
    top=np.int64,
    left=np.int64,
    height=np.int64,
    width=np.int64,
    channels=np.int64,
    color_space=np.int64,
    dct_method=np.int64,
    on_error=np.int64,
    on_warning=np.int64,
    decode_mcu=np.int64,  # 0 for libjpeg's own
    huffman_offset=np.int64,
    message=(np.uint8, abi.JMSG_LENGTH_MAX),
)

_longjmp = c_function("_longjmp", VOID, POINTER, INT)


def prepare() -> None:
    """Load the kernels, and announce it if JPEGs will take a slower path."""
    _load()
    once_compiled(fast_huffman)


@functools.cache
def obstacle() -> str | None:
    """Why JPEGs must go through Pillow instead, or None."""
    return _load() or _try_out(fast=False)


def _load() -> str | None:
    try:
        abi.library.bind(ctypes.CDLL(_imaging.__file__))
    except (OSError, AttributeError) as error:
        return f"this Pillow does not expose libjpeg-turbo ({error})"
    for kernel in (_decode, huffman.decode_mcu, _on_error, _on_warning, _keep_decompressor):
        kernel.load()
    return None


@functools.cache
def fast_huffman() -> bool:
    """Whether to replace libjpeg's Huffman stage. That writes to a private structure, so only in versions known."""
    version = features.version("libjpeg_turbo") or ""
    if reason := obstacle():
        remedy = "Pillow from PyPI or conda-forge has the library that the fast path needs"
        warnings.warn(f"JPEGs are decoded slowly, whole and through Pillow, because {reason}. {remedy}", stacklevel=1)
    elif not version.startswith(("2.1.", "3.0.", "3.1.", "3.2.")) or _try_out(fast=True):
        reason = f"pipeflow's Huffman stage does not know libjpeg-turbo {version}"
        remedy = "Update pipeflow, or install a Pillow with libjpeg-turbo 2.1 to 3.2"
        warnings.warn(f"JPEGs are decoded more slowly than they could be, because {reason}. {remedy}", stacklevel=1)
    return not reason


def description() -> str:
    if reason := obstacle():
        return f"Pillow, one Python call per image, because {reason}"
    stage = "pipeflow's" if fast_huffman() else "its own"
    return f"libjpeg-turbo {features.version('libjpeg_turbo')} with {stage} Huffman stage, without the GIL"


def decoding(
    files: tuple[Array, Array],
    headers: Array,
    window: Window,
    channels: Array,
    output_type: DALIImageType,
    *,
    reduction: Array | int = 1,
    fast_idct: bool = False,
    fast: bool = False,
) -> tuple[Task, int]:
    """A task that decodes to `PIXELS_OFFSET` in the scratch memory, and how much of that it needs.

    `files` are addresses and sizes. Each window's left edge must lie on a block boundary.
    """
    jobs = np.empty(len(headers), _JOB)
    (jobs["data"], jobs["size"]), jobs["header"], jobs["channels"] = files, headers, channels
    (jobs["top"], jobs["left"]), (jobs["height"], jobs["width"]) = window.start.T, window.size.T
    colour = abi.JCS_EXT_BGR if output_type == types.BGR else abi.JCS_RGB
    jobs["color_space"] = np.where(channels == 1, abi.JCS_GRAYSCALE, colour)
    jobs["reduction"] = reduction
    jobs["dct_method"] = abi.JDCT_IFAST if fast_idct else abi.JDCT_ISLOW
    jobs["on_error"], jobs["on_warning"] = _on_error.address, _on_warning.address
    jobs["decode_mcu"] = (jobs["size"] >= _SMALL_FILE) * huffman.decode_mcu.address if fast else 0
    pixels = jobs["height"] * jobs["width"] * channels * (jobs["size"] > 0)
    jobs["huffman_offset"] = PIXELS_OFFSET + (pixels + 63) // 64 * 64

    def explain(index: int) -> Exception:
        message = jobs["message"][index].tobytes().partition(b"\0")[0].decode(errors="replace")
        return ValueError(f"a damaged JPEG file: {message or 'its headers contradict each other'}")

    scratch = int((jobs["huffman_offset"] + jobs["size"]).max()) + huffman.MEMORY_BYTES
    return Task(_decode, jobs, explain, bracket=_keep_decompressor), scratch


def _try_out(*, fast: bool) -> str | None:
    """Decode part of a small image directly and through Pillow. Returns what went wrong, if anything."""
    encoded = io.BytesIO()
    noise = (np.arange(64 * 96 * 3) ** 2 % 251).astype(np.uint8).reshape(64, 96, 3)
    Image.fromarray(noise).save(encoded, "JPEG", quality=100)
    data = np.frombuffer(encoded.getvalue(), np.uint8)
    headers = np.array([(64, 96, 3, 1, BASELINE, 16, 16)], HEADER)
    files, window = (
        (np.array([address(data)]), np.array([data.size])),
        Window(np.array([[40, 16]]), np.array([[9, 80]])),
    )
    job, size = decoding(files, headers, window, np.array([3]), types.RGB, fast=fast)
    scratch, chain = np.zeros(size, np.uint8), Chain([job], np.zeros(1, np.int64))
    chain.run(address(scratch))
    if failures := chain.failures():
        return f"Pillow's libjpeg is not the build expected ({failures[0]})"
    pixels = scratch[PIXELS_OFFSET:][: 9 * 80 * 3].reshape(9, 80, 3)
    same = np.array_equal(pixels[:, 2:], np.asarray(Image.open(encoded))[40:49, 18:])
    return None if same and bool(job.table["decode_mcu"][0]) == fast else "Pillow's libjpeg gives unexpected pixels"


@callback(abi.DECOMPRESS)
def _on_error(info: Row) -> int:
    """libjpeg reports an error by calling this, which must not return."""
    state = array_at(info.client_data, 1, _STATE_TYPE)[0]
    call(state.errors.format_message, (info, state.message))
    _longjmp(address_of(state.jump), 1)
    return 0


@callback(abi.DECOMPRESS)
def _on_warning(info: Row) -> int:
    """Like Pillow, decode what libjpeg can recover from, and print nothing."""
    return 0


@callback(np.int64, np.int64)
def _keep_decompressor(scratch: int, entering: int) -> bool:
    """Files share one, because libjpeg-turbo 3.2 runs CPUID for each, and in a virtual machine that takes 10 us."""
    state = array_at(scratch, 1, _STATE_TYPE)[0]
    if entering:
        state.info.mem = 0
    else:
        abi.destroy(address_of(state.info))
    return True


@task(_JOB)
def _decode(job: Row, scratch: int) -> bool:
    state, memory = array_at(scratch, 1, _STATE_TYPE)[0], array_at(scratch, _HUFFMAN_BYTES, np.uint8)
    while job.size:
        for n in range(len(memory)):
            memory[n] = 0
        state.info.err, state.info.client_data = abi.std_error(address_of(state.errors)), scratch
        state.errors.error_exit, state.errors.output_message = job.on_error, job.on_warning
        state.message, job.message[0] = address_of(job.message), 0
        if setjmp(address_of(state.jump)):
            abi.destroy(address_of(state.info))
            return False
        ok = _start(job, state, scratch) and _read_rows(job, state, scratch + PIXELS_OFFSET)
        abi.abort(address_of(state.info))
        if not state.huffman.lost:
            return ok
        job.decode_mcu = 0  # recovering from damage is left to libjpeg, so that the result is Pillow's
    return True


@helper
def _start(job: Row, state: Row, scratch: int) -> bool:
    info, handle = state.info, address_of(state.info)
    if not info.mem or state.files == _FILES_PER_DECOMPRESSOR:
        abi.destroy(handle)
        abi.create(handle, abi.VERSION, _DECOMPRESS_BYTES)
        state.files = 0
    state.files += 1
    for n in range(4):  # a file that lacks a table must not get the one of the file before
        info.quant_tbl_ptrs[n] = info.dc_huff_tbl_ptrs[n] = info.ac_huff_tbl_ptrs[n] = 0
    abi.mem_src(handle, job.data, job.size)
    abi.read_header(handle, 1)
    # The memory was sized from our own reading of the header, so nothing is decoded unless libjpeg agrees with it.
    height, width = -(-np.int64(info.image_height) // job.reduction), -(-np.int64(info.image_width) // job.reduction)
    if height != job.header.height or width != job.header.width:
        return False
    info.out_color_space, info.dct_method = job.color_space, job.dct_method
    info.scale_num, info.scale_denom = 1, job.reduction
    abi.start(handle)
    if job.decode_mcu and not info.arith_code and not abi.has_multiple_scans(handle):
        huffman.begin(state.huffman, info, scratch + job.huffman_offset)
        block = 8 // job.reduction if job.header.channels == 1 else job.header.block_width
        state.huffman.flat_luma = job.reduction == 8
        state.huffman.first_column, state.huffman.end_column = job.left // block, -(-(job.left + job.width) // block)
        array_at(info.entropy, 1, _ENTROPY_DECODER)[0].decode_mcu = job.decode_mcu
    state.crop[0], state.crop[1] = job.left, job.width
    abi.crop_scanline(handle, address_of(state.crop), address_of(state.crop[1:]))
    return bool(state.crop[0] == job.left and info.output_width == job.width and info.output_components == job.channels)


@helper
def _read_rows(job: Row, state: Row, pixels: int) -> bool:
    if abi.skip_scanlines(address_of(state.info), job.top) != job.top:
        return False
    done = 0
    while done < job.height:
        wanted = min(_ROWS_PER_CALL, job.height - done)
        for n in range(wanted):
            state.rows[n] = pixels + (done + n) * job.width * job.channels
        count = abi.read_scanlines(address_of(state.info), address_of(state.rows), wanted)
        if count <= 0:
            return False
        done += count
    return True
