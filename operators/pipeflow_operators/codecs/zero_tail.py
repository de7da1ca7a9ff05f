"""Noticing an image file whose end is zeros, as an interrupted download into reserved space leaves it.

Decoders take the zeros for data, and invent pixels. Zeros that follow a whole image are only padding.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import WebPImagePlugin

_RUN = 16  # zeros that compressed data does not end with by chance
_END = b"\xff\xd9"  # of a JPEG or a JPEG 2000 code stream
_TIFF_TABLES = (273, 279, 324, 325, 347)  # where the strips or tiles are, and JPEG's tables
_TIFF_RAW, _TIFF_MAY_END_IN_ZEROS = 1, (34887, 50001)  # LERC and WebP


def check(image: Any, data: bytes) -> None:
    """`image` is the file as `open_image` gives it."""
    if data.endswith(bytes(3)) and _CHECKS[image.format](image, data, tail := len(data.rstrip(b"\0"))):
        raise ValueError(
            f"the {image.format} file is truncated: its last {len(data) - tail:,} bytes are zeros, as after an "
            "interrupted download or copy"
        )


def _jpeg(image: Any, data: bytes, tail: int) -> bool:
    return data.find(_END, image.fp.tell()) < 0  # from the first scan on, since a thumbnail has an end too


def _jpeg2000(image: Any, data: bytes, tail: int) -> bool:
    return data.find(_END, data.rfind(b"\xff\x90\0\x0a") + 12) < 0  # after the last tile's header


def _gif(image: Any, data: bytes, tail: int) -> bool:
    return not data.endswith(b"\0;", 0, tail)


def _png(image: Any, data: bytes, tail: int) -> bool:
    at = 8
    while at + 8 <= tail and (kind := data[at + 4 : at + 8]) != b"IEND":
        at += 12 + int.from_bytes(data[at : at + 4])
        if kind == b"IDAT" and at - 4 > tail:
            return True
    return False


def _webp(image: Any, data: bytes, tail: int) -> bool:
    """Flat pictures do end in zeros, but then the decoder needs every one of them."""
    at, size = 12, 8 + int.from_bytes(data[4:8], "little")
    while at + 8 <= size:
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        if at >= tail:
            return True
        if data[at : at + 4] in (b"VP8 ", b"VP8L") and at + 8 + length >= tail + _RUN:
            kept = (length - _RUN // 2) & ~1
            body = data[8 : at + 4] + kept.to_bytes(4, "little") + data[at + 8 : at + 8 + kept]
            try:
                WebPImagePlugin.WebPImageFile(io.BytesIO(b"RIFF" + len(body).to_bytes(4, "little") + body)).load()
            except OSError:
                return at + 8 + length + 1 < size  # the chunks that follow are lost
            return True
        at += 8 + length + length % 2
    return False


def _heif(image: Any, data: bytes, tail: int) -> bool:
    """Coded pictures end with a set bit, but EXIF, which may come last, need not."""
    exif = image.info.get("exif") or b""
    allowed = _RUN + (len(exif) - len(used) if (used := exif.rstrip(b"\0")) else 0)
    return any(kind == b"mdat" and end >= tail + allowed for kind, end in _boxes(data, tail))


def _boxes(data: bytes, limit: int) -> Iterator[tuple[bytes, int]]:
    """Each one's kind and end."""
    at = 0
    while at + 8 <= limit:
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        at += (int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size) or len(data) - at
        yield kind, at


def _tiff(image: Any, data: bytes, tail: int) -> bool:
    page = image.page
    if any(tag.valueoffset >= tail for tag in page.tags if tag.code in _TIFF_TABLES):
        return True
    # A strip with neither a place nor a size is a sparse file's way to store zeros.
    if any(bool(at) != bool(size) for at, size in zip(page.dataoffsets, page.databytecounts, strict=False)):
        return True
    start, size = max(zip(page.dataoffsets, page.databytecounts, strict=False))
    if page.compression != _TIFF_RAW:
        return page.compression not in _TIFF_MAY_END_IN_ZEROS and start + size >= tail + _RUN
    samples = page.samplesperpixel if page.planarconfig == 1 else 1
    pitch = -(-(page.tilewidth or page.imagewidth) * samples * image.bits // 8)
    return _stops_mid_row(data[min(page.dataoffsets) : start + size], pitch)


def _bmp(image: Any, data: bytes, tail: int) -> bool:
    tile = image.tile[0]
    if tile.codec_name != "raw":
        return not data.endswith(b"\0\1", 0, tail)  # the last code of run lengths
    return _stops_mid_row(data[tile.offset :][: tile.args[1] * image.height], tile.args[1])


def _pnm(image: Any, data: bytes, tail: int) -> bool:
    pixels = data[image.tile[0].offset :]
    return len(pixels) % image.height == 0 and _stops_mid_row(pixels, len(pixels) // image.height)


def _stops_mid_row(pixels: bytes, pitch: int) -> bool:
    """Uncompressed zeros may be black. They are not if a photograph's full rows break off within one, for good."""
    tail = len(pixels.rstrip(b"\0"))
    if not pitch or tail < 2 * pitch or len(pixels) - tail < pitch or (missing := -tail % pitch) < _RUN // 2:
        return False
    last = np.frombuffer(pixels[tail - pitch : tail], np.uint8)  # it begins with what lies above the gap
    lit = last[:missing].mean() > 16 and last[-_RUN:].mean() > 16
    return bool(lit and np.count_nonzero(last) > 0.9 * pitch and len(np.unique(last)) > 32)


_CHECKS = {
    "JPEG": _jpeg, "JPEG2000": _jpeg2000, "GIF": _gif, "PNG": _png, "WEBP": _webp,
    "AVIF": _heif, "HEIF": _heif, "TIFF": _tiff, "BMP": _bmp, "PPM": _pnm,
}  # fmt: skip
