"""CSV text as numbers. Arrow does the work, on all fields at once and without the GIL."""

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeflow.custom import saturated
from pipeflow.errors import import_extra
from pipeflow.types import Array
from pipeflow_operators.readers.tables import dialect
from pipeflow_operators.readers.tables.cells import arrow

_FEWEST_FOR_ARROW = 64  # rows, as its parser pays for each column
_HEXADECIMAL, _NAN_OF_C = "0x[0-9a-f]{1,16}", r"[-+]?nan\(\w*\)"


def data_lines(text: str, form: dialect.Dialect, first_line: int) -> tuple[Array, Any]:
    """The line number of each row that is not blank, and the row: as text, or as a list if there are quotes."""
    pa, delimiter, skipped = arrow(), form.delimiter, max(0, form.first_line - first_line)
    text, first_line = "".join(text.split("\n", skipped)[skipped:]), first_line + skipped
    if '"' in text:
        found = list(dialect.rows(text, delimiter, first_line, strict=False))
        return np.array([row[0] for row in found], int), pa.array(
            [row[1] for row in found], pa.list_(pa.large_string())
        )
    lines = pa.compute.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    filled = pa.compute.match_substring_regex(lines, f"[^{dialect.BLANKS}{re.escape(delimiter.strip())}]")
    return first_line + np.flatnonzero(filled.to_numpy(zero_copy_only=False)), lines.filter(filled)


def _columns(lines: Any, delimiter: str, width: int) -> Any:
    """The fields of unquoted lines, column after column. None if a line has not `width` of them."""
    pa, csv, names = arrow(), import_extra("pyarrow.csv", "formats"), list(map(str, range(width)))
    text = pa.compute.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), pa.scalar("\n", lines.type))[0]
    with contextlib.suppress(pa.ArrowInvalid):
        table = csv.read_csv(
            pa.BufferReader(data := text.as_buffer()),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=min(data.size + 1, 2**31 - 1)),
            csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, lines.type), check_utf8=False, null_values=[]),
        )
        return pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    return None


@dataclass(frozen=True)
class Fields:
    """A block of rows, with what is wrong with them."""

    form: dialect.Dialect
    lines: Array
    texts: Any  # of all fields
    firsts: Array  # the place in them of each row's first
    stride: int  # and from there to its next
    problems: dict[int, str]

    @classmethod
    def of(cls, text: str, form: dialect.Dialect, first_line: int) -> "Fields":
        pa, width = arrow(), len(form.names)
        lines, rows = data_lines(text, form, first_line)
        texts, bounds, stride = None, np.arange(len(lines) + 1), max(len(lines), 1)
        counts, problems = np.full(len(lines), width), dict[int, str]()
        if not pa.types.is_list(rows.type):
            if form.delimiter == " ":
                rows = pa.compute.utf8_trim_whitespace(rows)
                rows = pa.compute.replace_substring_regex(rows, r"[\s\pZ]{2,}|[^ \PZ]|[\t\f]", " ")
            if len(lines) >= _FEWEST_FOR_ARROW and form.delimiter.isascii():
                texts = _columns(rows, form.delimiter, width)
            if texts is None:  # these lines have no quotes
                rows = pa.compute.split_pattern(rows, form.delimiter)
        if texts is None:
            texts, bounds, stride = rows.flatten(), rows.offsets.to_numpy(), 1
            counts = np.diff(bounds)
        if "\0" in text:
            zeros = np.flatnonzero(pa.compute.match_substring(texts, "\0").to_numpy(zero_copy_only=False))
            for row in (zeros % stride if stride > 1 else bounds.searchsorted(zeros, "right") - 1).tolist():
                problems[row] = f"line {lines[row]} has zero bytes: the file is damaged, or its download stopped there"
        if any(blank in text for blank in dialect.BLANKS):
            texts = pa.compute.utf8_trim(texts, dialect.BLANKS)
        needed = width - (form.names[-1:] == ("",))
        for row in np.flatnonzero(counts != width).tolist():
            if counts[row] < needed or any(texts[bounds[row] + width : bounds[row + 1]].to_pylist()):
                fault = f"{counts[row]} fields, but the table has {needed}" if counts[row] else "a stray quotation mark"
                problems.setdefault(row, f"line {lines[row]} has {fault}")
        texts = texts if len(texts) else pa.array([""], texts.type)  # so that `select` has something to give
        return cls(form, lines, texts, bounds[:-1], stride, problems)

    def head(self, rows: int) -> "Fields":
        return replace(self, lines=self.lines[:rows], firsts=self.firsts[:rows])

    def select(self, positions: list[int] | Array, rows: int | None = None) -> Any:
        """Those fields of each row, row after row. A row that is too short gets others, which nobody sees."""
        places = self.firsts[:rows, None] + self.stride * np.asarray(positions)
        return self.texts.take(np.minimum(places, len(self.texts) - 1).ravel())

    def numbers(self, positions: list[int] | Array, dtype: np.dtype[Any], fill: float | None) -> Array:
        """`[rows, len(positions)]` values."""
        pa, written = arrow(), self.select(positions)
        texts = with_points(written, self.form.decimal)
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = np.asarray(texts.cast(pa.from_numpy_dtype(dtype)).to_numpy(False).reshape(-1, len(positions)))
            # Arrow takes 0xff for the int8 -1, and a number that is too large for infinity.
            if not (_has_letters(texts) if dtype.kind == "i" else np.isinf(values).any()):
                return values
        values, bad = _carefully(pa.compute.utf8_lower(texts), dtype, fill)
        for n in np.flatnonzero(bad).tolist():
            row, name, text = n // len(positions), self.form.names[positions[n % len(positions)]], written[n].as_py()
            complaint = _complaint(text, dtype, fill, self.form.decimal)
            self.problems.setdefault(row, f"line {self.lines[row]}, column {name!r}: {complaint}")
        return values.reshape(-1, len(positions))


