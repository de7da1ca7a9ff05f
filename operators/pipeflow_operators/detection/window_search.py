"""The search for a random window that overlaps a sample's boxes well enough."""

import numpy as np

from pipeflow.custom import Row, helper, record
from pipeflow.custom.kernels import array_at, draw, task
from pipeflow.types import Array

_AXES = (np.float64, (3,))
# Lengths are fractions of the image, along x, y and z, unless they are said to be pixels.
SEARCH = record(
    stream=np.uint64,
    corners=np.int64,  # the address of float64 [count, 2, ndim]
    keep=np.int64,  # the address of a flag for each box, to fill
    count=np.int64,
    ndim=np.int64,
    thresholds=np.int64,  # the address of `choices` float64; a negative one means no crop
    choices=np.int64,
    attempts=np.int64,  # for each threshold that is drawn
    total_attempts=np.int64,
    scaling=(np.float64, (2,)),
    aspect=(np.float64, (3, 2)),  # the ranges of x / y, x / z and y / z
    pixels=_AXES,  # the image's size, or ones
    fixed=_AXES,  # the window's size in pixels, or zeros to draw it
    prune=np.float64,  # the share of a box that must be inside, or negative to go by its centre
    by_iou=np.bool_,
    every_box=np.bool_,
    found=np.bool_,
    start=_AXES,  # the result
    size=_AXES,
    trial_start=_AXES,
    trial_size=_AXES,
)
_DRAWS = 7  # for each attempt: a threshold, three sides and three positions
_SLACK = 1e-6  # lets a value that rounding has moved pass a bound that it equals


@task(SEARCH)
def search(row: Row, scratch: int) -> bool:
    """Arrives with the whole image as the result, and every box kept."""
    corners = array_at(row.corners, row.count * 2 * row.ndim, np.float64)
    thresholds, keep = array_at(row.thresholds, row.choices, np.float64), array_at(row.keep, row.count, np.bool_)
    threshold, best = 0.0, -1.0
    for attempt in range(row.total_attempts):
        if attempt % row.attempts == 0:
            threshold = thresholds[int(np.float64(draw(row.stream, attempt * _DRAWS)) * row.choices)]
        if threshold < 0:
            row.start[:], row.size[:], row.found = 0, 1, True
            return True
        if not _propose(row, attempt * _DRAWS + 1):
            continue
        score = _score(row, corners, min(best, threshold - _SLACK))
        row.found = score >= threshold - _SLACK and (row.count == 0 or _mark(row, corners, keep, False))
        if row.found or score > best:
            best = score
            for axis in range(row.ndim):
                row.start[axis], row.size[axis] = row.trial_start[axis], row.trial_size[axis]
        if row.found:
            break
    for axis in range(row.ndim):
        row.trial_start[axis], row.trial_size[axis] = row.start[axis], row.size[axis]
    _mark(row, corners, keep, True)
    return True


@helper
def _propose(row: Row, first_draw: int) -> bool:
    """Draw a trial window, unless its sides miss the aspect ratios."""
    size = row.trial_size
    if row.fixed[0] > 0:
        for axis in range(row.ndim):
            room = row.pixels[axis] - row.fixed[axis]
            shift = np.floor(draw(row.stream, first_draw + 3 + axis) * (abs(room) + 1)) + min(room, 0)
            row.trial_start[axis], size[axis] = shift / row.pixels[axis], row.fixed[axis] / row.pixels[axis]
        return True
    longest = 0.0
    for axis in range(row.ndim):
        size[axis] = row.scaling[0] + draw(row.stream, first_draw + axis) * (row.scaling[1] - row.scaling[0])
        longest = max(longest, size[axis])
    pairs = 2 * row.ndim - 3
    # A range of one value would never be hit by chance: there the second side follows from the first.
    for pair in range(pairs):
        first, second = pair // 2, 1 + min(pair, 1)
        if row.aspect[pair, 0] == row.aspect[pair, 1]:
            size[second] = size[first] * row.pixels[first] / row.aspect[pair, 0] / row.pixels[second]
    shrink = longest / max(size[0], size[1], size[row.ndim - 1])
    for axis in range(row.ndim):
        size[axis] *= shrink
        row.trial_start[axis] = draw(row.stream, first_draw + 3 + axis) * (1 - size[axis])
    for pair in range(pairs):
        first, second = pair // 2, 1 + min(pair, 1)
        ratio = size[first] * row.pixels[first] / (size[second] * row.pixels[second])
        if not row.aspect[pair, 0] * (1 - _SLACK) <= ratio <= row.aspect[pair, 1] * (1 + _SLACK):
            return False
    return True


@helper
def _volumes(row: Row, corners: Array, box: int) -> tuple[float, float, float]:
    """Of a box, of the trial window, and of what they share."""
    own = window = shared = 1.0
    for axis in range(row.ndim):
        low, high = corners[2 * box * row.ndim + axis], corners[(2 * box + 1) * row.ndim + axis]
        start, size = row.trial_start[axis], row.trial_size[axis]
        own, window = own * (high - low), window * size
        shared *= max(min(high, start + size) - max(low, start), 0.0)
    return own, window, shared


@helper
def _score(row: Row, corners: Array, hopeless: float) -> float:
    """The trial window's worst overlap with a box, or its best. Once that is below `hopeless`, any such value."""
    score = 1.0 if row.every_box or row.count == 0 else 0.0
    for box in range(row.count):
        own, window, shared = _volumes(row, corners, box)
        overlap = shared / (own + window - shared if row.by_iou else own) if shared > 0 else 0.0
        score = min(score, overlap) if row.every_box else max(score, overlap)
        if row.every_box and score < hopeless:
            break
    return score


@helper
def _mark(row: Row, corners: Array, keep: Array, write: bool) -> bool:
    """Whether the trial window keeps any box."""
    some = False
    for box in range(row.count):
        inside = True
        if row.prune >= 0:
            own, _, shared = _volumes(row, corners, box)
            inside = shared > 0 and shared >= (row.prune - _SLACK) * own
        else:
            for axis in range(row.ndim):
                centre = (corners[2 * box * row.ndim + axis] + corners[(2 * box + 1) * row.ndim + axis]) / 2
                inside &= 0 <= centre - row.trial_start[axis] <= row.trial_size[axis]
        some |= inside
        if write:
            keep[box] = inside
    return some
