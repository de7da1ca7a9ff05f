"""Zeros in place of data, as a download leaves them when it makes the whole file first and then stops."""

from typing import BinaryIO

ZEROED = "the file is cut short or damaged here: it holds only zeros, as an unfinished download does"
_FIRST_READ, _LARGEST_READ = 1 << 14, 8 << 20


def zeros_from(file: BinaryIO, end: int) -> int:
    """Where the zeros that reach up to `end` begin."""
    amount = _FIRST_READ
    while end:
        start = file.seek(max(0, end - amount))
        if (piece := file.read(end - start)) != bytes(len(piece)):
            return start + len(piece.rstrip(b"\0"))
        end, amount = start, min(4 * amount, _LARGEST_READ)
    return 0
