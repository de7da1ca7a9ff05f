"""MXNet's RecordIO.

A part is a magic number, a word of 3 flag bits and 29 length bits, and content padded to 4 bytes. Content that holds
the magic number is split there into several parts. Joined, it is a header, perhaps several labels, and an image.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Row, Spec, helper, operator, record, starts
from pipeflow.custom.kernels import Task, array_at, task
from pipeflow.errors import DatasetError
from pipeflow.native.foreign import address_of
from pipeflow.types import Array
from pipeflow_operators.readers.records.compressed import Plain, plain
from pipeflow_operators.readers.records.framing import Framing, little_endian
from pipeflow_operators.readers.records.reader import ShardReader
from pipeflow_operators.readers.records.shards import Shards, listed_index, number_pairs
from pipeflow_operators.readers.records.sizes import ShardSizes, checked_sizes
from pipeflow_operators.storage import STORED_READER, FileSet, Index, Paths, Storage, display, emit_stored, path_list

_MAGIC = 0xCED7230A
_PART_HEADER = 8
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_IMAGE_HEADER = 24  # the number of labels or 0, the single label, and two ids
_RECORD = record(
    **dict.fromkeys(("data", "size", "labels", "label_count", "image", "image_size"), np.int64), framed=np.bool_
)


@helper
def _part(data: Array, at: int) -> tuple[int, int]:
    """The flag and the content's length, or a flag of -1."""
    word = little_endian(data, at + 4, 4)
    return word >> 29 if little_endian(data, at, 4) == _MAGIC and word >> 29 <= _LAST else -1, word & (1 << 29) - 1


@helper
def _frame(data: Array, at: int) -> tuple[int, bool, bool]:
    flag, length = _part(data, at)
    return _PART_HEADER + (length + 3) // 4 * 4 if flag >= 0 else 0, flag <= _FIRST, flag in (_FIRST, _MIDDLE)


