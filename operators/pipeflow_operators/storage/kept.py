"""The optional cache of remote samples on local disk."""

import contextlib
import fcntl
import os
import time
import zlib
from pathlib import Path

from pipeflow_operators.storage.disk import replacing

_BLOCK = 4096


class KeptSamples:
    """One file per sample, within a budget that all processes share.

    A shuffled epoch visits everything once, so replacing recent entries would leave none to hit. Once the cache is
    full, only entries that nobody has used since this run began make room.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget = folder, budget
        self._began = time.time() - 0.02  # file times lag the clock by up to a tick
        self._idle: list[Path] | None = None

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
            os.utime(path)
        except OSError:
            return None
        return stored[4:] if stored[:4] == _checksum(stored[4:]) else None

    def put(self, key: str, data: bytes | bytearray) -> None:
        path, needed = self._path(key), _footprint(len(data) + 4)
        if needed > self._budget:
            return
        with contextlib.suppress(OSError):  # a full disk costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            ledger = os.open(self._folder / "used", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                text = os.pread(ledger, 20, 0)
                used = int(text) if text.isdigit() else sum(_footprint(p.stat().st_size) for p in self._entries())
                used -= _remove(path)
                while used + needed > self._budget and (freed := self._evict()):
                    used -= freed
                fits = used + needed <= self._budget
                os.pwrite(ledger, b"%020d" % max(0, used + needed * fits), 0)
                if fits:
                    with replacing(path) as file:
                        file.writelines([_checksum(data), data])
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)
                os.close(ledger)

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


def _checksum(data: bytes | bytearray) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
