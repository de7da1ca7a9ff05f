"""Opening a set of shards: by indexing them all, or from their sizes alone."""

import contextlib
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from pipeflow.custom import Dataset
from pipeflow.errors import DatasetError, DataWarning
from pipeflow_operators.readers.records.compressed import Plain, plain, spooled
from pipeflow_operators.readers.records.shards import Shards
from pipeflow_operators.readers.records.sizes import GivenSizes, sizes_of_shards
from pipeflow_operators.readers.records.streamed import IndexedStream, StreamedShards
from pipeflow_operators.storage import Index, StoredSource, display, file_indexes, is_url
from pipeflow_operators.storage.spool import Spool

_INDEXES_AND_NOTES = (".idx", ".index", ".json", ".txt", ".lst", ".pbtxt", ".md", "/readme", "/license")
_IN_TURN = 2


@dataclass(frozen=True, eq=False)
class ShardReader(StoredSource):
    """A format's reader says how to index one shard, and how to read from those that are indexed."""

    patterns: ClassVar[Sequence[str]] = ("*",)  # its files in a folder
    shares_index_file: ClassVar[bool] = False  # whether one index file may cover all shards

    paths: tuple[str, ...] = field(repr=False)
    index_paths: tuple[str, ...] | None = field(repr=False)
    shard_sizes: GivenSizes | None = field(repr=False)

    @property
    def kind(self) -> object:
        """What the cache knows its indexes by, as for `file_indexes`."""
        raise NotImplementedError

    @property
    def uncounted(self) -> str:
        """A clause on the samples that an index leaves out."""
        return ""

    def begins(self, head: bytes) -> bool:
        """Whether a file that starts so is of this format, and not compressed."""
        raise NotImplementedError

    def index(self, path: str, source: Plain, index_path: str | None = None) -> Index:
        raise NotImplementedError

    def dataset(self, paths: list[str], indexes: list[Index]) -> Shards:
        raise NotImplementedError

    def oddities(self, paths: list[str], indexes: list[Index]) -> list[str]:
        """What to warn of. Raises `DatasetError` if the shards are of no use."""
        return []

    def load_kernels(self) -> None:
        pass

    @property
    def window(self) -> int:
        """How many shards are gone through at a time, or 0 if samples are to be read one by one."""
        options = self.reader_options
        if options.sampler:
            return options.sampler.shards_at_once
        reads_all_in_turn = not options.shuffle and options.num_shards == 1  # as a scan does
        return _IN_TURN if reads_all_in_turn and self.shard_sizes and not self.storage.cache_bytes else 0

    def open(self) -> Dataset:
        self.load_kernels()
        paths = self.find_shards()
        index_paths = self._find_index_files(len(paths))
        if self.shard_sizes is not None:
            return StreamedShards(self, paths, sizes_of_shards(self.storage, self.shard_sizes, paths), index_paths)
        if index_paths:
            indexes = self.listed_indexes(paths, index_paths)
        else:
            indexes = self.made_indexes(paths, keep_copies=not self.window)
        for message in self.oddities(paths, indexes):
            warnings.warn(message, DataWarning, stacklevel=1)
        if self.window and (any(map(is_url, paths)) or any(index["packed"] for index in indexes)):
            return IndexedStream(self, paths, indexes)
        return self.dataset(paths, indexes)

    def find_shards(self) -> list[str]:
        """The data files. Index files and notes that a glob or a folder brings along are left out."""
        found = self._expand(self.paths, self.patterns)
        return [path for path in found if not display(path).lower().endswith(_INDEXES_AND_NOTES)] or found

    def made_indexes(self, paths: list[str], *, keep_copies: bool) -> list[Index]:
        """From the cache if they are there. Without `keep_copies`, a shard is fetched whole and then deleted."""
        storage = self.storage
        if keep_copies:
            return file_indexes(storage, self.kind, paths, lambda p: self.index(p, plain(storage, p, self.begins)))

        def build(path: str) -> Index:
            with spooled(storage, path, self.begins, spool, threading.Event()) as source:
                return self.index(path, source)

        with contextlib.closing(Spool(storage.copy_bytes)) as spool:
            return file_indexes(storage, self.kind, paths, build)

    def listed_indexes(self, paths: list[str], index_paths: list[str]) -> list[Index]:
        def read(n: int) -> Index:
            return self.index(paths[n], plain(self.storage, paths[n], self.begins), index_paths[n])

        return self.storage.each(read, range(len(paths)), [*paths, *index_paths])

    def _find_index_files(self, shards: int) -> list[str]:
        if self.index_paths is None:
            return []
        found = self._expand(self.index_paths, ("*.idx", "*.index"))
        if len(found) != shards and not (len(found) == 1 and self.shares_index_file and self.shard_sizes is None):
            raise DatasetError(f"there are {shards} data files but {len(found)} index files. Give one each, or none")
        return found

    def _expand(self, paths: Sequence[str], patterns: Sequence[str]) -> list[str]:
        return (self.storage.expand if self.shard_sizes is None else self.storage.expand_unasked)(paths, patterns)
