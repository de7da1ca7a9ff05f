"""Segmentations. All are turned into compressed run lengths once, and compiled code paints those."""

from typing import Any

import numpy as np

from pipeflow.custom import Row, record
from pipeflow.custom.kernels import array_at, task
from pipeflow.errors import import_extra
from pipeflow.types import Array

CANVAS = record(
    pixels=np.int64, height=np.int64, width=np.int64, count=np.int64, spans=np.int64, labels=np.int64, rle=np.int64
)

_FARTHEST = 1e6  # outlining a polygon takes memory in proportion to its length


def polygons(segmentation: Any) -> list[Array]:
    """The `(n, 2)` vertices of each polygon. Run lengths have none."""
    if not segmentation or isinstance(segmentation, dict):
        return []
    if not isinstance(segmentation, list):
        raise ValueError(f"a segmentation is a list of polygons or a dict of run lengths, not {segmentation!r:.80}")
    outlines = [
        np.array(p, np.float64) for p in (segmentation if isinstance(segmentation[0], list) else [segmentation])
    ]
    if any(outline.size % 2 or not (abs(outline) < _FARTHEST).all() for outline in outlines):
        raise ValueError(f"a polygon must be pairs of x and y, each within {_FARTHEST:,.0f} of zero")
    return [outline.reshape(-1, 2) for outline in outlines if outline.size]


def run_lengths(segmentation: Any, height: int, width: int) -> Array:
    """The characters of a segmentation in COCO's compressed form; none if it is empty."""
    tools = import_extra("pycocotools.mask", "formats")
    if height * width >= 2**32:
        raise ValueError(f"its image, of {height}x{width}, is too large for run lengths")
    if isinstance(segmentation, dict) and segmentation:
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"its mask has the size {segmentation['size']}, but its image {[height, width]}")
        if isinstance(counts := segmentation["counts"], str):
            return np.frombuffer(counts.encode(), np.uint8)
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError(f"its run lengths do not add up to {height}x{width} pixels")
        merged = tools.frPyObjects({"counts": counts, "size": [height, width]}, height, width)
    elif outlines := [outline.ravel().tolist() for outline in polygons(segmentation) if len(outline) > 2]:
        merged = tools.merge(tools.frPyObjects(outlines, height, width))
    else:
        return np.empty(0, np.uint8)
    return np.frombuffer(merged["counts"], np.uint8)


@task(CANVAS)
def paint(canvas: Row, scratch: int) -> bool:
    """Give each pixel the largest label of the objects that cover it. Object n's runs are `rle[spans[2n]:spans[2n+1]]`.

    Runs go down the columns, and are outside and inside the object in turn. Each is written in groups of five bits,
    the lowest first, and from the fourth on as a signed difference from the last run of its kind.
    """
    height, width = canvas.height, canvas.width
    pixels = array_at(canvas.pixels, height * width, np.int32)
    spans, labels = array_at(canvas.spans, 2 * canvas.count, np.int64), array_at(canvas.labels, canvas.count, np.int32)
    pixels[:] = 0
    for n in range(canvas.count):
        text = array_at(canvas.rle + spans[2 * n], spans[2 * n + 1] - spans[2 * n], np.uint8)
        label = labels[n]
        covered = runs = last = before_last = run = shift = 0
        for at in range(len(text)):
            group = text[at] - 48
            if not 0 <= group < 64 or shift > 35:
                return False
            run |= (group & 31) << shift
            shift += 5
            if group & 32:
                continue
            run += (-1 << shift if group & 16 else 0) + (before_last if runs > 2 else 0)
            if not 0 <= run <= height * width - covered:
                return False
            x, y = divmod(covered, height)
            for _ in range(run if runs & 1 else 0):
                pixel = np.uint64(y * width + x)
                pixels[pixel] = max(pixels[pixel], label)
                x, y = (x, y + 1) if y + 1 < height else (x + 1, 0)
            covered, runs, last, before_last = covered + run, runs + 1, run, last
            run = shift = 0
        if len(text) and (shift or covered != height * width):
            return False
    return True
