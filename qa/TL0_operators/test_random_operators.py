"""The distributions of the random operators and of the random crop. Seeds are fixed, so no test is flaky."""

import math
import random
from statistics import NormalDist

import numpy as np
import pytest

from pipeflow import fn, types
from qa.support import reference
from qa.support.conformance import assert_same
from qa.support.imaging import encode, run_files

COUNT = 4000
LIMIT = 1.95 / math.sqrt(COUNT)  # of the Kolmogorov-Smirnov distance, at p = 0.001


def draws(operator, **options):
    return np.array(run_files([b"x"] * COUNT, lambda encoded: operator(**options), batch_size=1000))


def distance(values, cdf):
    return max(abs(cdf(value) - (n + 0.5) / len(values)) for n, value in enumerate(sorted(values.tolist())))


@pytest.mark.parametrize("probability", [0, 0.2, 0.5, 1])
def test_coin_flip(probability):
    values = draws(fn.random.coin_flip, probability=probability)
    assert values.dtype == np.int32 and values.shape == (COUNT,) and set(values.tolist()) <= {0, 1}
    assert abs(values.mean() - probability) <= 3.3 * math.sqrt(probability * (1 - probability) / COUNT)


@pytest.mark.parametrize(
    ("operator", "options", "cdf"),
    [
        (fn.random.uniform, {}, lambda x: (x + 1) / 2),
        (fn.random.uniform, {"range": (2, 7)}, lambda x: (x - 2) / 5),
        (fn.random.normal, {}, NormalDist().cdf),
        (fn.random.normal, {"mean": -3, "stddev": 5}, NormalDist(-3, 5).cdf),
    ],
)
def test_continuous_draws_are_independent_and_rightly_spread(operator, options, cdf):
    values = draws(operator, shape=2, **options)
    assert values.dtype == np.float32 and values.shape == (COUNT, 2)
    assert max(distance(column, cdf) for column in values.T) < LIMIT
    correlations = np.corrcoef([*values[1:].T, *values[:-1].T]) - np.eye(4)
    assert abs(correlations).max() < 4 / math.sqrt(COUNT)


def test_discrete_draws():
    values, counts = np.unique(draws(fn.random.uniform, values=(1, 4, 9), dtype=types.INT16), return_counts=True)
    assert values.tolist() == [1, 4, 9] and abs(counts / COUNT - 1 / 3).max() < 0.025
    counts = np.bincount(draws(fn.random.uniform, range=(0, 2), dtype=types.INT32))
    assert abs(counts / COUNT - [0.25, 0.5, 0.25]).max() < 0.025


def test_a_narrow_float_stays_below_the_end_of_the_range():
    assert set(draws(fn.random.uniform, range=(2048, 2052), dtype=types.FLOAT16).tolist()) == {2048, 2050}


def test_only_operators_with_one_seed_draw_alike():
    def graph(encoded):
        return tuple(fn.random.uniform(seed=seed) for seed in (5, 5, 6, None, None))

    first, same, *others = map(np.array, run_files([b"x"] * 50, graph))
    assert np.array_equal(first, same) and len(np.unique([first, *others])) == 200


def coordinates(height, width):
    """An image whose pixels hold their own position."""
    return np.dstack([*np.mgrid[:height, :width], np.zeros((height, width))]).astype(np.uint8)


def windows(height, width, count, **options):
    image = coordinates(height, width)
    crops = run_files([encode(image, "BMP")] * count, lambda e: fn.decoders.image_random_crop(e, **options))
    found = np.array([(*crop[0, 0, :2].tolist(), *crop.shape[:2]) for crop in crops])
    assert_same(crops, [image[y : y + h, x : x + w] for y, x, h, w in found])
    return found


def inception_window(rng, height, width):
    """Szegedy et al.'s rejection sampling, with the aspect ratio uniform in its logarithm."""
    while True:
        area, ratio = height * width * rng.uniform(0.08, 1), math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if h <= height and w <= width:
            return rng.randint(0, height - h), rng.randint(0, width - w), h, w


def test_random_crop_distribution():
    rng, count = random.Random(0), 2000
    ours, theirs = windows(60, 80, count), np.array([inception_window(rng, 60, 80) for _ in range(20 * count)])

    def features(found):
        y, x, h, w = found.T
        return y, x, h, w, y + h, x + w, h * w, w / h, y - x

    for a, b in zip(features(ours), features(theirs), strict=True):
        grid = np.unique(b)
        first, second = (np.searchsorted(np.sort(v), grid, "right") / len(v) for v in (a, b))
        assert abs(first - second).max() < 2 / math.sqrt(count)


def test_random_crop_keeps_to_its_ranges():
    _, _, h, w = windows(100, 120, 200, random_area=(0.2, 0.3), random_aspect_ratio=(1.5, 2)).T
    assert ((h + 0.5) * (w + 0.5) >= 2400).all() and ((h - 0.5) * (w - 0.5) <= 3600).all()
    assert ((w + 0.5) / (h - 0.5) >= 1.5).all() and ((w - 0.5) / (h + 0.5) <= 2).all()


@pytest.mark.parametrize(
    ("size", "window"), [((3, 200), [0, 98, 3, 4]), ((200, 3), [98, 0, 4, 3]), ((1, 1), [0, 0, 1, 1])]
)
def test_random_crop_falls_back_to_the_centre(size, window):
    assert windows(*size, 10).tolist() == [window] * 10


def test_random_resized_crop_scales_the_window_that_its_seed_gives():
    image = coordinates(50, 70) * 3

    def graph(encoded):
        resized = fn.random_resized_crop(fn.decoders.image(encoded), size=(19, 23), seed=2, dtype=types.FLOAT)
        return resized, fn.decoders.image_random_crop(encoded, seed=2)

    for resized, crop in zip(*run_files([encode(image, "BMP")] * 20, graph), strict=True):
        start = crop[0, 0, :2].astype(int) // 3
        exact = reference.resize(image, (19, 23), start=start.tolist(), end=(start + crop.shape[:2]).tolist())
        np.testing.assert_allclose(resized, exact, atol=1e-3)
