"""One file per sample."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np

from pipeflow.families.source import READER_HINTS
from pipeflow.graph.node import DataNode, Spec
from pipeflow.graph.registry import operator
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged
from pipeflow.types import Array
from pipeflow_operators.readers import listing
from pipeflow_operators.storage import (
    STORED_READER,
    FileSet,
    PathLike,
    Paths,
    Storage,
    StoredDataset,
    StoredReaderOptions,
    StoredSource,
    absolute,
    emit_stored,
    join,
    parent,
    path_list,
)

DEFAULT_FILTERS = (
    *("*.jpg", "*.jpeg", "*.png", "*.bmp", "*.tif", "*.tiff", "*.pnm", "*.ppm", "*.pgm", "*.pbm", "*.jp2", "*.webp"),
    *("*.gif", "*.flac", "*.ogg", "*.wav"),
)


class Files(StoredDataset):
    def __init__(self, storage: Storage, root: str, names: Sequence[str], labels: Sequence[int] | Array) -> None:
        root = absolute(root)
        super().__init__(FileSet(storage, [join(root, name.removeprefix("file://")) for name in names]))
        self._labels = np.array(labels, np.int32)

    def __len__(self) -> int:
        return len(self._labels)

    def name(self, index: int) -> str:
        return self.files.name(index)

    @property
    def labels(self) -> Array:
        return self._labels

    def identity(self) -> bytes:
        return self.files.identity() + self._labels.tobytes()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, Ragged]:
        return self.files.read(ctx, indices), Ragged.dense(self._labels[indices][:, None])


@dataclass(frozen=True, eq=False)
class FileReader(StoredSource):
    root: str | None
    file_list: str | None
    files: tuple[str, ...] | None = field(repr=False)
    labels: Array | None = field(repr=False)
    file_filters: tuple[str, ...]
    dir_filters: tuple[str, ...]
    case_sensitive: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, Spec]:
        return Spec(np.dtype(np.uint8), 1), Spec(np.dtype(np.int32), 1)

    def open(self) -> Files:
        root = self.root or ""
        if self.files is not None:
            return Files(self.storage, root, self.files, range(len(self.files)) if self.labels is None else self.labels)
        if self.file_list is not None:
            root = parent(self.file_list) if self.root is None else root
            return Files(self.storage, root, *listing.read_list(self.file_list, root, self.storage))
        found = listing.scan_folders(root, self.file_filters, self.dir_filters, self.case_sensitive, self.storage)
        return Files(self.storage, root, *found)


@operator(name="readers.file", hints=READER_HINTS, forwards=STORED_READER)
def file(
    *,
    file_root: PathLike | None = None,
    file_list: PathLike | None = None,
    files: Paths | None = None,
    labels: int | Sequence[int] | Array | None = None,
    file_filters: str | Sequence[str] = DEFAULT_FILTERS,
    dir_filters: str | Sequence[str] | None = None,
    case_sensitive_filter: bool = False,
    **options: Unpack[StoredReaderOptions],
) -> tuple[DataNode, DataNode]:
    """Read files, and give each one's bytes and its int32 label of shape (1,).

    >>> fn.readers.file(file_root=root, random_shuffle=True)

    Args:
        file_root: A folder with one sub-folder per class, each searched at any depth; labels follow their sorted
            order. Hidden files and folders are left out. With `file_list` or `files`, the folder that their names
            are relative to.
        file_list: A text file with a file name and an integer label on each line, separated by white space, a
            comma or a semicolon. Names are relative to its folder.
        files: Paths to read.
        labels: One for each of `files`. By default, their positions.
        file_filters: Glob patterns for the files in class folders.
        dir_filters: Glob patterns for the class folders.
        case_sensitive_filter: Whether the patterns mind case.
    """
    if file_list is not None and files is not None:
        raise ValueError("give file_list or files, not both")
    if file_root is None and file_list is None and files is None:
        raise ValueError("give file_root, file_list or files")
    if labels is not None and files is None:
        raise ValueError("labels go with files")
    names = None if files is None else path_list("files", files)
    reader = FileReader(
        root=None if file_root is None else os.path.expanduser(file_root),
        file_list=None if file_list is None else os.path.expanduser(file_list),
        files=names,
        labels=None if labels is None or names is None else _labels(labels, len(names)),
        file_filters=path_list("file_filters", file_filters),
        dir_filters=path_list("dir_filters", dir_filters or "*"),
        case_sensitive=case_sensitive_filter,
    )
    contents, label = emit_stored(reader, **options)
    return contents, label


def _labels(labels: int | Sequence[int] | Array, count: int) -> Array:
    array = np.atleast_1d(np.array(labels))
    if array.shape != (count,):
        raise ValueError(f"there are {count} files, but labels has the shape {array.shape}")
    if array.dtype.kind not in "iub" or (array != array.astype(np.int32)).any():
        raise ValueError("labels must be integers that fit in 32 bits")
    return array
