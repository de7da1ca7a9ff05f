"""What the record formats share: samples are byte ranges of a few large files."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged
from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers.listing import text_lines
from pipeflow_operators.readers.records.compressed import Plain, unpacked
from pipeflow_operators.readers.records.spans import Spans
from pipeflow_operators.readers.records.zeros import ZEROED, zeros_from
from pipeflow_operators.storage import FileSet, Index, Storage, StoredDataset, display

_TWO_NUMBERS = re.compile(r"([0-9]{1,18})\s+([0-9]{1,18})")


def shard_index(
    starts: Any, sizes: Any, damage: Mapping[int, str], packed: bool = False, zeroed: Iterable[int] = ()
) -> dict[str, Array]:
    """One shard's index. `damage` says why some rows cannot be read; nothing is allocated or requested for those.

    The `zeroed` rows fail too, but keep their sizes, which are part of the data set's identity.
    """
    sizes = np.array(sizes, np.int64)
    sizes[list(damage)] = 0
    damage = {**dict.fromkeys(zeroed, ZEROED), **damage}
    return {
        "starts": narrowed(starts),
        "sizes": narrowed(sizes),
        "damaged": np.array(list(damage), np.int64),
        "reasons": np.array([reason.encode(errors="replace") for reason in damage.values()], np.bytes_),
        "packed": np.array(packed),
    }


def narrowed(numbers: Any) -> Array:
    array = np.asarray(numbers, np.int64)
    return array.astype(np.uint32) if array.max(initial=0) < 2**32 else array


def beyond_the_file(starts: Array, sizes: Array, file_size: int) -> dict[int, str]:
    """The rows of an index that reach past the end of their file."""
    ends = (starts + sizes).max(axis=tuple(range(1, starts.ndim)))
    return {row: cut_short(int(ends[row]), file_size) for row in np.flatnonzero(ends > file_size).tolist()}


def listed_index(storage: Storage, source: Plain, starts: Array, sizes: Array) -> Index:
    """From an index file. A record's header is never zeros, so one that is shows that the file's end is missing."""
    with storage.open(source.path, 1) as file:
        end = zeros_from(file, source.size)
    # The last three bytes of a record may be padding.
    zeroed = np.flatnonzero(starts + sizes - 3 > end) if ((end <= starts) & (starts < source.size)).any() else ()
    return shard_index(starts, sizes, beyond_the_file(starts, sizes, source.size), source.packed, zeroed)


def cut_short(end: int, file_size: int) -> str:
    return f"the file is cut short: the sample would end at byte {end:,}, but there are only {file_size:,}"


def no_samples(paths: Sequence[str]) -> DatasetError:
    return DatasetError(f"there are no samples in {display(paths[0])}{' or the others' * (len(paths) > 1)}")


def number_pairs(storage: Storage, path: str, meaning: str, data_size: int) -> Array:
    """An index file with two numbers on each line, as `[N, 2]`."""
    numbers: list[str] = []
    for number, line in text_lines(storage.read_bytes(path)):
        if not (match := _TWO_NUMBERS.fullmatch(line)):
            raise DatasetError(f"{display(path)}, line {number}: expected {meaning}: {line!r:.200}")
        numbers += match.groups()
    if data_size and not numbers:
        raise DatasetError(f"{display(path)} lists no records, but its data file is not empty")
    return np.array(list(map(int, numbers)), np.int64).reshape(-1, 2)


class Shards(StoredDataset):
    """Shards that are all indexed. A format gives `read`, which also serves those that are opened on first use."""

    def __init__(self, storage: Storage, paths: Sequence[str], indexes: Sequence[Index]) -> None:
        plain = [unpacked(storage, p) if index["packed"] else p for p, index in zip(paths, indexes, strict=True)]
        super().__init__(FileSet(storage, plain))
        self._as_given = FileSet(storage, paths)
        self._firsts = np.cumsum([0, *(len(index["starts"]) for index in indexes)])
        self.damage = {
            first + row: reason.decode()
            for first, index in zip(self._firsts.tolist(), indexes, strict=False)
            for row, reason in zip(index["damaged"].tolist(), index["reasons"].tolist(), strict=True)
        }
        if not len(self):
            raise no_samples(paths)
        columns = (np.concatenate([index[key] for index in indexes]) for key in ("starts", "sizes"))
        self.spans = Spans(*(table.reshape(len(self), -1) for table in columns))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def shard_sizes(self) -> Array:
        return np.diff(self._firsts)

    def shard_of(self, indices: Array | int) -> Any:
        return np.searchsorted(self._firsts, indices, "right") - 1

    def name(self, index: int) -> str:
        shard = self.shard_of(index)
        return self._as_given.name(shard) + self.place(index, shard, index - self._firsts[shard])

    def place(self, index: int, shard: int, row: int) -> str:
        """Where a sample is within its shard, to follow the shard's name."""
        return f", record {row} at byte {self.start(index)}"

    def start(self, index: int) -> int:
        return int(self.spans[np.array([index])][0].min())

    def identity(self) -> bytes:
        return self.layout() + narrowed(self.spans[np.arange(len(self))][1]).tobytes()

    def layout(self) -> bytes:
        """The shards' names and their numbers of samples."""
        return self._as_given.identity() + self._firsts.tobytes()

    def ranges(self, indices: Array) -> tuple[Array, ...]:
        return self.ranges_of(self.shard_of(indices), *self.spans[indices])

    def ranges_of(self, shards: Array, starts: Array, sizes: Array) -> tuple[Array, ...]:
        """What `read` asks its files for."""
        return np.repeat(shards, starts.shape[1]), starts.ravel(), sizes.ravel()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        if self.damage:  # the fetch starts again without the samples that indexing found to be unreadable
            ctx.fail_all(
                {row: ValueError(self.damage[i]) for row, i in enumerate(indices.tolist()) if i in self.damage}
            )
            ctx.stop_at_failures()
        return self.read(ctx, self.files, self.shard_of(indices), *self.spans[indices])

    @abstractmethod
    def read(self, ctx: Context, files: FileSet, shards: Array, starts: Array, sizes: Array) -> tuple[Ragged, ...]:
        """The outputs of the samples whose components are at these places in any files of this format."""
