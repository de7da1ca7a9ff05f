"""Each operator beside DALI's, from the same expression. Run with `-s` to see the measured differences."""

import numpy as np
import pytest
from PIL import Image

import pipeflow
from qa.support.conformance import picture
from qa.support.imaging import exif

dali = pytest.importorskip("nvidia.dali")

SIZES = [(120, 160), (97, 61), (64, 64), (75, 203), (150, 111), (88, 90)]
# An expression, and the largest difference allowed.
CASES = {
    "labels": 0,
    "encoded": 0,
    "images": 0,
    "fn.decoders.image(encoded, output_type=types.BGR)": 0,
    "fn.decoders.image(encoded, output_type=types.GRAY)": 1,
    "fn.decoders.image(encoded, output_type=types.YCbCr)": 1,
    "fn.decoders.image(encoded, output_type=types.ANY_DATA, adjust_orientation=False)": 0,
    "fn.decoders.image(encoded, dtype=types.FLOAT)": 1e-6,
    "fn.decoders.image_crop(encoded, crop=(33, 40), crop_pos_x=0.3, crop_pos_y=0.9)": 0,
    "fn.decoders.image_slice(encoded, start=(5, 9), shape=(30, 20))": 0,
    "fn.decoders.image_slice(encoded, rel_start=(0.13, 0.21), rel_end=(0.77, 0.93), axis_names='HW')": 0,
    "fn.decoders.image_slice(encoded, rel_start=(0.13, 0.21), rel_shape=(0.52, 0.61))": 0,
    "fn.decoders.image_slice(encoded, np.float32([0.13, 0.21]), np.float32([0.52, 0.61]))": 0,
    "fn.peek_image_shape(encoded)": 0,
    "fn.peek_image_shape(encoded, adjust_orientation=False, dtype=types.INT32)": 0,
    **{
        f"fn.resize(images, size={size}, interp_type=types.INTERP_{kind}, antialias={antialias})": 1
        for size in ((37, 43), (211, 227))
        for kind in ("NN", "LINEAR", "TRIANGULAR", "CUBIC", "LANCZOS3", "GAUSSIAN")
        for antialias in (True, False)
        if (kind, size) != ("NN", (211, 227))  # has a test of its own
    },
    "fn.resize(images, resize_shorter=50)": 1,
    "fn.resize(images, resize_shorter=50, max_size=70)": 1,
    "fn.resize(images, resize_longer=77, subpixel_scale=False)": 1,
    "fn.resize(images, resize_x=45)": 1,
    "fn.resize(images, resize_x=145, max_size=150)": 1,
    "fn.resize(images, resize_y=45, mode='stretch')": 1,
    "fn.resize(images, size=(40, 50), mode='not_larger')": 1,
    "fn.resize(images, size=(40, 50), mode='not_smaller')": 1,
    "fn.resize(images, size=(40.4, 50.7))": 1,
    "fn.resize(images, resize_x=-40, resize_y=30)": 1,
    "fn.resize(images, size=(30, 40), roi_start=(5.5, 50), roi_end=(55, 3.25))": 1,
    "fn.resize(images, resize_x=30, roi_start=(0.1, 0.2), roi_end=(0.9, 0.7), roi_relative=True)": 1,
    "fn.resize(images, size=(30, 250), min_filter=types.INTERP_CUBIC, mag_filter=types.INTERP_LINEAR)": 1,
    "fn.resize(images, size=(30, 40), dtype=types.FLOAT)": 1e-3,
    "fn.random_resized_crop(fn.crop(images, crop=(60, 60)), size=(25, 31), random_area=1, random_aspect_ratio=1)": 1,
    "fn.crop(images, crop=(33, 40), crop_pos_x=0.3, crop_pos_y=0.9)": 0,
    "fn.crop(images, crop_h=33, crop_w=40, rounding='truncate')": 0,
    "fn.crop(images, crop=(101, 100), out_of_bounds_policy='pad', fill_values=(1, 2, 3))": 0,
    "fn.crop(images, crop=(101, 100), out_of_bounds_policy='pad', rounding='truncate')": 0,
    "fn.crop(images, crop=(101, 100), out_of_bounds_policy='trim_to_shape', crop_pos_x=0.2, dtype=types.FLOAT)": 0,
    "fn.flip(images, horizontal=0, vertical=1)": 0,
    "fn.crop_mirror_normalize(images, crop=(40, 33), mirror=1, mean=[120, 110, 100], std=[58, 57, 40])": 1e-5,
    "fn.crop_mirror_normalize(images, std=[64], dtype=types.FLOAT16, output_layout='HWC', pad_output=True)": 2e-3,
    "fn.crop_mirror_normalize(images, mean=[128], std=[3], scale=2, shift=5, dtype=types.INT8)": 0,
    "fn.crop_mirror_normalize(images, crop=(99, 80), out_of_bounds_policy='pad', fill_values=7, mean=9, mirror=1)": 0,
    "fn.cast(images, dtype=types.INT8)": 0,
    "fn.cast(fn.crop_mirror_normalize(images, mean=[99], std=[2]), dtype=types.INT32)": 0,
    "fn.one_hot(labels, num_classes=5, on_value=0.9, off_value=0.025)": 0,
    "fn.one_hot(labels, num_classes=5, axis_name='K')": 0,
    "fn.one_hot(labels, num_classes=5, axis=0)": 0,
    "fn.one_hot(labels, num_classes=5, axis=-1)": 0,
    "fn.one_hot(images, num_classes=4, axis=0, axis_name='K', dtype=types.UINT8)": 0,
}
DRAWS = [
    "fn.random.coin_flip(probability=0.3, shape=[4000])",
    "fn.random.uniform(range=(2, 5), shape=[4000])",
    "fn.random.uniform(range=(2, 5), shape=[4000], dtype=types.INT32)",
    "fn.random.uniform(values=(1, 4, 9), shape=[4000])",
    "fn.random.normal(mean=3, stddev=0.5, shape=[40, 100])",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("parity")
    for n, size in enumerate(SIZES):
        (root / str(n // 2)).mkdir(exist_ok=True)
        image = Image.fromarray(picture(*size, seed=n, noise=8) // 4 * 3 + 32)
        options = {"quality": 92, "subsampling": 0, "exif": exif(6 if n == 4 else 1)}
        image.save(root / str(n // 2) / f"{n}.{'png' if n % 2 else 'jpg'}", **options)
    return root


def run(library, expression, root, batch_size=None):
    @library.pipeline_def(batch_size=batch_size or len(SIZES), num_threads=1, device_id=None, seed=1)
    def define():
        encoded, labels = library.fn.readers.file(file_root=str(root))
        names = {"encoded": encoded, "labels": labels, "images": library.fn.decoders.image(encoded)}
        return eval(expression, names | {"fn": library.fn, "types": library.types, "np": np})

    pipe = define()
    (batch,) = pipe.run()
    return [np.array(batch.at(n)) for n in range(len(batch))], batch.layout()


def both(expression, root):
    (ours, our_layout), (theirs, their_layout) = run(pipeflow, expression, root), run(dali, expression, root)
    assert [(a.dtype, a.shape) for a in ours] == [(a.dtype, a.shape) for a in theirs]
    assert our_layout == their_layout
    return (np.concatenate([a.ravel() for a in samples]).astype(float) for samples in (ours, theirs))


def distance(first, second):
    """The Kolmogorov-Smirnov distance, over its limit for p = 0.001."""
    grid = np.concatenate([first, second])
    a, b = (np.searchsorted(np.sort(values), grid, "right") / len(values) for values in (first, second))
    return abs(a - b).max() / (1.95 * np.sqrt(1 / len(first) + 1 / len(second)))


@pytest.mark.parametrize("expression", CASES)
def test_values(root, expression):
    ours, theirs = both(expression, root)
    difference = abs(ours - theirs)
    print(f"max {difference.max():.3g}, mean {difference.mean():.3g}: {expression}")
    assert difference.max() <= CASES[expression]


def test_nearest_differs_only_at_exact_ties(root):
    """With prime sizes only the middle row and column can fall between two pixels. We always take the later one."""
    ours, theirs = both("fn.resize(images, size=(211, 227), interp_type=types.INTERP_NN)", root)
    _, rows, columns, _ = (ours != theirs).reshape(-1, 211, 227, 3).nonzero()
    assert ((rows == 105) | (columns == 113)).all()


@pytest.mark.parametrize(
    "form", ["rel_start={}, rel_end={}", "rel_start={}, rel_shape={}", "np.float32({}), np.float32({})"]
)
def test_slices_at_near_ties(root, form):
    rng = np.random.default_rng(0)
    for _ in range(25):
        bounds = form.format((rng.integers(0, 40, 2) / 100).tolist(), (rng.integers(45, 60, 2) / 100).tolist())
        assert np.array_equal(*both(f"fn.decoders.image_slice(encoded, {bounds})", root)), bounds


@pytest.mark.parametrize("expression", DRAWS)
def test_distributions(root, expression):
    assert distance(*both(expression, root)) < 1


def test_random_crop_sizes(tmp_path):
    (tmp_path / "class").mkdir()
    Image.fromarray(picture(150, 200)).save(tmp_path / "class" / "0.jpg")
    expression = "fn.decoders.image_random_crop(encoded, random_area=(0.2, 0.9), random_aspect_ratio=(0.6, 1.8))"
    ours, theirs = (np.array([a.shape for a in run(lib, expression, tmp_path, 1500)[0]]) for lib in (pipeflow, dali))
    assert distance(ours[:, 0], theirs[:, 0]) < 1 and distance(ours[:, 1], theirs[:, 1]) < 1
