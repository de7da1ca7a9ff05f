"""TensorFlow's TFRecord: a length, its checksum, a message and its checksum, over and over."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Row, Spec, helper, operator, record
from pipeflow.custom.kernels import Task, array_at, array_of, compiled, task
from pipeflow.types import Array
from pipeflow_operators.readers.records import example
from pipeflow_operators.readers.records.compressed import Plain
from pipeflow_operators.readers.records.crc32c import crc32c
from pipeflow_operators.readers.records.features import Feature
from pipeflow_operators.readers.records.framing import Framing, little_endian
from pipeflow_operators.readers.records.reader import ShardReader
from pipeflow_operators.readers.records.shards import Shards, listed_index, number_pairs
from pipeflow_operators.readers.records.sizes import ShardSizes, checked_sizes
from pipeflow_operators.storage import STORED_READER, FileSet, Index, Paths, emit_stored, path_list

_HEADER, _FOOTER = 12, 4
_RECORD = record(data=np.int64, size=np.int64, verify=np.bool_, framed=np.bool_)


@helper
def _checksum(data: Array, start: int, stop: int) -> int:
    """The format rotates and offsets the CRC."""
    crc = crc32c(data, start, stop)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@helper
def _checks_out(data: Array, start: int, stop: int) -> bool:
    """Whether the four bytes after a range are its checksum."""
    return _checksum(data, start, stop) == little_endian(data, stop, 4)


@compiled(array_of(np.uint8))
def _checksum_of(data: Array) -> int:
    return _checksum(data, 0, len(data))


def example_record(features: Mapping[str, bytes | int]) -> bytes:
    """A framed `tf.train.Example` with one value for each feature, for making sample data."""

    def varint(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    def part(number: int, payload: bytes) -> bytes:
        return varint(number << 3 | 2) + varint(len(payload)) + payload

    def feature(value: bytes | int) -> bytes:
        return part(1, part(1, value)) if isinstance(value, bytes) else part(3, part(1, varint(value % 2**64)))

    def checked(data: bytes) -> bytes:
        return data + struct.pack("<I", _checksum_of(np.frombuffer(data, np.uint8)))

    entries = (part(1, part(1, name.encode()) + part(2, feature(value))) for name, value in features.items())
    message = part(1, b"".join(entries))
    return checked(struct.pack("<Q", len(message))) + checked(message)


@helper
def _frame(data: Array, at: int) -> tuple[int, bool, bool]:
    length = little_endian(data, at, 8)
    return _HEADER + length + _FOOTER if 0 <= length < 1 << 61 and _checks_out(data, at, at + 8) else 0, True, False


@task(_RECORD)
def _check(row: Row, scratch: int) -> bool:
    data = array_at(row.data, row.size, np.uint8)
    row.framed = row.size >= _HEADER + _FOOTER and little_endian(data, 0, 8) == row.size - _HEADER - _FOOTER
    return bool(row.framed and (not row.verify or _checks_out(data, _HEADER, row.size - _FOOTER)))


_FRAMING = Framing("TFRecord", _HEADER, _frame)


@dataclass(frozen=True, eq=False)
class TFRecordReader(ShardReader):
    features: Mapping[str, Feature]
    verify: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(Spec(feature.dtype, feature.ndim) for feature in self.features.values())

    @property
    def kind(self) -> object:
        return "tfrecord", 2

    def begins(self, head: bytes) -> bool:
        return _FRAMING.begins(head)

    def load_kernels(self) -> None:
        _check.load()
        example.prepare()

    def index(self, path: str, source: Plain, index_path: str | None = None) -> Index:
        if index_path is None:
            return _FRAMING.index(self.storage, path, source)
        starts, sizes = number_pairs(self.storage, index_path, "a record's offset and size", source.size).T
        return listed_index(self.storage, source, starts, sizes)

    def dataset(self, paths: list[str], indexes: list[Index]) -> "Examples":
        return Examples(self, paths, indexes)


class Examples(Shards):
    def __init__(self, reader: TFRecordReader, paths: list[str], indexes: list[Index]) -> None:
        super().__init__(reader.storage, paths, indexes)
        self._features, self._verify = reader.features, reader.verify
        self._limit = int(reader.storage.max_file_bytes)

    def read(self, ctx: Context, files: FileSet, shards: Array, starts: Array, sizes: Array) -> tuple[Ragged, ...]:
        extractions: list[example.Extraction] = []

        def parsing(records: Ragged) -> list[Task]:
            rows = np.zeros(len(records), _RECORD)
            rows["data"], rows["size"], rows["verify"] = records.addresses, records.sizes, self._verify
            messages = Ragged(records.data, records.shapes - _HEADER - _FOOTER, records.offsets + _HEADER)
            extractions.extend(example.Extraction(*item, messages) for item in self._features.items())
            return [Task(_check, rows, lambda i: _complaint(rows[i])), *(each.task for each in extractions)]

        files.read(ctx, *self.ranges_of(shards, starts, sizes), then=parsing)
        outputs, unfilled = zip(*(each.allocate(ctx, self._limit) for each in extractions), strict=True)
        if any(unfilled):
            ctx.run(*(each.task for each, todo in zip(extractions, unfilled, strict=True) if todo), light=True)
        return outputs


def _complaint(row: Row) -> ValueError:
    if row["framed"]:
        return ValueError("the record is damaged: its checksum is wrong")
    return ValueError("the record's length is not what the index says: the file is damaged, or the index is another's")


@operator(name="readers.tfrecord", hints=["use_o_direct"], forwards=STORED_READER)
def tfrecord(
    *,
    path: Paths,
    features: Mapping[str, Feature],
    index_path: Paths | None = None,
    shard_sizes: ShardSizes | None = None,
    verify_checksums: bool = True,
    **options: Any,
) -> dict[str, DataNode]:
    """Read TFRecord files of `tf.train.Example`, plain or compressed, and give a dict of the features.

    >>> fn.readers.tfrecord(path=f"{data}/train-*.tfrecord", features={"image/encoded": pipeflow.tfrecord.FixedLenFeature((), pipeflow.tfrecord.string)})

    Args:
        path: Files, folders, globs or brace patterns.
        features: A `pipeflow.tfrecord.FixedLenFeature` or `VarLenFeature` for each name.
        index_path: Index files from DALI's `tfrecord2idx`, one for each file. Without them an index is made and cached.
        shard_sizes: How many samples each file has, so that none is opened before it is needed: a list, or the JSON
            files that `pipeflow index`, img2dataset, open_clip or wids wrote.
        verify_checksums: Whether a record with a wrong checksum fails.
    """  # noqa: E501 (an example is one line)
    if (
        not isinstance(features, Mapping)
        or not features
        or not all(isinstance(k, str) and isinstance(f, Feature) for k, f in features.items())
    ):
        raise TypeError("features must be a dict from names to pipeflow.tfrecord's FixedLenFeature or VarLenFeature")
    index_paths = None if index_path is None else path_list("index_path", index_path)
    sizes = checked_sizes(shard_sizes)
    reader = TFRecordReader(path_list("path", path), index_paths, sizes, dict(features), bool(verify_checksums))
    return dict(zip(features, emit_stored(reader, **options), strict=True))
