"""Where the arrays of a file are, and how to get those that are not simply stored."""

import contextlib
import functools
import math
import os
import struct
import threading
import traceback
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs import npy
from pipeflow_operators.readers.arrays.region import Window
from pipeflow_operators.storage import Storage, is_url

_HDF5_LOCK = threading.RLock()
_OPEN_FILES = 32
_HEAP = 1 << 16  # the largest of HDF5's own structures, which may be mostly unused
_GZIP, _SHUFFLE = 1, 2  # HDF5's numbers for these filters


class Member(NamedTuple):
    """One array of a file."""

    layout: npy.Layout
    unit: tuple[int, ...] | None = None  # the least that can be decoded; None if the bytes are at `layout.offset`
    ragged: bool = False  # each element is a vector of any length
    slack: int | None = None  # if zeros would pass for its chunks: how many a whole file may end in
    crc: tuple[int, int] = (0, -1)  # of a stored array: the CRC-32 before its values, and after them if that is known


class Format(ABC):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @abstractmethod
    def keys(self, path: str, asked: Sequence[str]) -> list[str]:
        """The arrays' names, with those of `asked` that are further names for them."""

    @abstractmethod
    def members(self, path: str, keys: Sequence[str]) -> list[Member]: ...

    def decode(self, path: str, key: str, window: Window, target: Array) -> None:
        """Put a window of a member that has a `unit` in `target`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Close the files that are kept open."""


@contextlib.contextmanager
def naming(key: str) -> Iterator[None]:
    try:
        yield
    except KeyError:
        raise ValueError(f"it has no array {key!r}") from None
    except ValueError as error:
        raise ValueError(f"the array {key!r}: {error}" if key else str(error)) from None


class Npy(Format):
    def keys(self, path: str, asked: Sequence[str]) -> list[str]:
        return [""]

    def members(self, path: str, keys: Sequence[str]) -> list[Member]:
        with self.storage.open(path, 1 << 12) as file:
            size = file.seek(0, 2)
            file.seek(0)
            return [Member(npy.read_layout(file, size))]


class Npz(Format):
    def keys(self, path: str, asked: Sequence[str]) -> list[str]:
        with self.storage.open(path, 1 << 12) as file, zipfile.ZipFile(file) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def members(self, path: str, keys: Sequence[str]) -> list[Member]:
        with self.storage.open(path, 1 << 12) as file, zipfile.ZipFile(file) as archive:
            return [self._member(file, archive, key) for key in keys]

    def _member(self, file: Any, archive: zipfile.ZipFile, key: str) -> Member:
        with naming(key), archive.open(entry := archive.getinfo(f"{key}.npy")) as member:
            layout = npy.read_layout(member, entry.file_size)
            if entry.compress_type != zipfile.ZIP_STORED:
                if entry.file_size > (limit := self.storage.max_file_bytes):
                    raise ValueError(f"it unpacks to {entry.file_size:,} bytes; max_file_bytes is {limit:,}")
                return Member(layout, layout.shape)
            file.seek(entry.header_offset + 26)  # the local header ends with the lengths of what precedes the data
            start = entry.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
            file.seek(start)
            crc = zlib.crc32(file.read(layout.offset)), entry.CRC if layout.end == entry.file_size else -1
            return Member(layout._replace(offset=start + layout.offset).within(file.seek(0, 2)), crc=crc)

    def decode(self, path: str, key: str, window: Window, target: Array) -> None:
        with self.storage.open(path, 1 << 12) as file, zipfile.ZipFile(file) as archive, naming(key):
            with archive.open(entry := archive.getinfo(f"{key}.npy")) as member:
                array = npy.load(member.read(entry.file_size))[window]
            _copy(target, array)


