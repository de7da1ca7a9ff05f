"""Every format but ordinary JPEG, one sample at a time: through Pillow, wherever it gives the right values."""

import importlib
import io
import zlib
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from pipeflow import types
from pipeflow.errors import import_extra
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.codecs import deep, tiff, zero_tail
from pipeflow_operators.codecs.samples import Request, Samples, converted

# Opened by class, not by `Image.open`: no other format's code ever sees the bytes, and `max_pixels` replaces
# Pillow's process-wide limit where it can.
_FORMATS = {
    "Jpeg": (b"\xff\xd8",),
    "Png": (b"\x89PNG",),
    "WebP": (b"RIFF",),
    "Bmp": (b"BM",),
    "Ppm": (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"),
    "Gif": (b"GIF87a", b"GIF89a"),
    "Jpeg2K": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
}
_AVIF_BRANDS = {b"avif", b"avis"}
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_ORIENTATION = 0x0112
# By orientation, from the upright image to the stored one: whether to mirror it, and then the quarter turns.
_UNDO_ORIENTATION = {1: (0, 0), 2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 1), 7: (1, 3), 8: (0, 3)}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def inspect(encoded: Array, max_pixels: int | None) -> tuple[int, int, int, int]:
    """The stored height and width, the channels and the orientation."""
    image = open_image(encoded.tobytes())
    width, height = _stored_size(image)
    check_size(height, width, max_pixels)
    if isinstance(image, tiff.Tiff) and max_pixels and image.footprint > max(4 * max_pixels, 1 << 24):
        raise ValueError(f"the image's bands hold {image.footprint:,} values, over 4 times max_pixels={max_pixels:,}")
    return height, width, _channels(image), orientation(image)


def decode(encoded: Array, output_type: DALIImageType, dtype: np.dtype[Any], palette_indices: bool) -> Array:
    """The HWC image as stored."""
    data, request = encoded.tobytes(), Request(output_type, dtype, palette_indices)
    image = open_image(data)
    zero_tail.check(image, data)
    if isinstance(image, tiff.Tiff):
        return converted(_tiff_samples(image, data, request), request)
    turned = orientation(image) if image.format == "HEIF" else 1
    return converted(_as_stored(deep.read(image, data, request) or _samples(image, request), turned), request)


def _samples(image: Image.Image, request: Request) -> Samples:
    if request.ids or image.mode.startswith(("I", "F")):  # converting would clip 16-bit or float grey
        values = np.atleast_3d(np.asarray(image))
        if values.dtype.kind == "u" or (image.mode == "I" and image.format != "TIFF"):
            values = values.astype(np.uint8 if values.itemsize == 1 else np.uint16, copy=False)
        return Samples(values, 65535)
    mode = _MODES[output_channels(request.output_type, _channels(image))]
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    return Samples(np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), 255)


def _tiff_samples(header: tiff.Tiff, data: bytes, request: Request) -> Samples:
    header.warn_of_what_is_left_out(request)
    if not header.suits_pillow(request):
        return header.samples(header.values(), request)
    image = _opened(_plugin("Tiff"), data)
    image.im = Image.new(image.mode, header.size, None).im  # making it, Pillow would apply its own limit
    turned = orientation(image)
    samples = _as_stored(_samples(image, request), turned)
    return header.samples(samples.values, request) if image.mode.startswith(("I", "F")) else samples


def _as_stored(upright: Samples, turned: int) -> Samples:
    """TIFF and HEIF are turned upright by their libraries."""
    mirrored, turns = _UNDO_ORIENTATION[turned]
    return Samples(np.rot90(upright.values[:, ::-1] if mirrored else upright.values, turns), upright.white)


def output_channels(output_type: DALIImageType, stored: Any) -> Any:
    return {types.ANY_DATA: stored, types.GRAY: 1}.get(output_type, 3)


def check_size(height: int, width: int, max_pixels: int | None) -> None:
    if max(height, width) >= 1 << 31 or (max_pixels is not None and height * width > max_pixels):
        limit = f"max_pixels={max_pixels:,}" if max_pixels else "what can be decoded"
        raise ValueError(f"the image is {width}x{height} pixels, which is more than {limit}")


def open_image(data: bytes) -> ImageFile.ImageFile:
    """The file with its header read."""
    if not data:
        raise ValueError("the file is empty")
    if data.startswith(tiff.SIGNATURES):
        return _opened(tiff.Tiff, data)
    for name, signatures in _FORMATS.items():
        if data.startswith(signatures):
            return _opened(_plugin(name), _tags_first(data) if name == "Png" else data)
    if data.startswith(b"ftyp", 4):
        brands = {data[at : at + 4] for at in range(8, min(int.from_bytes(data[:4]), 256), 4)}
        if brands & _AVIF_BRANDS:
            return _opened(_plugin("Avif"), data)
        if brands & _HEIF_BRANDS:
            return _opened(import_extra("pillow_heif", "heif").HeifImageFile, data)
    formats = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, PNM, GIF or JPEG 2000"
    raise ValueError(f"not a {formats} image: it starts with {data[:16]!r}")


def _plugin(name: str) -> Any:
    return getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")


def _opened(opener: Any, data: bytes) -> ImageFile.ImageFile:
    try:
        image: ImageFile.ImageFile = opener(io.BytesIO(data))
    except (SyntaxError, RuntimeError) as error:  # Pillow's and libavif's words for a header that they cannot read
        raise ValueError(f"a damaged or unsupported {opener.format} file: {error}") from error
    except Image.DecompressionBombError as error:  # WebP and GIF, which allocate as their header is read
        raise ValueError(f"{error} PIL.Image.MAX_IMAGE_PIXELS sets this limit") from error
    if image.mode == "P" and image.palette is None and opener is not tiff.Tiff:
        raise ValueError(f"a damaged {opener.format} file: its palette is missing")
    for key in ("xmp", "XML:com.adobe.xmp"):  # only EXIF orients an image, in every format alike
        image.info.pop(key, None)
    return image


def orientation(image: Image.Image) -> int:
    try:
        # pillow-heif moves it out of the EXIF. A PNG's own method would decode all of it.
        value = image.info.get("original_orientation") or Image.Image.getexif(image).get(_ORIENTATION)
    except Exception:  # damaged metadata does not spoil the pixels
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _tags_first(png: bytes) -> bytes:
    """With EXIF that follows the pixels moved before them, where Pillow finds it without decoding."""
    at, pixels, late = 8, 0, []
    while at + 12 <= len(png) and (kind := png[at + 4 : at + 8]) != b"IEND":
        end = at + 12 + int.from_bytes(png[at : at + 4])
        if pixels and (kind == b"eXIf" or png.startswith(b"Raw profile type exif\0", at + 8)):
            whole = zlib.crc32(png[at + 4 : end - 4]).to_bytes(4) == png[end - 4 : end]
            late += [png[at:end]] * whole
        at, pixels = end, pixels or at * (kind == b"IDAT")
    return b"".join([png[:pixels], *late, png[pixels:]]) if late else png


def _stored_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if image.format == "HEIF" and orientation(image) >= 5 else image.size


def _channels(image: Image.Image) -> int:
    if isinstance(image, tiff.Tiff):
        return image.channels
    colours = 1 if Image.getmodebase(image.mode) == "L" else 3
    alpha = image.has_transparency_data if image.mode == "P" else image.mode in ("LA", "La", "PA", "RGBA", "RGBa")
    return (3 if image.mode == "PA" else colours) + alpha
