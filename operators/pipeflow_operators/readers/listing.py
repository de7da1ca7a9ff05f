"""Finding files and their labels: in class folders, or in a list."""

import contextlib
import itertools
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from pipeflow.custom import log
from pipeflow.errors import DatasetError, DataWarning
from pipeflow.types import Array
from pipeflow_operators.readers import encodings
from pipeflow_operators.storage import PathLike, Storage, display, is_url, join, path_list
from pipeflow_operators.storage.paths import entries, files_under, matcher

MOST_HEADINGS = 10  # lines above the first file of a list

_NOTES = r"txt|md|rst|html?|pdf|docx?|xlsx?|[ct]sv|jsonl?|xml|xmp|aae|ya?ml|ini|db|log|cache|py|ipynb|sh|md5|sha\d+"
_is_note = re.compile(rf".*\.(?:{_NOTES}|srt|vtt)|readme|licen[cs]e|Icon\r", re.IGNORECASE).fullmatch
_CELLS_AFTER_A_NAME = re.compile(r'\.[a-z]\w*"?[ \t,;](?!.*(?:[/\\]|\.[a-z]))', re.IGNORECASE)


def scan_folders(
    root: str,
    file_filters: Sequence[str],
    dir_filters: Sequence[str],
    case_sensitive: bool,
    storage: Storage | None = None,
    otherwise: Sequence[str] = (),
    flat: bool = False,
) -> tuple[list[str], list[int], list[str]]:
    """The files under each sub-folder of `root`, their labels, and the sorted sub-folders that those index.

    With `flat`, if the sub-folders have none, the files of `root` itself are one class without a name.

    `otherwise` says that the user did not choose `file_filters`. Then files that they leave out are reported, and
    these patterns serve if no file matches them. Adding them always would change data sets that saved states name.
    """
    wanted_folder = matcher(dir_filters, case_sensitive)
    loose, classes = _classes(root, wanted_folder, storage or Storage())
    layouts = [list(map(list, classes.values())), *[[loose]] * bool(flat and wanted_folder("."))]
    for folders, patterns in itertools.product(layouts, filter(None, [file_filters, otherwise])):
        wanted = matcher(patterns, case_sensitive)
        chosen = [[name for name in files if wanted(name.rpartition("/")[2])] for files in folders]
        if names := list(itertools.chain(*chosen)):
            break
    else:
        hint = ". It has such files itself: put them in one folder per class, or list them in files="
        where = "sub-folders" if tuple(dir_filters) == ("*",) else f"sub-folders {', '.join(dir_filters)}"
        filters = ", ".join(file_filters) + (hint if any(map(wanted, loose)) else "")
        raise DatasetError(f"no file in the {where} of {display(root)} matches {filters}")
    if otherwise and len(names) < sum(map(len, folders)):
        _report_other_endings(root, names, sorted(set(itertools.chain(*folders)).difference(names)))
    if folders is not layouts[0]:
        log.info("%s has no class folders, so every label is 0", display(root))
        return names, [0] * len(names), []
    if tuple(dir_filters) == ("*",) and (strays := list(filter(wanted, loose))):
        warnings.warn(
            f"{len(strays):,} files of {display(root)}, such as {strays[0]!r}, are left out because they are in no "
            "class folder. Move them into one" + ', or read them alone with dir_filters="."' * flat,
            DataWarning,
            stacklevel=1,
        )
    return names, [label for label, files in enumerate(chosen) for _ in files], list(classes)


def matching(root: str, names: Sequence[str], file_filters: Sequence[str], otherwise: Sequence[str]) -> list[str]:
    """Those `names` in `root` that the patterns choose, which are as for `scan_folders`."""
    for patterns in filter(None, [file_filters, otherwise]):
        wanted = matcher(patterns)
        if chosen := [name for name in names if wanted(name.rpartition("/")[2])]:
            if otherwise and len(chosen) < len(names):
                _report_other_endings(root, chosen, sorted(set(names).difference(chosen)))
            return chosen
    raise DatasetError(f"no file matches {', '.join(file_filters)} in {display(root)}")


def _report_other_endings(root: str, names: Sequence[str], others: Sequence[str]) -> None:
    def patterns(files: Sequence[str]) -> Counter[str]:
        return Counter(f"*{os.path.splitext(name)[1].lower()}" for name in files)

    if others := [name for name in others if not _is_note(name.rpartition("/")[2])]:
        taken, left = patterns(names), dict(patterns(others).most_common(10))
        warnings.warn(
            f"{len(others):,} files of {display(root)}, such as {others[0]!r}, are left out because of their endings "
            f"({', '.join(f'{count:,} {pattern}' for pattern, count in left.items())}). To read them too, give "
            f"file_filters={[*taken | left]}; a state that was saved without them then no longer fits. "
            f"To leave them out quietly, give file_filters={[*taken]}",
            DataWarning,
            stacklevel=1,
        )


