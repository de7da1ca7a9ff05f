"""Files that end in zeros, as a download does that reserved its room and then stopped.

Uncompressed arrays have no checksum and may truly end in zeros, so this is a warning, and the values are read.
"""

import io
import math
import warnings
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from pipeflow.custom import Ragged
from pipeflow.errors import DataWarning
from pipeflow_operators.codecs import npy, packed_rows
from pipeflow_operators.readers.records.zeros import zeros_from

_PAGE = 1 << 12
_SHORTEST_ROW, _MARGIN = 256, 16  # bytes


def tail(file: BinaryIO) -> range:
    """The zero bytes at the end of a file, if there is a page of them."""
    start = zeros_from(file, size := file.seek(0, io.SEEK_END))
    return range(start, size) if size - start >= _PAGE else range(0)


def cut_into(file: BinaryIO, zeros: range, layout: npy.Layout, samples: int) -> bool:
    """Whether the zeros take whole samples of a stored array, or else begin where padding and background do not."""
    if not zeros or not layout.offset < zeros.start <= layout.end - _PAGE:
        return False
    if samples > 1 and layout.end - zeros.start >= (layout.end - layout.offset) // samples:
        return True
    whole = math.prod(layout.shape) * layout.dtype.itemsize
    row = min((stride for stride in layout.strides if stride >= _SHORTEST_ROW), default=whole)
    if -(zeros.start - layout.offset) % row < _MARGIN or layout.end - zeros.start < 2 * row:
        return False
    file.seek(first := max(layout.offset, zeros.start - max(_PAGE, 2 * row)))
    words = np.frombuffer(file.read((zeros.start - first) // 8 * 8), np.int64)
    return bool(np.count_nonzero(words) > 0.99 * len(words))


def stopped_files(files: Ragged) -> list[int]:
    """Which of a batch of whole .npy files seem to have stopped."""
    large = np.flatnonzero(files.sizes > _PAGE)
    ends = (files.addresses + files.sizes)[large]
    blank = ~(packed_rows.fetched(ends - 64, 8).any(axis=1) | packed_rows.fetched(ends - _PAGE, 8).any(axis=1))
    opened = ((n, io.BytesIO(files[n].data)) for n in large[blank].tolist())
    return [n for n, file in opened if cut_into(file, tail(file), npy.layout_of(files[n].data), 1)]


def warn(names: Sequence[str]) -> None:
    warnings.warn(
        f"{len(names):,} file(s), such as {names[0]}, end in a long run of zeros, as a download does that stopped. "
        "The format has no checksum, so the zeros are read as values. Compare the file with its source",
        DataWarning,
        stacklevel=1,
    )
