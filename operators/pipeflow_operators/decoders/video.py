"""Encoded video to frames."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeflow.custom import (
    Argument,
    Context,
    DataNode,
    DeviceName,
    Operator,
    PerSample,
    Ragged,
    Spec,
    emit_all,
    operator,
    positive,
)
from pipeflow.types import Array
from pipeflow_operators.arguments import whole
from pipeflow_operators.codecs.video.clips import MAX_FRAMES, MAX_PIXELS, ClipFormat, spread
from pipeflow_operators.codecs.video.index import VideoIndex
from pipeflow_operators.codecs.video.videos import Videos
from pipeflow_operators.decoders.frames import decode_frames
from pipeflow_operators.storage import Storage, absolute, display

_RANGE = ("start_frame", "end_frame", "sequence_length", "stride", "num_frames", "fps")
_CONFLICTS = [("end_frame", "sequence_length"), ("num_frames", "sequence_length"), ("num_frames", "stride")]
_CONFLICTS += [("fps", "stride"), ("frames", "timestamps")]
_CONFLICTS += [(listed, other) for listed in ("frames", "timestamps") for other in _RANGE]


def _integer_from(least: int) -> Argument:
    return Argument(1, lambda n: (n >= least) & (n < 2**31) & (n % 1 == 0), f"an integer of at least {least}")


@dataclass(frozen=True)
class ChooseFrames(Operator):
    """Gives what `DecodeFrames` takes: the numbers of a clip's frames, and the name of its video."""

    videos: Videos
    format: ClipFormat
    by_path: bool

    ragged_arguments = ("frames", "timestamps")
    rules: ClassVar[Mapping[str, Argument]] = {
        **dict.fromkeys(("start_frame", "end_frame", "sequence_length"), _integer_from(0)),
        **dict.fromkeys(("stride", "num_frames"), _integer_from(1)),
        "fps": positive(),
    }
    phase = "decode"

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        if not inputs[0].is_bytes:
            expected = "path must be text" if self.by_path else "the input must be the bytes of a file"
            raise ValueError(f"{expected} (uint8, 1-d), not {inputs[0]}")
        return Spec(np.dtype(np.int64), 1), Spec(np.dtype(np.uint8), 1)

    def run_cpu(self, ctx: Context, source: Ragged, **given: Any) -> tuple[Ragged, Ragged]:
        chosen: list[Any] = [None] * ctx.size
        names: list[Any] = [None] * ctx.size

        def choose(i: int, path: str | None) -> None:
            name = path or hashlib.sha256(source[i].data).hexdigest()
            index = self._index_at(path) if path else self.videos.index(name, source[i])
            numbers = self._numbers(index, **{key: values[i] for key, values in given.items()})
            if index.cut_short and (numbers >= len(index)).any():
                raise index.missing_end()
            self.format.check(numbers := self.format.padded(numbers, len(index)), index)
            chosen[i], names[i] = numbers, np.frombuffer(os.fsencode(name), np.uint8)

        to_index = {}  # only these are worth a wait for the workers, which are busy with the batch before
        for i in range(ctx.size):
            try:
                if (path := _path(source[i]) if self.by_path else None) and self.videos.remembers(path):
                    choose(i, path)
                else:
                    to_index[i] = path
            except Exception as error:
                ctx.fail(i, error)
        ctx.map(lambda i: choose(i, to_index[i]), to_index)
        return ctx.stack(chosen), ctx.stack(names, output=1)

    def _index_at(self, path: str) -> VideoIndex:
        try:
            return self.videos.index(path)
        except ValueError as error:  # the sample's own name is that of a row, not of this file
            raise ValueError(f"{display(path)}: {error}") from error

    def _numbers(
        self, index: VideoIndex, frames: Array | None = None, timestamps: Array | None = None, **given: float
    ) -> Array:
        if frames is not None:
            if frames.dtype.kind not in "iu":
                raise ValueError(f"frames must be integers, not {frames.dtype}. For seconds, give timestamps")
            self.format.check_length(frames.size)
            return frames.ravel().astype(np.int64)
        if timestamps is not None:
            if not np.isfinite(timestamps).all():
                raise ValueError(f"timestamps must be finite, not {timestamps.ravel().tolist()}")
            self.format.check_length(timestamps.size)
            return index.frames_at(timestamps.ravel().astype(np.float64))
        return self._range(index, given.pop("fps", None), **{key: int(value) for key, value in given.items()})

    def _range(
        self,
        index: VideoIndex,
        fps: float | None,
        start_frame: int = 0,
        end_frame: int | None = None,
        sequence_length: int | None = None,
        stride: int = 1,
        num_frames: int | None = None,
    ) -> Array:
        if start_frame >= (count := len(index)):
            raise ValueError(f"start_frame is {start_frame}, but the video has {count} frames")
        end, length = count if end_frame is None else end_frame, sequence_length if num_frames is None else num_frames
        if end < start_frame + (num_frames is not None):
            raise ValueError(f"end_frame is {end}, which leaves no frames from start_frame, {start_frame}")
        is_counted = length is not None and (fps is not None or num_frames is None)  # then the end follows from that
        if index.cut_short and not is_counted and (end_frame is None or end > count):
            raise index.missing_end()
        shortens = self.format.pad_mode == "none" and not index.cut_short
        if fps is not None:
            since, last = index.times[start_frame], min(end, count) - 1
            until = index.times[last] + index.period * (end - last) if end >= count else index.times[end]
            if length is None:  # a file's times are rounded, so its end may seem a little late
                length = math.ceil(min((until - since - min(1e-3, index.period / 4) * 1.01) * fps, 2**62))
            self.format.check_length(length)
            numbers = index.frames_at(since + np.arange(length) / fps)
            return numbers[numbers < count] if shortens else numbers
        if num_frames is not None:
            self.format.check_length(num_frames)
            return start_frame + spread(num_frames, min(end, count) - start_frame)
        end = end if length is None else start_frame + length * stride
        chosen = range(start_frame, min(end, count) if shortens else end, stride)
        self.format.check_length(len(chosen))
        return np.array(chosen, np.int64)


