"""A table in blocks of rows."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pipeflow.custom import Context, Ragged
from pipeflow.types import Array
from pipeflow_operators.readers.rows.blocks import Blocks, Decoded
from pipeflow_operators.readers.rows.source import Rows, RowsSource, block_lookahead, is_damage, locate
from pipeflow_operators.storage import Index, file_indexes


class Table(Rows):
    """`survey(path)` gives a file's index, whose "blocks" has a row of numbers for each block, first its count of rows.

    `decode(path, index, *numbers)` is given such a row. A file that cannot be surveyed stands for one bad sample.
    """

    def __init__(
        self, source: RowsSource, kind: object, survey: Callable[[str], Index], decode: Callable[..., Decoded]
    ) -> None:
        def build(path: str) -> Index:
            try:
                return survey(path)
            except Exception as error:
                if not is_damage(error, path):
                    raise
                return {"blocks": np.ones((1, 1), np.int64), "problem": np.array(str(error) or repr(error))}

        indexes = file_indexes(source.storage, kind, source.found.paths, build)
        counts = [index["blocks"][:, 0] for index in indexes]
        super().__init__(source.found, np.array([rows.sum() for rows in counts]))
        self._specs, self.indexes, self._decode_file = source.specs, indexes, decode
        self._first_blocks = np.cumsum([0, *map(len, counts)])
        self._first_rows = np.concatenate([[0], *counts]).cumsum()
        self._blocks = Blocks(self._decode, source.found.budget, source.scattered)
        self.lookahead = block_lookahead(source, len(self), self._first_blocks[-1])

    def anticipate(self, indices: Array) -> None:
        self._blocks.anticipate(locate(self._first_rows, indices)[0])

    def close(self) -> None:
        super().close()
        self._blocks.close()

    def fetch(self, ctx: Context, indices: Array) -> tuple[Ragged, ...]:
        if len(self._blocks) == self._first_blocks[-1]:  # they all fit, so none will be decoded again
            self.lookahead = 0
        return tuple(self._blocks.gather(ctx, *locate(self._first_rows, indices), self._specs))

    def _decode(self, number: int) -> Decoded:
        file, block = map(int, locate(self._first_blocks, np.array(number)))
        if "problem" in (index := self.indexes[file]):
            raise ValueError(str(index["problem"]))
        count, *others = index["blocks"][block].tolist()
        columns, problems = self._decode_file(self.files.path(file), index, count, *others)
        if any(len(column) != count for column in columns):
            raise ValueError(f"{count:,} rows were expected in its block; the file is damaged or has changed")
        return columns, problems


def per_column(argument: str, value: Any, names: Collection[str]) -> list[Any]:
    """An argument that is one value for all columns, or a dict with values for some."""
    if not isinstance(value, Mapping):
        return [value] * len(names)
    if unknown := [name for name in value if name not in names]:
        raise ValueError(f"{argument} names {unknown[0]!r}, which is not among the outputs {list(names)}")
    return [value.get(name) for name in names]
