"""Where an LMDB file keeps its values, in key order.

The lmdb library maps the file into memory, so it cannot read a URL, and a truncated file kills the process. A value's
bytes are contiguous, though, so after one walk through the B-tree a database is read like any other shard.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from pipeflow.errors import DatasetError
from pipeflow_operators.readers.records.shards import cut_short, shard_index
from pipeflow_operators.storage import Index, Storage, absolute, display, join
from pipeflow_operators.storage.paths import is_web

Value = tuple[int, int, str | None]  # a start, a size, and why it cannot be read

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_PAGE_HEADERS = {1: 16, 3: 24}  # by format version: LMDB 0.9 and 1.0
# After the magic number: the version, the page size, the flags, entry count and root of the data, the transaction.
_META = struct.Struct("<4xI16xI44x4xH26xQQ8xQ")
_NODE = struct.Struct("<IHH")  # a size or a page number, flags or more of the page number, the key's size
_BRANCH, _LEAF = 1, 2
_ON_OWN_PAGES = 1
_NO_PAGE = 2**64 - 1
_MAX_DEPTH = 32


def find_databases(storage: Storage, paths: Sequence[str]) -> list[str]:
    """The data files, for paths that name them or their folders."""
    found = []
    for path in map(absolute, paths):
        if is_web(path) and not display(path).endswith(".mdb"):  # a web server cannot be asked what is a folder
            path = join(path, "data.mdb")
        try:
            found += storage.expand([path], ("data.mdb",))
        except DatasetError:  # a glob gives only files
            if "*" not in path:
                raise
            found += storage.expand([join(path, "data.mdb")])
    return [path for path in found if not path.endswith("/lock.mdb")]


def index(storage: Storage, path: str) -> Index:
    starts, sizes, damage = [], [], {}
    with storage.open(path) as file:
        for row, (start, size, reason) in enumerate(Tree(file, storage.stamp(path).size, path).values()):
            starts.append(start)
            sizes.append(size)
            if reason:
                damage[row] = reason
    return shard_index(np.array(starts, np.int64), sizes, damage)


def first_values(storage: Storage, path: str, count: int) -> Iterator[bytes]:
    with storage.open(path) as file:
        for start, size, reason in itertools.islice(Tree(file, storage.stamp(path).size, path).values(), count):
            if not reason and size <= storage.max_file_bytes:
                file.seek(start)
                yield file.read(size)


class Tree:
    def __init__(self, file: BinaryIO, size: int, path: str) -> None:
        self._file, self._size = file, size
        head = file.read(256)
        self._header = head.find(_MAGIC)
        metas = [_META.unpack_from(head, self._header)] if len(head) == 256 and self._header in (16, 24) else []
        if not metas or _PAGE_HEADERS.get(metas[0][0]) != self._header or not 256 <= metas[0][1] <= 1 << 16:
            raise DatasetError(f"{display(path)} is not a 64-bit LMDB database of version 0.9 or 1.0")
        self._page_size = metas[0][1]
        if (second := self._page(1)) is None or not second.startswith(_MAGIC, self._header):
            raise DatasetError(f"{display(path)} is damaged or cut short in its second page")
        _, _, flags, self._entries, self._root, _ = max(
            *metas, _META.unpack_from(second, self._header), key=lambda meta: meta[-1]
        )
        if flags & 4:
            raise DatasetError(f"{display(path)} has several values for a key, which is not supported")
        self._old = self._header == 16

    def values(self) -> Iterator[Value]:
        count, damaged = 0, False
        for value in self._walk(self._root, 0, set()) if self._root != _NO_PAGE else ():
            count, damaged = count + 1, damaged or bool(value[2])
            yield value
        if count != self._entries and not damaged:
            yield 0, 0, f"the database is damaged: it should have {self._entries:,} records, but {count:,} are found"

    def _page(self, number: int) -> bytes | None:
        if (number + 1) * self._page_size > self._size:
            return None
        self._file.seek(number * self._page_size)
        return self._file.read(self._page_size)

    def _walk(self, number: int, depth: int, visited: set[int]) -> Iterator[Value]:
        start = min(number * self._page_size, self._size)
        try:
            if (page := self._page(number)) is None:
                raise ValueError("lies beyond the end of the file")
            if number in visited or depth > _MAX_DEPTH:
                raise ValueError("is reached in a loop")
            kind, nodes = self._nodes(page, number)
        except (ValueError, struct.error) as error:
            reason = error if isinstance(error, ValueError) else "is damaged"
            yield start, 0, f"page {number} of the database {reason}; all the records under it are lost"
            return
        visited.add(number)
        for at, low, flags, key_size in nodes:
            if kind == _BRANCH:
                yield from self._walk(low | flags << 32, depth + 1, visited)
                continue
            at += _NODE.size + (key_size if self._old else key_size + key_size % 2)
            if flags & ~_ON_OWN_PAGES or at + (8 if flags else low) > len(page):
                yield start, 0, "the entry is damaged, or is a named database rather than a record"
                continue
            first = (
                int.from_bytes(page[at : at + 8], "little") * self._page_size + self._header if flags else start + at
            )
            yield min(first, self._size), low, cut_short(first + low, self._size) if first + low > self._size else None

    def _nodes(self, page: bytes, number: int) -> tuple[int, list[tuple[int, ...]]]:
        """A page's kind, and for each node its place and header. LMDB 1.0 counts places from after the page header."""
        flags, free_from = struct.unpack_from("<HH", page, self._header - 6)
        base = 0 if self._old else self._header
        count = (free_from + base - self._header) // 2
        if int.from_bytes(page[:8], "little") != number or flags & 3 not in (_BRANCH, _LEAF) or count < 1:
            raise ValueError("is damaged")
        places = struct.unpack_from(f"<{count}H", page, self._header)
        return flags & 3, [(base + at, *_NODE.unpack_from(page, base + at)) for at in places]