@helper
def _holds_a_part(content: Array) -> bool:
    """If so, a damaged length has swallowed the next record. With no checksum, nothing else would show that."""
    words = array_at(address_of(content), len(content) // 4, np.uint32)
    for n in range(len(words) - 1):
        if words[n] == _MAGIC and 4 * n + (words[n + 1] & (1 << 29) - 1) < len(content):
            return True
    return False


@task(_RECORD)
def _join(row: Row, scratch: int) -> bool:
    """Join a record's parts where they lie, and find the labels and the image."""
    data = array_at(row.data, row.size, np.uint8)
    at, end, flag = 0, _PART_HEADER, _FIRST
    while flag in (_FIRST, _MIDDLE):
        if at + _PART_HEADER > len(data):
            return False
        flag, length = _part(data, at)
        if flag < 0 or (flag <= _FIRST) != (at == 0) or at + _PART_HEADER + length > len(data):
            return False
        if _holds_a_part(data[at + _PART_HEADER : at + _PART_HEADER + length]):
            return False
        if at:
            for n in range(4):
                data[end + n] = _MAGIC >> 8 * n & 255
            end += 4
            for n in range(length):
                data[end + n] = data[at + _PART_HEADER + n]
        end += length
        at += _PART_HEADER + (length + 3) // 4 * 4
    row.framed = True
    if end < _PART_HEADER + _IMAGE_HEADER:
        return False
    listed = little_endian(data, _PART_HEADER, 4)
    row.labels, row.label_count = _PART_HEADER + (_IMAGE_HEADER if listed else 4), max(listed, 1)
    row.image = _PART_HEADER + _IMAGE_HEADER + 4 * listed
    row.image_size = end - row.image
    return bool(row.image_size >= 0)


_FRAMING = Framing("RecordIO", _PART_HEADER, _frame)


class Records(Shards):
    def read(self, ctx: Context, files: FileSet, shards: Array, starts: Array, sizes: Array) -> tuple[Ragged, ...]:
        rows = np.zeros(len(shards), _RECORD)

        def joining(records: Ragged) -> list[Task]:
            rows["data"], rows["size"] = records.addresses, records.sizes
            return [Task(_join, rows, lambda i: _complaint(rows[i]))]

        records = files.read(ctx, *self.ranges_of(shards, starts, sizes), then=joining)
        images = Ragged(records.data, rows["image_size"][:, None].copy(), records.offsets + rows["image"])
        return images, _labels(records, rows)


def _labels(records: Ragged, rows: Array) -> Ragged:
    sizes = 4 * rows["label_count"]
    label_bytes = np.repeat(records.offsets + rows["labels"] - starts(sizes), sizes) + np.arange(sizes.sum())
    return Ragged.packed(records.data[label_bytes].view(np.float32), sizes[:, None] // 4)


def _complaint(row: Row) -> ValueError:
    if row["framed"]:
        return ValueError("the record is too short for an image header and its labels")
    return ValueError("the record's parts do not fit: the file is damaged or cut short, or the index is another's")


@dataclass(frozen=True, eq=False)
class RecordIOReader(ShardReader):
    patterns = ("*.rec", "*.rec.*", "*.recordio")
    shares_index_file = True

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        return Spec(np.dtype(np.uint8), 1), Spec(np.dtype(np.float32), 1)

    @property
    def kind(self) -> object:
        return "recordio", 3

    def begins(self, head: bytes) -> bool:
        return _FRAMING.begins(head)

    def load_kernels(self) -> None:
        _join.load()

    def index(self, path: str, source: Plain, index_path: str | None = None) -> Index:
        if index_path is None:
            return _FRAMING.index(self.storage, path, source)
        return _given_index(self.storage, self._offsets(index_path, source), source)

    def listed_indexes(self, paths: list[str], index_paths: list[str]) -> list[Index]:
        if len(index_paths) == len(paths):
            return super().listed_indexes(paths, index_paths)
        # One index counts through the files as if they were joined.
        storage = self.storage
        sources = storage.each(lambda path: plain(storage, path, self.begins), paths, paths)
        offsets, firsts = self._offsets(index_paths[0], sources[0]), starts(np.array([s.size for s in sources]))
        pieces = np.split(offsets, np.searchsorted(offsets, firsts[1:]))
        listed = [(piece - first, source) for piece, first, source in zip(pieces, firsts, sources, strict=True)]
        return storage.each(lambda pair: _given_index(storage, *pair), listed, paths)

    def dataset(self, paths: list[str], indexes: list[Index]) -> Records:
        return Records(self.storage, paths, indexes)

    def _offsets(self, index_path: str, source: Plain) -> Array:
        offsets = np.sort(number_pairs(self.storage, index_path, "a record's key and offset", source.size)[:, 1])
        if len(repeated := offsets[1:][np.diff(offsets) == 0]):
            raise DatasetError(f"{display(index_path)} lists the offset {repeated[0]} more than once")
        return offsets


def _given_index(storage: Storage, offsets: Array, source: Plain) -> Index:
    """An index gives no sizes, so a record is read up to the next one that is listed."""
    sizes = np.maximum(np.minimum(np.diff(offsets, append=source.size), source.size - offsets), _PART_HEADER)
    return listed_index(storage, source, offsets, sizes)


@operator(name="readers.mxnet", forwards=STORED_READER)
def mxnet(
    *, path: Paths, index_path: Paths | None = None, shard_sizes: ShardSizes | None = None, **options: Any
) -> tuple[DataNode, DataNode]:
    """Read MXNet RecordIO files, and give each record's image bytes and its one or more float32 labels.

    >>> fn.readers.mxnet(path=f"{data}/train-{{0..1}}.rec")

    Args:
        path: Files, folders, globs or brace patterns.
        index_path: Index files from `im2rec` or `rec2idx`: one for each file, or one for all of them end to end.
            Without them an index is made and cached.
        shard_sizes: How many samples each file has, so that none is opened before it is needed: a list, or the JSON
            files that `pipeflow index`, img2dataset, open_clip or wids wrote.
    """
    index_paths = None if index_path is None else path_list("index_path", index_path)
    reader = RecordIOReader(path_list("path", path), index_paths, checked_sizes(shard_sizes))
    images, labels = emit_stored(reader, **options)
    return images, labels
