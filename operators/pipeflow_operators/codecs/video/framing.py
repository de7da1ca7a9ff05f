"""Where a container's chain of parts is broken. FFmpeg passes over a hole, and takes an early end for the real one."""

import functools
import os
import re
import zlib
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

UNKNOWN_SIZE = 0x7F000000  # or more: what programs put in a 32-bit size when they write to a pipe

_HEAD, _BLOCK = 32, 1 << 16
_PADDING = 64  # zeros between two parts that are no damage; video CDs have them
_ZEROS = bytes(4)
_MATROSKA, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# Matroska's IDs for what lies beside clusters, and in them.
_ELEMENT = re.compile(rb"[\x10-\x1f]...|[\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec]|\x58\x54", re.DOTALL)
_ASF, _ASF_DATA, _ASF_PACKET = b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75", b"\x82\0\0"
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_BOXES_WITH_MEDIA = (b"mdat", b"moov", b"moof")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Part(NamedTuple):
    length: int  # to the next part, which for a list is its first member; 0 if these bytes are no part
    stated: int = 0  # how far a list says that it reaches
    matters: bool = True  # whether it may hold media


class Damage(NamedTuple):
    holes: list[int]  # the positions from which bytes are not what the container needs
    cut_short: bool


def find_damage(file: BinaryIO) -> Damage:
    """A tail of zeros counts as a cut if it starts inside a part. Anything may trail the last part."""
    size, start = file.seek(0, os.SEEK_END), _read(file, 0, 512)
    for signature, measure, mark in _CONTAINERS:
        if re.match(signature, start, re.DOTALL):
            return _walk(file, size, measure, re.compile(mark, re.DOTALL))
    return Damage([], False)


def _walk(file: BinaryIO, size: int, measure: Callable[[bytes, BinaryIO], Part], mark: re.Pattern[bytes]) -> Damage:
    holes: list[int] = []
    position, promised, previous = 0, 0, Part(0)
    while position < size:
        part = measure(_read(file, position, _HEAD), file)
        if part.length and position + part.length <= size:
            promised, previous = max(promised, position + part.stated), part
            position += part.length
        elif (resumed := _search(file, position + 1, mark)) is None:
            zeroed = previous.matters and _read(file, max(position - 4, 0), 8) == 2 * _ZEROS
            if zeroed or position < promised or (part.length and part.matters):
                return Damage([*holes, position] if zeroed or not part.length else holes, True)
            break
        else:
            if resumed - position > _PADDING or any(_read(file, position, resumed - position)):
                holes.append(position)
            position = resumed
    return Damage(holes, promised > size)


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _search(file: BinaryIO, position: int, mark: re.Pattern[bytes]) -> int | None:
    while block := _read(file, position, _BLOCK + 512):
        if found := mark.search(block):
            return position + found.start()
        position += _BLOCK
    return None


# Each measures the part that starts with `head`. The file stands just after that.


def _box(head: bytes, file: BinaryIO) -> Part:
    length, kind = int.from_bytes(head[:4]), head[4:8]
    if length == 0 and kind == b"mdat":  # it goes on to the end
        return Part(len(head) - file.tell() + file.seek(0, os.SEEK_END))
    length = int.from_bytes(head[8:16].ljust(8, b"\xff")) if length == 1 else length
    return Part(length * (length >= 8), 0, kind == b"mdat" or (kind in _BOXES_WITH_MEDIA and _ends_early(file, length)))


def _ends_early(file: BinaryIO, length: int) -> bool:
    return file.tell() - _HEAD + length > file.seek(0, os.SEEK_END)


def _chunk(head: bytes, file: BinaryIO) -> Part:
    length = int.from_bytes(head[4:8], "little")
    if head.startswith(b"RIFF") or (head.startswith(b"LIST") and head[8:12] in (b"movi", b"rec ")):
        return Part(12, 8 + length if length != 2**32 - 1 else 0)
    is_media = head[:2].isdigit()
    return Part((8 + length + length % 2) * bool(re.fullmatch(rb"[\w ]{4}", head[:4])), 0, is_media)


