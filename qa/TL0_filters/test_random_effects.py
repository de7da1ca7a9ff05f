"""Noise and weather, by distribution and invariants."""

import numpy as np
import pytest
from scipy import ndimage, stats

from pipeflow import fn
from qa.support.conformance import assert_same, picture, run_on

GREY = np.full((200, 300, 3), 100, np.uint8)


def assert_rate(hits, chance):
    assert stats.binomtest(int(hits.sum()), hits.size, chance).pvalue > 1e-4


def test_gaussian_noise_is_normal_and_independent():
    first, second = run_on(lambda x: fn.noise.gaussian(x, mean=2, stddev=3), [np.ones((4, 50, 300, 3), np.float32)] * 2)
    assert stats.kstest(first.ravel(), "norm", (3, 3)).pvalue > 1e-3
    assert_rate(abs(first - 3) > 9, 2 * stats.norm.sf(3))
    for other in (second, *(np.roll(first, 1, axis) for axis in range(4))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("shape", [(), (50,), (2, 3, 2, 3, 2, 3)])
def test_noise_takes_any_rank(shape):
    (result,) = run_on(fn.noise.gaussian, [np.zeros(shape, np.float32)])
    assert result.shape == shape and len(np.unique(result)) == result.size and result.all()


def test_noisy_integers_are_rounded_and_clamped():
    (result,) = run_on(lambda x: fn.noise.gaussian(x, stddev=80), [GREY])
    assert_rate(result == 0, stats.norm.cdf(0.5, 100, 80))
    assert_rate(result == 255, stats.norm.sf(254.5, 100, 80))


@pytest.mark.parametrize("mean", [0.05, 2, 7.9, 8, 30, 5000])
def test_shot_noise_is_poisson(mean):
    (result,) = run_on(lambda x: fn.noise.shot(x, factor=0.5), [np.full(200_000, mean / 2, np.float32)])
    counts = np.sort(result * 2)
    assert (counts == np.rint(counts)).all()
    levels = np.arange(counts[-1] + 1)
    gap = abs(np.searchsorted(counts, levels, "right") / len(counts) - stats.poisson.cdf(levels, mean)).max()
    assert gap < 1.95 / np.sqrt(len(counts))


def test_shot_noise_without_a_factor_or_without_light():
    values = np.float32([-3.5, 0, 7.25])
    unchanged, noisy = run_on(lambda x: (fn.noise.shot(x, factor=0), fn.noise.shot(x)), [values])
    assert_same(unchanged, [values])
    assert not noisy[0][:2].any()


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_salt_and_pepper(layout, per_channel):
    options = {"prob": 0.2, "salt_vs_pepper": 0.75, "per_channel": per_channel}
    (result,) = run_on(
        lambda x: fn.noise.salt_and_pepper(x, **options), [np.moveaxis(GREY, 2, layout.index("C"))], layout=layout
    )
    red, green, _ = np.moveaxis(result, layout.index("C"), 0)
    for value, chance in ((255, 0.15), (0, 0.05), (100, 0.8)):
        assert_rate(green == value, chance)
    assert_rate(red == green, 0.15**2 + 0.05**2 + 0.8**2 if per_channel else 1)


def test_the_values_of_salt_and_pepper():
    (floats,) = run_on(lambda x: fn.noise.salt_and_pepper(x, prob=1), [np.zeros(99, np.float32)])
    (relative,) = run_on(lambda x: fn.snp_noise(x, p_noise=0.5, p_salt=0.1, salt_val=0.8, noise_val=0.2), [GREY])
    assert set(floats) == {-1, 1} and set(relative.ravel()) == {51, 100, 204}
    assert_rate(relative[..., 0] == 204, 0.05)


@pytest.mark.parametrize(
    ("options", "offsets"), [({}, [-1, 0]), ({"kernel_size": 5}, range(-2, 3)), ({"mask": 0}, [0])]
)
def test_jitter_takes_each_offset_equally_often(options, offsets):
    places = np.dstack(np.indices((100, 120), np.int32))
    (result,) = run_on(lambda x: fn.jitter(x, **options), [places])
    assert result.min() == 0 and (result.max(axis=(0, 1)) <= (99, 119)).all()
    moves = (result - places)[2:-2, 2:-2]
    for down in offsets:
        for across in offsets:
            assert_rate((moves == (down, across)).all(axis=2), len(offsets) ** -2)


def test_fog_is_smooth_patchy_and_as_thick_as_asked():
    dark, light = (np.array(run_on(lambda x: fn.fog(x, intensity_factor=0.4), [GREY * n] * 24), float) for n in (0, 2))
    opacity = 1 - (light - dark) / 200
    assert abs(opacity.mean() - 0.4) < 0.03 and opacity.std(axis=(1, 2, 3)).min() > 0.02
    assert max(abs(np.diff(dark, axis=axis)).max() for axis in (1, 2)) <= 3
    assert (dark == dark[..., :1]).all() and (dark[0] != dark[1]).mean() > 0.5


def test_fog_drains_colour():
    image = picture(20, 30)
    same, grey = run_on(lambda x: [fn.fog(x, intensity_factor=0, gray_factor=g) for g in (0, 1)], [image])
    assert_same(same, [image])
    assert abs(grey[0] - (image @ (0.299, 0.587, 0.114))[..., None]).max() < 0.501


def test_rain_covers_the_middle_and_the_edges_alike():
    options = {"rain": 5, "rain_width": 2, "rain_height": 10, "rain_transparency": 0.25, "rain_slant_angle": 30}
    result = np.array(run_on(lambda x: fn.rain(x, **options), [GREY] * 16))
    assert set(np.unique(result)) == {75, 125}
    wet, share = result == 125, 1 - np.exp(-0.004 * 5 * 2 * 10)
    assert abs(wet.mean() - share) < 0.005
    assert all(abs(edge.mean() - share) < 0.05 for edge in (wet[:, 0], wet[:, -1], wet[:, :, 0], wet[:, :, -1]))


def test_a_streak_has_the_size_and_slant_asked_for():
    options = {"rain": 0.03, "rain_width": 2, "rain_height": 21, "rain_slant_angle": -30}
    (result,) = run_on(lambda x: fn.rain(x, **options), [GREY])
    labels, _ = ndimage.label(result[..., 0] > 100)
    whole = [labels[box] > 0 for box in ndimage.find_objects(labels) if labels[box].shape == (21, 12)]
    assert len(whole) > 3 and all(streak.sum() == 42 and streak[0, -1] and streak[-1, 0] for streak in whole)


def test_snow_is_flakes_at_the_rate_asked_for():
    (result,) = run_on(lambda x: fn.snow(x, snow=0.05), [GREY * 0])
    assert_rate(result[..., 0] == 255, 0.0015)
    labels, _ = ndimage.label(result[..., 0])
    flakes = [result[box][..., 1] for box in ndimage.find_objects(labels) if labels[box].shape == (5, 5)]
    assert len(flakes) > 40
    assert np.median(flakes, axis=0)[:3].tolist() == [
        [0, 40, 75, 40, 0],
        [40, 80, 120, 80, 40],
        [75, 120, 255, 120, 75],
    ]
