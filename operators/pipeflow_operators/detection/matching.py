"""Kernels that match anchors with boxes. Anchors are five float32 planes: left, top, right, bottom and area."""

import math
from typing import Any

import numpy as np

from pipeflow.custom import Row, grid_kernel, helper, record
from pipeflow.custom.kernels import array_at, task
from pipeflow.types import Array

_FOUR = record(x=np.float32, y=np.float32, width=np.float32, height=np.float32)
_SAMPLE = {"count": np.int64, "anchor_count": np.int64, "boxes": np.int64, "matches": np.int64}
# On the CPU, `boxes`, `labels`, `matches` and `encoded` are addresses. On the GPU they count elements.
ENCODING = record(
    **_SAMPLE,
    anchors=np.int64,  # the planes, and then what each unmatched anchor is encoded as
    labels=np.int64,
    encoded=np.int64,
    favourites=np.int64,
    height=np.int64,
    width=np.int64,
    criteria=np.float32,
    means=_FOUR,
    stds=_FOUR,
    offset=np.bool_,
)
MATCHING = record(**_SAMPLE, anchors=np.int64, low=np.float32, high=np.float32, rescue=np.bool_)
SCRATCH_PER_ANCHOR = 12

_ZERO, _HALF = np.float32(0), np.float32(0.5)
_FORCED = np.float32(2)  # above any IoU
_TIE = np.float32(1e-6)


@helper
def _box(values: Array, at: int) -> tuple[Any, Any, Any, Any]:
    return values[np.uint64(at)], values[np.uint64(at + 1)], values[np.uint64(at + 2)], values[np.uint64(at + 3)]


@helper
def _anchor(anchors: Array, count: int, n: int) -> tuple[Any, Any, Any, Any]:
    left, top = anchors[np.uint64(n)], anchors[np.uint64(count + n)]
    return left, top, anchors[np.uint64(2 * count + n)], anchors[np.uint64(3 * count + n)]


@helper
def _has_area(box: Any) -> Any:
    return _ZERO < box[2] - box[0] < np.float32(np.inf) and _ZERO < box[3] - box[1] < np.float32(np.inf)


@helper
def _iou(box: Any, anchors: Array, count: int, n: int) -> Any:
    left, top, right, bottom = _anchor(anchors, count, n)
    shared = max(min(right, box[2]) - max(left, box[0]), _ZERO) * max(min(bottom, box[3]) - max(top, box[1]), _ZERO)
    return shared / ((box[2] - box[0]) * (box[3] - box[1]) + anchors[np.uint64(4 * count + n)] - shared)


@helper
def _encode(row: Row, box: Any, anchor: Any, encoded: Array, at: int) -> None:
    x, y, width, height = (box[0] + box[2]) * _HALF, (box[1] + box[3]) * _HALF, box[2] - box[0], box[3] - box[1]
    if row.offset:
        across, down = anchor[2] - anchor[0], anchor[3] - anchor[1]
        x = ((x - (anchor[0] + anchor[2]) * _HALF) / across - row.means.x) / row.stds.x
        y = ((y - (anchor[1] + anchor[3]) * _HALF) / down - row.means.y) / row.stds.y
        width = (math.log(width / across) - row.means.width) / row.stds.width
        height = (math.log(height / down) - row.means.height) / row.stds.height
    encoded[np.uint64(at)], encoded[np.uint64(at + 1)] = x, y
    encoded[np.uint64(at + 2)], encoded[np.uint64(at + 3)] = width, height


# The CPU takes one box at a time past all anchors, in loops that have no branch and so vectorise.


@helper
def _workspace(scratch: int, count: int) -> tuple[Array, Array, Array]:
    """One box's IoU with each anchor, the same memory as integers, and each anchor's best IoU so far."""
    ious, bits = array_at(scratch, count, np.float32), array_at(scratch, count, np.int32)
    return ious, bits, array_at(scratch + 4 * count, count, np.float32)


@helper
def _compare(box: Any, number: int, anchors: Array, ious: Array, best: Array, matches: Array) -> None:
    """Fill `ious`, and match the box with the anchors that overlap no earlier box more."""
    for n in range(len(ious)):
        ious[np.uint64(n)] = _iou(box, anchors, len(ious), n)
    for n in range(len(ious)):
        iou, earlier, match = ious[np.uint64(n)], best[np.uint64(n)], matches[np.uint64(n)]
        matches[np.uint64(n)] = np.int32(number) if iou >= earlier else match
        best[np.uint64(n)] = max(earlier, iou)


