"""The samples that Pillow would cut to 8 bits, or would scale although they are ids."""

import io
import re
from typing import Any

import numpy as np

from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs.samples import Request, Samples

_PNM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}\s")  # the last number is the white


def read(image: Any, data: bytes, request: Request) -> Samples | None:
    """None if Pillow's own pixels serve. `image` is the file opened by Pillow, and not yet loaded."""
    reader = {"PNG": _png, "PPM": _pnm, "JPEG2000": _jpeg2000, "AVIF": _avif, "HEIF": _heif}.get(image.format)
    if reader is None or (request.dtype == np.uint8 and not request.ids):
        return None
    if (samples := reader(image, data, request.ids)) is None:
        return None
    values, white = np.atleast_3d(samples.values), samples.white
    if request.ids or white == 65535:
        return Samples(values, white)
    return Samples(np.rint(values * (65535 / white)).astype(np.uint16), 65535)


def _png(image: Any, data: bytes, ids: bool) -> Samples | None:
    tile = image.tile[0]
    if ids and tile.args in ("L;2", "L;4"):
        white = (1 << int(tile.args[-1])) - 1
        return Samples(np.asarray(image) // (255 // white), white)

    def unpacked(rawmode: str) -> Array:
        again = type(image)(io.BytesIO(data))
        again.tile = [again.tile[0]._replace(args=rawmode)]
        return np.asarray(again)

    if tile.args == "LA;16B":  # which Pillow presents as RGBA
        return Samples(unpacked("RGBA").view(">u2").astype(np.uint16)[..., [0, 0, 0, 1]], 65535)
    if tile.args in ("RGB;16B", "RGBA;16B"):  # Pillow keeps the high byte. Told the wrong order, it keeps the other
        return Samples(np.asarray(image).astype(np.uint16) << 8 | unpacked(f"{image.mode};16L"), 65535)
    return None


def _pnm(image: Any, data: bytes, ids: bool) -> Samples | None:
    if not (header := _PNM_HEADER.match(data)) or (white := int(header[2])) == 255:
        return None
    shape, body = (image.height, image.width, len(image.getbands())), data[header.end() :]
    dtype, count = np.dtype(">u2" if white > 255 else "u1"), shape[0] * shape[1] * shape[2]
    if header[1] in b"23":
        values = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], np.uint16)
    else:
        values = np.frombuffer(body, dtype, min(count, len(body) // dtype.itemsize))
    if len(values) < count:
        raise ValueError("the PNM file is truncated")
    return Samples(np.minimum(values, white).astype(np.uint16).reshape(shape), white)


def _jpeg2000(image: Any, data: bytes, ids: bool) -> Samples | None:
    depth = data[data.index(b"\xff\x4f\xff\x51") + 42]  # of the first component, in the SIZ segment
    bits, signed = (depth & 127) + 1, depth >> 7
    if image.mode in ("L", "I;16") and bits <= 16:  # Pillow shifts these up to 8 or 16 bits, and loses none
        shift = (8 if image.mode == "L" else 16) - bits
        if shift >= 0:
            values = np.asarray(image) >> shift
            return (
                Samples(values.astype(np.int16) - (1 << bits - 1) if signed else values, (1 << bits) - 1)
                if ids
                else None
            )
    if bits <= 8 or image.mode in ("P", "PA", "CMYK"):
        return None
    values = import_extra("imagecodecs", "formats").jpeg2k_decode(data, numthreads=1)
    return Samples(values.astype(np.int64) + (1 << bits - 1) if signed and not ids else values, (1 << bits) - 1)


def _avif(image: Any, data: bytes, ids: bool) -> Samples | None:
    flags = data[data.index(b"av1C") + 6]
    if not flags & 0x40:  # high_bitdepth, which twelve_bit follows
        return None
    frame = {"index": 0} if image.is_animated else {}
    values = np.atleast_3d(import_extra("imagecodecs", "formats").avif_decode(data, numthreads=1, **frame))
    if values.shape[2] < len(image.getbands()):  # grey that Pillow presents as colour
        values = values[..., [0, 0, *range(values.shape[2])]]
    return Samples(values, 4095 if flags & 0x20 else 1023)


def _heif(image: Any, data: bytes, ids: bool) -> Samples | None:
    if (bits := image.info.get("bit_depth", 8)) <= 8:
        return None
    heif = import_extra("pillow_heif", "heif").open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    return Samples(np.asarray(heif), (1 << bits) - 1)
