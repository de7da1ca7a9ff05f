"""The clips of a set of videos, as samples."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, BinaryIO

import numpy as np

from pipeflow.custom import Context, Dataset, Ragged, starts
from pipeflow.errors import DatasetError, import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs.video.clips import FILLED, ClipFormat
from pipeflow_operators.codecs.video.cursor import Cursor, Cursors
from pipeflow_operators.codecs.video.index import VideoIndex, build_index
from pipeflow_operators.readers.video.listing import Part
from pipeflow_operators.storage import FileSet, Index, Storage, cached_index, display, file_indexes, is_url

_VERSION = 2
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
            return np.floor(np.linspace(0, frames - 1, self.length) + 0.5).astype(np.int64)
        return clip * self.step + self.stride * np.arange(self.length)


@dataclass(frozen=True)
class Videos:
    """Reaching videos and their cached indexes."""

    storage: Storage
    max_pixels: int

    def source(self, path: str) -> str | BinaryIO:
        return self.storage.open(path) if is_url(path) else path

    def index(self, path: str) -> VideoIndex:
        (stored,) = self._stored([path])
        if "error" in stored:
            raise ValueError(str(stored["error"]))
        return VideoIndex(**stored)

    def spans(self, parts: Sequence[Part], in_frames: bool, rounding: str) -> Array:
        """Each part's first frame, its number of frames or `_UNREADABLE`, and whether any of it has been lost."""
        rows = defaultdict(list)
        for row, part in enumerate(parts):
            rows[part.path].append(row)
        listed = list(rows)
        found = self.storage.each(self.storage.exists, listed, listed)
        paths = [path for path, exists in zip(listed, found, strict=True) if exists]

        def build() -> Index:
            spans = np.full((len(parts), 3), (0, _UNREADABLE, 1))
            for start in range(0, len(paths), _INDEXED_AT_ONCE):
                some = paths[start : start + _INDEXED_AT_ONCE]
                for path, stored in zip(some, self._stored(some), strict=True):
                    for row in rows[path] if "error" not in stored else ():
                        first, end = parts[row].frames(stored["times"], in_frames, rounding)
                        reaches_the_end = end >= len(stored["times"]) or parts[row].end < 0
                        spans[row] = first, max(end - first, 0), reaches_the_end and stored["cut_short"]
            return {"spans": spans}

        kind = "video parts", _VERSION, self.max_pixels, list(parts), in_frames, rounding
        return (cached_index(self.storage, kind, paths, build) if paths else build())["spans"]

    def _stored(self, paths: Sequence[str]) -> list[Index]:
        return file_indexes(self.storage, ("video", _VERSION, self.max_pixels), paths, self._build)

    def _build(self, path: str) -> Index:
        av = import_extra("av", "formats")
        try:
            index = build_index(lambda: self.source(path), self.max_pixels)
        except (ValueError, av.FFmpegError) as error:
            if isinstance(error, OSError | MemoryError):  # these may pass, so they are not remembered
                raise
            return {"error": np.array(display(str(error)))}
        return {field.name: getattr(index, field.name) for field in fields(index)}


class Clips(Dataset):
    """A video that cannot be indexed is one sample, which fails. So is the lost end of one that is cut short."""

    def __init__(
        self, videos: Videos, parts: Sequence[Part], spans: Array, sampling: Sampling, format: ClipFormat, max_open: int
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
        self._cursors = Cursors(max_open)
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
        self._cursors.close()
        self._files.close()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        parts, numbers = zip(*map(self._locate, indices.tolist()), strict=True)
        files = self._file_of[list(parts)].tolist()
        frames, times = (
            np.zeros((ctx.size, self._sampling.length), np.int32),
            np.zeros((ctx.size, self._sampling.length)),
        )
        shapes, indexes = np.zeros((ctx.size, 4), np.int64), self._cursors.indexes()
        # Clips that are decoded from the same key frame share the work.
        runs = defaultdict(list)
        for i, file in enumerate(files):
            with _failing(ctx, i):
                index = indexes[file] = indexes.get(file) or self._videos.index(self._files.path(file))
                if not len(numbers[i]) and index.cut_short:
                    raise index.missing_end()
                if not len(numbers[i]) or numbers[i].max() >= len(index):
                    raise ValueError("the video has changed since it was listed")
                frames[i], times[i] = numbers[i], np.where(numbers[i] == FILLED, -1, index.times[numbers[i]])
                shapes[i] = self._format.shape(len(numbers[i]), index.size)
                runs[file, int(index.start_of[numbers[i][0]])].append(i)
        output = ctx.allocate(shapes, np.uint8)
        led_by = {rows[0]: rows for rows in runs.values()}

        def decode(rows: list[int]) -> None:
            file, path = files[rows[0]], self._files.path(files[rows[0]])

            def make() -> Cursor:
                return Cursor(lambda: self._videos.source(path), indexes[file], self._format.max_pixels)

            with self._cursors.borrow(file, int(frames[rows, 0].min()), make) as cursor:
                self._format.fill(cursor, [(numbers[row], output[row]) for row in rows])

        def decode_run(leader: int) -> None:
            rows = led_by[leader]
            with contextlib.suppress(*[Exception] * (len(rows) > 1)):
                return decode(rows)
            for row in rows:  # so that only the clips that need a damaged frame fail
                with _failing(ctx, row):
                    decode([row])

        ctx.map(decode_run, led_by)
        small = self._labels[list(parts), None], frames[:, :1].copy(), frames, times
        return output, *map(Ragged.dense, small)

    def _locate(self, index: int) -> tuple[Any, Array]:
        """A sample's part, and its frames in the file."""
        part = np.searchsorted(self._starts, index, side="right") - 1
        first, count, lost = self._spans[part].tolist()
        if lost and index - self._starts[part] == self._counts[part] - 1:
            return part, np.empty(0, np.int64)
        numbers = self._format.padded(self._sampling.numbers(index - self._starts[part], count), count)
        return part, np.where(numbers == FILLED, FILLED, first + numbers)


@contextlib.contextmanager
def _failing(ctx: Context, sample: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        ctx.fail(sample, error)
