"""Readers that take the storage keywords."""

from dataclasses import dataclass, field, replace
from typing import Any

from pipeflow.custom import DataNode, Dataset, Source, emit_reader, take_options
from pipeflow.types import Array
from pipeflow_operators.storage.files import FileSet
from pipeflow_operators.storage.storage import Storage

STORED_READER = (emit_reader, Storage)  # for `@operator(forwards=...)`


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredSource(Source):
    storage: Storage = field(default_factory=Storage, repr=False)


class StoredDataset(Dataset):
    """Samples in a `FileSet`. Remote ones are read ahead of need if `fetch` reads what `ranges` gives."""

    def __init__(self, files: FileSet) -> None:
        self.files = files
        self.lookahead = files.lookahead

    def ranges(self, indices: Array) -> tuple[Array, ...]:
        """The samples' files, and perhaps their starts and sizes. By default sample i is the whole of file i."""
        return (indices,)

    def anticipate(self, indices: Array) -> None:
        self.files.anticipate(*self.ranges(indices))

    def close(self) -> None:
        self.files.close()


def emit_stored(source: StoredSource, /, **options: Any) -> tuple[DataNode, ...]:
    """As `emit_reader`, which gets all keywords but those of `Storage`."""
    storage = take_options(Storage, options)
    return emit_reader(replace(source, storage=storage), **options)
