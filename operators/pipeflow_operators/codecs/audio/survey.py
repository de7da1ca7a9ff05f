"""Whether libsndfile will read a sound rightly. It reads only the first of joined files, and overlooks damage."""

from typing import Any

import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at
from pipeflow.native.foreign import INT, LONG, POINTER, c_function
from pipeflow_operators.codecs.audio import mpeg
from pipeflow_operators.codecs.video.framing import UNKNOWN_SIZE

# A sound is `size` bytes at `data`, unless `path` is the address of a zero-terminated one.
SOUND = record(
    **dict.fromkeys(("path", "data", "size", "position", "descriptor", "callbacks", "verdict"), np.int64),
    **dict.fromkeys(("first", "count", "target", "downmix"), np.int64),  # what `reading` decodes
    **dict.fromkeys(("window", "window_start", "window_end"), np.int64),  # the bytes that `judge` has at hand
    **dict.fromkeys(("since", "until"), np.float64),  # the seconds that are wanted
    info=record(frames=np.int64, **dict.fromkeys(("rate", "channels", "format", "sections", "seekable"), np.int32)),
)
FOREIGN, READABLE, CUT_SHORT = range(3)  # of one that is cut short, `info.frames` can be read

_CONTAINER, _FLAC, _OGG, _MPEG = 0x0FFF0000, 0x170000, 0x200000, 0x230000  # libsndfile's formats
_CODEC, _OPUS, _FIRST_MPEG_LAYER = 0xFFFF, 0x64, 0x80
_RIFF, _RF64, _W64, _FORM, _CAF, _AU, _DATA, _SSND, _LIST, _ID3_CHUNK, _OGGS, _XING, _INFO, _ID3 = (
    int.from_bytes(tag) for tag in b"RIFF,RF64,riff,FORM,caff,.snd,data,SSND,LIST,id3 ,OggS,Xing,Info,ID3".split(b",")
)
_FLAC_START, _NIST = int.from_bytes(b"fLaC"), int.from_bytes(b"NIST")
_NIST_HEADER, _NIST_COUNT = 1024, np.frombuffer(b"\nsample_count -i ", np.uint8)
_WINDOW = 1 << 14
_OGG_SEARCH = 1 << 18  # bytes: damage this near before its target can mislead libsndfile's seeking
_ID3V1_SIZE, _OPUS_RATE, _OGG_RUN_UP = 128, 48_000, 2  # the last in seconds

_pread = c_function("pread", LONG, INT, POINTER, LONG, LONG)
_copy = c_function("memmove", POINTER, POINTER, POINTER, LONG)
_find_byte = c_function("memchr", POINTER, POINTER, INT, LONG)


def _ogg_crc_table() -> Any:
    crc = np.arange(256) << 24
    for _ in range(8):
        crc = (crc << 1 ^ (crc >> 31) * 0x04C11DB7) & 0xFFFFFFFF
    return crc


_OGG_CRC = _ogg_crc_table()


@helper
def fetch(sound: Row, start: int, count: int, target: int) -> int:
    count = max(min(count, sound.size - start), 0)
    if sound.path:
        return int(max(_pread(sound.descriptor, target, count, start), 0))
    _copy(target, sound.data + start, count)
    return count


@helper
def run_up(sound: Row) -> int:
    """How many samples before a segment the decoder must start, to be in the state that it has in a whole decode."""
    if sound.info.format & _CONTAINER == _MPEG:  # the bit reservoir may reach over this many of the smallest frames
        return 12 * 1152 if sound.info.rate >= 32_000 else 90 * 576
    return int(_OGG_RUN_UP * sound.info.rate) if sound.info.format & _CONTAINER == _OGG else 0


@helper
def judge(sound: Row, scratch: int) -> int:
    """The verdict on a sound that libsndfile has opened. Of a long file, only what the wanted seconds need is read."""
    sound.window, sound.window_start, sound.window_end = (scratch, 0, 0) if sound.path else (sound.data, 0, sound.size)
    container = sound.info.format & _CONTAINER
    if not 0 <= sound.info.frames < 2**62:  # a stream may not know its length
        return FOREIGN
    if container == _MPEG:
        return _judge_mpeg(sound)
    if container == _OGG:
        return _judge_ogg(sound)
    if container == _FLAC:
        return FOREIGN if sound.until * sound.info.rate > sound.info.frames and _is_joined_flac(sound) else READABLE
    return FOREIGN if sound.info.format & _CODEC >= _FIRST_MPEG_LAYER else _judge_chunks(sound)


@helper
def _judge_chunks(sound: Row) -> int:
    """libsndfile takes whatever is left of these formats, and nothing if the sizes were never filled in."""
    magic, end = _big(sound, 0, 4), 0
    if magic >> 8 == _ID3:  # libsndfile would take the tag's size off the end
        return FOREIGN
    if magic == _NIST:  # some writers count the samples of all channels
        stated, frames = _nist_count(sound), sound.info.frames
        return CUT_SHORT if stated > frames and stated != frames * sound.info.channels else READABLE
    if magic in (_RIFF, _FORM, _CAF):
        end, name, length = 8 if magic == _CAF else 12, 0, 0
        while end < sound.size and name != _DATA and name != _SSND:
            end += length % 2 * (magic != _CAF)
            name = _big(sound, end, 4)
            end += 12 if magic == _CAF else 8
            length = _little(sound, end - 4, 4) if magic == _RIFF else _big(sound, end - 4, 4)
            end += length
        if length >= UNKNOWN_SIZE and end > sound.size:
            return READABLE
        if (
            magic != _CAF
            and _big(sound, 8 + (_little(sound, 4, 4) if magic == _RIFF else _big(sound, 4, 4)), 4) == magic
        ):
            return FOREIGN  # another file follows
    elif magic == _AU and _big(sound, 8, 4) < UNKNOWN_SIZE:
        end = _big(sound, 4, 4) + _big(sound, 8, 4)
    elif magic in (_RF64, _W64):
        end = _little(sound, 20 if magic == _RF64 else 16, 7)
        end *= end < 2**48
    if end > sound.size:
        return CUT_SHORT
    follows = _big(sound, end, 4)
    if end and magic in (follows, _big(sound, end + 8 * (magic == _RF64), 4)):
        return FOREIGN  # another file follows
    return READABLE if sound.info.frames or end + 1 >= sound.size or follows in (_LIST, _ID3_CHUNK) else FOREIGN


