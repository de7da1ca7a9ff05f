"""Lists of videos, and of parts of them."""

import os
import re
from typing import NamedTuple

import numpy as np

from pipeflow.errors import DatasetError
from pipeflow.types import Array
from pipeflow_operators.readers import listing
from pipeflow_operators.storage import Storage, display, is_url, join, parent

# Whether the start and the end are rounded up to a frame.
ROUNDINGS = {
    "start_down_end_up": (False, True),
    "start_up_end_down": (True, False),
    "all_up": (True, True),
    "all_down": (False, False),
}

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# One separator serves a whole line, so "1 0,5" is refused and not read as three numbers. Spreadsheets add quotes.
_LINES = [
    re.compile(
        rf'"?(?P<name>[^\t\0]*?[^\s\0"])"?{gap}"?(?P<label>[-+]?\d+)(?:\.0+)?"?'
        rf'(?:{gap}"?(?P<start>{_NUMBER})?"?)?(?:{gap}"?(?P<end>{_NUMBER})?"?)?'
    )
    for gap in (r" *\t *", r"[ \t]+", r" *, *", r" *; *")
]


class Part(NamedTuple):
    """As in a slice, negative limits count from the end. An end of 0 is the video's."""

    path: str
    label: int
    start: float = 0
    end: float = 0

    def frames(self, times: Array, in_frames: bool, rounding: str) -> tuple[int, int]:
        """The first frame, and the one after the last."""
        last = times[-1] + (times[-1] - times[-2] if len(times) > 1 else 1)
        edges = np.arange(len(times) + 1) if in_frames else np.append(times, last)
        limits = (limit + edges[-1] * (limit < 0) for limit in (self.start, self.end or edges[-1]))
        first, end = (
            int(np.searchsorted(edges, limit - 1e-6) if up else np.searchsorted(edges, limit + 1e-6) - 1)
            for limit, up in zip(limits, ROUNDINGS[rounding], strict=True)
        )
        return min(max(first, 0), len(times)), min(max(end, 0), len(times))


def read_parts(storage: Storage, path: str, encoding: str | None) -> list[Part]:
    """The `name label [start [end]]` lines of a text file. Names are relative to it, or to the working directory."""
    folders = [parent(path)] + [os.getcwd()] * (not is_url(path))
    parts: list[Part] = []
    for number, line in listing.list_lines(storage, path, encoding):
        # The shortest name wins.
        readings = sorted(filter(None, (form.fullmatch(line) for form in _LINES)), key=lambda match: match.end("name"))
        name = readings[0]["name"] if readings else ""
        is_at_the_top = not readings and not parts and number <= listing.MOST_HEADINGS
        if is_at_the_top and all(listing.is_heading(line, folder) for folder in folders):
            continue
        path_found, exists = _locate(name, folders)
        if (
            not name
            or (not exists and listing.has_more_cells(name))
            or not listing.is_label(float(readings[0]["label"]))
        ):
            expected = "a file name, an integer label, and perhaps a start and an end, with points for decimals"
            raise listing.bad_line(path, number, line, expected, is_first=not parts)
        _, label, start, end = readings[0].groups()
        part = Part(path_found, int(float(label)), float(start or 0), float(end or 0))
        if part.end and (part.start < 0) == (part.end < 0) and part.start > part.end:
            raise DatasetError(f"{display(path)}, line {number}: the start, {start}, is after the end, {end}")
        parts.append(part)
    if not parts:
        raise DatasetError(f"{display(path)} lists no videos")
    return parts


def _locate(name: str, folders: list[str]) -> tuple[str, bool]:
    """The path, and whether it is known to exist."""
    paths = [join(folder, listing.as_on_disk(name, folder)) for folder in folders]
    return next(((path, True) for path in paths if os.path.lexists(path)), (paths[0], False))
