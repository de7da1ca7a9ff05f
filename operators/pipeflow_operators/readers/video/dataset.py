"""The clips of a set of videos, as samples."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, Dataset, Ragged, starts
from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.codecs.video.clips import FILLED, ClipFormat, spread
from pipeflow_operators.codecs.video.videos import INDEX_VERSION, Videos
from pipeflow_operators.readers.video.listing import Part
from pipeflow_operators.storage import FileSet, Index, cached_index, display

_INDEXED_AT_ONCE = 4096  # videos; only their frame counts stay in memory
_UNREADABLE = -1


@dataclass(frozen=True)
class Sampling:
    """Where clips lie in a run of frames."""

    length: int
    stride: int
    step: int
    pads: bool = False
    uniform: bool = False

    def counts(self, frames: Array) -> Array:
        if self.uniform:
            return np.minimum(frames, 1)
        span = 1 if self.pads else (self.length - 1) * self.stride + 1
        return np.asarray(((frames - span) // self.step + 1).clip(0))

    def numbers(self, clip: int, frames: int) -> Array:
        if self.uniform:
            return spread(self.length, frames)
        return clip * self.step + self.stride * np.arange(self.length)


def find_spans(videos: Videos, parts: Sequence[Part], in_frames: bool, rounding: str) -> Array:
    """Each part's first frame, its number of frames or `_UNREADABLE`, and whether any of it has been lost."""
    storage, rows = videos.storage, defaultdict(list)
    for row, part in enumerate(parts):
        rows[part.path].append(row)
    listed = list(rows)
    paths = [path for path, exists in zip(listed, storage.each(storage.exists, listed, listed), strict=True) if exists]

    def build() -> Index:
        spans = np.full((len(parts), 3), (0, _UNREADABLE, 1))
        for start in range(0, len(paths), _INDEXED_AT_ONCE):
            some = paths[start : start + _INDEXED_AT_ONCE]
            for path, stored in zip(some, videos.stored(some), strict=True):
                for row in rows[path] if "error" not in stored else ():
                    first, end = parts[row].frames(stored["times"], in_frames, rounding)
                    reaches_the_end = end >= len(stored["times"]) or parts[row].end < 0
                    spans[row] = first, max(end - first, 0), reaches_the_end and stored["facts"]["cut_short"]
        return {"spans": spans}

    kind = "video parts", INDEX_VERSION, videos.max_pixels, list(parts), in_frames, rounding
    return (cached_index(storage, kind, paths, build) if paths else build())["spans"]


class Clips(Dataset):
    """A video that cannot be indexed is one sample, which fails. So is the lost end of one that is cut short."""

    def __init__(
        self, videos: Videos, parts: Sequence[Part], spans: Array, sampling: Sampling, format: ClipFormat
    ) -> None:
        self._videos, self._spans, self._sampling, self._format = videos, spans, sampling, format
        numbers = {path: n for n, path in enumerate(dict.fromkeys(part.path for part in parts))}
        self._files = FileSet(videos.storage, list(numbers))
        self._file_of = np.array([numbers[part.path] for part in parts])
        self._labels = np.array([part.label for part in parts], np.int32)
        unreadable = spans[:, 1] == _UNREADABLE
        self._counts = sampling.counts(spans[:, 1].clip(0)) + spans[:, 2]
        self._starts = starts(self._counts)
        self._length = int(self._counts.sum())
        if unreadable.all():
            try:
                videos.index(parts[0].path)
            except (ValueError, OSError) as error:
                raise DatasetError(f"no video can be read. {self._files.name(0)}: {display(str(error))}") from error
        if not self._counts[~unreadable].any():
            wanted = f"{sampling.length} frames with a stride of {sampling.stride}"
            raise DatasetError(f"no video is long enough for {wanted}: the longest has {spans[:, 1].max()}")

    def __len__(self) -> int:
        return self._length

    def name(self, index: int) -> str:
        part, numbers = self._locate(index)
        name = self._files.name(self._file_of[part])
        return f"{name}, from frame {numbers[0]}" if len(numbers) else name

    @property
    def labels(self) -> Array:
        return np.repeat(self._labels, self._counts)

    def identity(self) -> bytes:
        tables = b"".join(table.tobytes() for table in (self._file_of, self._labels, self._spans, self._counts))
        return self._files.identity() + hashlib.blake2b(tables + repr(self._sampling).encode()).digest()

    def close(self) -> None:
        self._videos.close()
        self._files.close()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        """The pixels are left to `DecodeFrames`."""
        parts, numbers = zip(*map(self._locate, indices.tolist()), strict=True)
        paths = [self._files.path(file) for file in self._file_of[list(parts)].tolist()]
        shape = ctx.size, self._sampling.length
        frames, times = np.zeros(shape, np.int32), np.zeros(shape)
        for i, path in enumerate(paths):
            try:
                index = self._videos.index(path)
                if not len(numbers[i]):
                    raise (
                        index.missing_end()
                        if index.cut_short
                        else ValueError("the video has changed since it was listed")
                    )
                self._format.check(numbers[i], index)
                frames[i], times[i] = numbers[i], np.where(numbers[i] == FILLED, -1, index.times[numbers[i]])
            except Exception as error:
                ctx.fail(i, error)
        keys = ctx.stack([np.frombuffer(os.fsencode(path), np.uint8) for path in paths])
        return keys, *map(Ragged.dense, (self._labels[list(parts), None], frames[:, :1].copy(), frames, times))

    def _locate(self, index: int) -> tuple[Any, Array]:
        """A sample's part, and its frames in the file."""
        part = np.searchsorted(self._starts, index, side="right") - 1
        first, count, lost = self._spans[part].tolist()
        if lost and index - self._starts[part] == self._counts[part] - 1:
            return part, np.empty(0, np.int64)
        numbers = self._format.padded(self._sampling.numbers(index - self._starts[part], count), count)
        return part, np.where(numbers == FILLED, FILLED, first + numbers)