def with_points(texts: Any, decimal: str) -> Any:
    """Numbers with a point for their decimal mark. Where that is a comma, a point is no part of a number."""
    replaced = arrow().compute.replace_substring
    return replaced(replaced(texts, ".", "?"), ",", ".") if decimal == "," else texts


def overflowed(texts: Any, values: Array) -> Array:
    """Which values are infinite although they were written in digits."""
    if (found := np.isinf(values)).any():
        found &= np.asarray(arrow().compute.match_substring_regex(texts, "[0-9]").fill_null(False))
    return np.asarray(found)


def _has_letters(texts: Any) -> bool:
    return bool(np.frombuffer(texts.buffers()[2] or b"", np.uint8).max(initial=0) > ord("9"))


def _carefully(texts: Any, dtype: np.dtype[Any], fill: float | None) -> tuple[Array, Array]:
    """The values, and which are bad. What Arrow's cast reads is read alike, so that no row depends on the others."""
    pa = arrow()

    def parsed(pattern: str, kind: Any) -> tuple[Any, Array]:
        fits = pa.compute.match_substring_regex(texts, f"^(?:{pattern})$")
        return pa.compute.if_else(fits, texts, "0").cast(kind), fits.to_numpy(zero_copy_only=False)

    for word, digit in (("true", "1"), ("false", "0")):
        texts = pa.compute.if_else(pa.compute.equal(texts, word), digit, texts)
    if dtype.kind in "iu":
        numbers, is_hexadecimal = parsed(_HEXADECIMAL, pa.uint64())
        texts = pa.compute.if_else(is_hexadecimal, numbers.cast(texts.type), texts)
    numbers, valid = parsed(f"{dialect.NUMBER}|{_NAN_OF_C}", pa.float32() if dtype == np.float32 else pa.float64())
    floats = numbers.to_numpy()
    if fill is not None:
        missing = pa.compute.is_in(texts, pa.array(dialect.MISSING, texts.type)).to_numpy(zero_copy_only=False)
        floats, valid = np.where(missing, np.float64(fill), floats), valid | missing
    if dtype.kind == "f":
        values = saturated(np, floats, dtype)
        return values, ~valid | overflowed(texts, values)
    values = saturated(np, np.nan_to_num(floats), dtype)
    valid = valid & (values == floats)
    if dtype.itemsize == 8:  # beyond 53 bits, a float is not exact
        wholes, exact = parsed("[-+]?[0-9]{1,20}", pa.decimal128(21))
        low, high = np.frombuffer(wholes.buffers()[1], np.int64, 2 * len(wholes)).reshape(-1, 2).T
        exact &= high == (low >> 63 if dtype.kind == "i" else 0)
        values, valid = np.where(exact, low.astype(dtype), values), valid & (exact | (abs(floats) < 2**53))
    return values, ~valid


def _complaint(text: str, dtype: np.dtype[Any], fill: float | None, decimal: str) -> str:
    if text.lower() in dialect.MISSING:
        cure = "fill_value= would stand in for it" if fill is None else f"{dtype} cannot hold the fill_value {fill}"
        return f"the value is missing; {cure}"
    if dialect.is_number(text) and (set(",.") - {decimal} if dtype.kind == "f" else {","}) & set(text):
        return f"{text!r} has another decimal mark than expected, or separates thousands; decimal= sets the mark"
    is_number = dialect.is_number(text) or re.fullmatch(_HEXADECIMAL, text.lower())
    return f"{text!r:.60} is not " + (f"a value of {dtype}; dtype= sets the type" if is_number else "a number")
