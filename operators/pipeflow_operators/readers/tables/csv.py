"""CSV files."""

import functools
import json
import re
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import Spec, emit_reader, operator, take_options
from pipeflow.errors import DataWarning
from pipeflow.types import Array, DataType, as_dtype
from pipeflow_operators.codecs import packed_rows
from pipeflow_operators.readers.rows.blocks import Decoded
from pipeflow_operators.readers.rows.source import ROWS_READER, Found, RowsSource, select
from pipeflow_operators.readers.tables import cells, text
from pipeflow_operators.readers.tables.dialect import MISSING, Dialect, Settings, is_number, is_total, sniff
from pipeflow_operators.readers.tables.fields import Fields, data_lines
from pipeflow_operators.readers.tables.table import Table, per_column
from pipeflow_operators.storage import Index, Storage, display

Names: TypeAlias = str | Sequence[str]

BLOCK_BYTES = 1 << 22

_HEAD_BYTES, _HEAD_LINES = 1 << 18, 8
_DOUBTS = {
    "title": "may be data, but are left out as titles. Give skip_lines=0 to read them, or the number of lines to skip",
    "total": "look like totals, but are read as samples. Give skip_footer=1 to leave them out, or 0 to keep them",
}
_FILTERS = tuple(f"*.{kind}{packing}" for kind in ("csv", "tsv") for packing in ("", ".gz", ".bz2", ".xz", ".zip"))


@dataclass(frozen=True)
class Output:
    columns: tuple[str, ...]
    vector: bool
    dtype: np.dtype[Any] | None  # None is text
    fill: float | None

    @property
    def spec(self) -> Spec:
        return Spec(np.dtype(np.uint8), 1) if self.dtype is None else Spec(self.dtype, int(self.vector))


@dataclass(frozen=True, kw_only=True, eq=False)
class CsvReader(RowsSource):
    settings: Settings
    outputs: tuple[Output, ...]
    whole_rows: bool
    ragged: bool

    def open(self) -> Table:
        kind = "csv", 2, self.settings, BLOCK_BYTES, self.storage.max_file_bytes
        table = Table(self, kind, self._survey, functools.partial(self.decode, functools.lru_cache(64)(self._layout)))
        for subject in ("title", "total"):
            pairs = zip(self.found.paths, table.indexes, strict=True)
            warn_of_doubts(subject, [(path, line) for path, index in pairs for line in index.get(subject, ())])
        return table

    def _survey(self, path: str) -> Index:
        """Each block's number of rows, first byte, size and first line; the dialect; and the doubtful lines."""
        form, blocks, start, line = sniff(first_lines(self.storage, path, self.settings), self.settings), [], 0, 1
        with text.opened(self.storage, path, self.settings.encoding) as file:
            for piece in text.pieces(file, BLOCK_BYTES):
                content = text.decoded(piece, path, self.settings.encoding)
                if len((found := data_lines(content, form, line))[0]):
                    blocks.append((len(found[0]), start, len(piece), line))
                    numbers, rows = found
                start, line = start + len(piece), line + content.count("\n")
        table = np.array(blocks, np.int64).reshape(-1, 4)
        has_total = blocks and self.settings.skip_footer is None and is_total(_cells(rows[-1].as_py(), form))
        rows_below = table[:, 0].sum() - table[:, 0].cumsum()
        table[:, 0] -= np.maximum((self.settings.skip_footer or 0) - rows_below, 0)
        return {
            "blocks": table[table[:, 0] > 0],
            "dialect": np.frombuffer(
                zlib.compress(json.dumps([form.delimiter, form.decimal, form.names, form.first_line]).encode(), 1),
                np.uint8,
            ),
            "title": np.array(form.doubts, np.int64),
            "total": np.array([numbers[-1]] if has_total else [], np.int64),
        }

    def _layout(self, saved: bytes) -> tuple[Dialect, list[Array]]:
        """A file's dialect, and the positions of each output's fields. Files that are alike share this work."""
        delimiter, decimal, names, first_line = json.loads(zlib.decompress(saved))
        form, places = Dialect(delimiter, decimal, tuple(names), first_line), {k: n for n, k in enumerate(names) if k}
        if self.ragged:
            return form, [np.array(list(places.values()))]
        if self.whole_rows and len(places) != (expected := len(self.outputs[0].columns)):
            raise ValueError(f"it has {len(places)} columns, but the first file has {expected}; see ragged=True")
        try:
            return form, [np.array([places[name] for name in output.columns]) for output in self.outputs]
        except KeyError as error:
            raise ValueError(f"it has no column {error}, as the first file has") from None

    def decode(
        self, layout: Callable[[bytes], Any], path: str, index: Index, count: int, start: int, size: int, line: int
    ) -> Decoded:
        form, positions = layout(index["dialect"].tobytes())
        with text.opened(self.storage, path, self.settings.encoding) as file:
            file.seek(start)
            fields = Fields.of(text.decoded(file.read(size), path, self.settings.encoding), form, line)
        if self.settings.skip_footer:
            fields = fields.head(count)
        return [self._column(*pair, fields) for pair in zip(self.outputs, positions, strict=True)], fields.problems

    def _column(self, output: Output, positions: Array, fields: Fields) -> packed_rows.Column:
        if output.dtype is None:
            return cells.Cells("", None, self.storage.max_file_bytes, {}).values(fields.select(positions))
        values = fields.numbers(positions, output.dtype, output.fill)
        return values if output.vector else values[:, 0]


