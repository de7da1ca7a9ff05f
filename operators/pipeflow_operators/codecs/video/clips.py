"""From frame numbers to FHWC pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Spec
from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.arguments import one_of, whole
from pipeflow_operators.codecs.video.cursor import Cursor, damaged
from pipeflow_operators.codecs.video.direct import COLUMNS, WORTH_CROPPING, DirectCursor, obstacle
from pipeflow_operators.codecs.video.index import VideoIndex

MAX_FRAMES, MAX_PIXELS = 10_000, 1_000_000_000
FILLED = -1  # the number of a frame of `fill_value`
CLIP = Spec(np.dtype(np.uint8), 4, "FHWC")

_PAD_MODES = ("none", "constant", "edge", "repeat", "reflect_1001", "symmetric", "reflect_101", "reflect")
_BILINEAR = 0x2  # swscale's flag
_CAREFUL = _BILINEAR | 0x2000 | 0x40000  # with FULL_CHR_H_INT and ACCURATE_RND


@dataclass(frozen=True)
class ClipFormat:
    pad_mode: str
    fill_value: Any
    max_frames: int
    max_pixels: int
    interpolate_chroma: bool = False
    adjust_orientation: bool = True
    ycbcr: bool = False

    def __post_init__(self) -> None:
        import_extra("av", "formats")
        one_of("pad_mode", self.pad_mode, _PAD_MODES)
        whole("max_frames", self.max_frames)
        if not hasattr(self.max_pixels, "__index__") or self.max_pixels < 1:
            raise ValueError(f"max_pixels must be an integer of at least 1, not {self.max_pixels!r}")
        if np.size(self.fill_value) not in (1, 3) or not all(
            value in range(256) for value in np.ravel(self.fill_value)
        ):
            raise ValueError(f"fill_value must be 1 or 3 integers from 0 to 255, not {self.fill_value!r}")

    def check_length(self, frames: int) -> None:
        if frames > self.max_frames:
            raise ValueError(f"the clip has {frames:,} frames; the limit, max_frames, is {self.max_frames:,}")

    def check(self, numbers: Array, index: VideoIndex) -> None:
        """Fail a clip that is too large, or that has a frame which is known to be damaged."""
        frames, (height, width) = len(numbers), index.size
        if frames * height * width > self.max_pixels:
            raise ValueError(f"the clip has {frames} frames of {width}x{height}; max_pixels is {self.max_pixels:,}")
        if numbers.max(initial=0) >= len(index):
            raise ValueError("the video has changed since it was listed")
        if not index.is_whole and (bad := index.broken[numbers] & (numbers != FILLED)).any():
            raise damaged(numbers[bad][0])

    def padded(self, numbers: Array, count: int) -> Array:
        """The frames to show for numbers that may lie outside a video of `count`."""
        if (inside := (numbers >= 0) & (numbers < count)).all():
            return numbers
        if self.pad_mode == "none":
            raise ValueError(f"the video has {count} frames, so none is number {numbers[~inside][0]}; see pad_mode")
        if self.pad_mode == "constant":
            return np.where(inside, numbers, FILLED)
        if self.pad_mode in ("edge", "repeat"):
            return numbers.clip(0, count - 1)
        doubled = self.pad_mode in ("reflect_1001", "symmetric")  # the first and the last frame
        period = max(2 * (count - 1 + doubled), 1)
        return np.asarray(np.minimum(numbers % period, period - doubled - numbers % period))

    @property
    def _scaling(self) -> int:
        return _CAREFUL if self.interpolate_chroma else _BILINEAR

    def direct_cursor(self, path: str, index: VideoIndex) -> DirectCursor | None:
        """For a local file, if it and this format allow."""
        if self.ycbcr or not index.facts["plain_decoder"].item() or obstacle():
            return None
        return DirectCursor(path, index, self.max_pixels, self._scaling, not self.interpolate_chroma)

    def convert(self, cursor: Cursor, frame: Any, box: tuple[int, ...]) -> Array:
        """The HWC pixels from a top to a bottom and from a left to a right."""
        (height, width), (top, bottom, left, right) = cursor.index.size, box
        if height * width - (bottom - top) * (right - left) > WORTH_CROPPING and self._may_crop(frame, height, width):
            y, x = top & -2, left & -COLUMNS
            frame = _cropped(frame, y, bottom + bottom % 2, x, min(right + -right % COLUMNS, width))
            height, width, top, bottom, left, right = (
                frame.height,
                frame.width,
                top - y,
                bottom - y,
                left - x,
                right - x,
            )
        format, method = "yuv444p" if self.ycbcr else "rgb24", self._scaling
        pixels = cursor.reformatter.reformat(frame, width, height, format, interpolation=method, threads=1).to_ndarray()
        return np.asarray(pixels.transpose(1, 2, 0) if self.ycbcr else pixels)[top:bottom, left:right]

    def _may_crop(self, frame: Any, height: int, width: int) -> bool:
        """Whether each pixel's colour comes from its own samples alone."""
        is_plain = frame.format.name in ("yuv420p", "yuvj420p") and not frame.interlaced_frame
        is_even = (frame.height, frame.width) == (height, width) and height % 2 == width % 2 == 0
        return is_plain and is_even and not (self.ycbcr or self.interpolate_chroma)


def _cropped(frame: Any, top: int, bottom: int, left: int, right: int) -> Any:
    part = type(frame)(right - left, bottom - top, frame.format.name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    for source, target, n in zip(frame.planes, part.planes, (1, 2, 2), strict=True):
        _rows(target)[:, : target.width] = _rows(source)[top // n : bottom // n, left // n : right // n]
    return part


def _rows(plane: Any) -> Array:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)


def spread(count: int, frames: int) -> Array:
    """Numbers that lie evenly from the first of some frames to the last."""
    return np.floor(np.linspace(0, frames - 1, count) + 0.5).astype(np.int64)
