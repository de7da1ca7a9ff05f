"""What is kept of videos from one sample to the next: their indexes, on disk and in memory, and open files."""

import contextlib
import io
import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any, BinaryIO

import numpy as np

from pipeflow.errors import DataWarning, import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs.video.clips import ClipFormat
from pipeflow_operators.codecs.video.cursor import Cursor, Cursors
from pipeflow_operators.codecs.video.index import Opener, VideoIndex, as_file, build_index
from pipeflow_operators.storage import Index, Storage, display, file_indexes, is_url

INDEX_VERSION = 7

_FRAMES_IN_MEMORY = 2_000_000  # of indexes, at about 80 bytes each
_FRAMES_FOR_OVERHEAD = 50
_AMPLE_MEMORY = 1 << 30  # bytes, for indexing an intact video


class Videos:
    """A video is known by its absolute path or URL. One that comes as `data` is known by any name for those bytes."""

    def __init__(self, storage: Storage, max_pixels: int, max_open: int) -> None:
        self.storage, self.max_pixels, self._max_open = storage, max_pixels, max_open
        self._by_process: dict[int, _Memory] = {}  # a forked child must not move in its parent's files

    def __repr__(self) -> str:
        return "Videos()"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_process": {}}

    @property
    def _memory(self) -> "_Memory":
        return self._by_process.get(pid := os.getpid()) or self._by_process.setdefault(pid, _Memory(self._max_open))

    def index(self, name: str, data: Array | None = None) -> VideoIndex:
        if data is not None:
            return self._memory.index(
                name, None, lambda: _checked(build_index(self._opener(name, data), self.max_pixels))
            )
        return self._memory.index(name, self.storage.stamp(name), lambda: self._load(name))

    def remembers(self, name: str) -> bool:
        """Whether `index` is quick, unless the file has changed."""
        return name in self._memory.indexes

    def cursor(
        self, name: str, data: Array | None, index: VideoIndex, frame: int, format: ClipFormat
    ) -> AbstractContextManager[Cursor]:
        """The best placed for a frame."""

        def make() -> Cursor:
            direct = format.direct_cursor(name, index) if data is None and not is_url(name) else None
            return Cursor(self._opener(name, data), index, self.max_pixels, direct)

        return self._memory.cursors.borrow(index, frame, make) if data is None else contextlib.closing(make())

    def close(self) -> None:
        self._memory.cursors.close()

    def stored(self, paths: Sequence[str]) -> list[Index]:
        """The fields of each file's index, or the `error` that making it met."""
        return file_indexes(self.storage, ("video", INDEX_VERSION, self.max_pixels), paths, self._build)

    def _load(self, path: str) -> VideoIndex:
        (stored,) = self.stored([path])
        if "error" in stored:
            raise ValueError(str(stored["error"]))
        return _checked(VideoIndex(**stored), display(path))

    def _build(self, path: str) -> Index:
        av = import_extra("av", "formats")
        try:
            index = self._index_of_file(path)
        except (ValueError, av.FFmpegError) as error:
            if isinstance(error, OSError | MemoryError):  # these may pass, so they are not remembered
                raise
            return {"error": np.array(display(str(error)))}
        return {field.name: getattr(index, field.name) for field in fields(index)}

    def _index_of_file(self, path: str) -> VideoIndex:
        """FFmpeg reports some damage as a failure of the disk or of memory, which a second try rules out."""
        av, opener = import_extra("av", "formats"), self._opener(path, None)
        try:
            return build_index(opener, self.max_pixels)
        except av.FFmpegError as error:
            if not isinstance(error, OSError | MemoryError):
                raise
        with contextlib.ExitStack() as files:
            try:  # Python reads the file now, so a real failure to read is not FFmpeg's error
                return build_index(lambda: files.enter_context(as_file(opener())), self.max_pixels)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    np.empty(_AMPLE_MEMORY, np.uint8)  # raises if memory is really short
                raise ValueError("the file is damaged") from error

    def _opener(self, name: str, data: Array | None) -> Opener:
        contents = None if data is None else data.tobytes()

        def opened() -> str | BinaryIO:
            if contents is not None:
                return io.BytesIO(contents)
            return self.storage.open(name) if is_url(name) else name

        return opened


def _checked(index: VideoIndex, name: str = "a video") -> VideoIndex:
    if index.facts["joined"]:
        warnings.warn(
            f"the clock of {name} starts anew on the way, as in joined files. Its frames and their numbers are right, "
            "but their times are not. To use those, keep the parts as files of their own",
            DataWarning,
            stacklevel=1,
        )
    return index


class _Memory:
    def __init__(self, max_open: int) -> None:
        self.cursors = Cursors(max_open)
        self.indexes: OrderedDict[str, tuple[Hashable, VideoIndex]] = OrderedDict()  # the most recently used last
        self._frames, self._lock = 0, threading.Lock()

    def index(self, name: str, stamp: Hashable, make: Callable[[], VideoIndex]) -> VideoIndex:
        with self._lock:
            if known := self._find(name, stamp):
                return known
        made = make()
        with self._lock:
            if known := self._find(name, stamp):
                return known
            self._forget(name)
            self.indexes[name] = stamp, made
            self._frames += len(made) + _FRAMES_FOR_OVERHEAD
            while self._frames > _FRAMES_IN_MEMORY and len(self.indexes) > 1:
                self._forget(next(iter(self.indexes)))
        return made

    def _find(self, name: str, stamp: Hashable) -> VideoIndex | None:
        if name not in self.indexes or self.indexes[name][0] != stamp:
            return None
        self.indexes.move_to_end(name)
        return self.indexes[name][1]

    def _forget(self, name: str) -> None:
        if name in self.indexes:
            self._frames -= len(self.indexes.pop(name)[1]) + _FRAMES_FOR_OVERHEAD