def _cells(row: str | list[str], form: Dialect) -> list[str]:
    return row if isinstance(row, list) else list(map(str.strip, row.split(form.delimiter.strip() or None)))


def warn_of_doubts(subject: str, lines: Sequence[tuple[str, int]]) -> None:
    """What becomes of such lines stays as it is, since they may be either, and saved states count the rows."""
    if lines:
        where = f"{len(lines):,} line(s), such as line {lines[0][1]} of {display(lines[0][0])},"
        warnings.warn(f"{where} {_DOUBTS[subject]}", DataWarning, stacklevel=1)


def first_lines(storage: Storage, path: str, settings: Settings) -> str:
    with text.opened(storage, path, settings.encoding) as file:
        head = next(text.pieces(file, _HEAD_BYTES, _HEAD_LINES + (settings.skip_lines or 0)), b"")
    return text.decoded(head, path, settings.encoding)


@operator(name="readers.csv", forwards=(Settings, *ROWS_READER))
def csv(
    *,
    file_filter: Names = _FILTERS,
    columns: Names | Mapping[str, Names] | None = None,
    ragged: bool = False,
    dtype: DataType | Mapping[str, DataType] | None = None,
    fill_value: float | Mapping[str, float] | None = None,
    **options: Any,
) -> Any:
    """Read the rows of CSV files, which may be compressed: each as one vector, or as a dict of `columns`.

    Titles, comments, blank rows and a nameless index column are left out, with a warning if a title could be data. A
    first row without numbers, or pandas' `,0,1,2`, is a header; for one such as `0,1,2`, the reader asks for `header`.
    A decimal comma is recognised unless it could be separating thousands, and so are nan, inf, true and false.

    >>> fn.readers.csv(files=f"{data}/table.csv")
    >>> fn.readers.csv(files=f"{data}/table.csv", columns={"x": "pixel.*", "y": "label"}, dtype={"x": types.UINT8})

    Args:
        file_filter: Glob patterns for the files in folders.
        columns: Names, or regular expressions that match whole names, each giving a scalar. Or a dict from an output's
            name to one column's name, for a scalar, or to a pattern or a list, for a vector.
        ragged: Without `columns`, give each row as it stands in its own file, so that files may differ in width.
        dtype: The type of all outputs, or a dict with those of some. By default vectors are float32, and a single
            column is int64, float32 or UTF-8 bytes, as its first rows suggest.
        fill_value: Stands in for empty fields and "NA", or a dict with a value for each of some outputs. Without one,
            such a row is a bad sample.
    """
    if ragged and columns is not None:
        raise ValueError("give columns or ragged=True, not both")
    rest = dict[str, Any](options)
    settings, found = take_options(Settings, rest), Found.by(rest, file_filter)

    def look(path: str) -> Fields:
        head = first_lines(found.storage, path, settings)
        if not len((fields := Fields.of(head, sniff(head, settings), 1)).lines):
            raise ValueError("it has no rows of data")
        return fields

    fields = found.first(look)
    groups = _groups(dict.fromkeys(filter(None, fields.form.names)), columns)
    outputs = []
    for (names, vector), kind, fill in zip(
        groups.values(), per_column("dtype", dtype, groups), per_column("fill_value", fill_value, groups), strict=True
    ):
        suggested = np.dtype(np.float32) if vector else _suggested(fields, names[0])
        outputs.append(Output(tuple(names), vector, suggested if kind is None else as_dtype(kind), fill))
        if vector and (words := _first_text(fields, names)):
            raise ValueError(f"the column {words!r} holds text, which cannot be part of a vector; choose columns=")
    reader = CsvReader(
        storage=found.storage,
        found=found,
        specs=tuple(output.spec for output in outputs),
        settings=settings,
        outputs=tuple(outputs),
        whole_rows=columns is None,
        ragged=ragged,
    )
    nodes = emit_reader(reader, **rest)
    return nodes[0] if columns is None else dict(zip(groups, nodes, strict=True))


def _groups(names: dict[str, None], wanted: Names | Mapping[str, Names] | None) -> dict[str, tuple[list[str], bool]]:
    """Each output's columns, and whether it is a vector."""
    if wanted is None:
        return {"": (list(names), True)}
    if not isinstance(wanted, Mapping):
        return {name: ([name], False) for name in select(names, wanted, "column")}
    if not wanted:
        raise ValueError("choose at least one column")
    return {key: (select(names, v, "column"), not (isinstance(v, str) and v in names)) for key, v in wanted.items()}


def _suggested(fields: Fields, name: str) -> np.dtype[Any] | None:
    values = [v for v in fields.select([fields.form.names.index(name)]).to_pylist() if v.lower() not in MISSING]
    numbers = list(filter(is_number, values))
    if 2 * len(numbers) < len(values):
        return None
    whole = numbers and all(re.fullmatch(r"[-+]?[0-9]+|true|false", number, re.IGNORECASE) for number in numbers)
    return np.dtype(np.int64 if whole else np.float32)


def _first_text(fields: Fields, names: Sequence[str]) -> str | None:
    row = fields.select(list(range(len(fields.form.names))), rows=1).to_pylist()
    words = {name for name, field in zip(fields.form.names, row, strict=False) if not is_number(field)}
    return next((name for name in names if name in words and _suggested(fields, name) is None), None)
