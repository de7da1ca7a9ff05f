"""Every format but ordinary JPEG, one sample at a time through Pillow."""

import importlib
import io
import zlib
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from pipeflow import types
from pipeflow.custom import saturated
from pipeflow.types import Array, DALIImageType

# Opened by class, not by `Image.open`: no other format's code ever sees the bytes, and `max_pixels` replaces
# Pillow's process-wide limit where it can.
_FORMATS = {
    "Jpeg": (b"\xff\xd8",),
    "Png": (b"\x89PNG",),
    "WebP": (b"RIFF",),
    "Tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "Bmp": (b"BM",),
    "Ppm": (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"),
    "Gif": (b"GIF87a", b"GIF89a"),
    "Jpeg2K": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
}
_ORIENTATION, _SAMPLES_PER_PIXEL = 0x0112, 0x0115
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# ITU-R BT.601 with studio range, for RGB from 0 to 1.
_TO_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]).T / 255
_YCBCR_BLACK = np.array([16, 128, 128]) / 255


def inspect(encoded: Array, max_pixels: int | None) -> tuple[int, int, int, int]:
    """The stored height and width, the channels and the orientation."""
    image = open_image(encoded.tobytes())
    width, height = _stored_size(image)
    check_size(height, width, max_pixels)
    return height, width, _channels(image), orientation(image)


def decode(encoded: Array, output_type: DALIImageType, dtype: np.dtype[Any], palette_indices: bool) -> Array:
    """The HWC image as stored."""
    image: Image.Image = open_image(encoded.tobytes())
    channels = output_channels(output_type, _channels(image))
    stored = getattr(image, "tag_v2", {}).get(_SAMPLES_PER_PIXEL, 0)
    if output_type == types.ANY_DATA and stored > len(image.getbands()):
        raise ValueError(f"the TIFF file has {stored} channels, of which only {len(image.getbands())} can be read")
    if image.format == "TIFF":
        image.im = Image.new(image.mode, _stored_size(image), None).im  # making it, Pillow would apply its own limit
        if (undo := _UNDO_ORIENTATION.get(orientation(image))) is not None:
            image = image.transpose(undo)  # Pillow turns this one format upright by itself
    if palette_indices:
        if len(image.getbands()) != 1:
            raise ValueError(f"palette_indices needs a palette or grey image, but this one is {image.mode}")
        return np.asarray(saturated(np, np.asarray(image), dtype))[..., None]
    if image.mode.startswith(("I", "F")):  # 16-bit or float grey, which Pillow would clip
        pixels = np.asarray(image)[..., None].repeat(channels, axis=2)
        if image.mode != "F":
            if pixels.min() < 0 or pixels.max() > 65535:
                raise ValueError("the image has integers beyond 16 bits; palette_indices=True gives them unscaled")
            pixels = pixels.astype(np.uint16)
    elif dtype != np.uint8 and channels >= 3 and _is_deep_colour_png(image):
        pixels = (np.asarray(image).astype(np.uint16) << 8 | _low_bytes(encoded))[..., :channels]
    else:
        if image.mode == "P" and image.has_transparency_data:
            image = image.convert("RGBA")
        pixels = np.atleast_3d(np.asarray(image if image.mode == _MODES[channels] else image.convert(_MODES[channels])))
    if output_type == types.BGR:
        pixels = pixels[..., ::-1]
    if pixels.dtype == dtype and output_type != types.YCbCr:
        return pixels
    unit = pixels if pixels.dtype.kind == "f" else pixels / np.iinfo(pixels.dtype).max
    if output_type == types.YCbCr:
        unit = unit @ _TO_YCBCR + _YCBCR_BLACK
    return np.asarray(saturated(np, unit if dtype.kind == "f" else unit * np.iinfo(dtype).max, dtype))


def output_channels(output_type: DALIImageType, stored: Any) -> Any:
    return {types.ANY_DATA: stored, types.GRAY: 1}.get(output_type, 3)


def check_size(height: int, width: int, max_pixels: int | None) -> None:
    if max(height, width) >= 1 << 31 or (max_pixels is not None and height * width > max_pixels):
        limit = f"max_pixels={max_pixels:,}" if max_pixels else "what can be decoded"
        raise ValueError(f"the image is {width}x{height} pixels, which is more than {limit}")


def open_image(data: bytes) -> ImageFile.ImageFile:
    if not data:
        raise ValueError("the file is empty")
    for name, signatures in _FORMATS.items():
        if data.startswith(signatures):
            opener = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
            try:
                image: ImageFile.ImageFile = opener(io.BytesIO(_tags_first(data) if name == "Png" else data))
            except SyntaxError as error:  # Pillow's word for a header that it cannot read
                raise ValueError(f"a damaged or unsupported {opener.format} file: {error}") from error
            except Image.DecompressionBombError as error:  # WebP and GIF, which allocate as their header is read
                raise ValueError(f"{error} PIL.Image.MAX_IMAGE_PIXELS sets this limit") from error
            if image.mode == "P" and image.palette is None:
                raise ValueError(f"a damaged {opener.format} file: its palette is missing")
            for key in ("xmp", "XML:com.adobe.xmp"):  # only EXIF orients an image, in every format alike
                image.info.pop(key, None)
            return image
    raise ValueError(f"not a JPEG, PNG, WebP, TIFF, BMP, PNM, GIF or JPEG 2000 image: it starts with {data[:16]!r}")


def orientation(image: Image.Image) -> int:
    try:
        value = Image.Image.getexif(image).get(_ORIENTATION)  # a PNG's own method would decode all of it
    except Exception:  # damaged metadata does not spoil the pixels
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _is_deep_colour_png(image: Any) -> bool:
    return image.format == "PNG" and [tile.args for tile in image.tile] == [f"{image.mode};16B"]


def _low_bytes(encoded: Array) -> Array:
    """Of 16-bit colour, Pillow keeps the high byte. Told the wrong byte order, it keeps the other."""
    image = open_image(encoded.tobytes())
    image.tile = [image.tile[0]._replace(args=f"{image.mode};16L")]
    return np.asarray(image)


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
    return image.size[::-1] if image.format == "TIFF" and orientation(image) >= 5 else image.size


def _channels(image: Image.Image) -> int:
    colours = 1 if Image.getmodebase(image.mode) == "L" else 3
    alpha = image.has_transparency_data if image.mode == "P" else image.mode in ("LA", "La", "PA", "RGBA", "RGBa")
    return (3 if image.mode == "PA" else colours) + alpha
