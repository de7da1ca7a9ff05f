"""Whether a file ends before its container says that it does. FFmpeg takes such an end for the real one."""

import os
from typing import BinaryIO

_MATROSKA, _BOXES_WITH_MEDIA = b"\x1a\x45\xdf\xa3", (b"mdat", b"moov", b"moof")
_FIRST_BOXES = (b"ftyp", b"styp", b"wide", b"free", b"skip", *_BOXES_WITH_MEDIA)
_UNKNOWN_RIFF_SIZE = 2**32 - 1  # as written to a pipe


def is_cut_short(source: str | BinaryIO) -> bool:
    """For MP4, Matroska and AVI, whose outermost parts state their lengths. `source` is closed."""
    with open(source, "rb") if isinstance(source, str) else source as file:
        head, size, position = file.read(8), file.seek(0, os.SEEK_END), 0
        measure = _element if head.startswith(_MATROSKA) else _box if head[4:] in _FIRST_BOXES else _chunk
        while position < size:
            file.seek(position)
            length, has_media = measure(file.read(16))
            if not length or position + length > size:
                return bool(length) and has_media  # anything may trail the last part
            position += length
    return False


# Each gives the length of the part that starts with `head`, or 0 if it is not stated, and whether it holds media.


def _box(head: bytes) -> tuple[int, bool]:
    length = int.from_bytes(head[:4])
    length = int.from_bytes(head[8:].ljust(8, b"\xff")) if length == 1 else length
    return length * (length >= 8), head[4:8] in _BOXES_WITH_MEDIA


def _chunk(head: bytes) -> tuple[int, bool]:
    length = int.from_bytes(head[4:8], "little")
    return (8 + length) * (head.startswith(b"RIFF") and length != _UNKNOWN_RIFF_SIZE), True


def _element(head: bytes) -> tuple[int, bool]:
    if not head.startswith((_MATROSKA, b"\x18\x53\x80\x67")) or len(head) < 5 or not head[4]:  # a header or a segment
        return 0, False
    width = 9 - head[4].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[4 : 4 + width]) & unknown
    return (4 + width + length) * (length != unknown), True
