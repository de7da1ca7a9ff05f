"""Effects with one right answer, against NumPy and libjpeg."""

import io

import numpy as np
import pytest
from PIL import Image

from pipeflow import fn, types
from qa.support.conformance import assert_same, picture, run_on

IMAGES = [picture(*size) for size in ((37, 53), (1, 1), (2, 61), (45, 3), (32, 48))]
SQUARES = [picture(16, 16, seed=n) for n in range(3)]


def with_boxes(array, *boxes):
    array = array.copy()
    for where, value in boxes:
        array[where] = value
    return array


def saved_as_jpeg(pixels, quality):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=2)
    return np.array(Image.open(file))


@pytest.mark.parametrize("quality", [1, 20, 50, 93, 100])
def test_jpeg_distortion_gives_libjpegs_pixels(quality):
    images = IMAGES + [picture(height, width) for height in (6, 17, 24) for width in (4, 5, 18, 41)]
    images.append((picture(40, 40, noise=400) > 127).astype(np.uint8) * 255)
    result = run_on(lambda x: fn.jpeg_compression_distortion(x, quality=quality), images)
    assert_same(result, [saved_as_jpeg(image, quality) for image in images])


def test_jpeg_distortion_of_grey_images_with_qualities_out_of_range():
    greys, qualities = [IMAGES[0][..., 0], IMAGES[4][..., 1]], [np.int32(-5), np.int32(900)]
    result = run_on(lambda x, q: fn.jpeg_compression_distortion(x, quality=q), greys, qualities)
    assert_same(result, [saved_as_jpeg(greys[0], 1), saved_as_jpeg(greys[1], 100)])


@pytest.mark.parametrize(
    ("options", "boxes"),
    [
        ({}, []),
        ({"anchor": (1.6, -2), "shape": (2.6, 9), "fill_value": (1, 2, 300)}, [(np.s_[1:4, :7], (1, 2, 255))]),
        ({"anchor": (3, 20), "shape": (2, 99), "axis_names": "W"}, [(np.s_[:, 3:5], 0), (np.s_[:, 20:], 0)]),
        ({"anchor": (8, 4), "shape": (6, 2), "axes": (1, 0), "centered_anchor": True}, [(np.s_[3:5, 5:11], 0)]),
        (
            {"anchor": (1, 1), "shape": (9, 2), "axis_names": "HC", "fill_value": (5, 6, 7)},
            [(np.s_[1:10, :, 1:], (6, 7))],
        ),
        ({"anchor": 2, "shape": 1, "axes": -1, "fill_value": 9}, [(np.s_[..., 2], 9)]),
        ({"anchor": (5, 5), "shape": (-3, 3)}, []),
    ],
)
def test_erase(options, boxes):
    result = run_on(lambda x: fn.erase(x, **options), IMAGES, layout="HWC")
    assert_same(result, [with_boxes(image, *boxes) for image in IMAGES])


def test_erase_a_different_number_of_bands_in_each_spectrogram():
    spectra = [np.random.default_rng(n).normal(size=(10, 20)) for n in range(3)]
    anchors = [np.float32([0.7]), np.float32([]), np.float32([0, 0.25])]
    widths = [np.int32([3]), np.int32([]), np.int32([1, 2])]
    options = {"axis_names": "t", "normalized_anchor": True, "fill_value": -np.inf}
    result = run_on(
        lambda x, a, s: fn.erase(x, anchor=a, shape=s, **options), spectra, anchors, widths, layout=["ft", "", ""]
    )
    bands = [[14, 15, 16], [], [0, 5, 6]]
    assert_same(result, [with_boxes(x, (np.s_[:, band], -np.inf)) for x, band in zip(spectra, bands, strict=True)])


def test_erase_in_a_signal_and_a_volume():
    signal, volume = np.arange(9, dtype=np.int16), np.arange(120, dtype=np.float32).reshape(3, 4, 5, 2)
    assert_same(run_on(lambda x: fn.erase(x, anchor=2, shape=3), [signal]), [with_boxes(signal, (np.s_[2:5], 0))])
    result = run_on(lambda x: fn.erase(x, anchor=(1, 0, 2), shape=(2, 1, 2)), [volume], layout="DHWC")
    assert_same(result, [with_boxes(volume, (np.s_[1:, :1, 2:4], 0))])


