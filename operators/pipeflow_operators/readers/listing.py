"""Finding files and their labels: in class folders, or in a list."""

import codecs
import fnmatch
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pipeflow.errors import DatasetError

# Spreadsheets and data frames add quotes, and write a whole number as 1.0.
_LINE = re.compile(
    r'(?P<name>[^\t\0]*?[^\s\0])(?:[ \t]*[,;][ \t]*|[ \t]+)("?)(?P<sign>[-+]?)0*(?P<digits>[0-9]+)(?:\.0+)?\2'
)
_LABELS = range(-(2**31), 2**31)
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def scan_folders(
    root: str, file_filters: Sequence[str], dir_filters: Sequence[str], case_sensitive: bool
) -> tuple[list[str], list[int]]:
    """The files under each sub-folder of `root`, labelled by the sub-folder's place in sorted order."""
    wanted_file, wanted_folder = _matcher(file_filters, case_sensitive), _matcher(dir_filters, case_sensitive)
    top = _entries(root)
    names: list[str] = []
    labels: list[int] = []
    for label, folder in enumerate(entry for entry in top if entry.is_dir() and wanted_folder(entry.name)):
        found = list(_files_under(folder.path, f"{folder.name}/", wanted_file, {os.path.realpath(root)}))
        names += found
        labels += [label] * len(found)
    if not names:
        loose = any(wanted_file(entry.name) for entry in top if entry.is_file())
        hint = ". It has such files itself: put them in one folder per class, or list them in files=" if loose else ""
        folders = "sub-folders" if tuple(dir_filters) == ("*",) else f"sub-folders {', '.join(dir_filters)}"
        raise DatasetError(f"no file in the {folders} of {root} matches {', '.join(file_filters)}{hint}")
    return names, labels


def read_list(path: str, root: str) -> tuple[list[str], list[int]]:
    """The `name label` lines of a text file, whose names are relative to `root`."""
    names, labels = [], []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _text(Path(path).read_bytes())), 1):
        if not (line := line.strip()):
            continue
        if not (match := _LINE.fullmatch(line)):
            raise DatasetError(
                f"{path}, line {number}: expected a file name, a space and an integer label: {line!r:.200}"
            )
        if (label := int(match["sign"] + match["digits"][:20])) not in _LABELS:
            raise DatasetError(f"{path}, line {number}: the label does not fit in 32 bits: {line!r:.200}")
        name = match["name"]
        names.append(_as_on_disk(name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name, root))
        labels.append(label)
    if not names:
        raise DatasetError(f"{path} lists no files")
    if not any(os.path.lexists(os.path.join(root, name)) for name in names):
        first = os.path.join(root, names[0])
        raise DatasetError(f"none of the files in {path} exists; the first would be {first!r}. Is file_root right?")
    return names, labels


def _as_on_disk(name: str, root: str) -> str:
    """The spelling that exists, for a list made on Windows (backslashes, its code page) or macOS (split accents)."""
    if (name.isascii() and "\\" not in name) or os.path.lexists(os.path.join(root, name)):
        return name
    slashed = name.replace("\\", "/")
    decodings = slashed, slashed.encode(errors="surrogateescape").decode("cp1252", "replace")
    spellings = (s for d in decodings for s in (d, unicodedata.normalize("NFC", d), unicodedata.normalize("NFD", d)))
    return next((spelling for spelling in spellings if os.path.lexists(os.path.join(root, spelling))), name)


def _text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    # Bytes that are not UTF-8 pass through unchanged, since file names on disk may be the same bytes.
    return data.decode("utf-8-sig", "surrogateescape")


def _matcher(patterns: Sequence[str], case_sensitive: bool) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)), 0 if case_sensitive else re.IGNORECASE).match


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """A folder's contents in sorted order, without what editors and operating systems leave behind."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def _files_under(folder: str, prefix: str, wanted: Callable[[str], object], above: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # a link that loops back
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry.path, f"{prefix}{entry.name}/", wanted, above | {real})
        elif wanted(entry.name):
            yield prefix + entry.name