@helper
def _last_largest(bits: Array) -> np.int64:
    """Of floats that are not negative, seen as int32: they sort alike, and only integer maxima vectorise."""
    largest, place = np.int32(0), np.int32(0)
    for n in range(len(bits)):
        largest = max(largest, bits[np.uint64(n)])
    for n in range(len(bits)):
        place = max(place, np.int32(n) if bits[np.uint64(n)] == largest else np.int32(0))
    return np.int64(place)


@task(ENCODING)
def encode_sample(row: Row, scratch: int) -> bool:
    count = row.anchor_count
    anchors, boxes = array_at(row.anchors, 9 * count, np.float32), array_at(row.boxes, 4 * row.count, np.float32)
    labels, matches = array_at(row.labels, row.count, np.int32), array_at(row.matches, count, np.int32)
    ious, bits, best = _workspace(scratch, count)
    chosen, encoded = array_at(scratch + 8 * count, count, np.int32), array_at(row.encoded, 4 * count, np.float32)
    for n in range(count):
        best[np.uint64(n)], matches[np.uint64(n)] = -1, 0
    for number in range(row.count):
        box = _box(boxes, 4 * number)
        if _has_area(box):
            _compare(box, number, anchors, ious, best, chosen)
            favourite = _last_largest(bits)
            best[favourite], chosen[favourite] = _FORCED, number
    for n in range(4 * count):
        encoded[np.uint64(n)] = anchors[np.uint64(5 * count + n)]
    criteria = row.criteria
    for n in range(count):
        if best[np.uint64(n)] > criteria:
            matches[n] = labels[chosen[n]]
            _encode(row, _box(boxes, 4 * chosen[n]), _anchor(anchors, count, n), encoded, 4 * n)
    return True


@task(MATCHING)
def match_sample(row: Row, scratch: int) -> bool:
    count, low, high = row.anchor_count, row.low, row.high
    anchors, boxes = array_at(row.anchors, 5 * count, np.float32), array_at(row.boxes, 4 * row.count, np.float32)
    ious, bits, best = _workspace(scratch, count)
    rescued, matches = array_at(scratch + 8 * count, count, np.bool_), array_at(row.matches, count, np.int32)
    for n in range(count):
        best[np.uint64(n)], rescued[np.uint64(n)] = -1, False
    for number in range(row.count - 1, -1, -1):  # backwards, so that the first box wins a tie
        box = _box(boxes, 4 * number)
        if _has_area(box):
            _compare(box, number, anchors, ious, best, matches)
            if row.rescue:
                nearly = max(ious[_last_largest(bits)] - _TIE, _ZERO)
                for n in range(count):
                    rescued[np.uint64(n)] = rescued[np.uint64(n)] | (ious[np.uint64(n)] > nearly)
    for n in range(count):
        iou, match = best[np.uint64(n)], matches[np.uint64(n)]
        unmatched = np.int32(-1) if iou < low else np.int32(-2)
        matches[np.uint64(n)] = match if (iou >= high) | rescued[np.uint64(n)] else unmatched
    return True


# The GPU has a thread for each box, and then one for each anchor.


@grid_kernel(ENCODING, np.float32, np.float32, np.int32, block=(1, 32))
def find_favourite(row: Row, y: int, number: int, anchors: Array, boxes: Array, favourites: Array) -> None:
    box, best, favourite = _box(boxes, row.boxes + 4 * number), _ZERO, 0
    for n in range(row.anchor_count):
        iou = _iou(box, anchors, row.anchor_count, n)
        if iou >= best:
            best, favourite = iou, n
    favourites[np.uint64(row.favourites + number)] = favourite


@grid_kernel(ENCODING, np.float32, np.float32, np.int32, np.int32, np.float32, np.int32, block=(1, 128))
def encode_anchor(
    row: Row,
    y: int,
    n: int,
    anchors: Array,
    boxes: Array,
    favourites: Array,
    labels: Array,
    encoded: Array,
    matches: Array,
) -> None:
    count, best, chosen = row.anchor_count, np.float32(-1), 0
    for number in range(row.count):
        box = _box(boxes, row.boxes + 4 * number)
        iou = _FORCED if favourites[np.uint64(row.favourites + number)] == n else _iou(box, anchors, count, n)
        if iou >= best and _has_area(box):
            best, chosen = iou, number
    at = row.encoded + 4 * n
    if best > row.criteria:
        matches[np.uint64(row.matches + n)] = labels[np.uint64(row.labels + chosen)]
        _encode(row, _box(boxes, row.boxes + 4 * chosen), _anchor(anchors, count, n), encoded, at)
    else:
        matches[np.uint64(row.matches + n)] = 0
        for k in range(4):
            encoded[np.uint64(at + k)] = anchors[np.uint64(5 * count + 4 * n + k)]
