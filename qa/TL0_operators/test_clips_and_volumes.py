"""The image families on stacks of images, and the resizes that are built from them."""

import numpy as np
import pytest
from PIL import Image

from pipeflow import SampleError, fn, types
from qa.support.conformance import assert_same, picture, run_on

CLIPS = [np.stack([picture(11 + n, 17 - n, seed=9 * n + f) for f in range(count)]) for n, count in enumerate((3, 1, 5))]
GRAPHS = {
    "resize": lambda x: fn.resize(x, size=(7, 20)),
    "window": lambda x: fn.flip(fn.crop(x, crop=(20, 6), out_of_bounds_policy="pad", fill_values=4), vertical=1),
    "colour": lambda x: fn.hue(fn.rotate(x, angle=20, fill_value=0), hue=40),
}


@pytest.mark.parametrize("layout", ["FHWC", "FCHW", "CFHW"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_clip_is_its_frames(name, layout):
    clips, axis = [clip.transpose(["FHWC".index(axis) for axis in layout]) for clip in CLIPS], layout.index("F")
    frames = [run_on(GRAPHS[name], list(np.moveaxis(c, axis, 0)), layout=layout.replace("F", "")) for c in clips]
    assert_same(run_on(GRAPHS[name], clips, layout=layout), [np.stack(each, axis) for each in frames])


def test_a_clip_has_one_draw():
    stills = [np.stack([picture(30, 40)] * 4)] * 6
    clips = run_on(lambda x: fn.random_resized_crop(x, size=9), stills, layout="FHWC")
    assert all((clip == clip[0]).all() for clip in clips)
    assert len({clip.tobytes() for clip in clips}) == 6


def test_an_argument_may_have_a_value_for_each_frame():
    turns = [np.float32([0, 2, 2]), np.float32([2]), np.float32([2])]
    actual = run_on(lambda x, a: fn.rotate(x, angle=a), CLIPS, [90 * t for t in turns], layout=["FHWC", "F"])
    frames = (zip(clip, np.resize(t, len(clip)), strict=True) for clip, t in zip(CLIPS, turns, strict=True))
    assert_same(actual, [np.stack([np.rot90(frame, int(t)) for frame, t in pairs]) for pairs in frames])
    (clip,) = run_on(lambda x, a: fn.rotate(x, angle=a), CLIPS[:1], [np.float32([0, 90, 0])], layout=["FHWC", "F"])
    assert clip.shape == (3, 17, 17, 3)


@pytest.mark.parametrize(
    ("graph", "values", "complaint"),
    [
        (lambda x, v: fn.brightness(x, brightness=v), [1, 2], "2 values for 5 frames"),
        (lambda x, v: fn.brightness(x, brightness=v), [1, 1, 1, np.nan, 1], "finite"),
        (lambda x, v: fn.resize(x, size=v), [4, 4, 5, 4, 4], "frames differ in size"),
    ],
)
def test_a_bad_frame_fails_its_clip(graph, values, complaint):
    with pytest.raises(SampleError, match=f"sample 2: .*{complaint}"):
        run_on(graph, CLIPS, [np.float32([4]), np.float32([4]), np.float32(values)], layout=["FHWC", "F"])


@pytest.mark.parametrize("name", GRAPHS)
def test_a_clip_without_frames(name):
    empty, whole = run_on(GRAPHS[name], [CLIPS[0][:0], CLIPS[0]], layout="FHWC")
    assert empty.shape == (0, *whole.shape[1:])


def test_windows_along_the_depth():
    def graph(x):
        x = fn.crop(x, crop=(4, 5, 30), crop_pos_z=0, crop_pos_y=0, crop_pos_x=0, out_of_bounds_policy="pad")
        return fn.crop_mirror_normalize(fn.flip(x, depthwise=1, horizontal=0), crop_d=3, crop_pos_z=1)

    padded = [np.pad(volume, [(0, 4), (0, 0), (0, 30), (0, 0)])[:4, :5, :30] for volume in CLIPS]
    expected = [volume[::-1][1:].transpose(3, 0, 1, 2).astype(np.float32) for volume in padded]
    assert_same(run_on(graph, CLIPS, layout="DHWC"), expected)
    with pytest.raises(SampleError, match=r"sample 1: crop .* depth 2 .* depth 1"):
        run_on(lambda x: fn.crop(x, crop_d=2), CLIPS, layout="DHWC")


def interpolated(array, sizes):
    """Linear interpolation, axis by axis."""
    for axis, size in sizes.items():
        extent = array.shape[axis]
        places = (np.arange(size) + 0.5) * extent / size - 0.5
        array = np.apply_along_axis(lambda line, at=places: np.interp(at, np.arange(len(line)), line), axis, array)
    return array.astype(np.float32)


@pytest.mark.parametrize("sizes", [{0: 7, 1: 4, 2: 30}, {0: 2}, {2: 5}, {1: 20}, {3: 5, 0: 4}, {1: 3, 2: 4, 3: 2}])
def test_tensor_resize(sizes):
    options = {"sizes": list(sizes.values()), "axes": list(sizes), "antialias": False, "dtype": types.FLOAT}
    actual = run_on(lambda x: fn.tensor_resize(x, **options), CLIPS, layout="DHWC")
    assert_same(actual, [interpolated(volume, sizes) for volume in CLIPS], tolerance=1e-3)


def test_resize_of_volumes():
    actual = run_on(lambda x: fn.resize(x, size=(6, 9, 8), antialias=False, dtype=types.FLOAT), CLIPS, layout="DHWC")
    assert_same(actual, [interpolated(volume, {0: 6, 1: 9, 2: 8}) for volume in CLIPS], tolerance=1e-3)


def test_pixelate():
    image = picture(40, 60, noise=5)
    small = np.array(Image.fromarray(image).resize((15, 10), Image.BILINEAR))
    (actual,) = run_on(lambda x: fn.pixelate(x, pixelate_percent=75), [image])
    assert (actual == actual[::4, ::4].repeat(4, axis=0).repeat(4, axis=1)).all()
    assert_same([actual[4:-4:4, 4:-4:4]], [small[1:-1, 1:-1]], tolerance=1)  # Pillow treats the edge otherwise


def test_rocals_random_crop_draws_area_and_ratio_uniformly():
    places = np.moveaxis(np.indices((200, 200), np.uint8), 0, -1)
    options = {"crop_area_factor": (0.1, 0.2), "crop_aspect_ratio": (0.5, 4), "crop_pos_x": 1}
    windows = run_on(lambda x: fn.random_crop(x, **options), [places] * 600)
    heights, widths = np.array([window.shape[:2] for window in windows]).T
    assert np.quantile(widths / heights, (0.25, 0.5, 0.75)) == pytest.approx((1.375, 2.25, 3.125), abs=0.2)
    assert np.quantile(widths * heights / 200**2, (0.25, 0.75)) == pytest.approx((0.125, 0.175), abs=0.006)
    assert all(window[0, -1, 1] == 199 for window in windows) and len({window[0, 0, 0] for window in windows}) > 80


def test_the_presets_are_their_steps():
    image = picture(12, 16)
    doubled = image.repeat(2, axis=0).repeat(2, axis=1)
    nearest = {"interp_type": types.INTERP_NN}
    actual = run_on(lambda x: fn.resize_crop_mirror(x, resize_x=32, crop=(10, 20), mirror=2, **nearest), [image])
    assert_same(actual, [doubled[7:17, 6:26][::-1]])
    actual = run_on(lambda x: fn.resize_mirror_normalize(x, resize_width=32, mean=8, std=4, **nearest), [image])
    assert_same(actual, [(doubled[:, ::-1].astype(np.float32) - 8) / 4])
    assert_same(run_on(lambda x: fn.center_crop(x, crop=(4, 6)), [image]), [image[4:8, 5:11]])
    window = {"crop_area_factor": 0.25, "crop_aspect_ratio": 4 / 3, "x_drift": 1, "y_drift": 0}
    assert_same(
        run_on(lambda x: fn.resize_crop(x, resize_width=8, resize_height=6, **window), [image]), [image[:6, 8:]]
    )
