"""Finding files and their labels: in class folders, or in a list."""

import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from pipeflow.errors import DatasetError
from pipeflow_operators.readers import encodings
from pipeflow_operators.storage import Storage, display, is_url, join
from pipeflow_operators.storage.paths import entries, files_under, matcher

# Spreadsheets, data frames and NumPy add quotes, and write a whole number as 1.0 or 1.0e+00.
_LINE = re.compile(
    r"(?P<name>[^\t\0]*?[^\s\0])(?:[ \t]*[,;][ \t]*|[ \t]+)"
    r'("?)(?P<label>[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)\2'
)
_CELLS_AFTER_A_NAME = re.compile(r'\.[a-z]\w*"?[ \t,;](?!.*(?:[/\\]|\.[a-z]))', re.IGNORECASE)


def scan_folders(
    root: str,
    file_filters: Sequence[str],
    dir_filters: Sequence[str],
    case_sensitive: bool,
    storage: Storage | None = None,
) -> tuple[list[str], list[int], list[str]]:
    """The files under each sub-folder of `root`, their labels, and the sorted sub-folders that those index."""
    wanted_file, wanted_folder = matcher(file_filters, case_sensitive), matcher(dir_filters, case_sensitive)
    loose, classes = _classes(root, wanted_folder, storage or Storage())
    names: list[str] = []
    labels: list[int] = []
    for label, files in enumerate(classes.values()):
        found = [name for name in files if wanted_file(name.rpartition("/")[2])]
        names += found
        labels += [label] * len(found)
    if not names:
        hint = ". It has such files itself: put them in one folder per class, or list them in files="
        folders = "sub-folders" if tuple(dir_filters) == ("*",) else f"sub-folders {', '.join(dir_filters)}"
        wanted = ", ".join(file_filters) + (hint if any(map(wanted_file, loose)) else "")
        raise DatasetError(f"no file in the {folders} of {display(root)} matches {wanted}")
    return names, labels, list(classes)


def _classes(
    root: str, wanted: Callable[[str], object], storage: Storage
) -> tuple[list[str], dict[str, Iterable[str]]]:
    """The files in `root` itself, and those under each wanted sub-folder."""
    if is_url(root):
        names = storage.walk(root)
        groups = itertools.groupby((name for name in names if "/" in name), lambda name: name.partition("/")[0])
        return [name for name in names if "/" not in name], {top: list(files) for top, files in groups if wanted(top)}
    top, above = entries(root), frozenset([os.path.realpath(root)])
    classes = [entry for entry in top if entry.is_dir() and wanted(entry.name)]
    return [e.name for e in top if e.is_file()], {e.name: files_under(e.path, f"{e.name}/", above) for e in classes}


def read_list(
    path: str, root: str, storage: Storage | None = None, encoding: str | None = None
) -> tuple[list[str], list[int]]:
    """The `name label` lines of a text file, whose names are relative to `root`."""
    names: list[str] = []
    labels = []
    for number, line in list_lines(storage or Storage(), path, encoding):
        if not (match := _LINE.fullmatch(line)) or not is_label(label := float(match["label"])):
            raise bad_line(path, number, line, "a file name and an integer label of 32 bits", is_first=not names)
        names.append(name := as_on_disk(_unquoted(match["name"]), root))
        labels.append(int(label))
        if has_more_cells(name) and not is_url(root) and not os.path.lexists(os.path.join(root, name)):
            raise bad_line(path, number, line, "only a file name and a label")
    if not names:
        raise DatasetError(f"{display(path)} lists no files")
    if not any(is_url(root) or is_url(name) or os.path.lexists(os.path.join(root, name)) for name in names):
        first = os.path.join(root, names[0])
        raise DatasetError(
            f"none of the files in {display(path)} exists; the first would be {first!r}. Is file_root right?"
        )
    return names, labels


def read_names(path: str, root: str, storage: Storage, encoding: str | None) -> list[str]:
    """The paths in a text file that has a name on each line, relative to `root`."""
    lines = list_lines(storage, path, encoding)
    if not (paths := [join(root, as_on_disk(_unquoted(line), root)) for _, line in lines]):
        raise DatasetError(f"{display(path)} lists no files")
    return paths


def list_lines(storage: Storage, path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list of files, without a spreadsheet's empty cells and its note of the separator."""
    text, guessed = read_text(storage, path, encoding)
    if guessed:
        encodings.warn(path)
    for number, line in numbered_lines(text):
        while (shorter := line.rstrip(",;\t ").removesuffix('""')) != line:
            line = shorter
        if line and not (number == 1 and re.fullmatch(r'"?sep=.?"?', line)):
            yield number, line


def is_label(number: float) -> bool:
    return number.is_integer() and -(2**31) <= number < 2**31


def has_more_cells(name: str) -> bool:
    """Whether a name goes on after its extension, as one does that has swallowed malformed or further columns."""
    return bool(_CELLS_AFTER_A_NAME.search(name))


def bad_line(path: str, number: int, line: str, expected: str, is_first: bool = False) -> DatasetError:
    hint = ". If that is a title or a header, remove it" * is_first
    return DatasetError(f"{display(path)}, line {number}: expected {expected}: {display(line)!r:.200}{hint}")


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name


def as_on_disk(name: str, root: str) -> str:
    """The spelling that exists, despite Windows' backslashes, macOS's split accents, or a name that is not text."""
    if (name.isascii() and "\\" not in name) or os.path.lexists(os.path.join(root, name)):
        return name
    decodings = [name.replace("\\", "/")]
    with contextlib.suppress(UnicodeError):  # the very bytes, from a list that was taken for cp1252
        decodings += [os.fsdecode(each.encode("cp1252", "surrogateescape")) for each in (name, *decodings)]
    spellings = (s for d in decodings for s in (d, unicodedata.normalize("NFC", d), unicodedata.normalize("NFD", d)))
    return next((spelling for spelling in spellings if os.path.lexists(os.path.join(root, spelling))), name)


def read_text(storage: Storage, path: str, encoding: str | None) -> tuple[str, bool]:
    """As `encodings.decode`. Bytes that are not text pass through, since file names on disk may be the same bytes."""
    data = storage.read_bytes(path)
    try:
        return encodings.decode(data, encoding, "surrogateescape")
    except ValueError as error:
        raise DatasetError(f"{display(path)}: {error}") from None


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, whatever ends them."""
    numbered = enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), 1)
    return ((number, line) for number, line in numbered if line)


def text_lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Of an index file, which a program wrote: its names are the bytes in an archive, and so are never cp1252."""
    encoding = encodings.detected(data).replace("cp1252", "utf_8")
    return numbered_lines(encodings.decode(data, encoding, "surrogateescape")[0])
