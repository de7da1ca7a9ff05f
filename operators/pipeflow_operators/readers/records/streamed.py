"""Shards that are opened only when their samples are wanted."""

import contextlib
import itertools
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pipeflow.custom import Cancelled, Context, Dataset, Ragged, log
from pipeflow.errors import DatasetError, DataWarning
from pipeflow.types import Array
from pipeflow_operators.readers.records.compressed import Plain, plain, spooled, unpacked
from pipeflow_operators.readers.records.shards import Shards, no_samples
from pipeflow_operators.storage import FileSet, Index, is_url
from pipeflow_operators.storage.index import file_index
from pipeflow_operators.storage.spool import Spool
from pipeflow_operators.storage.window import Window

if TYPE_CHECKING:
    from pipeflow_operators.readers.records.reader import ShardReader

_NAMED_SAMPLES = 1 << 18  # of shards that have been dropped, whose names are still known
_INDEXED_AT_ONCE = 8


def left_packed(index: Index) -> Index:
    """For a `Shards` that is not read through its own files, and so needs no unpacked copies."""
    return {**index, "packed": np.array(False)}


@dataclass(frozen=True)
class _Open:
    """One shard."""

    path: str  # of its uncompressed bytes
    samples: Shards
    oddities: list[str]


class _Process:
    """What a forked child cannot share with its parent."""

    def __init__(self, owner: "StreamedShards", reader: "ShardReader") -> None:
        storage = reader.storage
        self.spool = Spool(storage.copy_bytes) if reader.window else None
        self.turns = threading.Semaphore(int(storage.max_requests) if reader.window else _INDEXED_AT_ONCE)
        has_room = self.spool.has_room if self.spool else lambda count: True
        self.window = Window(owner.shard_sizes, reader.window, partial(owner.opening, self), has_room)

    def close(self) -> None:
        self.window.close()
        if self.spool:
            self.spool.close()


