"""Which packet of a video holds which frame. Frames are numbered as decoding the whole file gives them."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from pipeflow.custom import record
from pipeflow.types import Array
from pipeflow_operators.codecs.video.container import open_container
from pipeflow_operators.codecs.video.framing import find_damage
from pipeflow_operators.codecs.video.packets import NO_TIME, describe_packets, joins, packets_of

# What a container tells its decoder.
SETTINGS = ("height", "width", "reorder_depth", "color_range", "colorspace", "color_primaries", "color_trc")
FACTS = record(
    **dict.fromkeys((*SETTINGS, "orientation"), np.int32),  # the orientation is as in EXIF
    **dict.fromkeys(("rate", "tick"), np.float64),  # the stated frames a second, and the unit of the file's times
    plain_decoder="U16",  # its name, if it needs no more than those settings, `extradata` and ranges of the file
    timed=bool,  # whether the packets' times gave the order
    cut_short=bool,  # whether the file ends before its container says
    joined=bool,  # whether its clock starts anew on the way
)

# Here a packet is one frame and carries its time, so nothing needs to be decoded to learn the order.
_TIMED_FORMATS, _TIMED_CODECS = ("mov", "matroska"), ("h264", "hevc", "av1", "vp9", "mjpeg", "prores", "ffv1")
_PLAIN_CODECS = ("h264", "hevc", "av1", "vp9")
# By the signs in a display matrix.
_ORIENTATIONS = {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4}
_ORIENTATIONS |= {(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8}
_MOST_LOST = 100_000  # frames in one hole; a longer gap comes from a wrong time

Opener = Callable[[], str | BinaryIO]  # gives a local path, or a file at its start


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Frames that were lost in a hole keep their numbers, so that those after it have the intact file's."""

    packets: Array
    times: Array  # of the frames, in seconds from the first
    facts: Array
    extradata: Array

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The height and the width, as stored."""
        return int(self.facts["height"]), int(self.facts["width"])

    @cached_property
    def cut_short(self) -> bool:
        return bool(self.facts["cut_short"])

    def missing_end(self) -> ValueError:
        return ValueError(f"the file is cut short: whatever follows its first {len(self):,} frames is missing")

    @cached_property
    def packet_of(self) -> Array:
        """Each frame's packet, or -1."""
        packets, shown = np.full(len(self), -1), np.flatnonzero(self.packets["frame"] >= 0)
        packets[self.packets["frame"][shown]] = shown
        return packets

    @cached_property
    def start_of(self) -> Array:
        """The packet from which each frame is decoded: the last key frame that is shown no later.

        In an open group of pictures, that is not the last one in the file before it.
        """
        return np.maximum.accumulate(self.packet_of.clip(0) * self.packets["key"][self.packet_of])

    @cached_property
    def horizon(self) -> Array:
        """For each packet, the last frame that it or one before it shows."""
        return np.maximum.accumulate(self.packets["frame"])

    @cached_property
    def broken(self) -> Array:
        """Whether each frame is known to be lost or damaged."""
        broken = self.packet_of < 0
        needed = np.cumsum(np.r_[0, self.packets["damaged"] & ~self.packets["disposable"]])
        spoiled = needed[self.packet_of + 1] > needed[self.start_of]
        return np.asarray(broken | spoiled | self.packets["damaged"][self.packet_of])

    @cached_property
    def is_whole(self) -> bool:
        return not self.packets["damaged"].any() and self.packet_of.min() >= 0

    @cached_property
    def period(self) -> float:
        """For how long the last frame is shown."""
        return (
            float(self.times[-1] - self.times[-2])
            if len(self) > 1 and self.times[-1] > self.times[-2]
            else 1 / float(self.facts["rate"])
        )

    @cached_property
    def _shown_from(self) -> Array:
        """Matroska rounds times to milliseconds, yet 2/30 s must give the third frame of 30 a second."""
        regular = np.arange(len(self)) / self.facts["rate"]
        is_rounded = abs(self.times - regular).max() <= min(self.facts["tick"], 0.1 * self.period)
        return np.minimum(self.times, regular) if is_rounded else self.times

    def frames_at(self, seconds: Array) -> Array:
        """The frames on show. Outside the video, the numbers go on at the pace of its last frame."""
        seconds = seconds + 1e-5 + abs(seconds) * 2**-22  # times are often sums of float32
        inside = self._shown_from.searchsorted(seconds, side="right") - 1
        if all(0 <= number < len(self.times) - 1 for number in inside.tolist()):
            return np.asarray(inside)
        beyond = np.where(seconds < 0, seconds + self.period, (seconds - self._shown_from[-1]).clip(0)) // self.period
        return np.asarray(inside + beyond.clip(-(2**31), 2**31).astype(np.int64))


