"""Parquet files."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pipeflow import types
from pipeflow.custom import DataNode, Spec, emit_reader, operator
from pipeflow.errors import DataWarning, import_extra
from pipeflow_operators.codecs import npy, packed_rows
from pipeflow_operators.codecs.pillow import open_image
from pipeflow_operators.decoders.image import image
from pipeflow_operators.readers.rows.blocks import Decoded
from pipeflow_operators.readers.rows.source import ROWS_READER, Found, RowsSource, is_damage, select
from pipeflow_operators.readers.tables import cells, hive
from pipeflow_operators.readers.tables.table import Table, per_column
from pipeflow_operators.storage import Index, Storage, is_url

_FOOTERS = 64  # that are kept parsed
_PNG_BIT_DEPTH = 24  # its place in the file
_MODELS = 64  # files that are asked for the type of a column that has no values in the first
_PATH_ONLY = (
    'the column {name!r} has a path in place of bytes. Name "{name}.path" in columns=, and give that output to '
    'fn.io.file.read. If the paths are relative to the table, use fn.readers.manifest(table, path="{name}.path")'
)
_BYTES = Spec(np.dtype(np.uint8), 1)


@dataclass(frozen=True)
class Column:
    name: str
    field: str  # the top-level column that it is, or is part of
    kind: Any  # its Arrow type in the first file
    spec: Spec
    fill: float | None
    codec: Literal["plain", "text", "bytes", "array", "image", "deep image"] = "plain"


@dataclass(frozen=True, kw_only=True, eq=False)
class ParquetReader(RowsSource):
    columns: tuple[Column, ...]
    kinds: Mapping[str, Any]  # Arrow's type for each of their fields that is stored in the files
    partitions: Mapping[str, bool]  # the columns that are in folders' names, and whether each is of integers

    def open(self) -> Table:
        footer = functools.lru_cache(_FOOTERS)(lambda path: open_file(self.storage, path).metadata)
        return Table(self, ("parquet", 1), self._survey, functools.partial(self.decode, footer))

    def _survey(self, path: str) -> Index:
        footer = open_file(self.storage, path).metadata
        groups = [(footer.row_group(n).num_rows, n) for n in range(footer.num_row_groups)]
        return {"blocks": np.array([group for group in groups if group[0] > 0], np.int64).reshape(-1, 2)}

    def decode(self, footer: Callable[[str], Any], path: str, index: Index, count: int, group: int) -> Decoded:
        if (size := footer(path).row_group(group).total_byte_size) > (limit := self.storage.max_file_bytes):
            raise ValueError(f"its row group has {size:,} bytes; the limit, max_file_bytes, is {limit:,}")
        with open_file(self.storage, path, footer(path)) as file:
            table = file.read_row_group(group, list(self.kinds), use_threads=False)
        stored = dict(zip(table.column_names, map(cells.whole, table.columns), strict=True))
        absent = {name: kind for name, kind in self.kinds.items() if name not in stored}
        arrays = hive.columns(path, self.partitions, count) | hive.own_columns(path, absent, count)
        for name in filter(self.kinds.__contains__, stored):
            arrays |= _leaves_like(name, stored[name], self.kinds[name])
        problems: dict[int, str] = {}
        return [self._convert(column, arrays, count, problems) for column in self.columns], problems

    def _convert(
        self, column: Column, arrays: Mapping[str, Any], count: int, problems: dict[int, str]
    ) -> packed_rows.Column:
        if (array := arrays.get(column.name)) is None:
            if column.fill is None:
                raise ValueError(f"the file has no column {column.name!r}; fill_value= would stand in for it")
            array = cells.arrow().nulls(count, column.kind)
        if array.null_count and column.fill is None and (paths := arrays.get(f"{column.name}.path")) is not None:
            advice = _PATH_ONLY.format(name=column.name)
            rows = np.asarray(array.is_null()) & np.asarray(paths.is_valid())
            problems |= dict.fromkeys(np.flatnonzero(rows).tolist(), advice)
        converter = cells.Cells(column.name, column.fill, self.storage.max_file_bytes, problems)
        values = converter.values(array := _as_type(array, column.kind))
        expected = _BYTES if column.codec == "array" else column.spec
        if (found := packed_rows.spec_of(values)) != expected or _has_other_unit(array, column.kind):
            raise ValueError(
                f"the column {column.name!r} is {found} (stored as {array.type}), and its values do not fit the first "
                f"file's {expected} ({column.kind}). Name a file with the wider type first in files=, save the files "
                "with one type, or leave the column out with columns="
            )
        return converter.arrays(values, column.spec) if column.codec == "array" else values


def open_file(storage: Storage, path: str, footer: Any = None) -> Any:
    source, far = (storage.open(path, 1 << 16), True) if is_url(path) else (path, False)
    parquet = import_extra("pyarrow.parquet", "formats")
    return parquet.ParquetFile(source, metadata=footer, pre_buffer=far, page_checksum_verification=True)


def _leaves_like(name: str, array: Any, kind: Any) -> dict[str, Any]:
    """A column's leaves as they are stored, and without values those that only the first file's `kind` has."""
    leaves = cells.leaves(name, array, paths=True)
    if array.type != kind:
        with contextlib.suppress(cells.arrow().ArrowException):
            return cells.leaves(name, array.cast(kind), paths=True) | leaves
    return leaves


def _as_type(array: Any, kind: Any) -> Any:
    """A later file's column takes the type of the first, if its values can be had back from that.

    Arrow's own check lets 5 become True, 1e300 infinity, and a timestamp its date.
    """
    if array.type != kind:
        with contextlib.suppress(cells.arrow().ArrowException):
            cast = array.cast(kind)
            before, after = cells.innermost(array).drop_null(), cells.innermost(cast).drop_null()
            if not len(before) or _are_equal(before, after.cast(before.type)):
                return cast
    return array  # it may still give the same NumPy type, and is refused if not


def _are_equal(a: Any, b: Any) -> bool:
    return bool(np.array_equal(a, b, equal_nan=True) if cells.arrow().types.is_floating(a.type) else a.equals(b))


def _has_other_unit(array: Any, kind: Any) -> bool:
    """Whether a column's integers would be taken for times that they are not."""
    if array.type == kind:
        return False
    pa = cells.arrow()
    expected = cells.innermost(pa.nulls(0, kind)).type
    return bool(pa.types.is_temporal(expected) and cells.innermost(array).type != expected)


