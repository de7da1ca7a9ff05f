"""Finding files and their labels: in class folders, or in a list."""

import codecs
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from pipeflow.errors import DatasetError
from pipeflow_operators.storage import Storage, display, is_url
from pipeflow_operators.storage.paths import entries, files_under, matcher

# Spreadsheets and data frames add quotes, and write a whole number as 1.0.
_LINE = re.compile(
    r'(?P<name>[^\t\0]*?[^\s\0])(?:[ \t]*[,;][ \t]*|[ \t]+)("?)(?P<sign>[-+]?)0*(?P<digits>[0-9]+)(?:\.0+)?\2'
)
_LABELS = range(-(2**31), 2**31)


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


def read_list(path: str, root: str, storage: Storage | None = None) -> tuple[list[str], list[int]]:
    """The `name label` lines of a text file, whose names are relative to `root`."""
    names, labels = [], []
    lines, path = text_lines((storage or Storage()).read_bytes(path)), display(path)
    for number, line in lines:
        if not (match := _LINE.fullmatch(line)):
            raise DatasetError(
                f"{path}, line {number}: expected a file name, a space and an integer label: {display(line)!r:.200}"
            )
        if (label := int(match["sign"] + match["digits"][:20])) not in _LABELS:
            raise DatasetError(f"{path}, line {number}: the label does not fit in 32 bits: {display(line)!r:.200}")
        name = match["name"]
        names.append(as_on_disk(name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name, root))
        labels.append(label)
    if not names:
        raise DatasetError(f"{path} lists no files")
    if not any(is_url(root) or is_url(name) or os.path.lexists(os.path.join(root, name)) for name in names):
        first = os.path.join(root, names[0])
        raise DatasetError(f"none of the files in {path} exists; the first would be {first!r}. Is file_root right?")
    return names, labels


def as_on_disk(name: str, root: str) -> str:
    """The spelling that exists, for a list made on Windows (backslashes, its code page) or macOS (split accents)."""
    if (name.isascii() and "\\" not in name) or os.path.lexists(os.path.join(root, name)):
        return name
    slashed = name.replace("\\", "/")
    decodings = slashed, slashed.encode(errors="surrogateescape").decode("cp1252", "replace")
    spellings = (s for d in decodings for s in (d, unicodedata.normalize("NFC", d), unicodedata.normalize("NFD", d)))
    return next((spelling for spelling in spellings if os.path.lexists(os.path.join(root, spelling))), name)


def text_lines(data: bytes) -> Iterator[tuple[int, str]]:
    """The numbered lines of a text file that are not blank, however it was saved."""
    numbered = enumerate(map(str.strip, re.split(r"\r\n|\r|\n", _text(data))), 1)
    return ((number, line) for number, line in numbered if line)


def _text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    # Bytes that are not UTF-8 pass through unchanged, since file names on disk may be the same bytes.
    return data.decode("utf-8-sig", "surrogateescape")