def open_video(source: str | BinaryIO, max_pixels: int, **options: str) -> tuple[Any, Any]:
    """The container and its video stream, whose decoder runs on the calling thread."""
    container = open_container(source, None, **pixel_limit(max_pixels), **options)
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams or streams[0].codec_context is None:
        container.close()
        raise ValueError("FFmpeg has no decoder for the video" if streams else "the file has no video")
    for other in container.streams:
        if other is not streams[0]:
            other.discard = other.discard.all  # so its packets are not even read
    restrain(streams[0].codec_context, max_pixels)
    return container, streams[0]


def restrain(decoder: Any, max_pixels: int) -> None:
    decoder.thread_count, decoder.options = 1, pixel_limit(max_pixels)


def pixel_limit(max_pixels: int) -> dict[str, str]:
    """For sizes that no header shows. FFmpeg counts the padding of rows too, so its limit is looser than ours."""
    return {"max_pixels": str(min(2 * max_pixels + 2**20, 2**31 - 1))}


def as_file(source: str | BinaryIO) -> BinaryIO:
    return open(source, "rb") if isinstance(source, str) else source


def checksum(frame: Any) -> int:
    """Never 0. A black frame would hide a wrong palette, so that counts too."""
    palette = bytes(frame.planes[1]) if frame.format.has_palette else b""
    pixels = np.ascontiguousarray(frame.to_ndarray(format="rgb24", threads=1))
    return zlib.crc32(pixels.data, zlib.crc32(palette)) or 1


def build_index(opener: Opener, max_pixels: int) -> VideoIndex:
    container, stream = open_video(opener(), max_pixels)
    with container:
        decoder, tick, rate = stream.codec_context, float(stream.time_base), float(stream.guessed_rate or 25)
        size, depth = (decoder.height, decoder.width), decoder.reorder_depth
        if size[0] * size[1] > max_pixels:
            raise ValueError(f"a frame is {size[1]}x{size[0]}; the limit, max_pixels, is {max_pixels:,}")
        packets, counted = describe_packets(stream), stream.frames if container.format.name == "avi" else 0
        joined = len(joins(stream, packets)) > 0
        timed = container.format.name.startswith(_TIMED_FORMATS) and decoder.codec.canonical_name in _TIMED_CODECS
        colours, extradata = [getattr(decoder, name) for name in SETTINGS[3:]], decoder.extradata or b""
        is_plain = container.format.name.startswith("mov") and decoder.codec.canonical_name in _PLAIN_CODECS
        plain_decoder = decoder.name * is_plain
        order = _order_by_time(packets, depth) if timed and all(size) else None
        first = None if order is None else _first_frame(stream)
    timed = first is not None
    if order is None or first is None:
        order, first, depth = _order_by_decoding(opener, max_pixels, packets)
    with as_file(opener()) as file:
        holes, cut_short = find_damage(file)
    _mark_holes(packets, holes)
    # Nothing may have been decoded after the damage, or FFmpeg may have given up at a hole.
    cut_short |= bool(packets["damaged"][order.max() + 1 :].any() or max(holes, default=-2) > packets["position"].max())
    numbers, times = _number_frames(
        packets, order, tick, rate, counted - len(packets) if holes and not cut_short else 0
    )
    packets["frame"][order] = numbers
    facts = first.height, first.width, depth, *colours, _orientation(first), rate, tick
    described = np.array((*facts, plain_decoder * timed, timed, cut_short, joined), FACTS)
    return VideoIndex(packets, times, described, np.frombuffer(extradata, np.uint8))


def _order_by_time(packets: Array, reorder_depth: int) -> Array | None:
    """The packets that show a frame, in order, unless anything casts doubt on their times."""
    times = packets["pts"]
    order = np.argsort(times, kind="stable")
    if not len(order) or order[0] != 0 or not packets["key"][0] or times[0] == NO_TIME or packets["reconfigures"].any():
        return None
    ignores_reordering = reorder_depth and (np.diff(order) == 1).all() and packets["may_overtake"].any()
    if not np.diff(times[order]).all() or ignores_reordering or packets["hidden"].all():
        return None
    return np.asarray(order[~packets["hidden"][order]])


