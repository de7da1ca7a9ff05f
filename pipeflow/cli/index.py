"""`pipeflow index`: count the samples in each shard, for a reader's `shard_sizes`."""

import argparse
import json
import os
import sys
from pathlib import Path

from pipeflow import DatasetError
from pipeflow.errors import printable
from pipeflow_operators.readers.records.reader import ShardReader
from pipeflow_operators.readers.records.recordio import RecordIOReader
from pipeflow_operators.readers.records.sizes import checked_sizes, file_name, sizes_of_shards
from pipeflow_operators.readers.records.tar_index import Components
from pipeflow_operators.readers.records.tfrecord import TFRecordReader
from pipeflow_operators.readers.records.webdataset import WebDatasetReader
from pipeflow_operators.storage import Storage, display
from pipeflow_operators.storage.disk import replacing
from pipeflow_operators.storage.paths import matcher

_PATTERNS = {"webdataset": WebDatasetReader.patterns, "mxnet": RecordIOReader.patterns, "tfrecord": ("*.tfrec*",)}
_AT_ONCE = 64  # shards whose indexes are in memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="SHARDS", help="files, folders, globs or brace patterns, local or remote")
    add("-o", "--output", metavar="FILE", help="default: sizes.json beside local shards, or else in this folder")
    add("--format", choices=list(_PATTERNS), help="default: what the shards' names say")
    add("--ext", nargs="+", default=(), help='count only the samples with these, as missing_component_behavior="skip"')
    add("--shard-sizes", nargs="+", metavar="FILE", help="merge these, such as img2dataset's, and open no shard")
    add("--storage-options", type=json.loads, metavar="JSON", help="what fsspec passes to the file system")
    parser.epilog = "The exit status is 1 if a shard is damaged."


def run(options: argparse.Namespace) -> int:
    try:
        reader = _reader(options, Storage(storage_options=options.storage_options))
        paths, damage = reader.find_shards(), list[str]()
        folder, names = _names(paths)
        output = Path(options.output or _default_output(folder))
        with replacing(output) as file:  # first, so that a place that cannot be written costs no counting
            sizes = _sizes(reader, paths, damage)
            file.write(json.dumps(dict(zip(names, sizes, strict=True)), indent=1).encode() + b"\n")
    except OSError as error:
        raise DatasetError(str(error)) from error
    for message in damage:
        print(printable(message), file=sys.stderr)
    print(printable(f"{sum(sizes):,} samples in {len(paths):,} shards. Read them with shard_sizes={str(output)!r}"))
    return int(bool(damage))


def _reader(options: argparse.Namespace, storage: Storage) -> ShardReader:
    paths, sizes, kind = tuple(options.paths), checked_sizes(options.shard_sizes), options.format
    if not kind:
        names = [os.path.basename(display(path)) for path in storage.expand_unasked(paths)]
        kinds = [kind for kind, patterns in _PATTERNS.items() if any(map(matcher(patterns), names))]
        if len(kinds) != 1:
            raise DatasetError(f"the names fit {' and '.join(kinds) or 'no format'}: choose one with --format")
        kind = kinds[0]
    if options.ext and (kind != "webdataset" or sizes):
        raise DatasetError("--ext is only for tar files, and not with --shard-sizes")
    if kind == "webdataset":
        extensions = tuple(tuple(name.split(";")) for name in options.ext)
        return WebDatasetReader(paths, None, sizes, Components(extensions, True, "skip"), (), storage=storage)
    if kind == "mxnet":
        return RecordIOReader(paths, None, sizes, storage=storage)
    return TFRecordReader(paths, None, sizes, {}, True, storage=storage)


def _sizes(reader: ShardReader, paths: list[str], damage: list[str]) -> list[int]:
    if reader.shard_sizes:
        return list(map(int, sizes_of_shards(reader.storage, reader.shard_sizes, paths)))
    sizes = []
    for first in range(0, len(paths), _AT_ONCE):
        indexes = reader.made_indexes(some := paths[first : first + _AT_ONCE], keep_copies=False)
        for path, index in zip(some, indexes, strict=True):
            sizes.append(len(index["starts"]))
            damage += (f"{display(path)}: {reason.decode()}" for reason in index["reasons"][:1])
        damage += reader.oddities(some, indexes)
    return sizes


def _names(paths: list[str]) -> tuple[str, list[str]]:
    """The folder that all shards share, and their names in it."""
    names = list(map(file_name, paths))
    folder = os.path.commonprefix(names).rpartition("/")[0] + "/"  # noqa: RUF071 (commonpath spoils URLs)
    return folder, [name.removeprefix(folder) for name in names]


def _default_output(folder: str) -> Path:
    output = Path(folder if folder.startswith("/") and folder != "/" else "", "sizes.json")
    if output.exists():
        raise DatasetError(f"{output} exists, and may list other shards too. To replace it, name it with --output")
    return output