@pytest.mark.parametrize(("tile", "ratio", "angle"), [(5, 0.4, 0), (7, 0.5, 0), (9, 0.6, 0.3), (4, 1, 2), (4, 0, 2)])
def test_grid_mask(tile, ratio, angle):
    (result,) = run_on(
        lambda x: fn.grid_mask(x, tile=tile, ratio=ratio, angle=angle, shift_x=3, shift_y=-1), IMAGES[:1]
    )
    y, x = np.indices(result.shape[:2])
    u, v = x * np.cos(angle) - y * np.sin(angle) - 3, x * np.sin(angle) + y * np.cos(angle) + 1
    assert_same([result], [with_boxes(IMAGES[0], (np.maximum(u % tile, v % tile) < ratio * tile, 0))])


def test_paste():
    options = {"ratio": 1.5, "paste_x": 0.25, "paste_y": 1, "min_canvas_size": 6, "fill_value": (1, 2, 3)}
    expected = []
    for image in IMAGES:
        spare_y, spare_x = (max(side * 3 // 2, 6) - side for side in image.shape[:2])
        margins = (spare_y, 0), (spare_x // 4, spare_x - spare_x // 4)
        expected.append(np.dstack([np.pad(image[..., c], margins, constant_values=c + 1) for c in range(3)]))
    assert_same(run_on(lambda x: fn.paste(x, **options), IMAGES), expected)


def test_multi_paste_from_the_batch_with_later_regions_on_top():
    ids = [np.int32([2, 1]), np.int32([]), np.int32([3])]
    places = [np.int32([[0, 0], [4, 2]]), np.zeros((0, 2), np.int32), np.int32([[1, 1]])]
    result = run_on(
        lambda x, i, p: fn.multi_paste(x, in_ids=i, out_anchors=p, output_size=(20, 18)), SQUARES, ids, places
    )
    black = np.zeros((20, 18, 3), np.uint8)
    first = with_boxes(black, (np.s_[:16, :16], SQUARES[2]), (np.s_[4:, 2:], SQUARES[1]))
    assert_same(result, [first, black, with_boxes(black, (np.s_[1:17, 1:17], SQUARES[0]))])


def test_multi_paste_from_several_inputs_in_fractions():
    regions = {"in_anchors_rel": [[0, 0], [0.3, 0.5]], "shapes_rel": [[1, 1], [0.2, 0.25]]}
    regions["out_anchors_rel"] = [[0, 0], [0.5, 0.1]]
    result = run_on(lambda a, b: fn.multi_paste(a, b, **regions, dtype=types.FLOAT), SQUARES, SQUARES[::-1])
    pairs = zip(SQUARES, SQUARES[::-1], strict=True)
    assert_same(result, [with_boxes(a, (np.s_[8:12, 1:5], b[4:8, 8:12])).astype(np.float32) for a, b in pairs])


def test_multi_paste_moves_a_region_from_frame_to_frame():
    clip, places = np.stack(SQUARES), np.int32([[[0, 0]], [[1, 2]], [[2, 4]]])
    result = run_on(
        lambda x, p: fn.multi_paste(x, shapes=[[3, 3]], out_anchors=p), [clip], [places], layout=["FHWC", "F??"]
    )
    boxes = [(np.s_[f, f : f + 3, 2 * f : 2 * f + 3], clip[f, :3, :3]) for f in range(3)]
    assert_same(result, [with_boxes(clip * 0, *boxes)])


def test_blend():
    others = [255 - image[::-1] for image in IMAGES]
    result = run_on(lambda a, b: fn.blend(a, b, ratio=0.3), IMAGES, others)
    assert_same(
        [x.astype(float) for x in result], [0.3 * a + 0.7 * b for a, b in zip(IMAGES, others, strict=True)], 0.501
    )


def test_blend_draws_a_ratio_for_each_sample():
    ratios = (
        np.array(run_on(fn.blend, [np.full((2, 2), 250, np.uint8)] * 200, [np.zeros((2, 2), np.uint8)] * 200)) / 250
    )
    assert (ratios == ratios[:, :1, :1]).all()
    assert 0.1 <= ratios.min() < 0.13 and 0.87 < ratios.max() <= 0.9


def test_vignette():
    for image, result in zip(IMAGES, run_on(lambda x: fn.vignette(x, vignette=6), IMAGES), strict=True):
        y, x = (np.arange(side) - (side - 1) / 2 for side in image.shape[:2])
        gain = np.exp(-0.25 * 6 * (y[:, None] ** 2 + x**2) / (max(image.shape[:2]) / 2) ** 2)
        assert abs(result - image * gain[..., None]).max() < 0.501