def _first_frame(stream: Any) -> Any:
    """Only a decoded frame tells how the video is to be turned."""
    import av

    try:
        stream.container.seek(-(2**40), stream=stream)
        if (packet := next(packets_of(stream), None)) is None:
            return None
        if packet.is_discard:  # by an edit list, and the decoder would obey
            packet = av.Packet(bytes(packet))
        return next(iter([*stream.codec_context.decode(packet), *stream.codec_context.decode(None)]), None)
    except (av.InvalidDataError, av.PermissionError):  # the second is how PyAV reports a plain -1
        return None


def _order_by_decoding(opener: Opener, max_pixels: int, packets: Array) -> tuple[Array, Any, int]:
    """Notes in `packets` what cannot be decoded, and the key frames' checksums."""
    import av

    container, stream = open_video(opener(), max_pixels)
    with container:
        order: dict[int, None] = {}
        first = None
        for number, packet in enumerate(itertools.chain(packets_of(stream), [None])):
            if packet is not None:
                packet.pts = number  # a frame comes out with its packet's time
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                frames = []
                # Players pass over the packets before a stream's first key frame, and over tiny ones that mean "again".
                if first is not None and packet is not None and packet.size > 8:
                    packets["damaged"][number : number + 1] = True
            for frame in frames:
                if frame.pts is not None and frame.pts < len(packets):
                    order[frame.pts], first, row = None, first or frame, packets[frame.pts]
                    row["damaged"] |= frame.is_corrupt
                    row["checksum"] = checksum(frame) if row["key"] else 0
        if not order:
            raise ValueError("no frame of the video can be decoded")
        return np.array(list(order)), first, stream.codec_context.reorder_depth


def _mark_holes(packets: Array, holes: list[int]) -> None:
    """The packet in which a hole starts is damaged. So is the next, unless it needs none of those that were lost."""
    positions = np.maximum.accumulate(packets["position"])
    for after in np.searchsorted(positions, holes).tolist():
        before = np.searchsorted(positions, positions[after - 1]) if after else 0
        spoiled = packets[before : after + (after < len(packets) and not packets["key"][after])]
        spoiled["damaged"], spoiled["disposable"] = True, False


def _number_frames(packets: Array, order: Array, tick: float, rate: float, lost: int) -> tuple[Array, Array]:
    """The numbers of the frames in `order`, and all frames' times. An AVI has none, but says how many are `lost`."""
    stamps, damaged = np.sort(packets["pts"][order]), np.flatnonzero(packets["damaged"])
    has_times = stamps[0] != NO_TIME
    times = (stamps - stamps[0]) * tick if has_times else np.arange(len(order)) / rate
    if not len(damaged) or len(order) < 2:
        return np.arange(len(order)), times
    gaps, steps = np.diff(times), np.zeros(len(order) - 1, np.int64)
    # Decoders reorder at most 16 frames, so the gap in time is that near to the damage.
    near = np.searchsorted(damaged, order + 17) > np.searchsorted(damaged, order - 16)
    packets["damaged"][order[near & (packets["pts"][order] != stamps) & has_times]] = True  # it came out of turn
    steps[near[:-1]] = (np.rint(gaps / (np.median(gaps) or 1 / rate)) - 1).clip(0)[near[:-1]]
    steps[steps > _MOST_LOST] = 0
    if not steps.any() and 0 < lost <= _MOST_LOST:
        steps[min(int(np.count_nonzero(order <= damaged[0])), len(steps)) - 1] = lost
        times = (np.r_[0, np.cumsum(steps + 1)]) / rate
    numbers = np.r_[0, np.cumsum(steps + 1)]
    return numbers, np.interp(np.arange(numbers[-1] + 1), numbers, times)


def _orientation(frame: Any) -> int:
    if (stated := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    matrix = np.frombuffer(bytes(stated), np.int32)[[0, 1, 3, 4]].astype(np.int64)
    is_turned = abs(matrix[1]) > abs(matrix[0])  # an odd angle goes to the nearest right one
    return _ORIENTATIONS.get(tuple(np.sign(matrix * [not is_turned, is_turned, is_turned, not is_turned]).tolist()), 1)
