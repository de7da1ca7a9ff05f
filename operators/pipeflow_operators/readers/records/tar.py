"""The members of a tar archive: ustar, GNU and pax.

The standard library's reader takes a damaged header for the end of the archive, which would lose samples in silence.
"""

import os
import re
import zlib
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from pipeflow_operators.readers.records.shards import cut_short
from pipeflow_operators.readers.records.zeros import ZEROED

BLOCK = 512
_ZEROS = bytes(BLOCK)
_REGULAR, _HARD_LINK, _SYMBOLIC_LINK, _SPARSE, _WITHOUT_DATA = b"07\0", b"1", b"2", b"S", b"123456"
_LONG_FIELDS = {b"L": b"path", b"K": b"linkpath"}
_PAX, _PAX_FIELD = b"xX", re.compile(rb"(\d{1,9}) ([^=]*)=")
_MAX_EXTENSION = 1 << 20
_MARKER, _RECORD = 2 * BLOCK, 20 * BLOCK  # an archive ends with this many zeros, and is padded to a multiple of this
LONGEST_END = _MARKER + _RECORD  # an ordinary end has fewer zeros
_LARGE_RECORDS = [126 * BLOCK, *(1 << power for power in range(15, 23))]  # as `tar -b` is mostly used
_ANY_RECORDS = [*range(BLOCK, 256 * BLOCK, BLOCK), *_LARGE_RECORDS]


class Member(NamedTuple):
    """A file or, without a name, a place where members may be missing: surely so if it has `damage`."""

    name: str
    start: int
    size: int = 0
    damage: str | None = None


def is_header(block: bytes) -> bool:
    try:
        # Adler-32's low half is one plus the sum of the bytes, and far quicker than `sum`.
        total = (zlib.adler32(block[:148] + b" " * 8 + block[156:]) & 0xFFFF) - 1
        return len(block) == BLOCK and (_number(block[148:156]) - total) % 65521 == 0 and _number(block[124:136]) >= 0
    except ValueError:
        return False


def is_in_place(file: BinaryIO, member: Member) -> bool:
    """Whether a member that an index file lists follows a header of its size."""
    file.seek(max(0, member.start - BLOCK))
    return is_header(header := file.read(BLOCK)) and _number(header[124:136]) == member.size


def members(file: BinaryIO, size: int, links: list[str] | None = None) -> list[Member]:
    """The regular files and the hard links to them, in order. The names of symbolic links are added to `links`."""
    position, lost = 0, False
    began = zeros = 0  # where this archive began, since several may be joined, and how many zeros precede `position`
    found: list[Member] = []
    extended: dict[bytes, bytes] = {}
    seen: dict[bytes, Member] = {}
    while position < size:
        file.seek(position)
        header, start = file.read(min(BLOCK, size - position)), position + BLOCK
        if _ZEROS.startswith(header):
            position, zeros, extended = start, zeros + len(header), {}
            continue
        is_sound = is_header(header)
        if zeros and not lost:
            is_end = is_sound and (zeros <= _MARKER or (zeros < LONGEST_END and not (position - began) % _RECORD))
            if not is_end:
                _account_for_zeros(file, found, position - zeros, zeros, position - began if is_sound else None)
            began = position
        zeros = 0
        if not is_sound:
            if not lost:
                reason = cut_short(start, size) if start > size else "a tar header is damaged"
                found.append(Member("", position, 0, reason))
            position, lost, extended = start, True, {}
            continue
        file.seek(start)
        kind, length, lost = header[156:157], _number(header[124:136]), False
        if kind in _PAX or kind in _LONG_FIELDS:
            content = file.read(min(length, _MAX_EXTENSION))
            extended |= _pax_fields(content) if kind in _PAX else {_LONG_FIELDS[kind]: _text(content)}
        else:
            given = extended.get(b"size", b"")
            length = 0 if kind in _WITHOUT_DATA else int(given) if given.isdigit() and len(given) < 19 else length
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(header)
            if kind == _SPARSE or (extended and any(key.startswith(b"GNU.sparse") for key in extended)):
                found.append(
                    Member(os.fsdecode(name), start, 0, "it is stored as a sparse file, which is not supported")
                )
            elif kind in _REGULAR and name and not name.endswith(b"/"):
                damage = cut_short(start + length, size) if start + length > size else None
                seen[name] = Member(os.fsdecode(name), start, 0 if damage else length, damage)
                found.append(seen[name])
            elif kind == _HARD_LINK and (target := seen.get(extended.get(b"linkpath") or _text(header[157:257]))):
                found.append(target._replace(name=os.fsdecode(name)))
            elif kind == _SYMBOLIC_LINK and links is not None:
                links.append(os.fsdecode(name))
            extended = {}
        position = start + -(-length // BLOCK) * BLOCK
    if not zeros:
        found.append(Member("", size, 0, "the file is cut short after a member's long header" if extended else None))
    elif zeros >= LONGEST_END and not lost:
        # An archive that the usual record divides is taken to have been written with it, so its zeros are suspect.
        records = _ANY_RECORDS if (size - began) % _RECORD else _LARGE_RECORDS
        _account_for_zeros(file, found, size - zeros, zeros, size - began, records)
    return found


def _account_for_zeros(
    file: BinaryIO,
    found: list[Member],
    start: int,
    count: int,
    archive_size: int | None,
    records: Sequence[int] = _LARGE_RECORDS,
) -> None:
    """Add what follows from zeros that are no ordinary end marker. `archive_size` is None if no end can be here."""
    last = found[-1] if found else Member("", 0)
    file.seek(max(0, last.start + last.size - 1))
    may_be_hurt = last.size and 0 <= start - last.start - last.size < BLOCK and file.read(1) == b"\0"
    is_padding = archive_size and any(count < _MARKER + n and not archive_size % n for n in records)
    if not start and archive_size == count:
        found.append(Member("", 0, 0, ZEROED))
    elif may_be_hurt and not is_padding:
        found[-1] = last._replace(size=0, damage=ZEROED)
    elif may_be_hurt or (archive_size and not is_padding):
        found.append(Member("", start))


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    if header[345] and header[257:263] == b"ustar\0":
        return _text(header[345:500]) + b"/" + _text(header[:100])
    return _text(header[:100])


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[:1] == b"\x80" else int(_text(field).strip() or b"0", 8)


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while (match := _PAX_FIELD.match(content, at)) and int(match[1]):
        at += int(match[1])
        fields[match[2]] = content[match.end() : at - 1]
    return fields
