"""Clips from video files."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pipeflow import types
from pipeflow.custom import DeviceName, Spec, emit_reader, operator, take_options
from pipeflow.types import Array, DALIImageType, DataType, as_dtype
from pipeflow_operators import storage
from pipeflow_operators.arguments import one_of, whole
from pipeflow_operators.audio.common import converted
from pipeflow_operators.codecs.video.clips import MAX_FRAMES, MAX_PIXELS, ClipFormat
from pipeflow_operators.codecs.video.videos import Videos
from pipeflow_operators.decoders.frames import decode_frames
from pipeflow_operators.image.geometry.normalize import crop_mirror_normalize
from pipeflow_operators.image.geometry.resampling import RESAMPLING_HINTS
from pipeflow_operators.image.geometry.resize import resize
from pipeflow_operators.readers import encodings, listing
from pipeflow_operators.readers.video.dataset import Clips, Sampling, find_spans
from pipeflow_operators.readers.video.listing import ROUNDINGS, Part, read_parts
from pipeflow_operators.storage import PathLike, Paths, StoredSource

_ENDINGS = "mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ts", "mts", "flv", "wmv", "ogv", "3gp", "mxf"
_PATTERNS = [f"*.{ending}" for ending in _ENDINGS]
# Saved states name a data set by its list, so these serve only where the others match nothing.
_FURTHER_ENDINGS = "m2ts m2t m2v vob 3g2 f4v qt asf divx dv rm rmvb nut ivf y4m h264 264 h265 265 hevc mjpeg gif"
_FURTHER_PATTERNS = [f"*.{ending}" for ending in _FURTHER_ENDINGS.split()]
_HINTS = ("additional_decode_surfaces", "skip_vfr_check", "file_list_include_end")
_RESIZING = set(inspect.signature(resize).parameters) - {"dtype", "device", "name"}


@dataclass(frozen=True, eq=False)
class VideoReader(StoredSource):
    root: str | None
    file_list: str | None
    file_filters: tuple[str, ...] | None  # None if the user chose none
    encoding: str | None
    listed: tuple[Part, ...] = field(repr=False)
    expands: bool  # whether those may be folders and globs, as no labels are tied to them
    in_frames: bool
    rounding: str
    sampling: Sampling
    format: ClipFormat
    videos: Videos

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        """A clip's path, its label, its first frame's number, and all its frames' numbers and times."""
        return Spec(np.dtype(np.uint8), 1), *[Spec(np.dtype(np.int32), 1)] * 3, Spec(np.dtype(np.float64), 1)

    def open(self) -> Clips:
        parts = [part._replace(path=storage.absolute(part.path)) for part in self.listed]
        classes: list[str] = []
        filters, otherwise = (self.file_filters, ()) if self.file_filters else (_PATTERNS, _FURTHER_PATTERNS)
        if self.expands:
            parts = [Part(path, 0) for part in parts for path in self._expanded(part.path, filters, otherwise)]
        if self.file_list is not None:
            parts = read_parts(self.storage, storage.absolute(self.file_list), self.encoding)
        if self.root is not None:
            root = storage.absolute(self.root)
            names, labels, classes = listing.scan_folders(root, filters, ["*"], False, self.storage, otherwise)
            parts = [Part(storage.join(root, name), label) for name, label in zip(names, labels, strict=True)]
        spans = find_spans(self.videos, parts, self.in_frames, self.rounding)
        clips = Clips(self.videos, parts, spans, self.sampling, self.format)
        clips.class_names = classes
        return clips

    def _expanded(self, path: str, filters: Sequence[str], otherwise: Sequence[str]) -> list[str]:
        """A video's own name stays, so that a missing one costs one sample."""
        if path.lower().endswith(tuple(pattern[1:] for pattern in _PATTERNS)) and not set("*?{") & set(path):
            return [path]
        if set("*?[{") & set(path) or not self.storage.is_folder(path):
            return self.storage.expand([path], filters)
        names = listing.matching(path, self.storage.walk(path), filters, otherwise)
        return [storage.join(path, name) for name in names]


