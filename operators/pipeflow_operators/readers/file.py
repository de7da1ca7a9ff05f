"""One file per sample."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from pipeflow.custom import Context, DataNode, Ragged, Spec, operator
from pipeflow.errors import DataWarning
from pipeflow.types import Array
from pipeflow_operators.readers import encodings, listing
from pipeflow_operators.readers.file_list import each_name, read_list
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
    emit_stored,
    join,
    parent,
    path_list,
)

Companion: TypeAlias = str | Callable[[str], PathLike]

DEFAULT_FILTERS = (
    *("*.jpg", "*.jpeg", "*.png", "*.bmp", "*.tif", "*.tiff", "*.pnm", "*.ppm", "*.pgm", "*.pbm", "*.jp2", "*.webp"),
    *("*.gif", "*.flac", "*.ogg", "*.wav"),
)
# Saved states name a data set by its list, so a folder that matches the defaults must go on giving the same files.
FURTHER_FILTERS = (
    *("*.jfif", "*.jpe", "*.jif", "*.pjpeg", "*.mpo", "*.avif", "*.heic", "*.heif", "*.hif", "*.apng", "*.j2k"),
    *("*.jpx", "*.jpf", "*.btf", "*.tga", "*.dib", "*.qoi", "*.mp3", "*.m4a", "*.aac", "*.opus", "*.aif", "*.aiff"),
)
_SOUNDS = ("*.flac", "*.ogg", "*.wav", "*.mp3", "*.m4a", "*.aac", "*.opus", "*.aif", "*.aiff")
IMAGE_FILTERS = tuple(pattern for pattern in DEFAULT_FILTERS + FURTHER_FILTERS if pattern not in _SOUNDS)

_FILES_TO_TRY = 100


class Files(StoredDataset):
    """`files` has a stretch of names for each output, one after another. Those of the last `optional` may be absent."""

    def __init__(self, files: FileSet, labels: Sequence[int] | Array, optional: int = 0) -> None:
        super().__init__(files)
        self._labels = np.asarray(labels, np.int32)
        self._columns = range(0, len(self.files), len(self))
        self._optional = self._columns[len(self._columns) - optional :]

    @classmethod
    def of(
        cls, storage: Storage, root: str, columns: Sequence[Sequence[str]], labels: Sequence[int] | Array, optional: int
    ) -> Self:
        root = absolute(root)
        paths = [join(root, n.removeprefix("file://") if "://" in n else n) for names in columns for n in names]
        files = cls(FileSet(storage, paths), labels, optional)
        for first in files._optional:  # a mistake in the pattern would otherwise pass in silence
            spread = range(first, first + len(files), -(-len(files) // _FILES_TO_TRY))
            if not any(storage.exists(files.files.path(file)) for file in spread):
                warnings.warn(
                    f"none of {len(spread)} optional files that were tried exists, so they are all empty. "
                    f"The first would be {files.files.name(first)}; is that the right place?",
                    DataWarning,
                    stacklevel=1,
                )
        return files

    def __len__(self) -> int:
        return len(self._labels)

    def name(self, index: int) -> str:
        return " + ".join(self.files.name(first + index) for first in self._columns)

    @property
    def labels(self) -> Array | None:
        return self._labels

    def identity(self) -> bytes:
        return self.files.identity() + self._labels.tobytes()

    @cached_property
    def fingerprint(self) -> str:
        """That of `identity`, without a second copy of what may be millions of names."""
        digest = hashlib.blake2b(digest_size=12)
        for piece in self.files.identity_in_pieces():
            digest.update(piece)
        digest.update(self._labels.tobytes())
        return digest.hexdigest()

    def ranges(self, indices: Array) -> tuple[Array, ...]:
        return (np.add.outer(indices, self._columns).ravel(),)

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        contents = [self.files.read(ctx, first + indices, optional=first in self._optional) for first in self._columns]
        return *contents, Ragged.dense(self._labels[indices][:, None])


@dataclass(frozen=True, eq=False)
class FileReader(StoredSource):
    root: str | None = field(repr=False)
    file_list: str | None = field(repr=False)
    files: tuple[tuple[str, ...], ...] | None = field(repr=False)  # for each output
    labels: Array | None = field(repr=False)
    file_filters: tuple[str, ...] | None  # None if the user chose none
    dir_filters: tuple[str, ...]
    case_sensitive: bool
    companions: tuple[Companion, ...]
    optional: int  # how many of them, at the end
    encoding: str | None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        count = (len(self.files) if self.files else 1) + len(self.companions)
        return *[Spec(np.dtype(np.uint8), 1)] * count, Spec(np.dtype(np.int32), 1)

    def open(self) -> Files:
        root, storage = self.root or "", self.storage
        if self.files is not None:
            given = range(len(self.files[0])) if self.labels is None else self.labels
            return Files.of(storage, root, [*self.files, *self._companions(self.files[0])], given, self.optional)
        if self.file_list is not None:
            root = parent(self.file_list) if self.root is None else root
            packed, listed = read_list(self.file_list, root, storage, self.encoding)
            if not self.companions:
                return Files(FileSet(storage, packed, absolute(root)), listed)
            names = list(each_name(packed))
            return Files.of(storage, root, [names, *self._companions(names)], listed, self.optional)
        filters, otherwise = (self.file_filters, ()) if self.file_filters else (DEFAULT_FILTERS, FURTHER_FILTERS)
        names, labels, classes = listing.scan_folders(
            root, filters, self.dir_filters, self.case_sensitive, storage, otherwise, flat=True
        )
        files = Files.of(storage, root, [names, *self._companions(names)], labels, self.optional)
        files.class_names = classes
        return files

    def _companions(self, names: Sequence[str]) -> list[tuple[str, ...]]:
        return [path_list("companions", [_companion(rule, name) for name in names]) for rule in self.companions]


def _companion(rule: Companion, path: str) -> PathLike:
    if callable(rule):
        return rule(path)
    folder, name = os.path.split(path)
    return rule.format(folder=folder or ".", name=name, stem=os.path.splitext(name)[0]).removeprefix("./")


@operator(name="readers.file", forwards=STORED_READER)
def file(
    *,
    file_root: PathLike | None = None,
    file_list: PathLike | None = None,
    files: Paths | Iterable[Sequence[PathLike]] | None = None,
    labels: int | Sequence[int] | Array | None = None,
    file_filters: str | Sequence[str] = DEFAULT_FILTERS,
    dir_filters: str | Sequence[str] | None = None,
    case_sensitive_filter: bool = False,
    companions: Companion | Sequence[Companion] = (),
    optional_companions: Companion | Sequence[Companion] = (),
    encoding: str | None = None,
    **options: Any,
) -> tuple[DataNode, ...]:
    """Read files, and give each one's bytes and its int32 label of shape (1,).

    A sample may be several files, such as an image and its mask. Each is an output, and the label comes last.

    >>> fn.readers.file(file_root=root, random_shuffle=True)

    Args:
        file_root: A folder with one sub-folder per class, each searched at any depth; labels follow their sorted
            order. Hidden files and folders are left out. In a flat folder every label is 0. With `file_list` or
            `files`, the folder that their names are relative to.
        file_list: A text file with a file name and an integer label on each line, separated by white space, a
            comma or a semicolon, perhaps below a header. Names are relative to its folder.
        files: Paths to read, or a tuple of paths for each sample.
        labels: One for each of `files`. By default, their positions.
        file_filters: Glob patterns for the files in class folders. If the defaults leave files out, a warning gives
            the patterns that would read them. If they match nothing, endings such as .avif, .heic and .mp3 are read.
        dir_filters: Glob patterns for the class folders. "." reads only the files of `file_root` itself.
        case_sensitive_filter: Whether the patterns mind case.
        companions: Further files of each sample, named after its first: a pattern such as "masks/{stem}.png", which
            may also use {folder} and {name}, or a function of that file's name. Both are relative to `file_root`.
        optional_companions: More companions, which come after those. One that does not exist has no bytes.
        encoding: That of `file_list`, such as "cp1251". By default UTF-8, UTF-16, or cp1252 with a warning.
    """
    if file_list is not None and files is not None:
        raise ValueError("give file_list or files, not both")
    if file_root is None and file_list is None and files is None:
        raise ValueError("give file_root, file_list or files")
    if labels is not None and files is None:
        raise ValueError("labels go with files")
    columns = None if files is None else _columns(files)
    reader = FileReader(
        root=None if file_root is None else os.path.expanduser(file_root),
        file_list=None if file_list is None else os.path.expanduser(file_list),
        files=columns,
        labels=None if labels is None or columns is None else listing.checked_labels(labels, len(columns[0])),
        file_filters=None if file_filters is DEFAULT_FILTERS else path_list("file_filters", file_filters),
        dir_filters=path_list("dir_filters", dir_filters or "*"),
        case_sensitive=case_sensitive_filter,
        companions=_rules(companions) + _rules(optional_companions),
        optional=len(_rules(optional_companions)),
        encoding=encodings.checked(encoding),
    )
    return emit_stored(reader, **options)


def _columns(files: Any) -> tuple[tuple[str, ...], ...]:
    samples = [files] if isinstance(files, str | os.PathLike) else list(files)
    widths = {len(sample) if isinstance(sample, tuple | list) else None for sample in samples}
    if len(widths) > 1 or 0 in widths:
        raise ValueError("every sample in files must have the same number of paths, at least one")
    return tuple(path_list("files", names) for names in (zip(*samples, strict=True) if any(widths) else [samples]))


def _rules(companions: Companion | Sequence[Companion]) -> tuple[Companion, ...]:
    given: Sequence[Any] = companions if isinstance(companions, tuple | list) else [companions]
    rules = tuple(rule if callable(rule) else os.fspath(rule) for rule in given)
    for pattern in (rule for rule in rules if not callable(rule)):
        try:
            _companion(pattern, "a/b.c")
        except (LookupError, AttributeError):
            raise ValueError(
                f"a companion's pattern may use {{folder}}, {{name}} and {{stem}}: {display(pattern)!r}"
            ) from None
    return rules
