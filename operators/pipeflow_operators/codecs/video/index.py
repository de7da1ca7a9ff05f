"""Which packet of a video holds which frame. Frames are numbered as decoding the whole file gives them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from pipeflow.custom import record
from pipeflow.types import Array
from pipeflow_operators.codecs.video.container import open_container
from pipeflow_operators.codecs.video.framing import find_damage

# In the order of decoding. `frame` is -1 for a packet that shows none, and `position` where FFmpeg does not know it.
PACKET = record(pts=np.int64, dts=np.int64, position=np.int64, size=np.int32, frame=np.int32, key=bool, hidden=bool)
NO_TIME = np.iinfo(np.int64).min

# Here a packet is one frame and carries its time, so nothing needs to be decoded to learn the order.
_TIMED_FORMATS, _TIMED_CODECS = ("mov", "matroska"), ("h264", "hevc", "av1", "vp9", "mjpeg", "prores", "ffv1")

Opener = Callable[[], str | BinaryIO]  # gives a local path, or a file at its start


@dataclass(frozen=True, eq=False)
class VideoIndex:
    packets: Array
    times: Array  # of the frames, in seconds from the first
    size: Array  # height and width
    reorder_depth: Array
    timed: Array  # whether the packets' times gave the order
    cut_short: Array  # whether the file ends before its container says

    def __len__(self) -> int:
        return len(self.times)

    def missing_end(self) -> ValueError:
        return ValueError(f"the file is cut short: whatever follows its first {len(self):,} frames is missing")

    @cached_property
    def packet_of(self) -> Array:
        """Each frame's packet."""
        return np.argsort(self.packets["frame"])[len(self.packets) - len(self) :]

    @cached_property
    def start_of(self) -> Array:
        """The packet from which each frame is decoded: the last key frame that is shown no later.

        In an open group of pictures, that is not the last one in the file before it.
        """
        return np.maximum.accumulate(self.packet_of * self.packets["key"][self.packet_of])


def open_video(source: str | BinaryIO, max_pixels: int, **options: str) -> tuple[Any, Any]:
    """The container and its video stream, whose decoder runs on the calling thread."""
    # For sizes that no header shows. FFmpeg counts the padding of rows too, so its limit is looser than ours.
    limit = {"max_pixels": str(min(2 * max_pixels + 2**20, 2**31 - 1))}
    container = open_container(source, **limit, **options)
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams or streams[0].codec_context is None:
        container.close()
        raise ValueError("FFmpeg has no decoder for the video" if streams else "the file has no video")
    decoder = streams[0].codec_context
    decoder.thread_count, decoder.options = 1, limit
    return container, streams[0]


def build_index(opener: Opener, max_pixels: int) -> VideoIndex:
    container, stream = open_video(opener(), max_pixels)
    with container:
        decoder, tick, rate = stream.codec_context, float(stream.time_base), float(stream.guessed_rate or 25)
        size, depth = (decoder.height, decoder.width), decoder.reorder_depth
        if size[0] * size[1] > max_pixels:
            raise ValueError(f"a frame is {size[1]}x{size[0]}; the limit, max_pixels, is {max_pixels:,}")
        packets = np.array([_describe(packet) for packet in container.demux(stream) if packet.size], PACKET)
        timed = container.format.name.startswith(_TIMED_FORMATS) and decoder.codec.canonical_name in _TIMED_CODECS
    order = _order_by_time(packets, depth) if timed and all(size) else None
    timed = order is not None
    if order is None:
        order, size, depth = _order_by_decoding(opener, max_pixels)
    packets["frame"][order] = np.arange(len(order))
    stamps = np.sort(packets["pts"][order])
    times = (stamps - stamps[0]) * tick if stamps[0] != NO_TIME else np.arange(len(order)) / rate
    with open(source, "rb") if isinstance(source := opener(), str) else source as file:
        return VideoIndex(packets, times, *map(np.array, (size, depth, timed, find_damage(file).cut_short)))


def _describe(packet: Any) -> tuple[Any, ...]:
    pts, dts = (NO_TIME if time is None else time for time in (packet.pts, packet.dts))
    return pts, dts, -1 if packet.pos is None else packet.pos, packet.size, -1, packet.is_keyframe, packet.is_discard


def _order_by_time(packets: Array, reorder_depth: int) -> Array | None:
    """The packets that show a frame, in order, unless anything casts doubt on their times."""
    times = packets["pts"]
    order = np.argsort(times, kind="stable")
    if not len(order) or order[0] != 0 or not packets["key"][0] or times[0] == NO_TIME:
        return None
    if not np.diff(times[order]).all() or (reorder_depth and (np.diff(order) == 1).all()) or packets["hidden"].all():
        return None
    return np.asarray(order[~packets["hidden"][order]])


def _order_by_decoding(opener: Opener, max_pixels: int) -> tuple[Array, tuple[int, int], int]:
    import av

    container, stream = open_video(opener(), max_pixels)
    with container:
        shown: dict[int, tuple[int, int]] = {}
        number = 0
        for packet in container.demux(stream):
            packet.pts, number = number, number + bool(packet.size)  # a frame comes out with its packet's time
            with contextlib.suppress(av.InvalidDataError):  # as players do, and as a stream cut anywhere needs
                shown |= {frame.pts: (frame.height, frame.width) for frame in stream.decode(packet)}
        order = [packet for packet in shown if packet is not None and packet < number]
        if not order:
            raise ValueError("no frame of the video can be decoded")
        return np.array(order), shown[order[0]], stream.codec_context.reorder_depth