def _classes(
    root: str, wanted: Callable[[str], object], storage: Storage
) -> tuple[list[str], dict[str, Iterable[str]]]:
    """The files in `root` itself, and those under each wanted sub-folder."""
    if is_url(root):
        names = storage.walk(root)
        groups = itertools.groupby((name for name in names if "/" in name), lambda name: name.partition("/")[0])
        found = {top: list(files) for top, files in groups}
        tops = sorted({*found, *storage.subfolders(root)})  # an empty one takes a label, as on disk
        return [name for name in names if "/" not in name], {top: found.get(top, []) for top in tops if wanted(top)}
    top, above = entries(root), frozenset([os.path.realpath(root)])
    classes = [entry for entry in top if entry.is_dir() and wanted(entry.name)]
    return [e.name for e in top if e.is_file()], {e.name: files_under(e.path, f"{e.name}/", above) for e in classes}


def read_names(path: str, root: str, storage: Storage, encoding: str | None) -> list[str]:
    """The paths in a text file that has a name on each line, relative to `root`."""
    names = [unquoted(line) for _, line in list_lines(storage, path, encoding)]
    headings = len(list(itertools.takewhile(lambda name: is_heading(name, root), names[: MOST_HEADINGS + 1])))
    if headings < min(len(names), MOST_HEADINGS + 1):  # or else no name has an extension
        names = names[headings:]
    if not names:
        raise DatasetError(f"{display(path)} lists no files")
    return [join(root, as_on_disk(name, root)) for name in names]


def list_lines(storage: Storage, path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list of files, as `cleaned` gives them."""
    text, guessed = read_text(storage, path, encoding)
    if guessed:
        encodings.warn(path)
    return ((number, clean) for number, line in numbered_lines(text) if (clean := cleaned(number, line)))


def cleaned(number: int, line: str) -> str:
    """Without a spreadsheet's empty cells and its note of the separator."""
    while (shorter := line.rstrip(",;\t ").removesuffix('""')) != line:
        line = shorter
    return "" if number == 1 and re.fullmatch(r'"?sep=.?"?', line) else line


def is_heading(line: str, root: str) -> bool:
    """Whether a line at the top of a list is a title or a header, since nothing in it looks like a file's name."""
    cells = [line, re.split(r"[\t,;]", line)[0], line.rpartition(" ")[0]]
    if any(os.path.lexists(os.path.join(root, unquoted(cell))) for cell in cells if cell):
        return False
    return line.startswith("# ") or not re.search(r"[a-z]\w*[/\\]|\0|\w\.[a-z]", line, re.IGNORECASE)


def may_exist(root: str, name: str) -> bool:
    """Remote files are not asked."""
    return is_url(root) or is_url(name) or os.path.lexists(os.path.join(root, name))


def is_label(number: float) -> bool:
    return number.is_integer() and -(2**31) <= number < 2**31


def checked_labels(labels: int | Sequence[int] | Array, count: int) -> Array:
    """A reader's `labels` argument, for `count` files."""
    array = np.atleast_1d(np.array(labels))
    if array.shape != (count,):
        raise ValueError(f"labels must be {count} integers for the {count} files, not of the shape {array.shape}")
    if array.dtype.kind not in "iub" or (array != array.astype(np.int32)).any():
        raise ValueError("labels must be integers that fit in 32 bits")
    return array


def one_path(argument: str, value: PathLike) -> str:
    first, *others = path_list(argument, value)
    if others:
        warnings.warn(f"{argument} takes one path, so only {display(first)} is read", DataWarning, stacklevel=1)
    return first


def has_more_cells(name: str) -> bool:
    """Whether a name goes on after its extension, as one does that has swallowed malformed or further columns."""
    return bool(_CELLS_AFTER_A_NAME.search(name))


def bad_line(path: str, number: int, line: str, expected: str, is_first: bool = False) -> DatasetError:
    hint = ". If that is a title or a header, remove it" * is_first
    return DatasetError(f"{display(path)}, line {number}: expected {expected}: {display(line)!r:.200}{hint}")


def unquoted(name: str) -> str:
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
