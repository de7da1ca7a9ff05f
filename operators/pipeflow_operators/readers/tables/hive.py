"""Data sets in folders named `column=value`, as Spark, Hive and pyarrow write them."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress, takewhile
from typing import Any
from urllib.parse import unquote

from pipeflow.errors import DatasetError, DataWarning
from pipeflow_operators.readers.tables.cells import arrow
from pipeflow_operators.storage import Storage, absolute, display
from pipeflow_operators.storage.paths import matcher

ENDINGS = ("*.parquet", "*.parq", "*.pq")

# Hive and Athena give no ending, and others add the codec's. Such files are known by their first bytes.
_OTHER_NAMES = re.compile(
    r"[^._][^.]*|.*\.(?:pqt|c000|snappy)|.*\.parq(?:uet)?\.(?:gz|gzip|zstd?|br|lz4)", re.IGNORECASE
)
_MOST_ENDINGS = 32  # of other files, one of which each is looked into
_NULL = "__HIVE_DEFAULT_PARTITION__"


def data_files(storage: Storage, given: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """As `Storage.expand`. Like Spark and pyarrow, it passes over the names that it finds to start with "_"."""
    is_default, has_ending = tuple(patterns) == ENDINGS, matcher(ENDINGS)

    def files(place: str) -> list[str]:
        def visible(paths: list[str]) -> list[str]:
            return [path for path in paths if all(n in named or n[:1] != "_" for n in path.split("/"))]

        is_folder = is_default and not re.search(r"[*?\[{]", display(place)) and storage.is_folder(place)
        paths, named = storage.expand([place], ["*"] if is_folder else patterns), set(place.split("/"))
        if is_folder:
            doubtful = [path for path in paths if _OTHER_NAMES.fullmatch(_name(path))]
            others = set(compress(doubtful, storage.each(partial(_is_parquet, storage), doubtful, doubtful)))
            unknown = [p for p in visible(paths) if not has_ending(_name(p)) and not _OTHER_NAMES.fullmatch(_name(p))]
            _report_other_endings(storage, unknown, sorted(others))
            if not (paths := [path for path in paths if has_ending(_name(path)) or path in others]):
                raise DatasetError(f"no file matches {', '.join(ENDINGS)} in {display(place)}")
        return visible(paths) or paths

    places = list(map(absolute, given))
    return [path for paths in storage.each(files, places, places) for path in paths]


def _report_other_endings(storage: Storage, paths: Sequence[str], taken: Sequence[str]) -> None:
    """Reading them would change data sets that saved states name."""
    endings = list(map(_pattern, paths))
    examples = list(dict(zip(endings, paths, strict=True)).items())[:_MOST_ENDINGS]
    if found := {end: path for end, path in examples if storage.exists(path) and _is_parquet(storage, path)}:
        patterns = list(dict.fromkeys([*ENDINGS, *map(_pattern, taken), *found]))
        warnings.warn(
            f"{sum(end in found for end in endings):,} Parquet files, such as {display(next(iter(found.values())))}, "
            f"are left out because of their endings. To read them too, give file_filter={patterns}",
            DataWarning,
            stacklevel=1,
        )


def _pattern(path: str) -> str:
    return f"*{os.path.splitext(_name(path))[1]}"


def _name(path: str) -> str:
    return display(path).rpartition("/")[2]


def _is_parquet(storage: Storage, path: str) -> bool:
    with storage.open(path, 4) as file:
        return file.read(4) == b"PAR1"


def is_bookkeeping(path: str) -> bool:
    """Whether it is a file that a failed Spark job left behind."""
    return "/_temporary/" in path


def partitions(paths: Sequence[str], given: Sequence[str]) -> dict[str, bool]:
    """The columns in the folders' names, and whether each is of integers. Some files may lack some of them.

    A folder that is part of a `given` path counts only if nothing but such folders lie between it and the files.
    """
    found, folders = [_values(path) for path in paths], _folders(paths[0])
    nearest = list(takewhile(lambda folder: "=" in folder[1:], reversed(folders)))
    above = {folder for place in given for folder in display(absolute(place)).split("/")}
    names = _values("/".join([*(folder for folder in folders if folder in nearest or folder not in above), ""]))
    names = {name: text for name, text in names.items() if all(name in values for values in found)}
    names |= _values("/".join([*dict.fromkeys(f for path in paths for f in _folders(path) if f not in above), ""]))
    return {name: all(_is_integer(values.get(name, _NULL)) for values in found) for name in names}


def uneven(paths: Sequence[str], names: Iterable[str]) -> list[str]:
    """Those of these columns that some files' folders do not name."""
    found = [_values(path) for path in paths]
    return [name for name in names if not all(name in values for values in found)]


def own_columns(path: str, kinds: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Those of these columns that the file's folders name, as text or integers."""
    texts = _values(path)
    return columns(path, {n: arrow().types.is_integer(kind) for n, kind in kinds.items() if n in texts}, rows)


def columns(path: str, wanted: Mapping[str, bool], rows: int) -> dict[str, Any]:
    pa, texts = arrow(), _values(path)
    values = {name: pa.scalar(None if texts.get(name, _NULL) == _NULL else texts[name], pa.string()) for name in wanted}
    return {name: pa.repeat(value.cast(pa.int64()) if wanted[name] else value, rows) for name, value in values.items()}


def _folders(path: str) -> list[str]:
    return display(path).split("/")[:-1]


def _values(path: str) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in _folders(path) if "=" in folder[1:])
    return {unquote(name): unquote(value) for name, _, value in pairs}


def _is_integer(text: str) -> bool:
    digits = text.removeprefix("-")
    return text == _NULL or (digits.isascii() and digits.isdigit() and len(digits) < 19)
