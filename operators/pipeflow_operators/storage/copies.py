"""Unpacked copies of files, in the cache directory."""

import contextlib
import os
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pipeflow.custom import log, progress
from pipeflow_operators.storage.disk import cache_folder, digest, file_lock, locked, making, replacing

_STEPS = 64  # the folder is measured again each time that this share of the budget has been written


class Copies:
    """A folder for each file, within a budget that all processes share. Those unused for longest make room.

    A copy is opened anew for each sample, so it must stay while anyone may read it. Each user lists its copies in a
    lease, which it keeps locked: that takes one descriptor, and ends with the process however that ends.
    """

    def __init__(self, budget: int | None) -> None:
        self._folder, self._budget = cache_folder("copies"), budget
        self._allowance, self._writing = 0, threading.Lock()
        self._mine: dict[tuple[str, str], Path] = {}
        with locked(self._folder / ".lock"):
            self._leased()
            self._lease = self._folder / f".lease-{os.urandom(8).hex()}"
            self._hold = file_lock(self._lease)  # released when it is collected
            with contextlib.suppress(OSError):
                self._hold.acquire()

    def obtain(self, key: str, version: str, pieces: Callable[[], Iterable[bytes]]) -> Path:
        """The copy of this version of a file, written from `pieces()` unless it is there and sound."""
        place = self._folder / key / version
        if (copy := self._mine.get((key, version))) and copy.exists():
            return copy
        with locked(self._folder / ".lock"), open(self._lease, "a") as lease:
            lease.write(f"{key}\n")
            place.parent.mkdir(exist_ok=True)
            with contextlib.suppress(PermissionError):  # another user made it
                os.utime(place.parent)
        with making(place):
            copy = next(filter(_is_sound, place.parent.glob(f"{version}-*")), None) or self._write(place, pieces())
        self._mine[key, version] = copy
        return copy

    def _write(self, place: Path, pieces: Iterable[bytes]) -> Path:
        """A copy's name ends with its checksum."""
        for outdated in (*place.parent.glob("[!.]*"), *place.parent.glob(".sound-*")):
            outdated.unlink(missing_ok=True)
        checksum, unnamed = 0, place.with_name(f"new-{os.urandom(6).hex()}")
        with replacing(unnamed) as target:
            for piece in pieces:
                self._reserve(len(piece))
                target.write(piece)
                target.flush()
                checksum = zlib.crc32(piece, checksum)
        return unnamed.replace(f"{place}-{checksum:08x}")

    def _reserve(self, size: int) -> None:
        with self._writing:
            if size > self._allowance:
                with locked(self._folder / ".lock"):
                    self._allowance = self._make_room(size)
            self._allowance -= size

    def _make_room(self, size: int) -> int:
        """How much may be written before looking again, which is at least `size`."""
        sizes = {folder: sum(_sizes(folder)) for folder in self._folder.glob("[!.]*")}
        used, leased = sum(sizes.values()), self._leased()
        budget = (used + shutil.disk_usage(self._folder).free) // 2 if self._budget is None else int(self._budget)
        wanted = max(size, budget // _STEPS)
        for folder in sorted((folder for folder in sizes if folder.name not in leased), key=os.path.getmtime):
            if used + wanted > budget:
                shutil.rmtree(folder, ignore_errors=True)
                used -= sizes[folder] - sum(_sizes(folder))
        if used + size > budget:
            raise OSError(
                f"the unpacked files that are in use need more of {self._folder} than the limit, copy_bytes, which is "
                f"{budget:,}. Raise it, set PIPEFLOW_CACHE_DIR to a larger disk, or use files that are not compressed"
            )
        return min(wanted, budget - used)

    def _leased(self) -> set[str]:
        """The copies in use. Leases that have ended are removed."""
        keys: set[str] = set()
        for path in self._folder.glob(".lease-*"):
            try:
                with file_lock(path).acquire(blocking=False):
                    path.unlink()
            except OSError:  # it is held, or the file system has no locks to tell by
                with contextlib.suppress(FileNotFoundError):
                    keys.update(path.read_text(errors="replace").split())
        return keys


def _is_sound(copy: Path) -> bool:
    """Reading it all is slow, so a pass is noted. That holds until the copy is touched or the machine restarts."""
    status, checksum = copy.stat(), 0
    started = (time.time() - time.monotonic()) // 60
    note = copy.with_name(f".sound-{digest(copy.name, status.st_mtime_ns, status.st_ctime_ns, started)}")
    if note.exists():
        return True
    with open(copy, "rb") as file, progress("checking an unpacked copy", status.st_size, "bytes") as bar:
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
            bar.update(len(piece))
    if not copy.name.endswith(f"-{checksum:08x}"):
        log.warning("%s is damaged, so it is made again", copy)
        return False
    with contextlib.suppress(OSError):
        note.touch()
    return True


def _sizes(folder: Path) -> Iterator[int]:
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # its writer has just renamed it
            yield path.stat().st_size