def _empty_leaves(name: str, kind: Any, paths: bool = False) -> dict[str, Any]:
    return cells.leaves(name, cells.arrow().nulls(0, kind), paths)


def _schema(found: Found, path: str) -> dict[str, tuple[Any, str]]:
    """Each field's type, and the file that it is from: this one, or a later one if the field has no values here."""

    def gaps(kind: Any) -> int:
        return sum(cells.is_untyped(leaf.type) for leaf in _empty_leaves("", kind).values())

    def fields(path: str) -> dict[str, tuple[Any, str]]:
        with open_file(found.storage, path) as file:
            return cells.by_name((field.name, (field.type, path)) for field in file.schema_arrow)

    schema = fields(path)
    for other in found.paths[found.paths.index(path) + 1 : _MODELS]:
        if not (untyped := [name for name, (kind, _) in schema.items() if gaps(kind)]):
            break
        try:
            later = fields(other)
        except Exception as error:
            if not is_damage(error, other):
                raise
        else:
            schema |= {n: later[n] for n in untyped if n in later and gaps(later[n][0]) < gaps(schema[n][0])}
    return schema


def _recognised(column: Column, file: Any, limit: int) -> Column:
    """A binary column, with what its first cell turns out to be."""
    cell = b""
    for batch in file.iter_batches(16, columns=[column.field], use_threads=False):
        if cell := next(filter(None, cells.leaves(column.field, batch[0])[column.name].to_pylist()), b""):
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
    file_filter: str | Sequence[str] = hive.ENDINGS,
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
        file_filter: Glob patterns for the files in folders. By default, Parquet files without an ending are read too.
            Files and folders whose names start with "_" are left out.
        columns: Names, or regular expressions that match whole names. By default, all. A struct stands for its fields,
            which are named as in "objects.bbox".
        fill_value: Stands in for null numbers and pads uneven lists; null strings and lists become empty. A dict gives
            a value for each of some columns. Without one, such a row is a bad sample.
        raw_columns: Binary columns to leave as bytes, whatever they hold.
        decode_images: Decode the columns that hold image files, at their own channel count and depth, and with the
            default `max_pixels`. Otherwise they stay bytes, for `decoders.image`.
    """
    settings, given = dict[str, Any](options), list[str]()

    def expand(storage: Storage, places: Sequence[str], patterns: Sequence[str]) -> list[str]:
        given.extend(places)
        return hive.data_files(storage, places, patterns)

    found = Found.by(settings, file_filter, expand)
    found = replace(found, paths=[path for path in found.paths if not hive.is_bookkeeping(path)] or found.paths)
    partitions = hive.partitions(found.paths, given or found.paths[:1])

    def look(path: str) -> tuple[list[Column], dict[str, Any]]:
        if not (schema := _schema(found, path)):  # as an empty data frame is saved
            raise ValueError("it has no columns")
        for name in schema:
            partitions.pop(name, None)
        leaves = {name: _empty_leaves(name, kind, paths=True) for name, (kind, _) in schema.items()}
        fields = {leaf: name for name in leaves for leaf in leaves[name]}
        parts = hive.columns(path, partitions, 0), *leaves.values()
        arrays = cells.by_name(leaf for part in parts for leaf in part.items())
        usual = [leaf for name, (kind, _) in schema.items() for leaf in _empty_leaves(name, kind)]
        uneven = hive.uneven(found.paths, partitions)
        if uneven and columns is None:
            warnings.warn(
                f"the columns {uneven} are in the names of only some files' folders, so they are left out. Name them "
                "in columns=, with a fill_value= for the other files",
                DataWarning,
                stacklevel=1,
            )
        usual += [name for name in partitions if name not in uneven]
        names = _chosen(usual, fields | {name: name for name in uneven}, columns)
        raw = select(names, raw_columns, "column") if raw_columns else []
        chosen = []
        for name, fill in zip(names, per_column("fill_value", fill_value, names), strict=True):
            try:
                spec = packed_rows.spec_of(cells.Cells(name, fill, 0, {}).values(arrays[name]))
            except ValueError as error:
                raise ValueError(f"the column {name!r}: {error}") from None
            column = Column(name, fields.get(name, name), arrays[name].type, spec, fill, cells.content(arrays[name]))
            if cells.is_bytes(arrays[name].type) and name not in raw:
                with open_file(found.storage, schema[column.field][1]) as file:
                    if not file.metadata.num_rows:
                        raise ValueError("it has no rows")
                    column = _recognised(column, file, found.storage.max_file_bytes)
            chosen.append(column)
        return chosen, {column.field: schema[column.field][0] for column in chosen if column.field in schema}

    chosen, kinds = found.first(look)
    specs = tuple(column.spec for column in chosen)
    reader = ParquetReader(
        storage=found.storage, found=found, specs=specs, columns=tuple(chosen), kinds=kinds, partitions=partitions
    )
    outputs = {}
    for column, node in zip(chosen, emit_reader(reader, **settings), strict=True):
        if decode_images and column.codec.endswith("image"):
            dtype = types.UINT16 if column.codec == "deep image" else types.UINT8
            node = image(node, output_type=types.ANY_DATA, dtype=dtype)
        outputs[column.name] = node
    return outputs


def _chosen(usual: Sequence[str], fields: Mapping[str, str], wanted: str | Sequence[str] | None) -> list[str]:
    """The leaves that are wanted. One that is not `usual`, such as "image.path", must be named exactly."""
    if wanted is None:  # all but a data frame's row numbers
        return [name for name in dict.fromkeys(usual) if not name.startswith("__index_level_")]
    named = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name in fields]
    names = select(dict.fromkeys([*usual, *(fields[n] for n in usual if n in fields), *named]), wanted, "column")
    groups = ([leaf for leaf in usual if name in (leaf, fields.get(leaf))] or [name] for name in names)
    return list(dict.fromkeys(leaf for group in groups for leaf in group))
