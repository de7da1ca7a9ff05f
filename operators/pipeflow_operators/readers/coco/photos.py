"""Comparing the sizes in an annotation file with those of the photos."""

import threading
import warnings
from collections.abc import Callable

import numpy as np

from pipeflow.custom import Context, Ragged
from pipeflow.custom.kernels import Task
from pipeflow.errors import DataWarning
from pipeflow.types import Array
from pipeflow_operators.codecs import pillow
from pipeflow_operators.codecs.jpeg.header import FILE, OTHER, read_header

_MOST_NAMED = 5


class SizeCheck:
    """Warns of photos that are not of the size on which their boxes and masks were drawn. Each is looked at once."""

    def __init__(self, listed: Array, name: Callable[[int], str], *, may_be_scaled: bool) -> None:
        self._listed, self._name, self._may_be_scaled = listed, name, may_be_scaled
        self._unchecked = listed[:, 0] > 0
        self._found, self._lock = 0, threading.Lock()
        read_header.load()

    def __call__(self, ctx: Context, indices: Array, files: Ragged, *, upright: bool) -> None:
        """`upright` says whether the photos are turned by their EXIF when they are decoded."""
        if not (fresh := self._unchecked[indices] & (files.sizes > 0)).any():
            return
        self._unchecked[indices[fresh]] = False
        stored, turned = _sizes(ctx, files, fresh)
        decoded, listed = np.where((turned & upright)[:, None], stored[:, ::-1], stored), self._listed[indices]
        wrong = fresh & stored.all(axis=1) & (decoded != listed).any(axis=1)
        if self._may_be_scaled:  # by one factor, to within a pixel of rounding
            skew = abs(decoded[:, 0] * listed[:, 1] - decoded[:, 1] * listed[:, 0])
            wrong &= skew >= np.maximum(listed, decoded).max(axis=1)
        for row in np.flatnonzero(wrong).tolist():
            swapped = bool((decoded[row] == listed[row, ::-1]).all())
            remedy = _remedy(swapped, bool(turned[row]), upright)
            self._report(int(indices[row]), decoded[row], remedy)

    def _report(self, index: int, decoded: Array, remedy: str) -> None:
        with self._lock:
            self._found = found = self._found + 1
        sizes = "decodes to {}x{} pixels, but is annotated as {}x{}".format(*decoded[::-1], *self._listed[index, ::-1])
        if found <= _MOST_NAMED:
            warnings.warn(
                f"{self._name(index)} {sizes}, so its boxes and masks may miss it. {remedy}", DataWarning, stacklevel=1
            )
        elif found == 10 ** (len(str(found)) - 1):
            latest = f"the latest, {self._name(index)}, {sizes}"
            warnings.warn(
                f"{found:,} photos so far differ in size from their annotations; {latest}", DataWarning, stacklevel=1
            )


def _sizes(ctx: Context, files: Ragged, wanted: Array) -> tuple[Array, Array]:
    """Heights and widths as stored, or zeros, and whether EXIF swaps them."""
    table = np.zeros(len(wanted), FILE)
    table["data"], table["size"] = files.addresses, files.sizes * wanted
    ctx.run(Task(read_header, table), light=True)
    headers = table["header"]
    for row in np.flatnonzero(wanted & (headers["coding"] == OTHER)).tolist():
        try:
            headers[row] = (*pillow.inspect(files[row], None), OTHER, 1, 1)
        except Exception:  # the decoder will say what is wrong with it
            headers[row] = 0
    return np.stack([headers["height"], headers["width"]], axis=1).astype(np.int64), headers["orientation"] >= 5


def _remedy(swapped: bool, turned: bool, upright: bool) -> str:
    if swapped and turned and upright:
        return (
            "Its EXIF turns it. If it was labelled as stored, decode with adjust_orientation=False; if upright, swap "
            "its width and height in the annotations"
        )
    if swapped and turned:
        return "It was labelled as its EXIF turns it, so decode with adjust_orientation=True"
    if swapped:
        return "Swap its width and height in the annotations, or turn the photo back"
    return (
        "Correct its size in the annotations. If the photos were scaled after labelling, ratio=True fits boxes to them"
    )
