"""A whole table of CSV, JSON Lines or Parquet, small enough to be held as Arrow columns."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.errors import DataWarning, suggestion
from pipeflow.types import Array
from pipeflow_operators.readers.tables import cells, dialect, text
from pipeflow_operators.readers.tables.csv import first_lines, warn_of_doubts
from pipeflow_operators.readers.tables.fields import Fields, overflowed, with_points
from pipeflow_operators.readers.tables.parquet import open_file
from pipeflow_operators.storage import Storage, display


@dataclass(frozen=True)
class Sheet:
    columns: Mapping[str, Any]  # as they were written, which for CSV is as text
    places: Array  # each row's line, or its number
    problems: Mapping[int, str]  # what is wrong with each row that could not be read. Its cells are nulls
    decimal: str | None = None  # the mark in numbers that are still text

    def find(self, name: str) -> str:
        """A column's name, whatever its letter case."""
        alike = [key for key in self.columns if key.casefold() == name.casefold()]
        if name not in self.columns and len(alike) != 1:
            listed = ", ".join(list(self.columns)[:30])
            raise ValueError(f"it has no column {name!r}; there are {listed:.300}{suggestion(name, self.columns)}")
        return name if name in self.columns else alike[0]

    def typed(self, name: str, floats: str = "float64") -> Any:
        """A column's values. In CSV they are int64 or `floats` if all are numbers or missing, and otherwise text."""
        pa, column = cells.arrow(), self.columns[name]
        if self.decimal is None:
            return column
        texts = pa.compute.utf8_lower(column)
        texts = pa.compute.if_else(pa.compute.is_in(texts, pa.array(dialect.MISSING, texts.type)), None, texts)
        texts = with_points(texts, self.decimal)
        is_number = pa.compute.match_substring_regex(texts, f"^(?:{dialect.NUMBER})$")
        if is_number.false_count or not is_number.true_count:
            if is_number.true_count > is_number.false_count:
                row = pa.compute.index(is_number, False).as_py()
                _warn_of_text(name, self.places[row], column[row].as_py())
            return column
        for pattern, replacement in (("^true$", "1"), ("^false$", "0"), (r"^\+", "")):
            texts = pa.compute.replace_substring_regex(texts, pattern, replacement)
        if pa.compute.match_substring_regex(texts, "^-?[0-9]+$").false_count:
            numbers = texts.cast(floats)
            if len(rows := np.flatnonzero(overflowed(texts, np.asarray(numbers)))):
                warnings.warn(
                    f"{len(rows):,} values of the column {name!r}, such as {column[rows[0]].as_py()!r:.60} in line "
                    f"{self.places[rows[0]]}, are too large for {floats} and are read as infinity. Scale them down",
                    DataWarning,
                    stacklevel=1,
                )
            return numbers
        try:
            return texts.cast(pa.int64())
        except pa.ArrowInvalid:  # too long for a number, so an identifier
            return column


def _warn_of_text(name: str, line: int, value: object) -> None:
    warnings.warn(
        f"the column {name!r} is read as text, not as numbers, because line {line} has {value!r:.60}",
        DataWarning,
        stacklevel=1,
    )


def load(storage: Storage, path: str, settings: dialect.Settings) -> Sheet:
    with storage.open(path, 1 << 12) as file:
        if file.read(4) == b"PAR1":
            return _parquet(storage, path)
    with text.opened(storage, path, settings.encoding) as file:
        content = text.decoded(file.read(), path, settings.encoding)
    if re.match(r"\s*(\[\s*)?\{", content) or re.search(r"\.(nd)?jsonl?(\.\w+)?$", display(path), re.IGNORECASE):
        return _json(content)
    settings = replace(settings, header=settings.header is not False)  # its columns are chosen by their names
    return _csv(path, Fields.of(content, dialect.sniff(first_lines(storage, path, settings), settings), 1), settings)


def _parquet(storage: Storage, path: str) -> Sheet:
    with open_file(storage, path) as file:
        table = file.read(use_threads=False)
    columns = zip(table.column_names, map(cells.whole, table.columns), strict=True)
    kept = ((name, column) for name, column in columns if not name.startswith("__index_level_"))
    return Sheet(cells.all_leaves(kept, paths=True), np.arange(len(table)), {})


def _csv(path: str, fields: Fields, settings: dialect.Settings) -> Sheet:
    pa, form = cells.arrow(), fields.form
    fields = fields.head(max(0, len(fields.lines) - (settings.skip_footer or 0)))
    columns = {name: fields.select([n]) for n, name in enumerate(form.names) if name}
    warn_of_doubts("title", [(path, line) for line in form.doubts])
    if (
        len(fields.lines)
        and settings.skip_footer is None
        and dialect.is_total([c[-1].as_py() for c in columns.values()])
    ):
        warn_of_doubts("total", [(path, fields.lines[-1])])
    problems = {row: problem for row, problem in fields.problems.items() if row < len(fields.lines)}
    bad = np.isin(np.arange(len(fields.lines)), list(problems))
    columns = {
        name: pa.compute.if_else(bad | np.asarray(pa.compute.equal(c, "")), None, c) for name, c in columns.items()
    }
    return Sheet(columns, fields.lines, problems, form.decimal)


def _json(content: str) -> Sheet:
    """An object on each line, or one array of objects."""
    rows: list[tuple[int, Any]]
    if content.lstrip().startswith("["):
        rows = list(enumerate(json.loads(content), 1))
    else:
        rows = [(n, _parsed(line)) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    problems = {
        row: f"line {line} is not a JSON object: {value!s:.100}"
        for row, (line, value) in enumerate(rows)
        if not isinstance(value, dict)
    }
    if rows and len(problems) == len(rows):
        raise ValueError(problems[0])
    records = [value if isinstance(value, dict) else {} for _, value in rows]
    names = dict.fromkeys(name for record in records for name in record)
    lines = np.array([line for line, _ in rows], np.int64)
    columns = {name: _array(name, [record.get(name) for record in records], lines) for name in names}
    return Sheet(cells.all_leaves(columns.items(), paths=True), lines, problems)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        return error


def _array(name: str, values: Sequence[Any], lines: Array) -> Any:
    """Values that share no type are given as JSON text."""
    pa = cells.arrow()
    try:
        return cells.whole(pa.array(values))
    except (pa.ArrowException, OverflowError):
        words = [n for n, value in enumerate(values) if isinstance(value, str)]
        if words and any(isinstance(value, int | float) for value in values):
            _warn_of_text(name, lines[words[0]], values[words[0]])
        return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in values], pa.large_string())
