"""Two ways to get a video's packets by their numbers in the index, each with a decoder for them."""

import itertools
from collections.abc import Iterator
from typing import Any

from pipeflow_operators.codecs.video.ffmpeg_abi import PADDING
from pipeflow_operators.codecs.video.index import SETTINGS, Opener, VideoIndex, as_file, open_video, restrain
from pipeflow_operators.codecs.video.packets import NO_TIME, packets_of


class Lost(ValueError):
    """The file does not give what its index says."""


def _unreadable() -> Lost:
    return Lost("the video cannot be read: it is cut short or damaged, or has changed")


class PlainTrack:
    """In an MP4 a packet is a plain range of bytes, so neither the file's own tables nor skipped packets are read."""

    def __init__(self, opener: Opener, index: VideoIndex, max_pixels: int) -> None:
        import av

        self._new_packet, self._positions, self._sizes = av.Packet, index.packets["position"], index.packets["size"]
        self.decoder: Any = av.CodecContext.create(str(index.facts["plain_decoder"]), "r")
        self.decoder.extradata = index.extradata.tobytes() or None
        for name in SETTINGS:
            setattr(self.decoder, name, int(index.facts[name]))
        restrain(self.decoder, max_pixels)
        self._file: Any = as_file(opener())

    def close(self) -> None:
        self._file.close()

    def move_to(self, number: int) -> None:
        self.decoder.flush_buffers()

    def packet(self, number: int) -> Any:
        size = self._sizes.item(number)
        data = memoryview(bytearray(size + PADDING))[:size]
        self._file.seek(self._positions.item(number))
        if self._file.readinto(data) != size:
            raise _unreadable()
        return self._new_packet(data)


class DemuxedTrack:
    """FFmpeg reads the container. The file's own times matter only as a first guess for seeking."""

    def __init__(self, opener: Opener, index: VideoIndex, max_pixels: int) -> None:
        self._opener, self._index, self._max_pixels = opener, index, max_pixels
        self._next = 0  # the number of the packet that the container gives next
        self._reconfigures = index.packets["reconfigures"].any()
        self._open()

    def close(self) -> None:
        self._packets: Iterator[Any] = iter(())
        self._container.close()

    def move_to(self, number: int) -> None:
        """Empty the decoder, and go to a key frame or to somewhere before it."""
        if self._next and self._reconfigures:
            self._reopen()
        if (number or self._next) and not self._seek(number):
            self._reopen()

    def packet(self, number: int) -> Any:
        """Numbers must ascend."""
        packet, self._next = next(itertools.islice(self._packets, number - self._next, None), None), number + 1
        if packet is None or packet.size != self._index.packets["size"].item(number):
            raise _unreadable()
        return packet

    def _reopen(self) -> None:
        self.close()
        self._open()

    def _open(self) -> None:
        # Such a file's header and our index say all that is needed, so FFmpeg is kept from decoding to find out.
        options = {"probesize": "32", "codec_whitelist": "none"} if self._index.facts["timed"] else {}
        self._container, self._stream = open_video(self._opener(), self._max_pixels, **options)
        self.decoder = self._stream.codec_context
        self.decoder.reorder_depth = int(self._index.facts["reorder_depth"])
        self._packets, self._next = packets_of(self._stream), 0

    def _seek(self, key: int) -> bool:
        import av

        pts, dts, position, size, *_ = self._index.packets.item(key)
        # Some formats seek by one time and some by the other, and some land early or late.
        for time in sorted({pts, dts} - {NO_TIME}, reverse=True) if position >= 0 else ():
            try:
                self._container.seek(time, stream=self._stream)
                for packet in (packets := packets_of(self._stream)):
                    if (packet.pos, packet.size) == (position, size):
                        self.decoder.flush_buffers()
                        self._packets, self._next = itertools.chain([packet], packets), key
                        return True
                    if (packet.pos or 0) >= position:
                        break
            except av.FFmpegError:
                continue
        return False
