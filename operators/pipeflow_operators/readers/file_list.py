"""A list of `name label` lines. It may have millions, so ordinary ones are read without a Python step for each."""

import io
import os
import re
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers import encodings, listing
from pipeflow_operators.storage import Storage, display

# Spreadsheets, data frames and NumPy add quotes, and write a whole number as 1.0 or 1.0e+00.
_LINE = re.compile(
    r"(?P<name>[^\t\0]*?[^\s\0])(?:[ \t]*[,;][ \t]*|[ \t]+)"
    r'("?)(?P<label>[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)\2'
)
_OTHER_COLUMNS = "(readers.manifest takes other columns, and labels that are words)"
_PIECE = 1 << 18
_MOST_DIGITS = 9  # which always fit in 32 bits
_PLAIN, _END, _DOT, _SPACE, _COMMA, _TAB, _ODD = range(7)
_MARKS = {"\n": _END, ".": _DOT, " ": _SPACE, ",": _COMMA, ";": _COMMA, "\t": _TAB, '"': _ODD, "\\": _ODD}
_KINDS = bytes(_MARKS.get(chr(byte), _PLAIN if 32 < byte < 127 else _ODD) for byte in range(256))


def read_list(path: str, root: str, storage: Storage, encoding: str | None) -> tuple[bytearray, Array]:
    """The names, which are relative to `root` and each end in a zero byte, and their labels."""
    names, labels, lines_before = bytearray(), bytearray(), 0

    def add_carefully(number: int, line: str) -> None:
        if not (line := listing.cleaned(number, line.strip())):
            return
        if not (match := _LINE.fullmatch(line)) or not listing.is_label(label := float(match["label"])):
            if not names and not match and number <= listing.MOST_HEADINGS and listing.is_heading(line, root):
                return
            expected = f"a file name and an integer label of 32 bits {_OTHER_COLUMNS}"
            raise listing.bad_line(path, number, line, expected, is_first=not names)
        name = listing.as_on_disk(listing.unquoted(match["name"]), root)
        if listing.has_more_cells(name) and not listing.may_exist(root, name):
            raise listing.bad_line(path, number, line, f"only a file name and a label {_OTHER_COLUMNS}")
        names.extend(os.fsencode(name) + b"\0")
        labels.extend(np.int32(label).tobytes())

    with _opened(storage, path, encoding) as file:
        while text := file.read(_PIECE):
            text = (text + file.readline()).removesuffix("\n") + "\n"
            ordinary, their_names, bounds, their_labels = _split(text.encode("utf-8", "surrogatepass"))
            lines, first = [] if ordinary.all() else text.split("\n"), 0
            for odd in [*np.flatnonzero(~ordinary).tolist(), len(ordinary)]:
                if first < odd:
                    names.extend(their_names[bounds[first] : bounds[odd]].data)
                    labels.extend(their_labels[first:odd].tobytes())
                if odd < len(ordinary):
                    add_carefully(lines_before + odd + 1, lines[odd])
                first = odd + 1
            lines_before += len(ordinary)
    if not names:
        raise DatasetError(f"{display(path)} lists no files")
    if not any(listing.may_exist(root, name) for name in each_name(names)):
        missing = os.path.join(root, next(each_name(names)))
        raise DatasetError(
            f"none of the files in {display(path)} exists; the first would be {missing!r}. Is file_root right?"
        )
    return names, np.frombuffer(labels, np.int32)


def each_name(names: bytearray) -> Iterator[str]:
    return (os.fsdecode(bytes(match[0])) for match in re.finditer(b"[^\0]+", names))


def _opened(storage: Storage, path: str, encoding: str | None) -> TextIO:
    """The text, with plain line ends. A list in ASCII is never in memory as a whole."""
    if encoding is None and os.path.isfile(path):
        with open(path, "rb") as file:
            if all(piece.isascii() for piece in iter(lambda: file.read(_PIECE), b"")):
                return open(path, encoding="ascii")
    text, guessed = listing.read_text(storage, path, encoding)
    if guessed:
        encodings.warn(path)
    return io.TextIOWrapper(io.BytesIO(text.encode("utf-8", "surrogatepass")), "utf-8", "surrogatepass")


def _split(text: bytes) -> tuple[Array, Array, Array, Array]:
    """Which lines are ordinary, their zero-terminated names, where each line's name starts in those, and the labels.

    An ordinary line has a name in ASCII, one separator or ", ", and a whole number. If the name has separators itself,
    an extension comes after them, which shows that it has swallowed no column.
    """
    text = b"\n\n\n" + text  # so that every line has marks before it
    data, kinds = np.frombuffer(text, np.uint8), np.frombuffer(text.translate(_KINDS), np.uint8)
    places = np.flatnonzero(kinds != _PLAIN)
    marks = kinds[places]
    bounds = np.flatnonzero(marks == _END)[2:]
    firsts, ends, last = places[bounds[:-1]] + 1, places[bounds[1:]], bounds[1:] - 1
    labels, ordinary = _integers(data, places[last] + 1, ends)
    ordinary &= (marks[last] >= _SPACE) & (marks[last] <= _TAB) & (kinds[firsts] != _SPACE)
    last -= (marks[last] == _SPACE) & (kinds[places[last] - 1] == _COMMA)
    stops, letter = places[last], data[places[last - 1] + 1] | 32
    has_extension = (marks[last - 1] == _DOT) & (letter >= ord("a")) & (letter <= ord("z"))
    ordinary &= (stops > firsts) & (has_extension | (marks[last - 1] == _END))
    unusual = marks >= _TAB
    unusual[last] = False
    ordinary[bounds.searchsorted(np.flatnonzero(unusual)) - 1] = False

    sizes = np.where(ordinary, stops + 1 - firsts, 0)
    stretches = np.stack([sizes, ends + 1 - firsts - sizes], axis=1).ravel()
    names = data[firsts[0] :][np.tile([True, False], len(sizes)).repeat(stretches)]
    name_bounds = np.append(0, sizes.cumsum())
    names[name_bounds[1:][ordinary] - 1] = 0
    return ordinary, names, name_bounds, labels


def _integers(data: Array, firsts: Array, ends: Array) -> tuple[Array, Array]:
    """The numbers in these stretches of text, and whether each is a short whole one."""
    negative = data[firsts] == ord("-")
    lengths = ends - firsts - negative
    values, valid = np.zeros(len(ends), np.int32), (lengths > 0) & (lengths <= _MOST_DIGITS)
    for place in range(lengths[valid].max(initial=0)):
        digits = (data.take(ends - 1 - place, mode="clip") - np.uint8(ord("0"))) * (place < lengths)
        valid &= digits < 10
        values += digits * np.int32(10**place)
    return np.where(negative, -values, values), valid
