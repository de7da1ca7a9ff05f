"""Parquet files."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pipeflow import types
from pipeflow.custom import DataNode, Ragged, Spec, emit_reader, operator
from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.codecs import npy, packed_rows
from pipeflow_operators.codecs.pillow import open_image
from pipeflow_operators.decoders.image import image
from pipeflow_operators.readers.rows.blocks import Decoded
from pipeflow_operators.readers.rows.source import ROWS_READER, Found, RowsSource, select
from pipeflow_operators.readers.tables import cells, hive
from pipeflow_operators.readers.tables.table import Table, per_column
from pipeflow_operators.storage import Storage, is_url

_FOOTERS = 64  # that are kept parsed
_PNG_BIT_DEPTH = 24  # its place in the file
_BYTES = Spec(np.dtype(np.uint8), 1)


@dataclass(frozen=True)
class Column:
    name: str
    field: str  # the top-level column that it is, or is part of
    spec: Spec
    fill: float | None
    codec: Literal["plain", "text", "bytes", "array", "image", "deep image"] = "plain"


@dataclass(frozen=True, kw_only=True, eq=False)
class ParquetReader(RowsSource):
    columns: tuple[Column, ...]
    partitions: Mapping[str, bool]  # the columns that are in folders' names, and whether each is of integers

    def open(self) -> Table:
        footer = functools.lru_cache(_FOOTERS)(lambda path: _open(self.storage, path).metadata)
        return Table(self, ("parquet", 1), self._survey, functools.partial(self.decode, footer))

    def _survey(self, path: str) -> Array:
        footer = _open(self.storage, path).metadata
        groups = [(footer.row_group(n).num_rows, n) for n in range(footer.num_row_groups)]
        return np.array([group for group in groups if group[0] > 0], np.int64).reshape(-1, 2)

    def decode(self, footer: Callable[[str], Any], path: str, group: int) -> Decoded:
        limit, fields = self.storage.max_file_bytes, list(dict.fromkeys(column.field for column in self.columns))
        if (size := footer(path).row_group(group).total_byte_size) > limit:
            raise ValueError(f"its row group has {size:,} bytes; the limit, max_file_bytes, is {limit:,}")
        with _open(self.storage, path, footer(path)) as file:
            stored = [name for name in fields if name not in self.partitions]
            arrays = _leaves(file.read_row_group(group, stored, use_threads=False))
        arrays |= hive.columns(path, self.partitions, footer(path).row_group(group).num_rows)
        problems: dict[int, str] = {}
        return [self._convert(column, arrays, problems) for column in self.columns], problems

    def _convert(self, column: Column, arrays: Mapping[str, Any], problems: dict[int, str]) -> packed_rows.Column:
        if column.name not in arrays:
            raise ValueError(f"the file has no column {column.name!r}")
        array = arrays[column.name]
        converter = cells.Cells(column.name, column.fill, self.storage.max_file_bytes, problems)
        values = converter.values(array)
        expected = _BYTES if column.codec == "array" else column.spec
        if (found := _spec(values)) != expected:
            raise ValueError(f"the column {column.name!r}: {npy.mismatch(found, expected, 'that of the first file')}")
        return converter.arrays(values, column.spec) if column.codec == "array" else values


def _open(storage: Storage, path: str, footer: Any = None) -> Any:
    source, far = (storage.open(path, 1 << 16), True) if is_url(path) else (path, False)
    parquet = import_extra("pyarrow.parquet", "formats")
    return parquet.ParquetFile(source, metadata=footer, pre_buffer=far, page_checksum_verification=True)


def _leaves(table: Any) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        arrays |= cells.leaves(name, cells.whole(chunks))
    return arrays


def _spec(values: packed_rows.Column) -> Spec:
    if isinstance(values, Ragged):
        return Spec(values.data.dtype, values.shapes.shape[1])
    return Spec(values.dtype, values.ndim - 1)


def _recognised(column: Column, file: Any, limit: int) -> Column:
    """A binary column, with what its first cell turns out to be."""
    cell = b""
    for batch in file.iter_batches(16, columns=[column.field], use_threads=False):
        if cell := next(filter(None, _leaves(batch)[column.name].to_pylist()), b""):
            break
    try:
        if cell.startswith((npy.MAGIC, cells.ZIP_MAGIC)):
            array = cells.unpacked(cell, limit)
            return replace(column, codec="array", spec=Spec(array.dtype.newbyteorder("="), array.ndim))
        with open_image(cell) as picture:
            deep = picture.mode.startswith("I") or (picture.format == "PNG" and cell[_PNG_BIT_DEPTH] == 16)
            return replace(column, codec="deep image" if deep else "image")
    except Exception as error:
        if cell.startswith(npy.MAGIC):
            raise ValueError(f"the column {column.name!r}: {error}; raw_columns= would give its bytes") from None
        return column


@operator(name="readers.parquet", forwards=ROWS_READER)
def parquet(
    *,
    file_filter: str | Sequence[str] = ("*.parquet", "*.parq", "*.pq"),
    columns: str | Sequence[str] | None = None,
    fill_value: float | Mapping[str, float] | None = None,
    raw_columns: str | Sequence[str] = (),
    decode_images: bool = False,
    **options: Any,
) -> dict[str, DataNode]:
    """Read the rows of Parquet files, and give their columns by name. The first file sets the types.

    Numbers are scalars, each level of lists is an axis, and strings and binary cells are uint8 vectors. Cells that hold
    a .npy or .npz file become arrays.

    >>> fn.readers.parquet(files=f"{data}/parquet", columns=["id", "feature_.*", "tokens"])
    >>> fn.readers.parquet(files=f"{data}/parquet", fill_value=-1, decode_images=True)

    Args:
        file_filter: Glob patterns for the files in folders.
        columns: Names, or regular expressions that match whole names. By default, all. A struct stands for its fields,
            which are named as in "objects.bbox".
        fill_value: Stands in for null numbers and pads uneven lists; null strings and lists become empty. A dict gives
            a value for each of some columns. Without one, such a row is a bad sample.
        raw_columns: Binary columns to leave as bytes, whatever they hold.
        decode_images: Decode the columns that hold image files, at their own channel count and depth, and with the
            default `max_pixels`. Otherwise they stay bytes, for `decoders.image`.
    """
    settings = dict[str, Any](options)
    found = Found.by(settings, file_filter)
    found = replace(found, paths=[path for path in found.paths if not hive.is_bookkeeping(path)] or found.paths)
    partitions = hive.partitions(found.paths)

    def look(path: str) -> list[Column]:
        with _open(found.storage, path) as file:
            empty = cells.arrow().Table.from_batches([], file.schema_arrow)
            for name in empty.column_names:
                partitions.pop(name, None)
            arrays = _leaves(empty) | hive.columns(path, partitions, 0)
            fields = {leaf: name for name in empty.column_names for leaf in _leaves(empty.select([name]))}
            names = _chosen(arrays, fields, columns)
            raw = select(names, raw_columns, "column") if raw_columns else []
            chosen = []
            for name, fill in zip(names, per_column("fill_value", fill_value, names), strict=True):
                try:
                    spec = _spec(cells.Cells(name, fill, 0, {}).values(arrays[name]))
                except ValueError as error:
                    raise ValueError(f"the column {name!r}: {error}") from None
                column = Column(name, fields.get(name, name), spec, fill, cells.content(arrays[name]))
                if cells.is_bytes(arrays[name].type) and name not in raw:
                    if not file.metadata.num_rows:
                        raise ValueError("it has no rows")
                    column = _recognised(column, file, found.storage.max_file_bytes)
                chosen.append(column)
            return chosen

    chosen = tuple(found.first(look))
    specs = tuple(column.spec for column in chosen)
    reader = ParquetReader(storage=found.storage, found=found, specs=specs, columns=chosen, partitions=partitions)
    outputs = {}
    for column, node in zip(chosen, emit_reader(reader, **settings), strict=True):
        if decode_images and column.codec.endswith("image"):
            dtype = types.UINT16 if column.codec == "deep image" else types.UINT8
            node = image(node, output_type=types.ANY_DATA, dtype=dtype)
        outputs[column.name] = node
    return outputs


def _chosen(leaves: Mapping[str, Any], fields: Mapping[str, str], wanted: str | Sequence[str] | None) -> list[str]:
    if wanted is None:
        return [name for name in leaves if not name.startswith("__index_level_")]  # a data frame's row numbers
    names = select(dict.fromkeys([*leaves, *fields.values()]), wanted, "column")
    return list(dict.fromkeys(leaf for name in names for leaf in leaves if name in (leaf, fields.get(leaf))))