def _path(text: Array) -> str:
    path = os.fsdecode(text.tobytes().rstrip(b"\0"))
    if not path or "\0" in path:
        raise ValueError("the path is empty, or has a NUL character in it. A file's bytes are the first argument")
    return absolute(path)


@operator(name="decoders.video", gpu=True, hints=["affine", "build_index"], forwards=[Storage])
def video(
    encoded: DataNode | None = None,
    /,
    *,
    path: DataNode | None = None,
    start_frame: PerSample[int] | None = None,
    end_frame: PerSample[int] | None = None,
    sequence_length: PerSample[int] | None = None,
    stride: PerSample[int] | None = None,
    frames: PerSample[Sequence[int]] | None = None,
    timestamps: PerSample[Sequence[float]] | None = None,
    num_frames: PerSample[int] | None = None,
    fps: PerSample[float] | None = None,
    pad_mode: str = "constant",
    fill_value: int | Sequence[int] = 0,
    interpolate_chroma: bool = False,
    adjust_orientation: bool = True,
    max_frames: int = MAX_FRAMES,
    max_pixels: int = MAX_PIXELS,
    max_open_videos: int = 16,
    device: DeviceName | None = None,
    name: str | None = None,
    **options: Any,
) -> DataNode:
    """Decode a video, or some of its frames, to RGB in FHWC. For the GPU, it is decoded on the CPU and uploaded.

    >>> fn.decoders.video(fn.readers.file(file_root=f"{data}/videos", file_filters="*.mp4")[0], stride=2, device=device)

    Args:
        path: A node with each video's path or URL as text, instead of its bytes. Only what the frames need is read.
        start_frame: The first frame, by default 0.
        end_frame: The frame to stop before, by default the video's end.
        sequence_length: How many frames to give, instead of `end_frame`.
        stride: The distance between them, by default 1.
        frames: Their numbers, in any order, instead of a range.
        timestamps: Their times, in any order, instead of a range. A time is in seconds from the first frame, and
            gives the frame that is on show then.
        num_frames: Give this many, spread evenly from the range's first frame to its last. With `fps`, give the first
            so many at that rate.
        fps: Give the frames that are on show this many times a second, instead of `stride`.
        pad_mode: What lies beyond the video: `fill_value` ("constant"); the nearest frame ("edge" or "repeat"); its
            mirror image, with the last frame twice ("reflect_1001" or "symmetric") or once ("reflect_101" or
            "reflect"); or nothing, which shortens a range ("none").
        fill_value: One value, or one for each channel.
        interpolate_chroma: Interpolate the colour planes and round exactly, as DALI's CPU decoder does. The default
            is FFmpeg's, which is faster.
        adjust_orientation: Turn the frames upright, if the file says how.
        max_frames: A sample with more frames fails.
        max_pixels: So does one with more pixels, in all its frames.
        max_open_videos: With `path`, how many videos stay open for later samples, beside those being decoded.
    """
    source = encoded if path is None else path
    if source is None or (encoded is not None and path is not None):
        raise ValueError("give either the bytes of a video or its path")
    if path is not None and not isinstance(path, DataNode):
        raise ValueError("path must be a node, such as a column of text. For one file, use readers.video")
    values = start_frame, end_frame, sequence_length, stride, num_frames, fps
    chosen: dict[str, Any] = dict(zip(_RANGE, values, strict=True)) | {"frames": frames, "timestamps": timestamps}
    for one, other in _CONFLICTS:
        if chosen[one] is not None and chosen[other] is not None:
            raise ValueError(f"give {one} or {other}, not both")
    if all(value is not None for value in (fps, num_frames, end_frame)):
        raise ValueError("with fps, give num_frames or end_frame, not both")
    format = ClipFormat(
        pad_mode, fill_value, max_frames, max_pixels, bool(interpolate_chroma), bool(adjust_orientation)
    )
    videos = Videos(Storage(**options), max_pixels, whole("max_open_videos", max_open_videos, 0))
    numbers, names = emit_all(ChooseFrames(videos, format, path is not None), source, device="cpu", **chosen)
    inputs = (numbers, names) if path is not None else (numbers, names, source)
    return decode_frames(videos, format, *inputs, name=name).to(device or "cpu")
