"""Affine matrices, points and random windows, against SciPy and formulas."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

from pipeflow import GraphError, SampleError, fn, types
from qa.support.conformance import assert_same, picture, run_on

T = fn.transforms
POINTS = [np.random.default_rng(n).uniform(-5, 5, (n, 2)).astype(np.float32) for n in (4, 0, 1)]


@pytest.mark.parametrize(
    ("matrix", "formula"),
    [
        (lambda: T.translation(offset=(3, -2)), lambda x, y: (x + 3, y - 2)),
        (lambda: T.scale(scale=2, center=(1, 4)), lambda x, y: (2 * x - 1, 2 * y - 4)),
        (lambda: T.scale(scale=3, ndim=2), lambda x, y: (3 * x, 3 * y)),
        (lambda: T.rotation(angle=90, center=(1, 0)), lambda x, y: (1 - y, x - 1)),
        (lambda: T.shear(shear=(2, 3)), lambda x, y: (x + 2 * y, y + 3 * x)),
        (lambda: T.shear(angles=(45, 0), center=(0, 1)), lambda x, y: (x + y - 1, y)),
        (lambda: T.crop(from_start=(3, 1), from_end=(1, 2), to_end=4), lambda x, y: (6 - 2 * x, 4 * y - 4)),
        (lambda: T.crop(from_start=(3, 1), from_end=(1, 2), absolute=True), lambda x, y: (x / 2 - 0.5, y - 1)),
        (lambda: T.scale(T.translation(offset=(1, 0)), scale=2), lambda x, y: (2 * x + 2, 2 * y)),
        (lambda: T.scale(T.translation(offset=(1, 0)), scale=2, reverse_order=True), lambda x, y: (2 * x + 1, 2 * y)),
        (
            lambda: T.combine(T.translation(offset=(1, 0)), T.rotation(angle=90), T.scale(scale=(2, 3))),
            lambda x, y: (-2 * y, 3 * x + 3),
        ),
    ],
)
def test_matrices_move_points_by_their_formulas(matrix, formula):
    moved = run_on(lambda points: fn.coord_transform(points, MT=matrix()), POINTS)
    assert_same(moved, [np.stack(formula(*points.T), axis=1) for points in POINTS], 1e-5)


def test_rotation_about_each_samples_own_axis():
    axes, angles = list(np.float32([[1, 2, 3], [0, -4, 0]])), [np.array(a, np.float32) for a in (40, -200)]
    matrices = run_on(lambda axis, angle: T.rotation(angle=angle, axis=axis), axes, angles)
    for matrix, axis, angle in zip(matrices, axes, angles, strict=True):
        expected = Rotation.from_rotvec(axis / np.linalg.norm(axis) * angle, degrees=True).as_matrix()
        np.testing.assert_allclose(matrix, np.pad(expected, [(0, 0), (0, 1)]), atol=1e-6)


def test_each_frame_has_its_own_matrix():
    tracks = [np.arange(12, dtype=np.float32).reshape(3, 2, 2), np.ones((2, 1, 2), np.float32)]
    factors = [np.float32([1, 2, 3]), np.float32([5, 7])]

    def graph(points, factor):
        return fn.coord_transform(points, MT=T.scale(T.translation(offset=(1, 1)), scale=factor))

    expected = [(points + 1) * factor[:, None, None] for points, factor in zip(tracks, factors, strict=True)]
    assert_same(run_on(graph, tracks, factors, layout=["F**", "F"]), expected)


def test_colours_are_vectors_too():
    images, matrix = [picture(5, 7), picture(2, 3)], np.array([[0.25, 0.5, 0.25], [2, 0, -1]])
    mapped = run_on(lambda a: fn.coord_transform(a, M=matrix.ravel(), T=(0.1, 9), dtype=types.UINT8), images)
    assert_same(mapped, [np.round(a @ matrix.T + (0.1, 9)).clip(0, 255).astype(np.uint8) for a in images])


def test_coord_flip():
    flags = [np.array(flag) for flag in (1, 1, 0)]
    flipped = run_on(lambda p, flag: fn.coord_flip(p, layout="zx", flip_x=flag, center_x=2), POINTS, flags)
    assert_same(flipped, [np.float32(POINTS[0] * (1, -1) + (0, 4)), *POINTS[1:]], 1e-6)


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"roi_start": 1, "roi_end": 3}, -1, 1),
        ({"roi_start": 1, "roi_shape": 2, "in_shape": 9}, 0, 1),
        ({"roi_start": 6, "roi_end": 8, "in_shape": 9}, 4, 5),
        ({"roi_start": 2, "roi_end": 9}, 2, 5),
    ],
)
def test_every_window_that_covers_most_of_the_region_is_as_likely(options, low, high):
    drawn = run_on(lambda _: fn.roi_random_crop(crop_shape=4, **options), [np.zeros(1)] * 400)
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == list(range(low, high + 1)) and stats.chisquare(counts).pvalue > 1e-3


def test_the_generator_draws_the_window_of_random_resized_crop():
    images = [picture(30 + n, 50 - n) for n in range(8)]

    def graph(image, shape):
        return *fn.random_crop_generator(shape, seed=4), fn.random_resized_crop(image, size=1, interp_type=0, seed=4)

    shapes = [np.array(image.shape) for image in images]
    for image, start, size, middle in zip(images, *run_on(graph, images, shapes), strict=True):
        assert start.dtype == size.dtype == np.int32 and (middle[0, 0] == image[tuple(start + size // 2)]).all()


@pytest.mark.parametrize(
    ("graph", "error", "message"),
    [
        (lambda a: T.rotation(angle=1, axis=(0, 0, 0)), GraphError, "no finite matrix"),
        (lambda a: T.rotation(angle=1, center=(1, 2, 3)), GraphError, "center takes 2 values"),
        (lambda a: T.shear(angles=(90, 0)), GraphError, "no finite matrix"),
        (lambda a: T.shear(shear=(1, 2, 3)), GraphError, "2 or 6 values"),
        (lambda a: T.crop(from_end=a), SampleError, r"from_end=\[0, 5\]"),
        (lambda a: T.combine(T.rotation(angle=1), T.translation(offset=1)), ValueError, "2 and 1 dimensions"),
        (lambda a: fn.coord_transform(a, M=(1, 2, 3)), ValueError, "2 columns"),
        (lambda a: fn.coord_transform(a, M=1, MT=1), GraphError, "not both"),
        (lambda a: fn.coord_flip(a, layout="xx"), GraphError, "at most once"),
        (lambda a: fn.random_crop_generator(a), SampleError, "positive height and width"),
        (lambda a: fn.roi_random_crop(crop_shape=(1, 1), roi_start=0, roi_end=1), GraphError, "axes differ"),
        (lambda a: fn.roi_random_crop(crop_shape=a, roi_start=a, roi_end=a, in_shape=(4, 4)), SampleError, "inside"),
        (lambda a: fn.roi_random_crop(crop_shape=5, roi_start=0, roi_end=1, in_shape=4), SampleError, r"\[5\] does"),
    ],
)
def test_mistakes(graph, error, message):
    with pytest.raises(error, match=message):
        run_on(graph, [np.int32([0, 5]), np.int32([2, 3])])
