"""Data sets in folders named `column=value`, as Spark, Hive and pyarrow write them."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, takewhile
from typing import Any
from urllib.parse import unquote

from pipeflow.errors import DatasetError
from pipeflow_operators.readers.tables.cells import arrow
from pipeflow_operators.storage import Storage, absolute, display
from pipeflow_operators.storage.paths import matcher

ENDINGS = ("*.parquet", "*.parq", "*.pq")

# Hive and Athena give no ending, and others add the codec's. Such files are known by their first bytes.
_OTHER_NAMES = re.compile(
    r"[^._][^.]*|.*\.(?:pqt|c000|snappy)|.*\.parq(?:uet)?\.(?:gz|gzip|zstd?|br|lz4)", re.IGNORECASE
)
_NULL = "__HIVE_DEFAULT_PARTITION__"


def data_files(storage: Storage, given: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """As `Storage.expand`. Like Spark and pyarrow, it passes over the names that it finds to start with "_"."""
    is_default, has_ending = tuple(patterns) == ENDINGS, matcher(ENDINGS)

    def files(place: str) -> list[str]:
        is_folder = is_default and not re.search(r"[*?\[{]", display(place)) and storage.is_folder(place)
        paths, named = storage.expand([place], ["*"] if is_folder else patterns), set(place.split("/"))
        if is_folder:
            doubtful = [path for path in paths if _OTHER_NAMES.fullmatch(_name(path))]
            others = set(compress(doubtful, storage.each(partial(_is_parquet, storage), doubtful, doubtful)))
            if not (paths := [path for path in paths if has_ending(_name(path)) or path in others]):
                raise DatasetError(f"no file matches {', '.join(ENDINGS)} in {display(place)}")
        return [path for path in paths if all(n in named or n[:1] != "_" for n in path.split("/"))] or paths

    places = list(map(absolute, given))
    return [path for paths in storage.each(files, places, places) for path in paths]


def _name(path: str) -> str:
    return display(path).rpartition("/")[2]


def _is_parquet(storage: Storage, path: str) -> bool:
    with storage.open(path, 4) as file:
        return file.read(4) == b"PAR1"


def is_bookkeeping(path: str) -> bool:
    """Whether it is a file that a failed Spark job left behind."""
    return "/_temporary/" in path


def partitions(paths: Sequence[str], given: Sequence[str]) -> dict[str, bool]:
    """The columns that all files have in their folders' names, and whether each is of integers.

    A folder that is part of a `given` path counts only if nothing but such folders lie between it and the files.
    """
    found, folders = [_values(path) for path in paths], display(paths[0]).split("/")[:-1]
    nearest = list(takewhile(lambda folder: "=" in folder[1:], reversed(folders)))
    above = {folder for place in given for folder in display(absolute(place)).split("/")}
    names = _values("/".join([*(folder for folder in folders if folder in nearest or folder not in above), ""]))
    names = {name: text for name, text in names.items() if all(name in values for values in found)}
    return {name: all(_is_integer(values[name]) for values in found) for name in names}


def columns(path: str, wanted: Mapping[str, bool], rows: int) -> dict[str, Any]:
    pa, texts = arrow(), _values(path)
    values = {name: pa.scalar(None if texts[name] == _NULL else texts[name], pa.string()) for name in wanted}
    return {name: pa.repeat(value.cast(pa.int64()) if wanted[name] else value, rows) for name, value in values.items()}


def _values(path: str) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in display(path).split("/")[:-1] if "=" in folder[1:])
    return {unquote(name): unquote(value) for name, _, value in pairs}


def _is_integer(text: str) -> bool:
    digits = text.removeprefix("-")
    return text == _NULL or (digits.isascii() and digits.isdigit() and len(digits) < 19)
