"""Where an LMDB file keeps its values, in key order.

The lmdb library maps the file into memory, so it cannot read a URL, and a truncated file kills the process. A value's
bytes are contiguous, though, so after one walk through the B-tree a database is read like any other shard.
"""

import bisect
import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers.records.shards import cut_short, shard_index
from pipeflow_operators.readers.records.zeros import zeros_from
from pipeflow_operators.storage import Index, Storage, absolute, display, join
from pipeflow_operators.storage.paths import is_web

Value = tuple[int, int, str | None]  # a start, a size, and why it cannot be read
Keys = tuple[bytes, bytes | None]  # from one key up to another, or to the end

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_PAGE_HEADERS = {1: 16, 3: 24}  # by format version: LMDB 0.9 and 1.0
_META = struct.Struct("<4xI16xI36xQ4xH26xQQQQ")  # from the magic number on
_NODE = struct.Struct("<IHH")  # a size or a page number, flags or more of the page number, the key's size
_BRANCH, _LEAF = 1, 2
_ON_OWN_PAGES = 1
_NO_PAGE = 2**64 - 1
_MAX_DEPTH = 32


class _Meta(NamedTuple):
    """One of the two pages that describe the database. Transactions write them in turn."""

    version: int
    page_size: int
    free_root: int  # of the tree that lists the unused pages
    flags: int
    entries: int
    root: int
    last_page: int
    transaction: int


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
        tree = Tree(file, storage.stamp(path).size, path)
        for row, (start, size, reason) in enumerate(tree.values()):
            starts.append(start)
            sizes.append(size)
            if reason:
                damage[row] = reason
        zeroed = tree.zeroed(np.array(starts, np.int64), np.array(sizes, np.int64), bool(damage))
    return shard_index(np.array(starts, np.int64), sizes, damage, zeroed=zeroed)


def first_values(storage: Storage, path: str, count: int) -> Iterator[bytes]:
    with storage.open(path) as file:
        for start, size, reason in itertools.islice(Tree(file, storage.stamp(path).size, path).values(), count):
            if not reason and size <= storage.max_file_bytes:
                file.seek(start)
                yield file.read(size)


def _key(page: bytes, node: tuple[int, ...]) -> bytes:
    at, _, _, size = node
    return page[at + _NODE.size : at + _NODE.size + size]


