"""Compressed shards. They have no random access, so each is unpacked once, into the cache directory."""

import contextlib
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from pipeflow.custom import Cancelled
from pipeflow.errors import DatasetError
from pipeflow_operators.readers.records.zeros import zeros_from
from pipeflow_operators.storage import Storage, display, is_url
from pipeflow_operators.storage.spool import Spool

_SIGNATURES = re.compile(
    rb"(?P<zlib>\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda])|(?P<bz2>BZh[1-9])|(?P<lzma>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd)"
)
_INPUT_CHUNK, _OUTPUT_CHUNK = 1 << 16, 1 << 20
_HEAD = 512
_TRAILER, _PADDING = 32, 1 << 16  # the most zeros that end a stream, and that follow the last one
# A copy's last byte says how its stream ended.
_WHOLE, _CUT, _DAMAGED = range(3)
_ENDINGS = (
    None,
    "the compressed stream is cut short here",
    "the compressed stream is damaged: nothing after this can be read, and samples just before it may be wrong",
)


@dataclass(frozen=True)
class Plain:
    """A shard's uncompressed bytes."""

    path: str
    size: int
    packed: bool = False
    damage: str | None = None


def plain(storage: Storage, path: str, is_plain: Callable[[bytes], bool]) -> Plain:
    """The shard itself or its unpacked copy. `is_plain` knows the format by its start, which may look compressed."""
    with storage.open(path, _HEAD) as file:
        packed = _is_packed(file, path, is_plain)
    return _of_copy(unpacked(storage, path)) if packed else Plain(path, storage.stamp(path).size)


@contextlib.contextmanager
def spooled(
    storage: Storage, path: str, is_plain: Callable[[bytes], bool], spool: Spool, unwanted: threading.Event
) -> Iterator[Plain]:
    """As `plain`, but always local: a download or an unpacked copy lasts as long as the block."""
    with spool.file() as download, spool.file() as copy:
        if is_url(path):
            storage.download(path, download, unwanted)
        with open(local := str(download) if is_url(path) else path, "rb") as file:
            if packed := _is_packed(file, path, is_plain):
                with open(copy, "wb") as target:
                    for piece in storage.limited(_unpack(file), f"unpacking {display(path)}"):
                        if unwanted.is_set():
                            raise Cancelled
                        target.write(piece)
        if packed:
            download.unlink(missing_ok=True)
        if packed or is_url(path):
            spool.measure(copy if packed else download)
        yield _of_copy(str(copy)) if packed else Plain(local, os.path.getsize(local))


def _is_packed(file: BinaryIO, path: str, is_plain: Callable[[bytes], bool]) -> bool:
    if is_plain(head := file.read(_HEAD)) or not (match := _SIGNATURES.match(head)):
        return False
    if match.lastgroup == "zstd":
        raise DatasetError(f"{display(path)} is compressed with Zstandard; gzip, zlib, bzip2 and xz are read")
    return True


def _of_copy(copy: str) -> Plain:
    with open(copy, "rb") as file:
        return Plain(copy, file.seek(-1, os.SEEK_END), True, _ENDINGS[file.read(1)[0]])


def unpacked(storage: Storage, path: str) -> str:
    return storage.copy(path, "unpacking", _unpack)


def _unpack(file: BinaryIO) -> Iterator[bytes]:
    # Zeros decode to nonsense, so those at the end are held back: they count only if they complete a stream.
    size = file.seek(0, os.SEEK_END)
    end = zeros_from(file, size)
    file.seek(0)

    def read() -> bytes:
        return file.read(min(_INPUT_CHUNK, end - file.tell()))

    pending = read()
    match, ending = _SIGNATURES.match(pending), _WHOLE
    while pending and not ending:  # a file may be several streams, end to end
        decoder = _decoder(match.lastgroup if match else None)
        while not decoder.eof and not ending:
            try:
                piece = decoder.decompress(pending, _OUTPUT_CHUNK)
                pending = getattr(decoder, "unconsumed_tail", b"")
            except Exception:  # each library has its own
                piece, ending = b"", _DAMAGED
            if not (piece or pending or decoder.eof or ending or (pending := read())):
                piece, ending = _finish(decoder, size - end)
            yield piece
        pending = decoder.unused_data.lstrip(b"\0")
        while not ending and not pending and (padded := read()):
            pending = padded.lstrip(b"\0")
    yield bytes([ending or (_CUT if size - end > _PADDING else _WHOLE)])


def _finish(decoder: Any, zeros: int) -> tuple[bytes, int]:
    """The last piece of a stream whose remaining bytes are zeros, and its ending."""
    try:
        piece = decoder.decompress(bytes(min(zeros, _TRAILER)), _OUTPUT_CHUNK)
    except Exception:
        return b"", _CUT if zeros > _TRAILER else _DAMAGED
    return (piece, _WHOLE) if decoder.eof else (b"", _CUT)


def _decoder(kind: str | None) -> Any:
    # Python may have been built without these two.
    if kind == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    if kind == "lzma":
        import lzma

        return lzma.LZMADecompressor()
    return zlib.decompressobj(zlib.MAX_WBITS | 32)  # with a gzip or a zlib header