@helper
def _nist_count(sound: Row) -> int:
    """The number of samples that a SPHERE header states, or 0."""
    count = matched = 0
    for at in range(_NIST_HEADER):
        byte = _byte(sound, at)
        if matched < len(_NIST_COUNT):
            matched = matched + 1 if byte == _NIST_COUNT[matched] else int(byte == _NIST_COUNT[0])
        elif ord("0") <= byte <= ord("9"):
            count = 10 * count + byte - ord("0")
        else:
            break
    return count


@helper
def _is_joined_flac(sound: Row) -> bool:
    at, streams = _find(sound, 0, _FLAC_START), 0
    while at < sound.size:
        streams += _big(sound, at + 4, 4) & 0x7FFFFFFF == 34  # the header of a STREAMINFO block
        at = _find(sound, at + 4, _FLAC_START)
    return streams > 1


@helper
def _judge_mpeg(sound: Row) -> int:
    """Unless the first frame gives the length, libsndfile guesses it and stops there."""
    at, frames = 0, 0
    while _big(sound, at, 3) == _ID3:
        at += mpeg.id3_size(_big(sound, at + 6, 4))
    for tag in range(at + 4, at + 40):
        if _big(sound, tag, 4) in (_XING, _INFO) and _big(sound, tag + 4, 4) & 1:
            frames = _big(sound, tag + 8, 4) + 1
    if not frames or not mpeg.frame_size(_big(sound, at, 4)):
        return READABLE if frames else FOREIGN  # in the free format, headers give no size
    wanted = sound.until * sound.info.rate / (1152 if sound.info.rate >= 32_000 else 576) + 8
    for n in range(frames):
        size = mpeg.frame_size(_big(sound, at, 4))
        if n > wanted:
            return READABLE
        if not size or at + size > sound.size:
            return FOREIGN
        at += size
    return READABLE if sound.size - at <= _ID3V1_SIZE else FOREIGN


@helper
def _judge_ogg(sound: Row) -> int:
    """It must be one stream, whose pages are whole around the wanted seconds."""
    rate = _OPUS_RATE if sound.info.format & _CODEC == _OPUS else sound.info.rate
    searched = _OGG_SEARCH / sound.size * sound.info.frames / sound.info.rate
    since, until = (sound.since - _OGG_RUN_UP - searched) * rate, (sound.until + 1) * rate
    at, serial, time, number, ended = 0, _little(sound, 14, 4), 0, 0, False
    while at < sound.size and not ended and (time <= until or sound.until * sound.info.rate > sound.info.frames):
        if _big(sound, at, 4) != _OGGS:
            at = _find(sound, at, _OGGS)
            continue
        end = at + 27 + _byte(sound, at + 26)
        for segment in range(at + 27, end):
            end += _byte(sound, segment)
        if _byte(sound, at + 13) != 0xFF:  # or no packet ends on this page
            time = _little(sound, at + 6, 7)
        if _little(sound, at + 14, 4) != serial or _little(sound, at + 18, 4) < number:
            return FOREIGN
        if time >= since and (_little(sound, at + 18, 4) != number or not _is_whole_page(sound, at, end)):
            return FOREIGN
        at, number, ended = end, _little(sound, at + 18, 4) + 1, _byte(sound, at + 5) & 4 != 0
    return READABLE if (at == sound.size and ended) or (time > until and not ended) else FOREIGN


@helper
def _is_whole_page(sound: Row, start: int, end: int) -> bool:
    crc = 0
    for at in range(start, end):
        crc = (crc << 8 & 0xFFFFFFFF) ^ _OGG_CRC[crc >> 24 ^ (0 if 22 <= at - start < 26 else _byte(sound, at))]
    return crc == _little(sound, start + 22, 4)


@helper
def _byte(sound: Row, at: int) -> int:
    """0 beyond the end."""
    if not sound.window_start <= at < sound.window_end and not _move_window(sound, at):
        return 0
    return np.int64(array_at(sound.window + at - sound.window_start, 1, np.uint8)[0])  # type: ignore[return-value]


@helper
def _move_window(sound: Row, at: int) -> bool:
    if sound.path:
        sound.window_start, sound.window_end = at, at + fetch(sound, at, _WINDOW, sound.window)
    return bool(sound.window_start <= at < sound.window_end)


@helper
def _big(sound: Row, at: int, count: int) -> int:
    value = 0
    for n in range(count):
        value = value << 8 | _byte(sound, at + n)
    return value


@helper
def _little(sound: Row, at: int, count: int) -> int:
    value = 0
    for n in range(count):
        value |= _byte(sound, at + n) << 8 * n
    return value


@helper
def _find(sound: Row, at: int, tag: int) -> int:
    """Where four bytes next occur, or the file's size."""
    while sound.window_start <= at < sound.window_end or _move_window(sound, at):
        origin = sound.window - sound.window_start
        found = _find_byte(origin + at, tag >> 24, sound.window_end - at)
        if found and _big(sound, found - origin, 4) == tag:
            return int(found - origin)
        at = found - origin + 1 if found else sound.window_end
    return int(sound.size)
