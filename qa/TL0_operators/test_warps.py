"""Warps against SciPy's interpolation at the places that their formulas name, and against OpenCV."""

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pipeflow import GraphError, SampleError, fn, types
from qa.support.conformance import assert_same, picture, run_on
from qa.support.imaging import exif

IMAGES = [picture(31, 44), picture(1, 1), picture(20, 3, 5), picture(2, 17, 1)]
LINEAR, NN = types.INTERP_LINEAR, types.INTERP_NN
SCIPY_MODES = {"constant": "grid-constant", "replicate": "nearest", "reflect": "reflect", "reflect_101": "mirror"}
SCIPY_MODES["wrap"] = "grid-wrap"


def sampled(image, places, border="constant", fill=0):
    planes = np.moveaxis(image.astype(float), -1, 0)
    values = [ndimage.map_coordinates(plane, places, order=1, mode=SCIPY_MODES[border], cval=fill) for plane in planes]
    return np.floor(np.stack(values, axis=-1) + 0.5).astype(image.dtype)


def grid(image):
    return np.indices(image.shape[:2], float)


@pytest.mark.parametrize("border", SCIPY_MODES)
def test_perspective_with_each_border(border):
    matrix = np.array([[1.4, 0.6, -40], [-0.5, 1.7, -25], [0.002, 0.004, 1]])
    y, x = np.indices((50, 70)) + 0.5
    u, v, w = np.tensordot(matrix, [x, y, np.ones_like(x)], 1)
    actual = run_on(
        lambda x: fn.warp_perspective(x, matrix=matrix, size=(50, 70), border_mode=border, fill_value=9), IMAGES
    )
    assert_same(actual, [sampled(image, [v / w - 0.5, u / w - 0.5], border, 9) for image in IMAGES], tolerance=1)