class Tree:
    def __init__(self, file: BinaryIO, size: int, path: str) -> None:
        self._file, self._size = file, size
        first = self._meta_at(0)
        sizes = [first[1].page_size] if first else []
        others = (self._meta_at(size) for size in (*sizes, *(1 << power for power in range(9, 17))))
        metas = [meta for meta in (first, next(filter(None, others), None)) if meta]
        if not metas:
            raise DatasetError(f"{display(path)} is not a 64-bit LMDB database of version 0.9 or 1.0")
        self._header, self._meta = max(metas, key=lambda meta: meta[1].transaction)
        self._page_size, self._old, self._is_latest = self._meta.page_size, self._header == 16, len(metas) == 2
        if not self._is_latest and not self._meta.transaction:  # the only transaction's, so every leaf is in use
            self._meta = self._meta._replace(root=1, last_page=size // self._page_size)
        if self._meta.flags & 4:
            raise DatasetError(f"{display(path)} has several values for a key, which is not supported")

    def _meta_at(self, position: int) -> tuple[int, _Meta] | None:
        """The size of a page's header, and the description."""
        self._file.seek(position)
        head = self._file.read(256)
        if len(head) < 256 or (header := head.find(_MAGIC)) not in _PAGE_HEADERS.values():
            return None
        meta = _Meta(*_META.unpack_from(head, header))
        fits = _PAGE_HEADERS.get(meta.version) == header and position in (0, meta.page_size)
        return (header, meta) if fits and 256 <= meta.page_size <= 1 << 16 else None

    def values(self) -> Iterator[Value]:
        count, damaged, meta = 0, False, self._meta
        for value in self._walk(meta.root, 0, set(), (b"", None)) if meta.root != _NO_PAGE else ():
            count, damaged = count + 1, damaged or bool(value[2])
            yield value
        if not self._is_latest:
            yield 0, 0, "one of the database's two first pages is damaged, so its last transaction may be missing"
        elif count != meta.entries and not damaged:
            yield 0, 0, f"the database is damaged: it should have {meta.entries:,} records, but {count:,} are found"

    def zeroed(self, starts: Array, sizes: Array, is_damaged: bool) -> list[int]:
        """The values that reach into zeros at the end of the pages in use, if those show themselves to be damage."""
        zeros = zeros_from(self._file, min(self._size, (self._meta.last_page + 1) * self._page_size))
        if not is_damaged and not (starts // self._page_size * self._page_size >= zeros).any():
            return []
        return np.flatnonzero((sizes > 0) & (starts + sizes > zeros + 1)).tolist()  # one zero may be a label

    def _page(self, number: int) -> bytes | None:
        if (number + 1) * self._page_size > self._size:
            return None
        self._file.seek(number * self._page_size)
        return self._file.read(self._page_size)

    def _walk(self, number: int, depth: int, visited: set[int], keys: Keys | None) -> Iterator[Value]:
        """The values under a page. With its range of `keys`, they are searched for if the page is damaged."""
        start = min(number * self._page_size, self._size)
        try:
            if (page := self._page(number)) is None:
                raise ValueError("lies beyond the end of the file")
            if number in visited or depth > _MAX_DEPTH:
                raise ValueError("is reached in a loop")
            kind, nodes = self._nodes(page, number)
        except (ValueError, struct.error) as error:
            reason = error if isinstance(error, ValueError) else "is damaged"
            yield start, 0, f"page {number} of the database {reason}; records under it may be lost"
            for leaf in self._leaves_between(*keys) if keys else ():
                if leaf not in visited:
                    yield from self._walk(leaf, 0, visited, None)
            return
        visited.add(number)
        if kind == _BRANCH:
            least, most = keys or (b"", None)
            bounds = itertools.pairwise([least, *(_key(page, node) for node in nodes[1:]), most])
            for (_, low, high, _), (first, end) in zip(nodes, bounds, strict=True):
                yield from self._walk(low | high << 32, depth + 1, visited, keys and (first or b"", end))
            return
        for at, low, flags, key_size in nodes:
            at += _NODE.size + (key_size if self._old else key_size + key_size % 2)
            if not key_size or flags & ~_ON_OWN_PAGES or at + (8 if flags else low) > len(page):
                yield start, 0, "the entry is damaged, or is a named database rather than a record"
                continue
            place = (
                int.from_bytes(page[at : at + 8], "little") * self._page_size + self._header if flags else start + at
            )
            yield min(place, self._size), low, cut_short(place + low, self._size) if place + low > self._size else None

    def _leaves_between(self, least: bytes, most: bytes | None) -> list[int]:
        ends = (bisect.bisect_left(self._leaves, (key,)) if key is not None else None for key in (least, most))
        return [number for _, number in self._leaves[slice(*ends)]]

    @functools.cached_property
    def _leaves(self) -> list[tuple[bytes, int]]:
        """The first key and the number of each leaf in use, from a look at every page.

        There are none if the list of unused pages is lost, since those hold records that were deleted or replaced.
        """
        meta, leaves = self._meta, []
        unused: set[int] = set()
        for start, size, reason in list(
            self._walk(meta.free_root, 0, unused, None) if meta.free_root != _NO_PAGE else ()
        ):
            self._file.seek(start)
            numbers = np.frombuffer(self._file.read(size // 8 * 8), "<u8")[1:]  # after their count
            if reason or not numbers.all():
                return []
            unused.update(numbers.tolist())
        for number in range(2, min(meta.last_page + 1, self._size // self._page_size)):
            with contextlib.suppress(ValueError, struct.error):
                kind, nodes = self._nodes(page := self._page(number) or b"", number)
                if kind == _LEAF and number not in unused and not meta.flags:  # flags give keys another order
                    leaves.append((_key(page, nodes[0]), number))
        return sorted(leaves)

    def _nodes(self, page: bytes, number: int) -> tuple[int, list[tuple[int, ...]]]:
        """A page's kind, and for each node its place and header. LMDB 1.0 counts places from after the page header."""
        flags, free_from = struct.unpack_from("<HH", page, self._header - 6)
        base = 0 if self._old else self._header
        count = (free_from + base - self._header) // 2
        if int.from_bytes(page[:8], "little") != number or flags & 3 not in (_BRANCH, _LEAF) or count < 1:
            raise ValueError("is damaged")
        places = struct.unpack_from(f"<{count}H", page, self._header)
        return flags & 3, [(base + at, *_NODE.unpack_from(page, base + at)) for at in places]
