"""Working out how a CSV file was saved."""

import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeflow_operators.readers import encodings

NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)|true|false"
MISSING = ("", "na", "n/a", "#n/a", "null", "none")
BLANKS = " \t\u00a0"

_PADDING = BLANKS + "\n"
_DELIMITERS = "\t;|, "  # the earlier wins a tie, because a decimal comma or a space may be in any field
_ROWS_TO_SEE, _CHARACTERS_TO_SEE, _CELLS_TO_SEE = 200, 1 << 16, 64
_TOTAL = r"(?:grand |sub-?)?totals?|totale?s?|sum|summe|gesamt(?:summe)?|totaal|average|mean|итого|合计|合計"
_is_total = re.compile(rf"\W*(?:{_TOTAL})\s*(?:[:(].*|\d+ \w+|rows?)?", re.IGNORECASE).fullmatch
_is_number = re.compile(NUMBER, re.IGNORECASE).fullmatch


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How the files are laid out. What is None is worked out for each file.

    Args:
        delimiter: The character between fields; " " means any white space. By default a comma, semicolon, tab, bar or
            white space is recognised.
        decimal: The decimal mark, "." or ",".
        header: Whether the first row names the columns. If not, they are named "0", "1" and so on.
        index_column: Whether the first column only numbers the rows. By default, if its name is empty.
        skip_lines: The lines before the header or the data. By default, titles and comments are recognised.
        skip_footer: The rows to leave out at the end of each file. By default none, with a warning for a "Total" row.
        encoding: That of the tables, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a warning.
    """

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    index_column: bool | None = None
    skip_lines: int | None = None
    skip_footer: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        encodings.checked(self.encoding)
        if self.delimiter is not None and not re.fullmatch(r'[^"\r\n\w]', self.delimiter):
            raise ValueError(f"delimiter must be one punctuation or space character, not {self.delimiter!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}')
        if not all(isinstance(value, bool | None) for value in (self.header, self.index_column)):
            raise TypeError("header and index_column must each be True, False or None")
        for name, count in (("skip_lines", self.skip_lines), ("skip_footer", self.skip_footer)):
            if count is not None and not (isinstance(count, int) and count >= 0):
                raise ValueError(f"{name} must be a count, not {count!r}")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str
    names: tuple[str, ...]  # of all fields; "" for those that are not data
    first_line: int  # of the data, from 1
    doubts: tuple[int, ...] = ()  # the lines that were taken for titles, but may be rows of a table without a header


def tokenised(lines: Iterable[str], delimiter: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # a cell may hold a whole document
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def rows(text: str, delimiter: str, first_line: int = 1, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The line number and the fields of each row that is not blank.

    Unless `strict`, a line with a stray quotation mark has no fields, and reading goes on at the next.
    """
    file, done = io.StringIO(text, newline="\n"), 0
    lines: Iterable[str] = file
    padded = any(mark in text for mark in BLANKS + '"')
    if delimiter == " ":
        quoted = '"' in text
        lines = (line.replace("\t", " ").strip() if quoted else " ".join(line.split()) for line in lines)
    while True:
        reader, before, start = tokenised(lines, delimiter), done, file.tell()
        try:
            for fields in reader:
                if any(stripped := [field.strip(_PADDING) for field in fields] if padded else fields):
                    yield first_line + done, stripped
                done, start = before + reader.line_num, file.tell()
            return
        except csv.Error as error:
            if strict:
                raise ValueError(f"line {first_line + done}: {error}; is a quotation mark missing?") from None
            yield first_line + done, []
            file.seek(start)
            file.readline()
            done += 1


def is_total(fields: Sequence[str]) -> bool:
    """Whether a row looks like the sums that a spreadsheet has below its table."""
    words = [field for field in fields[:_CELLS_TO_SEE] if field and not is_number(field)]
    return len(words) == 1 and bool(_is_total(words[0]))


def is_number(field: str) -> bool:
    return bool(_is_number(field.replace(",", ".")))