@operator(name="readers.video", gpu=True, hints=_HINTS, forwards=storage.STORED_READER)
def video(
    *,
    sequence_length: int,
    file_root: PathLike | None = None,
    file_list: PathLike | None = None,
    filenames: Paths | None = None,
    labels: Sequence[int] | Array | None = None,
    file_filters: str | Sequence[str] | None = None,
    stride: int = 1,
    step: int = -1,
    uniform_sample: bool = False,
    pad_mode: str = "none",
    pad_sequences: bool = False,
    fill_value: int | Sequence[int] = 0,
    enable_frame_num: bool | Literal["none", "scalar", "sequence"] = "none",
    enable_timestamps: bool = False,
    file_list_format: Literal["timestamps", "frames"] = "timestamps",
    file_list_frame_num: bool = False,
    file_list_rounding: str = "start_up_end_down",
    file_list_include_preceding_frame: bool = False,
    encoding: str | None = None,
    image_type: DALIImageType = types.RGB,
    channels: int = 3,
    dtype: DataType = types.UINT8,
    normalized: bool = False,
    interpolate_chroma: bool = False,
    adjust_orientation: bool = True,
    max_frames: int = MAX_FRAMES,
    max_pixels: int = MAX_PIXELS,
    max_open_videos: int = 16,
    **options: Any,
) -> Any:
    """Read and decode clips, as FHWC. Then come the label, if there are labels, and what else is enabled.

    For the GPU, the clips are decoded on the CPU and uploaded.

    >>> fn.readers.video(file_root=f"{data}/videos", sequence_length=3, stride=2, enable_frame_num=True, device=device)

    Args:
        sequence_length: The frames in a clip.
        file_root: A folder with one sub-folder per class, as for `readers.file`.
        file_list: A text file with `name label [start [end]]` on each line. The end is not included; negative values
            count from the video's end.
        filenames: Paths to read. Without `labels`, also folders, globs or brace patterns.
        labels: One for each of `filenames`, or an empty list for their positions. A label is int32 of shape (1,).
        file_filters: Glob patterns for the files in folders. By default, the usual videos' endings, with a warning
            about others. If those match nothing, endings such as .m2ts, .y4m and .gif are read.
        stride: The distance between a clip's frames.
        step: The distance between the starts of clips. By default `sequence_length * stride`.
        uniform_sample: Give one clip of each video instead, spread evenly from its first frame to its last.
        pad_mode: Unless it is "none", clips that run past the end are kept, and padded as by `decoders.video`.
        pad_sequences: The same as `pad_mode="constant"`.
        fill_value: For that mode: one value, or one for each channel. Such a frame's number and time are -1.
        enable_frame_num: Give the int32 number of the first frame (True or "scalar"), or of each ("sequence").
        enable_timestamps: Give each frame's time, as float64 seconds from the video's first.
        file_list_format: Whether `start` and `end` are seconds or frame numbers.
        file_list_frame_num: The same as `file_list_format="frames"`.
        file_list_rounding: How they are moved to frames: "start_up_end_down", "start_down_end_up", "all_up" or
            "all_down".
        file_list_include_preceding_frame: The same as `file_list_rounding="start_down_end_up"`.
        encoding: That of `file_list`, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a warning.
        image_type: RGB or YCbCr.
        channels: Must be 3.
        dtype: UINT8 or FLOAT.
        normalized: With FLOAT, give values from 0 to 1.
        interpolate_chroma: As for `decoders.video`.
        adjust_orientation: Turn the frames upright, if the file says how.
        max_frames: The limit on `sequence_length`.
        max_pixels: A clip with more pixels, in all its frames, fails.
        max_open_videos: How many videos stay open for later clips, beside those being decoded.
    """
    if sum(bool(path) for path in (file_root, file_list)) + (filenames is not None) != 1:
        raise ValueError("give exactly one of file_root, file_list and filenames")
    if labels is not None and filenames is None:
        raise ValueError("labels go with filenames")
    one_of("channels", channels, [3])
    if as_dtype(dtype) not in ([np.float32] if normalized else [np.uint8, np.float32]):
        raise ValueError("dtype must be UINT8 or FLOAT, and FLOAT if normalized")
    numbering = one_of("enable_frame_num", enable_frame_num, ("none", "scalar", "sequence", False, True))
    pad_mode = "constant" if pad_sequences and pad_mode == "none" else pad_mode
    ycbcr = one_of("image_type", image_type, (types.RGB, types.YCbCr)) == types.YCbCr
    length, stride = whole("sequence_length", sequence_length), whole("stride", stride)
    step = length * stride if step == -1 else whole("step", step)
    rounding = "start_down_end_up" if file_list_include_preceding_frame else file_list_rounding
    store = take_options(storage.Storage, options)
    device: DeviceName = options.pop("device", None) or "cpu"
    reader = VideoReader(
        listing.one_path("file_root", file_root) if file_root else None,
        listing.one_path("file_list", file_list) if file_list else None,
        None if file_filters is None else storage.path_list("file_filters", file_filters),
        encodings.checked(encoding),
        () if filenames is None else _labelled(storage.path_list("filenames", filenames), labels),
        filenames is not None and labels is None,
        one_of("file_list_format", file_list_format, ("timestamps", "frames")) == "frames" or file_list_frame_num,
        one_of("file_list_rounding", rounding, ROUNDINGS),
        Sampling(length, stride, step, pad_mode != "none", bool(uniform_sample)),
        ClipFormat(
            pad_mode, fill_value, max_frames, max_pixels, bool(interpolate_chroma), bool(adjust_orientation), ycbcr
        ),
        Videos(store, max_pixels, whole("max_open_videos", max_open_videos, 0)),
        storage=store,
    )
    reader.format.check_length(length)
    paths, *others = emit_reader(reader, **options)
    clips = decode_frames(reader.videos, reader.format, others[2], paths).to(device)
    clips = crop_mirror_normalize(clips, std=255, output_layout="FHWC") if normalized else converted(clips, dtype)
    wanted = filenames is None or labels is not None, numbering in ("scalar", True), numbering == "sequence"
    kept = [node.to(device) for node, given in zip(others, (*wanted, enable_timestamps), strict=True) if given]
    return (clips, *kept) if kept else clips


def _labelled(paths: Sequence[str], labels: Sequence[int] | Array | None) -> tuple[Part, ...]:
    numbers = np.arange(len(paths)) if labels is None or not np.size(labels) else labels
    return tuple(map(Part, paths, listing.checked_labels(numbers, len(paths)).tolist()))


@operator(name="readers.video_resize", gpu=True, hints=(*_HINTS, *RESAMPLING_HINTS), forwards=[video, resize])
def video_resize(*, resize_width: float | None = None, resize_height: float | None = None, **options: Any) -> Any:
    """`readers.video`, then `resize` of the clips.

    >>> fn.readers.video_resize(file_root=f"{data}/videos", sequence_length=5, resize_shorter=12, device=device)

    Args:
        resize_width: rocAL's name for `resize_x`.
        resize_height: rocAL's name for `resize_y`.
    """
    resizing = {key: options.pop(key) for key in _RESIZING & set(options)}
    for key, size in (("resize_x", resize_width), ("resize_y", resize_height)):
        if size is not None and resizing.setdefault(key, size) is not size:
            raise ValueError(f"{key} was given under both its names")
    outputs = video(**options)
    clips, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    clips = resize(clips, **resizing)
    return (clips, *others) if others else clips
