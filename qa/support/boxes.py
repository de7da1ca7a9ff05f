"""Boxes for tests, and what they should become, by the plainest formulas."""

import itertools
import math

import numpy as np


def random_boxes(count, seed=0, ndim=2):
    """Relative corners, with sides of at least 0.05."""
    rng = np.random.default_rng([seed, count])
    size = rng.uniform(0.05, 0.6, (count, ndim))
    start = rng.uniform(0, 1 - size)
    return np.hstack([start, start + size]).astype(np.float32)


def numbered(boxes):
    return [np.arange(1, len(sample) + 1, dtype=np.int32) for sample in boxes]


def sized(boxes):
    """Corners as a corner and a size."""
    start, end = np.hsplit(boxes, 2)
    return np.hstack([start, end - start])


def volume(boxes):
    start, end = np.split(boxes, 2, axis=-1)
    return (end - start).clip(0).prod(axis=-1)


def intersection(first, second):
    """The volume that each box of `first` shares with each of `second`."""
    (a, b), (c, d) = np.split(first[:, None], 2, axis=-1), np.split(second, 2, axis=-1)
    return volume(np.concatenate([np.maximum(a, c), np.minimum(b, d)], axis=-1))


def iou(first, second):
    shared = intersection(first, second)
    return shared / (volume(first)[:, None] + volume(second) - shared)


def around(mask):
    """The corners, in pixels, of what is set in a mask."""
    y, x = np.nonzero(mask)
    return np.array([x.min(), y.min(), x.max() + 1, y.max() + 1])


def ssd300_anchors():
    """The 8,732 default boxes of SSD300, as relative corners."""
    scales, rows = [21, 45, 99, 153, 207, 261, 315], []
    levels = zip((38, 19, 10, 5, 3, 1), (8, 16, 32, 64, 100, 300), (1, 2, 2, 2, 1, 1), strict=True)
    for level, (cells, step, ratios) in enumerate(levels):
        side, larger = scales[level], math.sqrt(scales[level] * scales[level + 1])
        sizes = [(side, side), (larger, larger)]
        for root in np.sqrt([2, 3][:ratios]):
            sizes += [(side * root, side / root), (side / root, side * root)]
        for size, y, x in itertools.product(sizes, range(cells), range(cells)):
            rows.append([(x + 0.5) * step, (y + 0.5) * step, *size])
    centre, size = np.hsplit((np.array(rows) / 300).clip(0, 1), 2)
    return np.hstack([centre - size / 2, centre + size / 2]).astype(np.float32)