def sniff(text: str, settings: Settings) -> Dialect:
    """From the start of a file."""
    if "\0" in text.partition("\n")[0]:
        raise ValueError("it is not text; if it is UTF-16 without a byte order mark, or UTF-32, give encoding=")
    skipped, text = settings.skip_lines or 0, text.replace("\0", "0")  # a damaged row is a row still
    text = "".join(text.split("\n", skipped)[skipped:])
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        text, skipped = text[declared.end() :], skipped + 1
    candidates = settings.delimiter or (declared[1] if declared else [d for d in _DELIMITERS if d in text] or ",")
    seen = {delimiter: _first_rows(text, delimiter, skipped + 1) for delimiter in candidates}
    delimiter = max(seen, key=lambda delimiter: _fit(seen[delimiter], delimiter))
    if not (_fit(seen[delimiter], delimiter) or settings.delimiter or declared):
        delimiter = ","
    if not (found := seen.get(delimiter) or _first_rows(text, delimiter, skipped + 1, strict=True)):
        return Dialect(delimiter, ".", (), skipped + 1)
    found = [(line, fields[delimiter == " " and fields[0] == "#" and len(fields) > 1 :]) for line, fields in found]
    width = _usual_width(found)[0]
    titles = []
    while settings.skip_lines is None and len(found) > 1 and _is_title(found[0][1], found[1][1], width):
        titles.append(found.pop(0))
    (line, first), below = found[0], [fields for _, fields in found[1:] if len(fields) == width]
    if len(first) == width - 1 and settings.header is not False and not any(map(is_number, first)):
        first = ["", *first]  # R leaves the row names without a heading
    header = _is_header(first, below, line) if settings.header is None else settings.header
    names = [name.removeprefix("#").strip() for name in first] if header else list(_counting(width))
    data = below if header else [first, *below]
    index = settings.index_column
    if index is None:
        index = header and len(names) > 1 and names[0] in ("", "Unnamed: 0")
    if index and not header:
        names = ["", *names[:-1]]
    # A spreadsheet saves every column that was ever touched. Without a header, only a last delimiter is that plain.
    spare = [n for n in range(1, len(names)) if (not names[n] if header else n == len(names) - 1)]
    unused = {n for n in spare if data and all(fields[n : n + 1] == [""] for fields in data)}
    unused |= {0} if index else set()
    names = ["" if n in unused else name or str(n) for n, name in enumerate(names)]
    if len(set(names)) < len(names) and (repeated := [k for k, count in Counter(names).items() if k and count > 1]):
        raise ValueError(f"line {line}: the header has {repeated[0]!r} twice; if that is data, give header=False")
    start = (found[1][0] if len(found) > 1 else line + 1 + sum(name.count("\n") for name in first)) if header else line
    doubts = tuple(line for line, fields in titles if not header and _may_be_data(fields, first))
    return Dialect(delimiter, settings.decimal or _decimal(data), tuple(names), start, doubts)


@functools.lru_cache(4)
def _counting(width: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(map(str, range(width)))


def _first_rows(text: str, delimiter: str, first_line: int, strict: bool = False) -> list[tuple[int, list[str]]]:
    found, characters = [], 0
    try:
        for row in islice(rows(text, delimiter, first_line), _ROWS_TO_SEE):
            found.append(row)
            if (characters := characters + len("".join(row[1]))) > _CHARACTERS_TO_SEE and len(found) > 3:
                break
    except ValueError:
        if strict and not found:
            raise
    return found


def _usual_width(found: Sequence[tuple[int, list[str]]]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it. Later rows win a tie, since titles come first."""
    return Counter(len(fields) for _, fields in reversed(found)).most_common(1)[0]


def _fit(found: Sequence[tuple[int, list[str]]], delimiter: str) -> float:
    """How many rows a delimiter splits alike. White space counts only if it gives numbers, and then for less."""
    if not found or (usual := _usual_width(found))[0] == 1:
        return 0
    if delimiter == " ":
        return 0.5 * usual[1] * any(map(_is_number, found[-1][1])) * ("," not in "".join(found[-1][1]))
    return usual[1] * (0.6 if delimiter == "," else 1)


def _is_title(fields: list[str], following: list[str], width: int) -> bool:
    if is_number(fields[0]) and (len(fields) == width or all(map(is_number, fields))):
        return False
    if len(fields) not in (width, width - 1) or (len(fields) == 1 and width > 1):
        return True
    sparse = len(fields) - fields.count("") <= max(1, width // 4) and bool(fields[0])
    more_text = not any(map(is_number, following)) or following[:2] == ["", "0"]
    return (sparse and width > 1) or ((fields[0].startswith("#") or len(fields) < width) and more_text)


def _may_be_data(fields: list[str], model: list[str]) -> bool:
    """Whether a line has no words where a row has numbers, and is no comment."""
    pairs = zip(fields, model, strict=False)
    fits = all(is_number(field) or field.lower() in MISSING or not is_number(other) for field, other in pairs)
    return fits and not fields[0].startswith("# ")


def _is_header(first: list[str], below: list[list[str]], line: int) -> bool:
    counting = list(_counting(len(first)))
    if len(first) > 1 and first == ["", *counting[:-1]]:  # a data frame's default names, after its index
        return True
    numeric = [n for n in range(len(first)) if any(is_number(field) for row in below for field in row[n : n + 1])]
    words = [n for n in numeric if not is_number(first[n]) and first[n].lower() not in MISSING]
    numbers = [n for n in range(len(first)) if is_number(first[n])]
    if (words and numbers) or (first == counting and below):
        raise ValueError(f"line {line} may be a header or data: {', '.join(first):.80}. Give header=True or False")
    return not numbers


def _decimal(data: list[list[str]]) -> str:
    """A comma only where it cannot be separating thousands. Otherwise such a number is a bad value."""
    fields = (field for row in data if "," in "".join(row) for field in row if "," in field and is_number(field))
    return "," if any(not re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", field) for field in fields) else "."
