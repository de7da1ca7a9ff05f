"""Reading JPEG headers without the GIL. Anything unusual or damaged is left to Pillow, to read or to refuse."""

from typing import Any

import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at, task
from pipeflow.types import Array
from pipeflow_operators.codecs import png

HEADER = record(
    height=np.int32,  # as stored, before any orientation
    width=np.int32,
    channels=np.int32,
    orientation=np.int32,
    coding=np.int32,
    block_height=np.int32,  # a decoded window starts at a multiple of these: the smallest coded unit, in pixels
    block_width=np.int32,
)
# `coding` may also be one of png.py's, which are negative.
# Of these, all but the first are whole, 8-bit, Huffman-coded JPEGs in grey or three colours. An UNUSUAL one is stored
# as RGB, which nvJPEG takes for YCbCr, or has a subsampling other than 4:4:4, 4:2:2 and 4:2:0.
OTHER, UNUSUAL, BASELINE, PROGRESSIVE = range(4)

FILE = record(data=np.int64, size=np.int64, scans=np.int64, header=HEADER)

_START, _END, _SCAN, _APP1, _APP14, _HUFFMAN_TABLE = 0xD8, 0xD9, 0xDA, 0xE1, 0xEE, 0xC4
_BASELINE_FRAME, _EXTENDED_FRAME, _PROGRESSIVE_FRAME, _LAST_FRAME = 0xC0, 0xC1, 0xC2, 0xCF
_EXIF = 0x457869660000  # "Exif" and two zeros
_ADOBE, _NAMED_R = 0x41646F6265, ord("R")
_ORIENTATION_TAG = 0x0112
_SHORTS, _LONGS = (3, 8), (4, 9)  # a tag's types, unsigned and signed


@task(FILE)
def read_header(file: Row, scratch: int) -> bool:
    data, header = array_at(file.data, file.size, np.uint8), file.header
    header.coding, header.orientation, file.scans = OTHER, 0, 0
    if len(data) < 2 or data[0] != 0xFF or data[1] != _START:
        png.read_header(data, header)
        return True
    file.scans = _count_scans(data)
    at, coding, usual = 2, OTHER, True
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        end = at + 2 + _number(data, at + 2, 2, False)
        if marker < _BASELINE_FRAME or 0xD0 <= marker <= _END or not at + 4 <= end <= len(data):
            break
        segment = data[at + 4 : end]
        if marker == _SCAN:
            header.orientation = max(header.orientation, 1)
            if coding != OTHER and _has_end(data[end:]):
                header.coding = coding if usual or header.channels == 1 else UNUSUAL
            break
        if marker == _APP1 and header.orientation == 0 and _number(segment, 0, 6, False) == _EXIF:
            header.orientation = _orientation(segment[6:])
        elif marker == _APP14 and _number(segment, 0, 5, False) == _ADOBE:
            usual &= _number(segment, 11, 1, False) != 0  # the colour transform
        elif marker <= _LAST_FRAME and marker != _HUFFMAN_TABLE:
            if coding != OTHER or marker > _PROGRESSIVE_FRAME or not _read_frame(segment, header):
                break
            coding = PROGRESSIVE if marker == _PROGRESSIVE_FRAME else BASELINE
            usual &= _is_usual(segment)
            if coding == PROGRESSIVE:
                # Where scans are missing, libjpeg smooths each block with its neighbours, but not those left of a crop.
                header.block_width = header.width
        at = end
    return True


@helper
def _count_scans(data: Array) -> int:
    """Of any kind of JPEG, finding markers as libjpeg does. An ordinary file is read only as far as its one scan."""
    at, scans, channels = 2, 0, -1
    while at + 4 <= len(data):
        marker = data[at + 1]
        if data[at] != 0xFF or marker in (0, 1, 0xFF) or 0xD0 <= marker <= _START:
            at += 1
            continue
        if marker == _END:
            break
        if marker in (_BASELINE_FRAME, _EXTENDED_FRAME):
            channels = _number(data, at + 9, 1, False)
        elif marker == _SCAN:
            scans += 1
            if scans == 1 and _number(data, at + 4, 1, False) == channels:
                break
        at += 2 + _number(data, at + 2, 2, False)
    return scans


@helper
def _read_frame(frame: Array, header: Row) -> bool:
    precision, channels = _number(frame, 0, 1, False), _number(frame, 5, 1, False)
    header.height, header.width, header.channels = _number(frame, 1, 2, False), _number(frame, 3, 2, False), channels
    header.block_height = header.block_width = 8
    for channel in range(channels):
        sampling = _number(frame, 7 + 3 * channel, 1, False)
        header.block_height = max(header.block_height, 8 * (sampling & 15))
        header.block_width = max(header.block_width, 8 * (sampling >> 4))
    return bool(precision == 8 and (channels == 1 or channels == 3) and header.height > 0 and header.width > 0)


@helper
def _is_usual(frame: Array) -> bool:
    luma, blue, red = _number(frame, 7, 1, False), _number(frame, 10, 1, False), _number(frame, 13, 1, False)
    return bool(_number(frame, 6, 1, False) != _NAMED_R and luma in (0x11, 0x21, 0x22) and blue == red == 0x11)


@helper
def _orientation(tiff: Array) -> Any:
    little = _number(tiff, 0, 2, False) == 0x4949
    directory = _number(tiff, 4, 4, little)
    for n in range(_number(tiff, directory, 2, little)):
        entry = directory + 2 + 12 * n
        kind = _number(tiff, entry + 2, 2, little)
        if _number(tiff, entry, 2, little) == _ORIENTATION_TAG and (kind in _SHORTS or kind in _LONGS):
            value = _number(tiff, entry + 8, 2 if kind in _SHORTS else 4, little)
            return value if 1 <= value <= 8 else 1
    return 1


@helper
def _has_end(scans: Array) -> bool:
    """Decoding a crop never reaches the file's end, so without this a truncated file would fail for only some crops."""
    for at in range(len(scans) - 2, -1, -1):  # noqa: SIM110 - Numba has no generator expressions
        if scans[at] == 0xFF and scans[at + 1] == _END:
            return True
    return False


@helper
def _number(data: Array, at: int, size: int, little_endian: bool) -> Any:
    """An unsigned integer, or 0 if it lies outside the data. Every field is read through here."""
    value = np.int64(0)
    if at + size <= len(data):
        for n in range(size):
            value = value << 8 | np.int64(data[at + (size - 1 - n if little_endian else n)])
    return value
