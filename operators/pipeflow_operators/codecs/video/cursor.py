"""An open video that gives chosen frames, exactly as decoding it from the start would."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeflow_operators.codecs.video.direct import TARGET, DirectCursor
from pipeflow_operators.codecs.video.ffmpeg_abi import I_FRAME
from pipeflow_operators.codecs.video.index import Opener, VideoIndex, checksum
from pipeflow_operators.codecs.video.tracks import DemuxedTrack, Lost, PlainTrack


def damaged(number: int) -> ValueError:
    return Lost(f"frame {number} cannot be decoded: the video is cut short or damaged")


class Run(NamedTuple):
    """Frames that are decoded without a seek between them."""

    numbers: Sequence[int]
    end: int  # no packet from this one on is decoded
    skips_before: int  # frames that nothing needs are skipped up to this one


class Cursor:
    """Packets are known by their number in the index, and are given it as their time, which their frames then carry."""

    def __init__(self, opener: Opener, index: VideoIndex, max_pixels: int, direct: DirectCursor | None) -> None:
        import av

        self.index, self._direct = index, direct
        self.reformatter = av.video.reformatter.VideoReformatter()
        self._opener, self._max_pixels, self._av_error = opener, max_pixels, av.FFmpegError
        self._shows, self._disposable = index.packets["frame"], index.packets["disposable"]
        self._is_timed = bool(index.facts["timed"])
        self._track: Any = None
        self._ready: deque[tuple[int, Any]] = deque()  # decoded, and not yet asked for
        self._failed: list[int] = []  # the packets since the last seek that the decoder refused or patched up
        self._fed = 0  # the number of the next packet
        self._out = -1  # the last frame that the decoder gave
        self._next = len(index)  # the first frame that is still to be had without seeking
        self._last_given = -1
        self._drained = False
        self._wanted: set[int] = set()
        self._end = self._skips_before = 0  # as in `Run`

    def close(self) -> None:
        self._next = len(self.index)
        self._ready.clear()
        if self._direct is not None:
            self._direct.close()
            self._direct = None
        if self._track is not None:
            self._track.close()
            self._track = None

    def reaches(self, frame: int) -> bool:
        """Whether decoding on is the quickest way to a frame."""
        if self._direct is not None:
            return self._direct.reaches(frame)
        return not self._drained and self._next <= frame and self.index.start_of.item(frame) <= self._fed

    def plan(self, numbers: Sequence[int]) -> list[Run]:
        """How to get to ascending frames."""
        start_of, packet_of = self.index.start_of.item, self.index.packet_of.item
        # A caller that goes on from where it stopped will probably do so again.
        before, self._last_given = self._last_given, numbers[-1]
        goes_on = before < numbers[0] and (
            start_of(numbers[0]) == start_of(before + 1) if before >= 0 else not numbers[0]
        )
        runs, first, end = [], 0, 0
        for n, number in enumerate(numbers, 1):
            end, is_last = max(end, packet_of(number) + 1), n == len(numbers)
            if is_last or start_of(numbers[n]) > end:  # the next frame needs a seek
                # Draining gives at once the frames that the decoder holds back, but then it cannot go on.
                drains = self._is_timed and not (goes_on and is_last) and end < len(self._shows)
                limits = (end, len(self.index)) if drains else (len(self._shows), number)  # the next call may want more
                runs.append(Run(numbers[first:n], *limits))
                first = n
        return runs

    def write(self, runs: Sequence[Run], places: Mapping[int, Sequence[Sequence[int]]]) -> bool:
        """Whether each frame's regions could be written as RGB without Python. A place is a box and an address."""
        if self._direct is None:
            return False
        rows = [
            (number, n, end, skips_before, *place)
            for n, (numbers, end, skips_before) in enumerate(runs)
            for number in numbers
            for place in places[number]
        ]
        if not (is_done := self._direct.write(np.array(rows, TARGET))):
            self.close()
        return is_done

    def frames(self, run: Run) -> Iterator[Any]:
        """PyAV's frames, where `write` could not be used."""
        numbers, self._end, self._skips_before = run
        self._wanted, given = set(numbers), 0
        try:
            if not self.reaches(numbers[0]):
                self._start_at(self.index.start_of.item(numbers[0]))
            for number in numbers:
                yield self._decode_to(number)
                given += 1
        except (Lost, self._av_error):  # a key frame need not be a place to start from; the file's start always is
            self.close()
            self._track, self._skips_before = DemuxedTrack(self._opener, self.index, self._max_pixels), 0
            self._stand_at(0)
            yield from map(self._decode_to, numbers[given:])

    def _start_at(self, start: int) -> None:
        if self._track is None:
            kind = PlainTrack if self.index.facts["plain_decoder"] else DemuxedTrack
            self._track = kind(self._opener, self.index, self._max_pixels)
        self._track.move_to(start)
        self._stand_at(start)
        if start:
            key, expected = self._peek(self._next), self.index.packets["checksum"].item(start)
            # A decoder may need more than the key frame, such as a palette from the first packet.
            if checksum(key) != expected if expected else not key.key_frame and key.pict_type != I_FRAME:
                raise Lost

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
            number, self._fed = self._fed, self._fed + 1
            shown = self._shows.item(number)
            if not (self._disposable.item(number) and 0 <= shown < self._skips_before and shown not in self._wanted):
                packet = self._track.packet(number)
                packet.pts = number
        self._drained = packet is None
        try:
            frames = self._track.decoder.decode(packet)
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

    def _stand_at(self, start: int) -> None:
        self._ready.clear()
        self._failed, self._out, self._drained = [], -1, False
        self._fed, self._next = start, self._shows.item(start) if start else 0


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
