"""Finding the files and the columns of a reader whose outputs depend on them, which is done while tracing."""

import errno
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pipeflow.custom import Spec, take_options
from pipeflow.errors import DatasetError, suggestion
from pipeflow.types import Array
from pipeflow_operators.readers import encodings, listing
from pipeflow_operators.readers.rows.blocks import Budget
from pipeflow_operators.storage import (
    STORED_READER,
    FileSet,
    PathLike,
    Paths,
    Storage,
    StoredDataset,
    StoredSource,
    absolute,
    display,
    is_url,
    join,
    parent,
    path_list,
)

_FILES_TO_TRY = 16
_LONGEST_LOOKAHEAD = 1 << 14


T = TypeVar("T")
Expand: TypeAlias = Callable[[Storage, Sequence[str], Sequence[str]], list[str]]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which files to read.

    Args:
        file_root: A folder, which is searched at any depth. With `files` or `file_list`, the folder that their names
            are relative to.
        files: Files, folders or glob patterns.
        file_list: A text file with a name on each line. Names are relative to its folder.
        encoding: That of `file_list`, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a warning.
    """

    file_root: PathLike | None = None
    files: Paths | None = None
    file_list: PathLike | None = None
    encoding: str | None = None

    def paths(self, storage: Storage, patterns: Sequence[str], expand: Expand) -> list[str]:
        root = None if self.file_root is None else absolute(self.file_root)
        if self.files is not None and self.file_list is not None:
            raise ValueError("give file_list or files, not both")
        if self.file_list is not None:
            path = absolute(self.file_list)
            return listing.read_names(path, root or parent(path), storage, encodings.checked(self.encoding))
        if self.files is not None:
            return expand(storage, [join(root or "", name) for name in path_list("files", self.files)], patterns)
        if root is None:
            raise ValueError("give file_root, file_list or files")
        return sorted(expand(storage, [root], patterns), key=lambda path: path.rpartition("/"))


ROWS_READER = (Selection, Budget, *STORED_READER)  # for `@operator(forwards=...)`


@dataclass(frozen=True)
class Found:
    """A reader's files and how to reach them."""

    storage: Storage
    budget: Budget
    paths: list[str] = field(repr=False)

    @classmethod
    def by(cls, options: dict[str, Any], file_filter: str | Sequence[str], expand: Expand = Storage.expand) -> "Found":
        storage, patterns = take_options(Storage, options), path_list("file_filter", file_filter)
        try:
            return cls(
                storage,
                take_options(Budget, options),
                take_options(Selection, options).paths(storage, patterns, expand),
            )
        except OSError as error:
            raise DatasetError(str(error)) from error

    def first(self, look: Callable[[str], T]) -> T:
        """`look(path)` for the first file that allows it, since one bad file must not stop the others."""
        errors = []
        for path in self.paths[:_FILES_TO_TRY]:
            try:
                return look(path)
            except Exception as error:
                if not is_damage(error, path) and not isinstance(error, OSError):
                    raise
                errors.append(DatasetError(f"{display(path)}: {error}"))
        raise errors[0]


def is_damage(error: Exception, path: str) -> bool:
    """Whether an error is in a file's contents, and so lasts until the file changes."""
    if isinstance(error, OSError):  # a damaged offset makes a seek invalid, and parsers give no error number
        return error.errno == errno.EINVAL or (error.errno is None and not is_url(path))
    return not isinstance(error, ImportError | MemoryError)


@dataclass(frozen=True, kw_only=True, eq=False)
class RowsSource(StoredSource):
    found: Found
    specs: tuple[Spec, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.specs


class Rows(StoredDataset):
    """`counts[f]` samples in file f. With `whole_files`, a sample is known by its file's name alone."""

    def __init__(self, found: Found, counts: Array, whole_files: bool = False) -> None:
        super().__init__(FileSet(found.storage, found.paths))
        self._bounds = np.cumsum([0, *counts.tolist()])
        self._whole_files = whole_files
        if not len(self):
            raise DatasetError(
                f"there are no samples in {display(found.paths[0])}" + " or the others" * (len(counts) > 1)
            )

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Each sample's file, and its position in that."""
        return locate(self._bounds, indices)

    def name(self, index: int) -> str:
        (file,), (row,) = self.locate(np.array([index]))
        return self.files.name(file) + ("" if self._whole_files else f"[{row}]")

    def identity(self) -> bytes:
        return self.files.identity() + self._bounds.tobytes()


def locate(bounds: Array, indices: Array) -> tuple[Array, Array]:
    """The part that holds each index, and the position in it, where part n runs from `bounds[n]` to `bounds[n + 1]`."""
    parts = bounds.searchsorted(indices, "right") - 1
    return parts, indices - bounds[parts]


def block_lookahead(source: RowsSource, samples: int, blocks: int) -> int:
    """How far to look to have about one block decoded ahead of need."""
    return (
        0 if source.scattered else int(min(samples // blocks // source.reader_options.num_shards, _LONGEST_LOOKAHEAD))
    )


def select(available: Collection[str], wanted: str | Sequence[str] | None, noun: str) -> list[str]:
    """The names that are wanted, each given as itself or as a regular expression that matches all of it."""
    if wanted is None:
        return list(available)
    chosen = []
    for item in [wanted] if isinstance(wanted, str) else wanted:
        if not isinstance(item, str):
            raise TypeError(f"a {noun} is chosen by a name or a pattern, not by {item!r}")
        if not (matches := [item] if item in available else _matching(available, item)):
            listed = ", ".join(list(available)[:30]) + ", ..." * (len(available) > 30)
            raise ValueError(f"no {noun} matches {item!r}; there are {listed}{suggestion(item, available)}")
        chosen += matches
    if not chosen:
        raise ValueError(f"choose at least one {noun}")
    return list(dict.fromkeys(chosen))


def _matching(available: Collection[str], pattern: str) -> list[str]:
    try:
        return list(filter(re.compile(pattern).fullmatch, available))
    except re.error:
        return []
