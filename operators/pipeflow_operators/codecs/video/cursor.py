"""An open video that gives chosen frames, exactly as decoding it from the start would."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeflow_operators.codecs.video.index import Opener, VideoIndex, checksum, open_video
from pipeflow_operators.codecs.video.packets import NO_TIME, packets_of

_I_FRAME = 1  # AV_PICTURE_TYPE_I


class _Lost(ValueError):
    """The file does not give what its index says."""


def damaged(number: int) -> ValueError:
    return _Lost(f"frame {number} cannot be decoded: the video is cut short or damaged")


class Cursor:
    """Packets are known by their number in the index, and are given it as their time, which their frames then carry.

    So the file's own times matter only as a first guess for seeking.
    """

    def __init__(self, opener: Opener, index: VideoIndex, max_pixels: int) -> None:
        import av

        self.index = index
        self.reformatter = av.video.reformatter.VideoReformatter()
        self._opener, self._max_pixels, self._av_error = opener, max_pixels, av.FFmpegError
        self._shows, self._sizes, self._disposable = (index.packets[name] for name in ("frame", "size", "disposable"))
        self._container: Any = None
        self._packets: Iterator[Any] = iter(())
        self._ready: deque[tuple[int, Any]] = deque()  # decoded, and not yet asked for
        self._failed: list[int] = []  # the packets since the last seek that the decoder refused or patched up
        self._fed = 0  # the number of the next packet
        self._out = -1  # the last frame that the decoder gave
        self._next = len(index)  # the first frame that is still to be had without seeking
        self._last_given = -1
        self._drained = False
        self._wanted: set[int] = set()
        self._end = self._skips_before = 0  # as `_run` sets them

    def close(self) -> None:
        self._next, self._packets = len(self.index), iter(())
        self._ready.clear()
        if self._container is not None:
            self._container.close()
            self._container = None

    def reaches(self, frame: int) -> bool:
        """Whether decoding on is the quickest way to a frame."""
        return not self._drained and self._next <= frame and self.index.start_of.item(frame) <= self._fed

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """PyAV's frames, for ascending numbers."""
        starts, ends = self.index.start_of[numbers], np.maximum.accumulate(self.index.packet_of[numbers])
        firsts = [0, *(np.flatnonzero(starts[1:] > ends[:-1] + 1) + 1).tolist()]  # each needs a seek
        # A caller that goes on from where it stopped will probably do so again.
        goes_on = self._last_given < numbers[0] and starts[0] <= self.index.packet_of[max(self._last_given, 0)] + 1
        goes_on, self._last_given = goes_on and (self._last_given >= 0 or numbers[0] == 0), numbers[-1]
        for first, end in itertools.pairwise([*firsts, len(numbers)]):
            # Draining gives at once the frames that the decoder holds back, but then it cannot go on.
            drains = self.index.facts["timed"] and not (goes_on and end == len(numbers))
            yield from self._run(numbers[first:end], ends.item(end - 1) + 1 if drains else len(self._shows))

    def _run(self, numbers: Sequence[int], end: int) -> Iterator[Any]:
        """No packet from `end` on is decoded."""
        self._wanted, self._end, given = set(numbers), end, 0
        self._skips_before = numbers[-1] if end == len(self._shows) else len(self.index)  # the next call may want more
        try:
            if not self.reaches(numbers[0]):
                self._start_at(self.index.start_of.item(numbers[0]))
            for number in numbers:
                yield self._decode_to(number)
                given += 1
        except (_Lost, self._av_error):  # a key frame need not be a place to start from; the file's start always is
            self._rewind()
            self._skips_before = 0
            yield from map(self._decode_to, numbers[given:])

    def _start_at(self, start: int) -> None:
        self._move_to(start)
        if start:
            key, expected = self._peek(self._next), self.index.packets["checksum"].item(start)
            # A decoder may need more than the key frame, such as a palette from the first packet.
            if checksum(key) != expected if expected else not key.key_frame and key.pict_type != _I_FRAME:
                raise _Lost

    def _peek(self, number: int) -> Any:
        while self._out < number and not self._drained:
            self._ready.clear()
            self._feed()
        while self._ready and self._ready[0][0] < number:
            self._ready.popleft()
        if not self._ready or self._ready[0][0] != number:
            raise damaged(number)
        return self._ready[0][1]

    def _decode_to(self, number: int) -> Any:
        frame, own = self._peek(number), self.index.packet_of.item(number)
        while self._out < self.index.horizon.item(own) and not self._drained:  # a later frame that it needs may be bad
            self._feed()
        start = self.index.start_of.item(number)
        for packet in self._failed:
            is_needed = not self._disposable[packet] and self._shows[packet] >= self._shows[start]
            if packet == own or (start <= packet < own and is_needed):
                raise damaged(number)
        self._next = number + 1
        return frame

    def _feed(self) -> None:
        """Give the decoder the next packet that it needs, or drain it."""
        packet = None
        while packet is None and self._fed < self._end:
            packet, number = next(self._packets, None), self._fed
            if packet is None or packet.size != self._sizes.item(number):
                raise _Lost("the video cannot be read: it is cut short or damaged, or has changed")
            packet.pts, self._fed = number, number + 1
            shown = self._shows.item(number)
            if self._disposable.item(number) and 0 <= shown < self._skips_before and shown not in self._wanted:
                packet = None
        self._drained = packet is None
        try:
            frames = self._decoder.decode(packet)
        except self._av_error as error:
            if isinstance(error, MemoryError):
                raise
            self._failed += [number] if packet is not None else []
            return
        for frame in frames:
            if frame.pts is not None and (shown := self._shows.item(frame.pts)) >= 0:
                self._ready.append((shown, frame))
                self._out = shown
                if frame.is_corrupt:
                    self._failed.append(frame.pts)

    def _rewind(self) -> None:
        self.close()
        # Such a file's header and our index say all that is needed, so FFmpeg is kept from decoding to find out.
        options = {"probesize": "32", "codec_whitelist": "none"} if self.index.facts["timed"] else {}
        self._container, self._stream = open_video(self._opener(), self._max_pixels, **options)
        self._decoder = self._stream.codec_context
        self._decoder.reorder_depth = int(self.index.facts["reorder_depth"])
        self._packets = packets_of(self._stream)
        self._stand_at(0)

    def _move_to(self, start: int) -> None:
        """Make `start` the next packet, with an empty decoder."""
        fresh = self._container is None
        if fresh:
            self._rewind()
        if (start or not fresh) and not self._seek(self.index.packets[start]):
            self._rewind()
            deque(itertools.islice(self._packets, start), 0)
        self._stand_at(start)

    def _stand_at(self, start: int) -> None:
        self._ready.clear()
        self._failed, self._out, self._drained = [], -1, False
        self._fed, self._next = start, self._shows.item(start) if start else 0

    def _seek(self, key: np.void) -> bool:
        # Some formats seek by one time and some by the other, and some land early or late.
        times = {int(key["pts"]), int(key["dts"])} - {NO_TIME} if key["position"] >= 0 else set()
        for time in sorted(times, reverse=True):
            with contextlib.suppress(self._av_error):
                self._container.seek(time, stream=self._stream)
                packets = packets_of(self._stream)
                packet = next((each for each in packets if (each.pos or 0) >= key["position"]), None)
                if packet is not None and (packet.pos, packet.size) == (key["position"], key["size"]):
                    self._decoder.flush_buffers()
                    self._packets = itertools.chain([packet], packets)
                    return True
        return False


class Cursors:
    """The videos that are kept open between clips: at most `limit`, beside the one that each worker is using."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: list[tuple[Hashable, Cursor]] = []  # the most recently used last
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, video: Hashable, frame: int, make: Callable[[], Cursor]) -> Iterator[Cursor]:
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
        with self._lock:
            idle, self._idle = self._idle, []
        for _, cursor in idle:
            cursor.close()