def _copy(target: Array, source: Array) -> None:
    """In slices that fit in the CPU's cache, which makes moving the sample axis to the front several times faster."""
    step = max(1, len(source) * (1 << 20) // max(1, source.nbytes)) if source.ndim else 0
    for part in [slice(first, first + step) for first in range(0, len(source), step)] if step else [...]:
        target[part] = source[part]


@contextlib.contextmanager
def _releasing() -> Iterator[None]:
    """Free h5py's objects that an error's frames hold.

    Left to the collector, they may be freed on the thread that makes requests, which would wait for h5py's lock while
    its holder waits for a request. Left until exit, they crash HDF5.
    """
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


class Hdf5(Format):
    """h5py lets one thread in at a time, so it is only asked where the bytes are, whenever that is enough."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._h5py = import_extra("h5py", "formats")
        # Some of h5py's low-level calls do not take its lock, and HDF5 corrupts its state if two threads are inside.
        # The lock is private. Without it, ours keeps at least pipeline threads apart.
        self._lock = getattr(getattr(self._h5py, "_objects", None), "phil", _HDF5_LOCK)
        self._dataset = functools.lru_cache(_OPEN_FILES)(lambda path, key: _with_sources(self._open(path)[key]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Hdf5, (self.storage,)

    def _open(self, path: str) -> Any:
        try:
            return self._h5py.File(self.storage.open(path, 1 << 16) if is_url(path) else path, "r", locking=False)
        except OSError as error:
            if error.errno is None and str(error).startswith("Unable to"):
                raise ValueError(f"not an HDF5 file, or a damaged one: {error}") from None
            raise

    @_releasing()
    def keys(self, path: str, asked: Sequence[str]) -> list[str]:
        names: list[str] = []
        with self._open(path) as file:
            file.visit(names.append)  # which gives each object once, and follows no soft or external link
            candidates = dict.fromkeys([*file, *names, *asked])
            return [name for name in candidates if isinstance(file.get(name), self._h5py.Dataset)]

    @_releasing()
    def members(self, path: str, keys: Sequence[str]) -> list[Member]:
        with self._lock, self._open(path) as file:
            return [self._member(file, key, is_url(path)) for key in keys]

    def _member(self, file: Any, key: str, is_remote: bool) -> Member:
        with naming(key):
            if not isinstance(data := file[key], self._h5py.Dataset) or data.shape is None:
                raise KeyError(key)
            if is_remote and (data.external or data.is_virtual):  # HDF5 would read local files instead, or crash
                raise ValueError("it is virtual or is stored in other files, so it cannot be read from a URL")
            if data.ndim == 1 and (element := self._element(data.dtype)) is not None:
                return Member(npy.Layout(npy.checked_dtype(element), data.shape, False, 0), (1,), True, _HEAP)
            if data.dtype.hasobject:
                raise ValueError("elements of varying length can be read only from a 1-d data set")
            layout = npy.Layout(npy.checked_dtype(np.dtype(data.dtype.str)), data.shape, False, 0)
            simple = data.id.get_type() == self._h5py.h5t.py_create(data.dtype, logical=True)
            whole = simple and not data.chunks and data.file == file  # sizing chunks would fail if any is lost
            if whole and data.id.get_storage_size() and (offset := data.id.get_offset()):
                return Member(layout._replace(offset=offset))
            if data.chunks and data.id.get_create_plist().get_nfilters():
                return Member(layout, data.chunks)
            slack = math.prod(data.chunks) * data.dtype.itemsize + _HEAP // 8 if data.chunks else None
            return Member(layout, (1,) * data.ndim, slack=slack)

    def _element(self, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
        if self._h5py.check_string_dtype(dtype):
            return np.dtype(np.uint8)
        element = self._h5py.check_vlen_dtype(dtype)
        return None if element is None else np.dtype(element)

    @_releasing()
    def decode(self, path: str, key: str, window: Window, target: Array) -> None:
        try:
            self._decode(path, key, window, target)
        except OSError as error:
            if error.errno is None and str(error).startswith("Can't"):  # HDF5's own, not the storage's
                raise ValueError(f"its data is damaged, or needs a missing filter: {error}") from None
            raise

    def _decode(self, path: str, key: str, window: Window, target: Array) -> None:
        with self._lock:
            data = self._dataset(path, key)
            properties = data.id.get_create_plist()
            filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
            simple = data.id.get_type() == self._h5py.h5t.py_create(data.dtype, logical=True)
        if target.dtype.hasobject or not simple or filters not in ([_GZIP], [_SHUFFLE, _GZIP]):
            target[...] = data[window]
            return
        dtype, unit = data.dtype, data.chunks
        for piece in data.iter_chunks(window):
            corner = tuple(part.start - part.start % side for part, side in zip(piece, unit, strict=True))
            with self._lock:
                packed = _packed_chunk(data, corner)
            chunk = None if packed is None else _inflated(packed, corner, dtype, unit, _SHUFFLE in filters)
            inside = _shifted(piece, [part.start for part in window])
            target[inside] = data[piece] if chunk is None else chunk[_shifted(piece, corner)]

    def close(self) -> None:
        self._dataset.cache_clear()


def _with_sources(data: Any) -> Any:
    """HDF5 gives the fill value, without a word, for those parts of a virtual data set whose files are missing."""
    if data.is_virtual and "HDF5_VDS_PREFIX" not in os.environ:
        folders = os.path.dirname(data.file.filename), os.path.dirname(os.path.realpath(data.file.filename)), ""
        for name in {source.file_name for source in data.virtual_sources()}:
            places = (os.path.join(folder, form) for folder in folders for form in (name, os.path.basename(name)))
            if "%" not in name and not any(map(os.path.exists, places)):  # with %, it is a pattern
                raise FileNotFoundError(f"{name}, a source of the virtual data set {data.name}, is missing")
    return data


def _packed_chunk(data: Any, corner: tuple[int, ...]) -> bytes | None:
    """None leaves the chunk to h5py: it was never written, or skipped a filter."""
    try:
        skipped, packed = data.id.read_direct_chunk(corner)
    except (RuntimeError, OSError):
        return None
    return None if skipped else packed


def _inflated(packed: bytes, corner: Any, dtype: np.dtype[Any], unit: tuple[int, ...], shuffled: bool) -> Array:
    size, inflater = math.prod(unit) * dtype.itemsize, zlib.decompressobj()
    raw = np.frombuffer(inflater.decompress(packed, size + 1), np.uint8)
    if len(raw) != size or not inflater.eof:
        raise ValueError(f"the chunk at {corner} is damaged")
    if shuffled and dtype.itemsize > 1:
        raw = np.stack(list(raw.reshape(dtype.itemsize, -1)), axis=1)
    return raw.view(dtype).reshape(unit)


def _shifted(window: Window, origin: Sequence[int]) -> Window:
    return tuple(slice(part.start - start, part.stop - start) for part, start in zip(window, origin, strict=True))
