"""Where readers get their bytes from. Any path may be local or an fsspec URL.

A reader is a `StoredSource`, added by `emit_stored`, which gives it a `Storage` made from the user's keywords:

    @operator(name="readers.x", forwards=STORED_READER)
    def x(*, path: Paths, **options: Any) -> DataNode:
        return emit_stored(XReader(path_list("path", path)), **options)[0]

Its `open()` lists files with `self.storage.expand`, learns where the samples are with `file_indexes` or `cached_index`,
and gives a `StoredDataset`, which reads batches through a `FileSet`.
Show a path to the user only through `display`, which hides credentials.
"""

from pipeflow_operators.storage.files import FileSet
from pipeflow_operators.storage.index import Index, cached_index, file_indexes
from pipeflow_operators.storage.paths import PathLike, Paths, absolute, display, is_url, join, parent, path_list
from pipeflow_operators.storage.source import (
    STORED_READER,
    StoredDataset,
    StoredSource,
    emit_stored,
)
from pipeflow_operators.storage.storage import Stamp, Storage

__all__ = [
    "STORED_READER",
    "FileSet",
    "Index",
    "PathLike",
    "Paths",
    "Stamp",
    "Storage",
    "StoredDataset",
    "StoredSource",
    "absolute",
    "cached_index",
    "display",
    "emit_stored",
    "file_indexes",
    "is_url",
    "join",
    "parent",
    "path_list",
]
