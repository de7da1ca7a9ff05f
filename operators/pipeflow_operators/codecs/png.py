"""Plain 8-bit PNGs without the GIL, by the zlib that Pillow's wheel links. Pillow decodes every other kind."""

import ctypes
import functools
import warnings
from typing import Any

import numpy as np
from PIL import _imaging

from pipeflow.custom import Row, Window, helper, record
from pipeflow.custom.kernels import Task, array_at, task
from pipeflow.native.foreign import INT, LONG, POINTER, Library, address_of, big_endian, c_function
from pipeflow.types import Array

u64 = np.uint64

PALETTE, DIRECT = -2, -1  # a header's `coding`

_SIGNATURE = u64(int.from_bytes(b"\x89PNG\r\n\x1a\n"))
_IHDR, _PLTE, _IDAT, _IEND, _TRNS, _EXIF, _ACTL = map(int.from_bytes, b"IHDR PLTE IDAT IEND tRNS eXIf acTL".split())
_RAW_PROFILE = u64(int.from_bytes(b"Raw prof"))  # begins a text chunk that may hold EXIF
_CHANNELS = np.array([1, 0, 3, 3, 2, 0, 4, 0])  # by colour type
_Z_OK, _Z_BUF_ERROR = 0, -5
_PALETTE_BYTES = 3 * 256

# The size is 0 for a file that is decoded elsewhere.
_JOB = record(
    **dict.fromkeys(("data", "size", "height", "width", "stored"), np.int64),
    **dict.fromkeys(("top", "left", "rows", "columns", "channels", "pixels", "workspace"), np.int64),
    inflated=(np.int64, 1),
    paletted=np.bool_,
    picks=(np.uint8, 4),  # the stored channel, or the palette's, that each output channel takes
)

_zlib = Library()
_uncompress = _zlib.function("uncompress", INT, POINTER, POINTER, POINTER, LONG)
_crc32 = _zlib.function("crc32", LONG, LONG, POINTER, INT)
_memcpy = c_function("memcpy", POINTER, POINTER, POINTER, LONG)


@functools.cache
def available() -> bool:
    try:
        _zlib.bind(ctypes.CDLL(_imaging.__file__))
    except (OSError, AttributeError) as error:
        reason = f"this Pillow does not expose zlib ({error}). Pillow from PyPI or conda-forge does"
        warnings.warn(f"PNGs are decoded slowly, through Pillow, because {reason}", stacklevel=1)
        return False
    return True


def decoding(
    files: tuple[Array, Array],
    headers: Array,
    region: Window,
    channels: Array,
    offset: int,
    *,
    bgr: bool,
    indices: bool,
) -> tuple[Task, int]:
    """A task that decodes to `offset` in the scratch memory, and how much of that it needs."""
    jobs, has_palette = np.empty(len(headers), _JOB), headers["coding"] == PALETTE
    (jobs["data"], jobs["size"]), jobs["height"], jobs["width"] = files, headers["height"], headers["width"]
    (jobs["top"], jobs["left"]), (jobs["rows"], jobs["columns"]) = region.start.T, region.size.T
    jobs["stored"], jobs["paletted"] = np.where(has_palette, 1, headers["channels"]), has_palette & (not indices)
    from_grey = (headers["channels"] < 3) & (channels == 3)
    jobs["channels"], jobs["picks"] = channels, ~from_grey[:, None] * np.array([2, 1, 0, 3] if bgr else [0, 1, 2, 3])
    jobs["pixels"], jobs["workspace"] = offset, offset + jobs["rows"] * jobs["columns"] * channels
    needed = jobs["workspace"] + (jobs["height"] + 1) * (jobs["width"] * jobs["stored"] + 1) + _PALETTE_BYTES
    task = Task(_decode, jobs, lambda index: ValueError("a damaged PNG file: its data is short or fails a checksum"))
    return task, int(((needed + jobs["size"]) * (jobs["size"] > 0)).max())


@helper
def read_header(data: Array, header: Row) -> None:
    """Fill the header if this is a whole PNG of the kind that `_decode` takes."""
    if len(data) < 45 or big_endian(data, 0) != _SIGNATURE or big_endian(data, 8) != u64(13 << 32 | _IHDR):
        return
    (width, height), colour = _two_words(data, 16), min(data[25], 7)
    if data[24] != 8 or data[26] or data[27] or data[28] or not (_CHANNELS[colour] and min(width, height) > 0):
        return
    at, has_palette, has_pixels = 33, False, False
    while at + 12 <= len(data) and max(width, height) < 1 << 30:
        length, kind = _two_words(data, at)
        if length > len(data) - at - 12 or kind in (_IHDR, _TRNS, _EXIF, _ACTL):
            return
        if length >= 8 and big_endian(data, at + 8) == _RAW_PROFILE:
            return
        if kind == _PLTE and (has_palette or has_pixels or length % 3 or length > _PALETTE_BYTES):
            return
        has_palette, has_pixels = has_palette or kind == _PLTE, has_pixels or kind == _IDAT
        if kind == _IEND and (has_palette or colour != 3):
            header.height, header.width, header.channels, header.orientation = height, width, _CHANNELS[colour], 1
            header.coding, header.block_height, header.block_width = PALETTE if colour == 3 else DIRECT, 1, 1
            return
        at += length + 12