class StreamedShards(Dataset):
    """A shard has as many samples as `sizes` says, whatever it turns out to hold, so ranks always agree.

    If the sampler goes by shards, they are fetched whole and later deleted. Otherwise they are read where they are.
    """

    def __init__(self, reader: "ShardReader", paths: list[str], sizes: Array, index_paths: list[str]) -> None:
        if not sizes.any():
            raise no_samples(paths)
        self._reader, self._storage = reader, reader.storage
        self._index_files = FileSet(reader.storage, index_paths)  # a scan watches the files of a FileSet
        self._files, self._sizes = FileSet(reader.storage, paths), sizes
        self._firsts = np.concatenate([[0], sizes.cumsum()])
        self._processes: dict[int, _Process] = {}
        self._named: dict[int, Shards] = {}
        self._most_named = max(4 * reader.window, _NAMED_SAMPLES // int(sizes.max())) if reader.window else len(sizes)
        self._reported: set[int] = set()
        self._format: Shards | None = None  # any shard: announcements and fetches must ask for the same ranges
        if reader.window and self._storage.cache_bytes and self._files.lookahead:
            log.warning("cache_bytes has no effect with ShardShuffle, which fetches its shards anew in each epoch")

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def shard_sizes(self) -> Array:
        return self._sizes

    @property
    def lookahead(self) -> int:  # type: ignore[override]
        return self._process.window.lookahead if self._reader.window else self._files.lookahead

    def identity(self) -> bytes:
        return self._files.identity() + self._firsts.tobytes()

    def name(self, index: int) -> str:
        shard = int(np.searchsorted(self._firsts, index, "right")) - 1
        row, samples = int(index - self._firsts[shard]), self._named.get(shard)
        return samples.name(row) if samples and row < len(samples) else f"{self._files.name(shard)}, sample {row}"

    def anticipate(self, indices: Array) -> None:
        rows = self._by_shard(indices)[1]
        opened = self._process.window.anticipate(rows)
        if self._format and not self._reader.window:
            rows = {shard: rows[shard][rows[shard] < len(opened[shard].samples)] for shard in opened}
            if rows:
                files, *spans = self._locate(rows, opened)
                files.anticipate(*self._format.ranges_of(*spans))

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        order, rows = self._by_shard(indices)
        with self._process.window.holding(rows, ctx.cancelled) as found:
            opened = {shard: each for shard, each in found.items() if isinstance(each, _Open)}
            for shard in opened.keys() - self._reported:
                self._reported.add(shard)
                for message in opened[shard].oddities:
                    warnings.warn(message, DataWarning, stacklevel=1)
            first = 0
            for shard, each in found.items():
                ctx.fail_all({int(order[first + n]): cause for n, cause in self._faults(shard, each, rows[shard])})
                first += len(rows[shard])
            ctx.stop_at_failures()
            files, *spans = self._locate(rows, opened)
            self._format, back = self._format or next(iter(opened.values())).samples, np.argsort(order)
            return self._format.read(ctx, files, *(column[back] for column in spans))

    def close(self) -> None:
        if process := self._processes.pop(os.getpid(), None):
            process.close()
        if not self._reader.window:
            self._files.close()

    @contextlib.contextmanager
    def opening(self, process: _Process, shard: int, dropped: threading.Event) -> Iterator[_Open]:
        reader, storage, path = self._reader, self._storage, self._files.path(shard)
        with contextlib.ExitStack() as held:
            with process.turns:
                if dropped.is_set():
                    raise Cancelled
                if process.spool:
                    source = held.enter_context(spooled(storage, path, reader.begins, process.spool, dropped))
                    index, place = self._index(shard, source), source.path
                else:
                    index = self._index(shard, None)
                    place = unpacked(storage, path) if index["packed"] else path
            oddities = self._oddities(shard, index)
            if not len(index["starts"]):
                raise DatasetError(self._miscount(shard, 0))
            self._named.pop(shard, None)
            samples = self._named[shard] = reader.dataset([path], [left_packed(index)])
            for old in list(self._named)[: -self._most_named] if len(self._named) > self._most_named else ():
                self._named.pop(old, None)
            yield _Open(place, samples, oddities)

    @property
    def _process(self) -> _Process:
        if os.getpid() not in self._processes:
            made = _Process(self, self._reader)
            if self._processes.setdefault(os.getpid(), made) is not made:  # another thread was first
                made.close()
        return self._processes[os.getpid()]

    def _index(self, shard: int, source: Plain | None) -> Index:
        reader, path = self._reader, self._files.path(shard)
        index_path = self._index_files.path(shard) if len(self._index_files) else None

        def build() -> Index:
            return reader.index(path, source or plain(self._storage, path, reader.begins), index_path)

        # To tell whether a cached index fits a download would take a further request.
        return (
            build() if index_path or (source and is_url(path)) else file_index(self._storage, reader.kind, path, build)
        )

    def _oddities(self, shard: int, index: Index) -> list[str]:
        messages = self._reader.oddities([self._files.path(shard)], [index])
        if (surplus := len(index["starts"]) - self._sizes[shard]) > 0:
            damage = index["reasons"][index["damaged"] >= self._sizes[shard]]
            if len(damage) == surplus:
                return [*messages, f"{self._files.name(shard)}, after its last sample: {damage[0].decode()}"]
            messages.append(self._miscount(shard, len(index["starts"])))
        return messages

    def _miscount(self, shard: int, count: int) -> str:
        size = int(self._sizes[shard])
        return (
            f"{self._files.name(shard)} has {count:,} samples{self._reader.uncounted}, but shard_sizes says {size:,}"
            f"{f', so the last {count - size:,} are left out' * (count > size)}. `pipeflow index` counts them"
        )

    def _faults(self, shard: int, opened: _Open | Exception, rows: Array) -> Iterator[tuple[int, Exception]]:
        """Which of these samples of a shard cannot be read, and why."""
        if isinstance(opened, Exception):
            yield from ((n, opened) for n in range(len(rows)))
        elif (damage := opened.samples.damage) or rows.max() >= len(opened.samples):
            count = len(opened.samples)
            beyond = self._miscount(shard, count)
            if count - 1 in damage:
                beyond = f"the shard's samples end early, with one that cannot be read: {damage[count - 1]}"
            for n, row in enumerate(rows.tolist()):
                if row >= count or row in damage:
                    yield n, ValueError(damage.get(row, beyond))

    def _by_shard(self, indices: Array) -> tuple[Array, dict[int, Array]]:
        """The order that sorts samples by shard, and each shard's rows in that order."""
        order = np.argsort(indices)
        shards = np.searchsorted(self._firsts, indices[order], "right") - 1
        rows, firsts = indices[order] - self._firsts[shards], np.flatnonzero(np.diff(shards, prepend=-1)).tolist()
        return order, {int(shards[a]): rows[a:b] for a, b in itertools.pairwise([*firsts, len(rows)])}

    def _locate(self, rows: Mapping[int, Array], opened: Mapping[int, _Open]) -> tuple[FileSet, Array, Array, Array]:
        """The shards' files, and each sample's file, starts and sizes."""
        starts, sizes = zip(*(opened[shard].samples.spans[some] for shard, some in rows.items()), strict=True)
        numbers = np.repeat(np.arange(len(rows)), list(map(len, starts)))
        files = FileSet(self._storage, [opened[shard].path for shard in rows])
        return files, numbers, np.concatenate(starts), np.concatenate(sizes)


class IndexedStream(StreamedShards):
    """Shards that had to be indexed to learn their sizes. They keep the names and the identity of `whole`."""

    def __init__(self, reader: "ShardReader", paths: list[str], indexes: list[Index]) -> None:
        self._indexes, self._whole = indexes, reader.dataset(paths, list(map(left_packed, indexes)))
        super().__init__(reader, paths, self._whole.shard_sizes, [])

    def identity(self) -> bytes:
        return self._whole.identity()

    def name(self, index: int) -> str:
        return self._whole.name(index)

    def _index(self, shard: int, source: Plain | None) -> Index:
        return self._indexes[shard]

    def _oddities(self, shard: int, index: Index) -> list[str]:
        return []  # they were reported at build
