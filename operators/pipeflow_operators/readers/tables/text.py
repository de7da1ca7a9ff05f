"""Text files, however they were compressed and encoded, in pieces of whole rows."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from pipeflow_operators.readers import encodings
from pipeflow_operators.storage import Storage
from pipeflow_operators.storage.paths import is_junk

_CHUNK = 1 << 20
_LONGEST_QUOTATION = 1 << 24


def _only_member(file: BinaryIO) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not any(map(is_junk, name.split("/")))]
    if len(names) != 1:
        raise ValueError(f"it is a zip archive of {len(names)} files; if it is a spreadsheet, save it as CSV")
    return archive.open(names[0])


_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": _only_member,
}


def opened(storage: Storage, path: str, encoding: str | None) -> BinaryIO:
    """A seekable file of 8-bit text: the file itself, or a copy that is made once."""
    file = storage.open(path, 1 << 16)
    start = file.read(8)
    unpack = next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)
    if unpack is None and not _wide(start, encoding):
        file.seek(0)
        return file
    file.close()
    activity = f"unpacking the {encoding} file" if encoding else "unpacking"  # also the copy's key
    return open(storage.copy(path, activity, lambda raw: _converted(unpack(raw) if unpack else raw, encoding)), "rb")


def _wide(start: bytes, encoding: str | None) -> str | None:
    """The encoding, if rows cannot be found in its bytes."""
    encoding = encoding or encodings.detected(start[:2])
    return None if "\n".encode(encoding) == b"\n" else encoding


def _converted(file: Any, encoding: str | None) -> Iterator[bytes]:
    try:
        if wide := _wide(file.peek(2), encoding):
            text = io.TextIOWrapper(file, wide, "strict" if encoding else "replace", newline="")
            yield from iter(lambda: text.read(_CHUNK).encode(), b"")
            text.detach()
        else:
            yield from iter(lambda: file.read(_CHUNK), b"")
    except UnicodeError as error:
        raise ValueError(f"it is not text in {wide} ({error}); is encoding= right?") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
        raise ValueError(f"it cannot be unpacked: {error}") from None


def pieces(file: BinaryIO, size: int, lines: int = 1) -> Iterator[bytes]:
    """Each has `size` bytes and then `lines` line ends, and does not end within a quotation."""
    while piece := file.read(size):
        parts = [piece, *(file.readline() for _ in range(lines))]
        quotes, extra = sum(part.count(b'"') for part in parts), 0
        while quotes % 2 and extra < _LONGEST_QUOTATION and (line := file.readline()):
            parts.append(line)
            quotes, extra = quotes + line.count(b'"'), extra + len(line)
        yield b"".join(parts)


def _without_end_mark(piece: bytes) -> bytes:
    """DOS programs add Ctrl-Z, and careless C programs a string's terminator."""
    return piece[:-1] if piece.endswith((b"\n\0", b"\r\0")) else piece.rstrip(b"\x1a")


def decoded(piece: bytes, path: str, encoding: str | None) -> str:
    """With plain line ends, and without the marks that editors put at either end of a file.

    A stretch of zeros, as in a download that stopped, becomes one NUL, which makes its row a bad one.
    """
    piece = re.sub(rb"\0+", b"\0", piece) if b"\0" in (piece := _without_end_mark(piece)) else piece
    text, guessed = encodings.decode(piece, "utf-8" if _wide(b"", encoding) else encoding)
    if guessed:
        encodings.warn(path)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
