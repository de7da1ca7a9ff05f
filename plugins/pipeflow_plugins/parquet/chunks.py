"""Chunks: several batches of rows, held by column. Worker processes import this, so it does without torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pipeflow.custom import Cancelled, Ragged
from pipeflow.types import Array

Chunk: TypeAlias = dict[str, Array]  # a column whose cells differ in shape is an array of objects
Row: TypeAlias = dict[str, Any]

_PROMOTIONS = {np.dtype(bool): np.uint8, np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}


def uneven(cells: Sequence[Array]) -> Array:
    return np.fromiter(cells, object, len(cells))


def stacked(cells: Sequence[Array]) -> Array:
    return np.array(list(cells)) if len({cell.shape for cell in cells}) == 1 else uneven(cells)


def joined(parts: Sequence[Array]) -> Array:
    if len({(part.shape[1:], part.dtype == object) for part in parts}) == 1:
        return np.concatenate(parts)
    return uneven([cell for part in parts for cell in part])


def column_of(batch: Ragged, codec: str) -> Array:
    is_image = codec.endswith("image") and batch.shapes.shape[1] == 3

    def shaped(cells: Array) -> Array:  # Petastorm's grey images have no channel axis
        return cells[..., 0] if is_image and cells.shape[-1] == 1 else cells

    return shaped(batch.as_dense()) if batch.is_uniform else uneven([shaped(batch[n]) for n in range(len(batch))])


def promoted(column: Array) -> Array:
    """In the types that Petastorm gives to torch."""
    if column.dtype == object:
        return uneven([promoted(cell) for cell in column])
    return column.astype(_PROMOTIONS.get(column.dtype, column.dtype), copy=False)


class RowError(Exception):
    """The number of the row in its chunk, and what the function raised for it."""


@dataclass(frozen=True)
class Transform:
    """A user's function of one row, applied to a chunk."""

    function: Callable[[Row], Row]
    strings: Mapping[str, str]  # whether each column of strings is of "text" or "bytes"
    removed: Collection[str]
    portable: Callable[[Exception], Exception] | None = None  # fits an error for its way out of a process

    def __call__(self, chunk: Chunk, cancelled: Array | None = None) -> Chunk:
        rows: list[Row] = []
        for cells in zip(*chunk.values(), strict=True):
            if cancelled is not None and cancelled[0]:
                raise Cancelled
            try:
                row = dict(zip(chunk, cells, strict=True))
                for name, kind in self.strings.items():
                    row[name] = _string(row[name], kind)
                if not isinstance(row := self.function(row), dict):
                    raise TypeError(f"it must return the row as a dict, not {type(row).__name__}")
                if rows and row.keys() != rows[0].keys():
                    raise ValueError(f"it returned the columns {list(row)}, but {list(rows[0])} for an earlier row")
                rows.append(row)
            except Exception as error:
                raise RowError(len(rows), self.portable(error) if self.portable else error) from None
        return {name: _column(name, [row[name] for row in rows]) for name in rows[0] if name not in self.removed}


def _string(cell: Array, kind: str) -> Any:
    if cell.ndim == 1:
        return cell.tobytes().decode() if kind == "text" else cell.tobytes()
    return np.array([_string(np.trim_zeros(item, "b") if item.ndim == 1 else item, kind) for item in cell])


def _column(name: str, values: list[Any]) -> Array:
    try:
        column = np.array(values)
    except ValueError:
        return uneven([_column(name, [value])[0, ...] for value in values])
    if column.dtype.kind not in "biufc":
        row = next((n for n, value in enumerate(values) if np.asarray(value).dtype.kind not in "biufc"), 0)
        raise RowError(row, TypeError(f"the column {name!r} is {values[row]!r:.60}, which a tensor cannot hold"))
    if column.dtype == np.float64:  # as in torch, Python's own floats are single precision
        first = values[0]
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if type(first) in (float, int):
            return column.astype(np.float32)
    return column