@helper
def _two_words(data: Array, at: int) -> Any:
    both = big_endian(data, at)
    return np.int64(both >> u64(32)), np.int64(both & u64(0xFFFFFFFF))


@task(_JOB)
def _decode(job: Row, scratch: int) -> bool:
    if not job.size:
        return True
    pitch = job.width * job.stored + 1  # each row begins with its filter's number
    rows = array_at(scratch + job.workspace, (job.height + 1) * pitch, np.uint8)  # the first is the zeros above the top
    palette = array_at(address_of(rows) + len(rows), _PALETTE_BYTES, np.uint8)
    for n in range(pitch):
        rows[n] = 0
    stream = address_of(palette) + _PALETTE_BYTES
    data = array_at(job.data, job.size, np.uint8)
    size = _gather(data, stream, palette, False)
    inflated = job.inflated
    inflated[0] = job.height * pitch
    status = _uncompress(address_of(rows) + pitch, address_of(inflated), stream, size) if size > 0 else 1
    # Like Pillow, allow surplus data. zlib's checksum is then not reached, so the chunks' must hold.
    if status == _Z_BUF_ERROR and _gather(data, stream, palette, True) > 0:
        status = _Z_OK
    if status != _Z_OK or inflated[0] != job.height * pitch:
        return False
    for y in range(1, job.height + 1):  # all rows, so that damage fails every window alike
        if rows[y * pitch] > 4:
            return False
    pixels = array_at(scratch + job.pixels, job.rows * job.columns * job.channels, np.uint8)
    end = (job.left + job.columns) * job.stored  # nothing depends on what lies to its right
    for y in range(job.top + job.rows):
        above, row = rows[y * pitch + 1 :], rows[(y + 1) * pitch + 1 :]
        _unfilter(rows[(y + 1) * pitch], row[:end], above, job.stored)
        if y >= job.top:
            _pick(job, row[job.left * job.stored :], palette, pixels[(y - job.top) * job.columns * job.channels :])
    return True


@helper
def _gather(data: Array, stream: int, palette: Array, check_data: bool) -> int:
    """Join the image data's chunks, and read the palette. Gives the size, or -1 if a checksum fails."""
    at, size = 8, 0
    for n in range(len(palette)):
        palette[n] = 0
    while at + 12 <= len(data):
        length, kind = _two_words(data, at)
        if kind == _IEND or length > len(data) - at - 12:
            break
        start = address_of(data) + at + 8
        checked = kind in (_IHDR, _PLTE) or (check_data and kind == _IDAT)
        if checked and _crc32(0, start - 4, length + 4) != _two_words(data, at + length + 4)[1]:
            return -1
        if kind == _IDAT:
            _memcpy(stream + size, start, length)
            size += length
        elif kind == _PLTE:
            _memcpy(address_of(palette), start, min(length, len(palette)))
        at += length + 12
    return size


@helper
def _unfilter(kind: int, row: Array, above: Array, step: int) -> None:
    if kind == 2:
        for x in range(len(row)):
            row[u64(x)] += above[u64(x)]
    for c in range(step if kind in (1, 3, 4) else 0):  # channel by channel, so that the left pixel stays in a register
        left = corner = 0
        for x in range(c, len(row), step):
            up = np.int64(above[u64(x)])
            guess = left if kind == 1 else (left + up) >> 1 if kind == 3 else _paeth(left, up, corner)
            row[u64(x)] = left = (row[u64(x)] + guess) & 255
            corner = up  # type: ignore[assignment]


@helper
def _paeth(left: Any, up: Any, corner: Any) -> Any:
    """Whichever is nearest to left + up - corner, in a form that needs no branch."""
    low, high, threshold = min(left, up), max(left, up), 3 * corner - left - up
    return high if threshold <= low else low if high <= threshold else corner


@helper
def _pick(job: Row, row: Array, palette: Array, pixels: Array) -> None:
    columns, stored, channels = job.columns, job.stored, job.channels
    if stored == channels and not job.paletted and job.picks[0] == 0:
        _memcpy(address_of(pixels), address_of(row), columns * channels)
        return
    for c in range(channels):
        pick, paletted = np.int64(job.picks[c]), job.paletted
        for x in range(columns):
            value = palette[u64(3 * row[u64(x)] + pick)] if paletted else row[u64(x * stored + pick)]
            pixels[u64(x * channels + c)] = value
