"""Data sets in folders named `column=value`, as Spark, Hive and pyarrow write them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from pipeflow_operators.readers.tables.cells import arrow
from pipeflow_operators.storage import display

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_bookkeeping(path: str) -> bool:
    """Whether it is a file that a failed Spark job left behind."""
    return "/_temporary/" in path


def partitions(paths: Sequence[str]) -> dict[str, bool]:
    """The columns that all files have in their folders' names, and whether each is of integers."""
    found = [_values(path) for path in paths]
    names = [name for name in found[0] if all(name in values for values in found)]
    return {name: all(_is_integer(values[name]) for values in found) for name in names}


def columns(path: str, wanted: Mapping[str, bool], rows: int) -> dict[str, Any]:
    pa, texts = arrow(), _values(path)
    values = {name: pa.scalar(None if texts[name] == _NULL else texts[name], pa.string()) for name in wanted}
    return {name: pa.repeat(value.cast(pa.int64()) if wanted[name] else value, rows) for name, value in values.items()}


def _values(path: str) -> dict[str, str]:
    folders = list(takewhile(lambda folder: "=" in folder[1:], reversed(display(path).split("/")[:-1])))
    return {unquote(name): unquote(value) for name, _, value in (folder.partition("=") for folder in folders[::-1])}


def _is_integer(text: str) -> bool:
    digits = text.removeprefix("-")
    return text == _NULL or (digits.isascii() and digits.isdigit() and len(digits) < 19)
