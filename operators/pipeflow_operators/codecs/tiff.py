"""TIFF through tifffile, which reads any bands in any type. Pillow is left the files that it is known to get right."""

import io
import math
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs.samples import Request, Samples

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8  # photometric
_RAW, _JPEGS = 1, (6, 7)  # compression
_PILLOWS_COMPRESSIONS = (_RAW, 2, 3, 4, 5, *_JPEGS, 8, 32771, 32773, 32809, 32946, 34925, 50000)
_PREMULTIPLIED, _ALPHA = 1, 2  # extra samples
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class Tiff(ImageFile.ImageFile):
    """The first image of a file. To Pillow it is only a header, whose size is the stored one."""

    format = "TIFF"

    def _open(self) -> None:
        import tifffile

        try:
            # An OME file may name others, which are not to be opened.
            self.file: Any = tifffile.TiffFile(self.fp or io.BytesIO(), _multifile=False)
            self.page = page = self.file.pages.first
            self.stack = self._bands_as_pages()
            extents = dict(zip(self.stack[1], self.stack[0].shape, strict=True)) if self.stack else {}
            self._size = int(extents.get("X", page.imagewidth)), int(extents.get("Y", page.imagelength))
            self.bands = int(extents.get("C", page.samplesperpixel))
            self.footprint = max(math.prod(self.size) * self.bands, math.prod(page.chunks))  # values in memory
            if page.dtype is None or page.dtype.kind == "c" or not page.dataoffsets or self.bands < 1:
                raise ValueError("it has no pixels of a real type")
            if not all(isinstance(tag, int) for tag in (page.photometric, page.planarconfig, page.predictor)):
                raise ValueError("a tag that says how to read its pixels is damaged")
        except Exception as error:  # of any kind, from tags that make no sense
            raise SyntaxError(str(error)) from error
        self.bits = max(np.ravel(page.bitspersample).tolist())
        self.is_converted = page.photometric in (_PALETTE, _CMYK, _YCBCR, _LAB)
        self._mode = {_PALETTE: "P", _CMYK: "CMYK"}.get(page.photometric) or _MODES.get(
            self.bands, f"{self.bands} bands"
        )
        if self.bits > 8 and self.bands <= 4:
            self._mode = "F" if page.dtype.kind == "f" else "I"
        if (orientation := page.tags.valueof(ExifTags.Base.Orientation)) in range(2, 9):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = int(orientation)
            self.info["exif"] = exif.tobytes()

    @property
    def channels(self) -> int:
        return 3 + (self.page.photometric == _PALETTE and self.bands > 1) if self.is_converted else self.bands

    def suits_pillow(self, request: Request) -> bool:
        """Pillow has more codecs than tifffile has without imagecodecs, and converts colours, but garbles the rest."""
        page, bits, big_endian = self.page, self.bits, self.file.byteorder == ">"
        in_planes, extra = page.planarconfig == 2, tuple(page.extrasamples)
        if self.stack or page.compression not in _PILLOWS_COMPRESSIONS or page.predictor > 3 or page.imagedepth > 1:
            return False
        if (big_endian and self.file.is_bigtiff) or 0 in page.databytecounts:
            return False
        if in_planes and page.compression == _RAW and (bits != 8 or page.is_tiled or page.photometric != _RGB):
            return False
        unsigned = page.dtype.kind in "ub"
        if self.is_converted:
            return unsigned and (bits in (1, 2, 4, 8) or (bits == 16 and page.photometric == _CMYK))
        if self.bands == 1 and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
            plain = page.photometric == _BLACK_IS_ZERO
            if unsigned and bits in (1, 2, 4, 8):
                return not request.ids or (plain and bits in (1, 8))
            if unsigned and bits == 16:
                return plain or not big_endian
            return plain and not big_endian and f"{page.dtype.kind}{bits}" in ("u12", "u32", "i16", "i32", "f32")
        if page.photometric == _BLACK_IS_ZERO:
            return unsigned and bits == 8 and self.bands == 2 and extra == (_ALPHA,) and not in_planes
        whole = self.bands == 3 or (self.bands == 4 and extra in ((), (_ALPHA,)))
        padded = self.bands <= (6 if bits == 8 else 4) and len(extra) == self.bands - 3 and not any(extra[1:])
        return (
            page.photometric == _RGB
            and unsigned
            and (bits == 8 or (bits == 16 and request.dtype == np.uint8))
            and (whole or (padded and not in_planes and not request.as_stored))
            and not (in_planes and self.bands == 4 and not extra)
        )

    def values(self) -> Array:
        """As written, in HWC order."""
        # tifffile would fill such a part with zeros. Those that a sparse file leaves out have no offset either.
        if any(
            offset and not size for offset, size in zip(self.page.dataoffsets, self.page.databytecounts, strict=False)
        ):
            raise ValueError("a damaged TIFF file: the size of its pixel data is missing")
        try:
            if self.stack:
                series, axes = self.stack
                return np.asarray(series.asarray(maxworkers=1).transpose([axes.index(axis) for axis in "YXC"]))
            planes = self.page.asarray(squeeze=False, maxworkers=1)[:, 0]
        except Exception as error:
            if "imagecodecs" in str(error):
                import_extra("imagecodecs", "formats")
            raise ValueError(f"a damaged or unsupported TIFF file: {error}") from error
        return np.asarray(np.moveaxis(planes, 0, 2).reshape(self.height, self.width, -1))

    def samples(self, values: Array, request: Request) -> Samples:
        """What the values mean."""
        page = self.page
        values = values.astype(np.uint8 if page.dtype.kind == "b" else page.dtype, copy=False)
        white = (1 << min(self.bits, 16)) - 1  # signed and wider integers have no agreed range
        if request.ids:
            return Samples(values, white)
        if page.photometric == _PALETTE and page.colormap is not None and self.bands == 1:
            return Samples(page.colormap.T[values[..., 0]], 65535)
        if page.photometric == _CMYK and self.bands >= 4:
            return Samples(
                np.rint((1 - values[..., :3] / white) * (white - values[..., 3:4])).astype(values.dtype), white
            )
        if self.is_converted and not (page.photometric == _YCBCR and page.compression in _JPEGS):
            raise ValueError(f"a TIFF file in {page.photometric.name} must have 8 bits and a common compression")
        if (
            page.photometric == _WHITE_IS_ZERO
            and values.dtype.kind == "u"
            and (self.bits <= 8 or not request.as_stored)
        ):
            values = np.concatenate([white - values[..., :1], values[..., 1:]], axis=2)
        return Samples(values, white)

    def warn_of_what_is_left_out(self, request: Request) -> None:
        colours = self.bands - sum(kind in (_PREMULTIPLIED, _ALPHA) for kind in self.page.extrasamples)
        if colours not in (1, 3) and not (request.as_stored or self.is_converted):
            kept = "three" if self.bands >= 3 else "one"
            warnings.warn(
                f"of a TIFF file's {self.bands} bands only the first {kept} can be in {request.output_type.name}. "
                "output_type=types.ANY_DATA gives them all",
                stacklevel=1,
            )
        pages = self.file.pages
        if self.page.imagedepth > 1 or (not self.stack and pages.is_multipage and pages[1].shape == self.page.shape):
            warnings.warn(
                "a TIFF file holds a stack of images, of which only the first is decoded. If they are bands, save them "
                'in one page, as tifffile does with planarconfig="separate"; or save each image as a file',
                stacklevel=1,
            )

    def _bands_as_pages(self) -> tuple[Any, str] | None:
        """The series and its axes, if the metadata says that the pages make up one image of several bands."""
        file = self.file
        if not (file.is_shaped or file.is_imagej or file.is_ome) or self.page.samplesperpixel > 1:
            return None
        series = file.series[0]
        if series.ndim != 3 or self.page.imagedepth > 1:
            return None
        axes = series.axes.replace("S", "C")
        if axes == "QYX" and series.shape[2] < min(series.shape[:2]) and series.shape[2] <= 16:
            axes = "YXC"  # given such an array and no options, tifffile writes a page for each row
        return (series, axes) if sorted(axes) == sorted("YXC") else None
