"""One file per sample."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, Unpack

import numpy as np

from pipeflow.families.source import READER_HINTS, Dataset, ReaderOptions, Source, emit_reader
from pipeflow.graph.node import DataNode, Spec
from pipeflow.graph.registry import operator
from pipeflow.runtime.context import Context
from pipeflow.runtime.ragged import Ragged, address
from pipeflow.types import Array
from pipeflow_operators.readers import io, listing

PathLike: TypeAlias = str | os.PathLike[str]

DEFAULT_FILTERS = (
    *("*.jpg", "*.jpeg", "*.png", "*.bmp", "*.tif", "*.tiff", "*.pnm", "*.ppm", "*.pgm", "*.pbm", "*.jp2", "*.webp"),
    *("*.gif", "*.flac", "*.ogg", "*.wav"),
)


class Files(Dataset):
    """Paths as one block of zero-terminated strings, which compiled code can open and millions fit in."""

    def __init__(self, root: str, names: Sequence[str], labels: Sequence[int] | Array) -> None:
        # Absolute, so that a later change of directory does not matter.
        prefix = os.path.join(os.getcwd(), root, "")
        paths = [name if name.startswith("/") else prefix + name for name in names]
        self._folder = os.fsencode(os.path.commonprefix(paths).rpartition("/")[0] + "/")  # noqa: RUF071
        self._paths = np.frombuffer(os.fsencode("\0".join(paths) + "\0"), np.uint8)
        self._starts = np.concatenate([[0], np.flatnonzero(self._paths == 0) + 1])
        self._labels = np.array(labels, np.int32)
        io.prepare()

    def __len__(self) -> int:
        return len(self._labels)

    def name(self, index: int) -> str:
        return os.fsdecode(self._paths[self._starts[index] : self._starts[index + 1] - 1].tobytes())

    @property
    def labels(self) -> Array:
        return self._labels

    def identity(self) -> bytes:
        return (b"\0" + self._paths.tobytes()).replace(b"\0" + self._folder, b"\0") + self._labels.tobytes()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, Ragged]:
        contents = io.read_files(ctx, address(self._paths) + self._starts[indices], lambda i: self.name(indices[i]))
        return contents, Ragged.dense(self._labels[indices][:, None])


@dataclass(frozen=True, eq=False)
class FileReader(Source):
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
        if self.files is not None:
            return Files(self.root or "", self.files, range(len(self.files)) if self.labels is None else self.labels)
        if self.file_list is not None:
            root = os.path.dirname(self.file_list) if self.root is None else self.root
            return Files(root, *listing.read_list(self.file_list, root))
        assert self.root is not None
        return Files(
            self.root, *listing.scan_folders(self.root, self.file_filters, self.dir_filters, self.case_sensitive)
        )


@operator(name="readers.file", hints=READER_HINTS, forwards=[emit_reader])
def file(
    *,
    file_root: PathLike | None = None,
    file_list: PathLike | None = None,
    files: PathLike | Iterable[PathLike] | None = None,
    labels: int | Sequence[int] | Array | None = None,
    file_filters: str | Sequence[str] = DEFAULT_FILTERS,
    dir_filters: str | Sequence[str] | None = None,
    case_sensitive_filter: bool = False,
    **options: Unpack[ReaderOptions],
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
    names = None if files is None else _strings("files", files)
    reader = FileReader(
        root=None if file_root is None else os.path.expanduser(file_root),
        file_list=None if file_list is None else os.path.expanduser(file_list),
        files=names,
        labels=None if labels is None or names is None else _labels(labels, len(names)),
        file_filters=_strings("file_filters", file_filters),
        dir_filters=_strings("dir_filters", dir_filters or "*"),
        case_sensitive=case_sensitive_filter,
    )
    contents, label = emit_reader(reader, **options)
    return contents, label


def _strings(argument: str, values: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    strings = tuple(map(os.fsdecode, [values] if isinstance(values, str | os.PathLike) else values))
    if not strings or not all(strings) or "\0" in "".join(strings):
        raise ValueError(f"{argument} must be one or more names, none empty or with a NUL character")
    return strings


def _labels(labels: int | Sequence[int] | Array, count: int) -> Array:
    array = np.atleast_1d(np.array(labels))
    if array.shape != (count,):
        raise ValueError(f"there are {count} files, but labels has the shape {array.shape}")
    if array.dtype.kind not in "iub" or (array != array.astype(np.int32)).any():
        raise ValueError("labels must be integers that fit in 32 bits")
    return array
