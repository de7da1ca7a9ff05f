"""The optional cache of remote samples on local disk."""

import contextlib
import os
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from pipeflow_operators.storage.disk import locked, replacing

_BLOCK = 4096
_HEAD = 4 + 32  # a checksum, and a digest of the file's version


class Entry(NamedTuple):
    data: bytes
    version: str
    is_confirmed: bool  # someone has found it up to date since this run began


class KeptSamples:
    """One file per sample, within a budget that all processes share.

    A shuffled epoch visits everything once, so replacing recent entries would leave none to hit. Once the cache is
    full, only entries that nobody has confirmed since this run began make room.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget = folder, budget
        self._began = time.time() - 0.02  # file times lag the clock by up to a tick
        self._idle: list[Path] | None = None
        self.is_full = False

    def get(self, key: str) -> Entry | None:
        try:
            with open(self._path(key), "rb") as file:
                head, data, touched = file.read(_HEAD), file.read(), os.fstat(file.fileno()).st_mtime
        except OSError:
            return None
        is_sound = len(head) == _HEAD and head == _head(head[4:], data)
        return Entry(data, head[4:].decode(), touched >= self._began) if is_sound else None

    def confirm(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(key))

    def put(self, key: str, version: str, data: bytes | bytearray) -> None:
        """`version` is a `digest`."""
        path, needed = self._path(key), _footprint(len(data) + _HEAD)
        if needed > self._budget:
            return
        with (
            contextlib.suppress(OSError),  # a full disk costs only time
            locked(self._folder / ".lock"),
            open(os.open(self._folder / "used", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as ledger,
        ):
            text = ledger.read(20)
            used = int(text) if text.isdigit() else sum(_footprint(p.stat().st_size) for p in self._entries())
            used -= _remove(path)
            while used + needed > self._budget and (freed := self._evict()):
                used -= freed
            self.is_full = used + needed > self._budget
            ledger.seek(0)
            ledger.write(b"%020d" % max(0, used + needed * (not self.is_full)))
            if not self.is_full:
                path.parent.mkdir(exist_ok=True)
                with replacing(path) as file:
                    file.writelines([_head(version.encode(), data), data])

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / key[2:]

    def _entries(self) -> list[Path]:
        return list(self._folder.glob("??/*"))

    def _evict(self) -> int:
        if self._idle is None:
            self._idle = sorted(self._entries(), key=lambda path: -path.stat().st_mtime)
        while self._idle:
            with contextlib.suppress(FileNotFoundError):
                if (path := self._idle.pop()).stat().st_mtime < self._began:
                    return _remove(path)
        return 0


def _remove(path: Path) -> int:
    try:
        size = path.stat().st_size
        path.unlink()
    except FileNotFoundError:
        return 0
    return _footprint(size)


def _footprint(size: int) -> int:
    return max(1, -(-size // _BLOCK)) * _BLOCK


def _head(version: bytes, data: bytes | bytearray) -> bytes:
    return zlib.crc32(data, zlib.crc32(version)).to_bytes(4, "little") + version
