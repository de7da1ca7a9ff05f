"""From frame numbers to FHWC pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Spec
from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.arguments import one_of, whole
from pipeflow_operators.codecs.video.cursor import Cursor

MAX_FRAMES, MAX_PIXELS = 10_000, 1_000_000_000
FILLED = -1  # the number of a frame of `fill_value`
CLIP = Spec(np.dtype(np.uint8), 4, "FHWC")

_PAD_MODES = ("none", "constant", "edge", "repeat", "reflect_1001", "symmetric", "reflect_101", "reflect")
_CAREFUL = 0x2 | 0x2000 | 0x40000  # swscale's BILINEAR, FULL_CHR_H_INT and ACCURATE_RND


@dataclass(frozen=True)
class ClipFormat:
    pad_mode: str
    fill_value: Any
    max_frames: int
    max_pixels: int
    interpolate_chroma: bool = False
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

    def shape(self, frames: int, size: Array) -> tuple[int, ...]:
        height, width = size.tolist()
        if frames * height * width > self.max_pixels:
            raise ValueError(f"the clip has {frames} frames of {width}x{height}; max_pixels is {self.max_pixels:,}")
        return frames, height, width, 3

    def padded(self, numbers: Array, count: int) -> Array:
        """The frames to show for numbers that may lie outside a video of `count`."""
        inside = (numbers >= 0) & (numbers < count)
        if self.pad_mode == "none" and not inside.all():
            raise ValueError(f"the video has {count} frames, so none is number {numbers[~inside][0]}; see pad_mode")
        if self.pad_mode in ("none", "constant"):
            return np.where(inside, numbers, FILLED)
        if self.pad_mode in ("edge", "repeat"):
            return numbers.clip(0, count - 1)
        doubled = self.pad_mode in ("reflect_1001", "symmetric")  # the first and the last frame
        period = max(2 * (count - 1 + doubled), 1)
        return np.asarray(np.minimum(numbers % period, period - doubled - numbers % period))

    def fill(self, cursor: Cursor, clips: Sequence[tuple[Array, Array]]) -> None:
        """Decode into clips of one video, each given as its frame numbers and its pixels. A frame is decoded once."""
        targets = defaultdict(list)
        for numbers, pixels in clips:
            for number, target in zip(numbers.tolist(), pixels, strict=True):
                targets[number].append(target)
        for target in targets.pop(FILLED, ()):
            target[...] = self.fill_value
        height, width = cursor.index.size.tolist()
        conversion: dict[str, Any] = {"format": "yuv444p" if self.ycbcr else "rgb24", "threads": 1}
        if self.interpolate_chroma:
            conversion["interpolation"] = _CAREFUL
        numbers_wanted = sorted(targets)
        for number, frame in zip(numbers_wanted, cursor.frames(numbers_wanted), strict=True):
            pixels = cursor.reformatter.reformat(frame, width, height, **conversion).to_ndarray()
            for target in targets[number]:
                target[...] = pixels.transpose(1, 2, 0) if self.ycbcr else pixels