def test_cubic_equals_opencvs():
    image, matrix = picture(40, 50).astype(np.float32), np.array([[0.75, 0.25, -3], [-0.125, 1.25, 2], [0, 0, 1]])
    expected = cv2.warpPerspective(image, matrix, (50, 40), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    options = {"matrix": matrix, "pixel_origin": "center", "interp_type": types.INTERP_CUBIC}
    assert_same(run_on(lambda x: fn.warp_perspective(x, **options), [image]), [expected], tolerance=1e-3)


@pytest.mark.parametrize("turns", [-1, 0, 1, 2, 403])
def test_right_angles_are_exact(turns):
    assert_same(run_on(lambda x: fn.rotate(x, angle=90 * turns), IMAGES), [np.rot90(x, turns) for x in IMAGES])


def test_rotation_equals_pillows():
    expected = np.array(Image.fromarray(IMAGES[0]).rotate(33, Image.NEAREST, fillcolor=(1, 2, 3)))
    options = {"angle": 33, "keep_size": True, "interp_type": NN, "fill_value": (1, 2, 3)}
    assert np.mean(run_on(lambda x: fn.rotate(x, **options), IMAGES[:1])[0] != expected) < 0.002


@pytest.mark.parametrize("dtype", ["?", "i4", "i8"])
def test_a_forward_matrix_moves_masks_of_any_type(dtype):
    mask = (picture(9, 12, 1)[..., 0] // 130 * np.int64(100_001)).astype(dtype)
    options = {"matrix": (1, 0, 3, 0, 1, -2), "inverse_map": False, "interp_type": NN, "fill_value": 0}
    assert_same(run_on(lambda x: fn.warp_affine(x, **options), [mask]), [np.pad(mask, [(0, 2), (3, 0)])[2:, :-3]])


def test_sphere():
    def expected(image):
        centre = (np.array(image.shape[:2])[:, None, None] - 1) / 2
        away = grid(image) - centre
        return sampled(image, centre + away * np.hypot(*away) / (max(image.shape[:2]) // 2 or 1))

    assert_same(run_on(lambda x: fn.sphere(x, interp_type=LINEAR), IMAGES), list(map(expected, IMAGES)), tolerance=1)
    assert_same(run_on(lambda x: fn.water(fn.sphere(x, mask=0), mask=0), IMAGES), IMAGES)


def test_fish_eye():
    image, half = IMAGES[0], np.array([31, 44])[:, None, None] / 2
    y, x = (grid(image) + 0.5) / half - 1
    radius, angle = np.hypot(y, x), np.arctan2(y, x)
    shown = (radius + 1 - np.sqrt(np.maximum(1 - radius**2, 0))) / 2
    expected = sampled(image, (shown * [np.sin(angle), np.cos(angle)] + 1) * half - 0.5, fill=5)
    expected[radius > 1] = 5
    assert_same(run_on(lambda x: fn.fish_eye(x, fill_value=5, interp_type=LINEAR), [image]), [expected], tolerance=1)


def test_water():
    def expected(image):
        y, x = grid(image)
        return sampled(image, [y - 0.5 + 3 * np.cos(0.2 * x), x - 0.5 + 2 * np.sin(0.4 * y + 1)])

    options = {"ampl_x": 2, "freq_x": 0.4, "phase_x": 1, "ampl_y": 3, "freq_y": 0.2, "interp_type": LINEAR}
    assert_same(run_on(lambda x: fn.water(x, **options), IMAGES), list(map(expected, IMAGES)), tolerance=1)


def test_lens_correction_uses_opencvs_model():
    camera, coefficients = np.array([[50, 0, 21.0], [0, 60, 14], [0, 0, 1]]), (-0.3, 0.1, 0.02, -0.03, 0.05)
    xs, ys = cv2.initUndistortRectifyMap(camera, np.array(coefficients), None, camera, (44, 31), cv2.CV_32FC1)
    options = {"camera_matrix": (50, 21, 60, 14), "distortion_coeffs": coefficients}
    assert_same(run_on(lambda x: fn.lens_correction(x, **options), IMAGES[:1]), [sampled(IMAGES[0], [ys, xs])], 1)


def test_remap_takes_wild_places_as_outside():
    ys, xs = np.random.default_rng(0).uniform(-3, 46, (2, 7, 9)).astype(np.float32)
    expected = sampled(IMAGES[0], [ys - 0.5, xs - 0.5])
    xs[0, :4], expected[0, :4] = (np.nan, np.inf, -np.inf, 1e20), 0
    assert_same(run_on(fn.remap, IMAGES[:1], [xs], [ys]), [expected], tolerance=1)
    with pytest.raises(SampleError, match="one shape"):
        run_on(fn.remap, IMAGES[:1], [xs], [ys[:3]])


def test_volumes():
    volume = np.stack([picture(9, 12, 2, seed=n) for n in range(7)])
    turn = Rotation.from_rotvec(np.array([1, 2, 2]) / 3 * 25, degrees=True).inv().as_matrix()[::-1, ::-1]
    centre = (np.array(volume.shape[:3])[:, None, None, None] - 1) / 2
    expected = sampled(volume, np.tensordot(turn, np.indices(volume.shape[:3]) - centre, 1) + centre, fill=3)
    options = {"angle": 25, "axis": (1, 2, 2), "keep_size": True, "fill_value": 3}
    assert_same(run_on(lambda x: fn.rotate(x, **options), [volume]), [expected], tolerance=1)
    swap = {"matrix": (0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0), "size": (12, 9, 7)}
    assert_same(run_on(lambda x: fn.warp_affine(x, **swap), [volume]), [volume.swapaxes(0, 2)])


def test_a_warp_fuses_with_the_decoder_and_all_around_it(tmp_path):
    files = []
    for orientation in range(1, 9):
        Image.fromarray(picture(50, 61)).save(tmp_path / "x.jpg", exif=exif(orientation))
        files.append(np.fromfile(tmp_path / "x.jpg", np.uint8))

    def graph(encoded):
        images = fn.flip(fn.crop(fn.decoders.image(encoded), crop=(40, 33), crop_pos_x=0.2))
        images = fn.hue(fn.flip(fn.rotate(images, angle=fn.random.uniform(range=(0, 360))), vertical=1), hue=30)
        return fn.crop_mirror_normalize(images, crop=(30, 60), crop_pos_y=1, out_of_bounds_policy="pad", mirror=1)

    assert_same(run_on(graph, files), run_on(graph, files, optimize=False))


def test_a_singular_matrix_fails_its_sample():
    matrices = [np.eye(2, 3), np.zeros((2, 3))]
    with pytest.raises(SampleError, match=r"sample 1: warp_affine .* no inverse"):
        run_on(lambda x, m: fn.warp_affine(x, m, inverse_map=False), IMAGES[:2], matrices)


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (lambda x: fn.warp_affine(x, matrix=(1, 2, 3)), "2x3 values, not 3"),
        (fn.warp_affine, "give the matrix"),
        (lambda x: fn.rotate(x, angle=1, axis=(0, 0, 1)), "images take none"),
        (lambda x: fn.rotate(x, angle=1, size=0), "size"),
        (lambda x: fn.rotate(x, angle=1, interp_type=types.INTERP_LANCZOS3), "interp_type"),
        (lambda x: fn.warp_perspective(x, matrix=np.eye(3), border_mode="edge"), "border_mode"),
    ],
)
def test_mistakes(graph, complaint):
    with pytest.raises(GraphError, match=complaint):
        run_on(graph, IMAGES)
