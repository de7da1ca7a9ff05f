"""MP3 and ADTS files: bare frames, with tags wherever files were joined."""

import re

import numpy as np

from pipeflow.custom import helper

# Kilobits a second, by MPEG-1 or not, by layer (III, II, I), and by the header's code.
_LOW_RATES = [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0]
_BIT_RATES = np.array(
    [
        [_LOW_RATES, _LOW_RATES, [0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256, 0]],
        [
            [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0],
            [0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0],
            [*range(0, 449, 32), 0],
        ],
    ]
)
_SAMPLE_RATES = np.array([44_100, 48_000, 32_000])
_NEXT_FILE = re.compile(rb"ID3[\2-\4]\0|\xff[\xe2-\xfb].{11,36}?(Xing|Info)\0\0\0", re.DOTALL)
_STATED_FRAMES = re.compile(rb".{13,38}?(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](....)", re.DOTALL)
_PADDING = 4096  # more zeros than this, if they are a good part of the file, stand for frames that never came
_FRAMES_IN_A_ROW = 3  # bytes of a tag or a picture hardly ever look like that many


@helper
def frame_size(header: int) -> int:
    """Of the MPEG audio frame that starts with these four bytes, or 0 if none does."""
    version, layer, rate_code = header >> 19 & 3, header >> 17 & 3, header >> 10 & 3
    if header >> 21 != 0x7FF or version == 1 or layer == 0 or rate_code == 3:
        return 0
    bits, padding = 1000 * _BIT_RATES[version // 3, layer - 1, header >> 12 & 15], header >> 9 & 1
    rate = _SAMPLE_RATES[rate_code] >> min(3 - version, 2)
    if layer == 3:
        return int((12 * bits // rate + padding) * 4 * (bits > 0))
    return int(((72 if layer == 1 and version != 3 else 144) * bits // rate + padding) * (bits > 0))


@helper
def id3_size(stated: int) -> int:
    """Of a tag whose header ends in these four bytes, which hold seven bits each."""
    return 10 + (stated & 0x7F | stated >> 1 & 0x3F80 | stated >> 2 & 0x1FC000 | stated >> 3 & 0xFE00000)


def bare_frames(data: bytes) -> tuple[bytes, bool]:
    """The frames without the tags between them, up to any damage, and whether there is some."""
    frames: list[bytes] = []
    at = owed = 0  # `owed` counts down the frames that a Xing frame announced, and is negative without one
    while at < len(data):
        if size := _size_at(data, at):
            frames.append(frame := data[at : at + size])
            if stated := _STATED_FRAMES.match(frame):
                if owed > 1:
                    return b"".join(frames[:-1]), True
                owed = int.from_bytes(stated[1]) + 1
            at, owed = at + size, owed - (len(frame) == size)
        elif data.startswith(b"ID3", at):
            at += id3_size(int.from_bytes(data[at + 6 : at + 10]))
        elif data.startswith(b"TAG", at):
            at += 128
        else:
            resumed = _next_frames(data, at)
            next_file = _NEXT_FILE.search(data, at, resumed + 64)
            is_zeroed = data[at - 4 : at + 4] == bytes(8)  # zeros that start inside a frame are no padding
            is_zeroed |= len(data) - at > max(_PADDING, len(data) // 10) and data.count(0, at) == len(data) - at
            is_tag = data.startswith((b"APETAGEX", b"LYRICSBEGIN"), at)
            if frames and (owed > 1 or (is_zeroed and owed != 0) or not (resumed == len(data) or next_file or is_tag)):
                return b"".join(frames[:-1]), True
            at = min(resumed, next_file.start()) if next_file and next_file.start() > at else resumed
    return b"".join(frames), owed > 1


def _size_at(data: bytes, at: int) -> int:
    header = int.from_bytes(data[at : at + 4])
    if header >> 16 & 0xFFF6 == 0xFFF0:  # ADTS
        size = int.from_bytes(data[at + 3 : at + 6]) >> 5 & 0x1FFF
        return size * (size >= 7)
    return frame_size(header)


def _next_frames(data: bytes, at: int) -> int:
    while (at := data.find(b"\xff", at + 1)) >= 0:
        end = at
        for _ in range(_FRAMES_IN_A_ROW):
            if not (size := _size_at(data, end)):
                break
            if (end := end + size) == len(data):
                return at
        else:
            return at
    return len(data)