def _element(head: bytes, file: BinaryIO) -> Part:
    name = _ELEMENT.match(head)
    if not name or len(head) <= name.end() or not head[name.end()]:
        return Part(0)
    start = name.end() + (width := 9 - head[name.end()].bit_length())
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[name.end() : start]) & unknown
    if name[0] in (_SEGMENT, _CLUSTER):
        return Part(start, (start + length) * (length != unknown))
    return Part(start + length, 0, name[0] in (b"\xa0", b"\xa3"))


def _tag(head: bytes, file: BinaryIO) -> Part:
    if head.startswith(b"FLV"):
        return Part(int.from_bytes(head[5:9]) + 4)
    return Part((15 + int.from_bytes(head[1:4])) * (head[0] in (8, 9, 18) and not any(head[8:11])))


def _pack(head: bytes, file: BinaryIO) -> Part:
    head = head.ljust(_HEAD, b"\0")
    if not head.startswith(b"\0\0\1") or head[3] < 0xB9:
        return Part(0)
    lengths = {0xB9: 4, 0xBA: 14 + head[13] % 8 if head[4] >> 6 == 1 else 12}
    return Part(lengths.get(head[3], 6 + int.from_bytes(head[4:6])))


def _object(head: bytes, file: BinaryIO) -> Part:
    """ASF's data is a list of packets, all of a size that its header states."""
    length = int.from_bytes(head[16:24], "little")
    if head.startswith(_ASF_PACKET):
        return Part(_asf_packet_size(file))
    if head.startswith(_ASF_DATA):
        return Part(50, length)
    return Part(length * (24 <= length < 2**32), 0, False)


@functools.lru_cache(maxsize=1)
def _asf_packet_size(file: BinaryIO) -> int:
    header = _read(file, 0, min(int.from_bytes(_read(file, 16, 8), "little"), 1 << 24))
    return int.from_bytes(header.partition(_ASF_PROPERTIES)[2][76:80], "little")


def _page(head: bytes, file: BinaryIO) -> Part:
    if not head.startswith(b"OggS") or len(head) < 27:
        return Part(0)
    page = head + file.read(max(27 + head[26] - len(head), 0))
    length = 27 + head[26] + sum(page[27 : 27 + head[26]])
    page = (page + file.read(max(length - len(page), 0)))[:length]
    # Ogg's checksum is zlib's with the bits the other way round, and without its inversions.
    crc = zlib.crc32((page[:22] + _ZEROS + page[26:]).translate(_REVERSED_BITS), 2**32 - 1) ^ 2**32 - 1
    if crc.to_bytes(4).translate(_REVERSED_BITS) != page[22:26]:
        return Part(2**62)  # no file is that long, so it counts as a hole or as a cut
    is_last = bool(head[5] & 4)
    return Part(length, length + (not is_last and file.read(4) == _ZEROS), not is_last)


# How a file starts, how its parts are measured, and where the chain is picked up after a hole.
_CONTAINERS: list[tuple[bytes, Callable[[bytes, BinaryIO], Part], bytes]] = [
    (rb"....(ftyp|styp|wide|free|skip|mdat|moov|moof)", _box, rb"....moof\0\0\0\x10mfhd"),
    (re.escape(_MATROSKA), _element, re.escape(_CLUSTER)),
    (rb"RIFF....AVI ", _chunk, rb"0\d(dc|db|wb)...\0"),
    (rb"FLV\x01", _tag, rb"\x09[\0-\x0f]......\0\0\0[\x12-\x27]"),
    (rb"\0\0\x01\xba", _pack, rb"\0\0\x01[\xb9\xba]"),
    (re.escape(_ASF), _object, rb"\x82\0\0.\x5d"),
    (rb"OggS", _page, rb"OggS\0"),
    (rb"(?!GIF8[79]a)(G.{187}){2}G", lambda head, file: Part(188 * (head[:1] == b"G")), rb"(G.{187}){2}G"),
    (rb"(....G.{187}){2}....G", lambda head, file: Part(192 * (head[4:5] == b"G")), rb"(....G.{187}){2}....G"),
]
