"""An open video that gives chosen frames, exactly as decoding it from the start would."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeflow_operators.codecs.video.index import NO_TIME, Opener, VideoIndex, open_video


class _Lost(ValueError):
    """The file does not give what its index says."""


class Cursor:
    """Packets are known by their number in the index, and are given it as their time, which their frames then carry.

    So the file's own times matter only as a first guess for seeking.
    """

    def __init__(self, opener: Opener, index: VideoIndex, max_pixels: int) -> None:
        import av

        self.index = index
        self.reformatter = av.video.reformatter.VideoReformatter()
        self._opener, self._max_pixels, self._errors = opener, max_pixels, (_Lost, av.FFmpegError)
        self._invalid_data = av.InvalidDataError
        self._shows, self._sizes = index.packets["frame"], index.packets["size"]
        self._container: Any = None
        self._may_skip = self._skipping = False
        self._packets: Iterator[Any] = iter(())
        self._ready: deque[tuple[int, Any]] = deque()  # decoded, and not yet asked for
        self._fed = 0  # the number of the next packet
        self._next = len(index)  # the first frame that is still to be had without seeking

    def close(self) -> None:
        self._next, self._packets = len(self.index), iter(())
        self._ready.clear()
        if self._container is not None:
            self._container.close()
            self._container = None

    def reaches(self, frame: int) -> bool:
        """Whether decoding on is the quickest way to a frame."""
        return self._next <= frame and bool(self.index.start_of[frame] <= self._fed)

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """PyAV's frames, for ascending numbers."""
        wanted = set(numbers)
        for number in numbers:
            try:
                yield self._find(number, wanted, numbers[-1])
            except self._errors:  # a key frame need not be a place to start from; the file's start always is
                self._rewind()
                yield self._decode_to(number, wanted, numbers[-1])

    def _find(self, number: int, wanted: set[int], last: int) -> Any:
        if not self.reaches(number):
            start = int(self.index.start_of[number])
            self._move_to(start)
            if start:
                key = self._decode_to(int(self.index.packets["frame"][start]), wanted, last)
                if not key.key_frame and key.pict_type != 1:  # AV_PICTURE_TYPE_I
                    raise _Lost
                if self._next > number:
                    return key
        return self._decode_to(number, wanted, last)

    def _decode_to(self, number: int, wanted: set[int], last: int) -> Any:
        while True:
            while self._ready:
                shown, frame = self._ready.popleft()
                if shown == number:
                    self._next = number + 1
                    return frame
                if shown > number:
                    raise _Lost(f"frame {number} cannot be decoded: the video is damaged")
            if self._fed > len(self._shows):
                raise _Lost(f"frame {number} cannot be decoded: the video is cut short or damaged")
            self._feed(number, wanted, last)

    def _feed(self, number: int, wanted: set[int], last: int) -> None:
        packet, shows = None, number
        if self._fed < len(self._shows):
            packet, shows = next(self._packets, None), self._shows.item(self._fed)
            if packet is None or packet.is_corrupt or packet.size != self._sizes.item(self._fed):
                raise _Lost(f"frame {number} cannot be read: the video is cut short or damaged, or has changed")
            packet.pts = self._fed
            if (skip := self._may_skip and 0 <= shows < last and shows not in wanted) != self._skipping:
                self._decoder.skip_frame, self._skipping = "NONREF" if skip else "DEFAULT", skip
        self._fed += 1
        try:
            for frame in self._decoder.decode(packet):
                if frame.pts is not None:
                    self._ready.append((self._shows.item(frame.pts), frame))
        except self._invalid_data:
            if shows >= 0:  # a packet that showed nothing when the index was made may fail now as it did then
                raise

    def _rewind(self) -> None:
        self.close()
        # Such a file's header and our index say all that is needed, so FFmpeg is kept from decoding to find out.
        options = {"probesize": "32", "codec_whitelist": "none"} if self.index.timed else {}
        self._container, self._stream = open_video(self._opener(), self._max_pixels, **options)
        self._decoder = self._stream.codec_context
        self._decoder.reorder_depth = int(self.index.reorder_depth)
        # In H.264 no frame depends on one that is marked as no reference. In HEVC, higher temporal layers may.
        self._may_skip, self._skipping = self._decoder.name == "h264", False
        self._packets, self._fed, self._next = self._demux(), 0, 0

    def _move_to(self, start: int) -> None:
        """Make `start` the next packet, with an empty decoder."""
        fresh = self._container is None
        if fresh:
            self._rewind()
        if (start or not fresh) and not self._seek(self.index.packets[start]):
            self._rewind()
            deque(itertools.islice(self._packets, start), 0)
        self._ready.clear()
        self._fed, self._next = start, 0 if not start else int(self.index.packets["frame"][start])

    def _seek(self, key: np.void) -> bool:
        # Some formats seek by one time and some by the other, and some land early or late.
        times = {int(key["pts"]), int(key["dts"])} - {NO_TIME} if key["position"] >= 0 else set()
        for time in sorted(times, reverse=True):
            with contextlib.suppress(*self._errors):
                self._container.seek(time, stream=self._stream)
                packets = self._demux()
                packet = next((each for each in packets if (each.pos or 0) >= key["position"]), None)
                if packet is not None and (packet.pos, packet.size) == (key["position"], key["size"]):
                    self._decoder.flush_buffers()
                    self._packets = itertools.chain([packet], packets)
                    return True
        return False

    def _demux(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)


class Cursors:
    """The videos that are kept open between clips: at most `limit`, beside the one that each worker is using."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: list[tuple[int, Cursor]] = []  # the most recently used last
        self._lock = threading.Lock()

    def indexes(self) -> dict[int, VideoIndex]:
        """Those that are in memory, by video."""
        with self._lock:
            return {video: cursor.index for video, cursor in self._idle}

    @contextlib.contextmanager
    def borrow(self, video: int, frame: int, make: Callable[[], Cursor]) -> Iterator[Cursor]:
        with self._lock:
            own = [entry for entry in self._idle if entry[0] == video]
            if entry := max(own, key=lambda entry: entry[1].reaches(frame), default=None):
                self._idle.remove(entry)
        cursor = entry[1] if entry else make()
        try:
            yield cursor
        except BaseException:
            cursor.close()
            raise
        with self._lock:
            self._idle.append((video, cursor))
            surplus = self._idle.pop(0) if len(self._idle) > self._limit else None
        if surplus:
            surplus[1].close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
