"""Filters and effects beside DALI's, on photographs. Run with `-s` to see the measured differences."""

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import pipeflow
from qa.TL2_operators.filter_cases import CASES as BENCHMARKED

dali = pytest.importorskip("nvidia.dali")

WEIGHTS = "np.float32([[0.1, -0.4, 0.3, 0.2], [0.5, 0.2, -0.1, 0.05], [0, 0.3, -0.2, 0.1]])"
# An expression, and the largest difference allowed.
CASES = {
    "fn.gaussian_blur(images, sigma=(0.8, 2.6))": 1,
    "fn.gaussian_blur(images, window_size=(9, 3), dtype=types.FLOAT)": 1e-3,
    "fn.gaussian_blur(planar, sigma=1.2, window_size=5)": 1,
    "fn.gaussian_blur(clips, sigma=types.Constant(np.float32([0.5, 1, 3]), layout='F'))": 1,
    "fn.gaussian_blur(volumes, sigma=(0.5, 1.0, 1.5))": 1,
    "fn.laplacian(images)": 0,
    "fn.laplacian(images, window_size=(3, 7), dtype=types.FLOAT)": 0,
    "fn.laplacian(images, window_size=5, smoothing_size=(1, 3), scale=(0.3, 2.0), dtype=types.FLOAT)": 1e-2,
    "fn.laplacian(volumes, window_size=5, normalized_kernel=True, dtype=types.FLOAT)": 1e-3,
    "fn.laplacian(clips, window_size=9, smoothing_size=3, normalized_kernel=True, dtype=types.FLOAT)": 1e-3,
    **{
        f"fn.filter(images, {WEIGHTS}, border='{border}', anchor=(2, 0))": 1
        for border in ("reflect_101", "reflect_1001", "wrap", "clamp", "constant")
    },
    f"fn.filter(images, {WEIGHTS}, np.array(77, np.uint8), border='constant', dtype=types.FLOAT)": 1e-3,
    f"fn.filter(clips, {WEIGHTS}, mode='valid')": 1,
    "fn.equalize(images)": 0,
    "fn.equalize(planar)": 0,
    "fn.equalize(clips)": 0,
    "fn.clahe(images, tiles_x=7, tiles_y=4, clip_limit=3.0, luma_only=False)": 1,
    "fn.erase(images, anchor=(0.13, 0.2, 0.7, 0.61), shape=(0.3, 0.17, 0.5, 0.2), normalized=True)": 0,
    "fn.erase(images, anchor=(0.5, 0.1), shape=(51, 90), normalized_anchor=True, centered_anchor=True)": 0,
    "fn.erase(planar, anchor=(9, 90), shape=(20.7, 5), axis_names='W', fill_value=(118, 185, 3))": 0,
    "fn.erase(clips, anchor=(1, 9), shape=(1, 20), axis_names='FH', fill_value=9)": 0,
    "fn.erase(clips, anchor=(2, 9, 5), shape=(1, 20, 8))": 0,
    "fn.erase(volumes, anchor=(1, 9, 5), shape=(1, 20, 8))": 0,
    "fn.grid_mask(images, tile=64, ratio=0.25, shift_x=5.0, shift_y=-9.0)": 0,
    "fn.jpeg_compression_distortion(images, quality=7)": 0,
    "fn.jpeg_compression_distortion(clips, quality=88)": 0,
    "fn.paste(images, ratio=1.37, paste_x=0.3, paste_y=0.85, fill_value=(1, 2, 3), min_canvas_size=500.0)": 0,
    "fn.multi_paste(images, in_ids=[2, 0], in_anchors=np.int32([[5, 9], [0, 1]]), "
    "shapes=np.int32([[60, 70], [80, 50]]), out_anchors=np.int32([[0, 3], [40, 30]]), output_size=(128, 99))": 0,
    "fn.multi_paste(images, images, in_anchors_rel=np.float32([[0.11, 0.2], [0.5, 0.33]]), "
    "shapes_rel=np.float32([[0.31, 0.27], [0.13, 0.4]]), out_anchors_rel=np.float32([[0.07, 0.1], [0.21, 0.17]]), "
    "output_size=(600, 700), dtype=types.FLOAT)": 0,
}
NOISES = [
    "fn.noise.gaussian(images, mean=4.0, stddev=25.0)",
    "fn.noise.shot(images, factor=9.0)",
    "fn.noise.salt_and_pepper(images, prob=0.3, salt_vs_pepper=0.2, salt_val=240.0)",
    "fn.noise.salt_and_pepper(images, prob=0.3, per_channel=True)",
]


@pytest.fixture(scope="module")
def inputs(data):
    """For each name that expressions use, the layout and the samples."""
    files = [min(folder.iterdir()) for folder in sorted((data / "imagenet").iterdir())[:40:10]]
    photos = [Image.open(file).convert("RGB") for file in files]
    for photo in photos:
        photo.thumbnail((500, 500))
    images = [np.array(photo) for photo in photos]
    stacks = [np.stack([image[9 * n :, 5 * n :][:61, :90] for n in range(3)]) for image in images]
    planar = [image.transpose(2, 0, 1).copy() for image in images]
    return {
        "images": ("HWC", images),
        "planar": ("CHW", planar),
        "clips": ("FHWC", stacks),
        "volumes": ("DHWC", stacks),
    }


def run(library, expression, inputs):
    name = next(name for name in inputs if f"({name}" in expression)
    layout, samples = inputs[name]

    @library.pipeline_def(batch_size=len(samples), num_threads=1, device_id=None, seed=1, prefetch_queue_depth=1)
    def define():
        node = library.fn.external_source(lambda: samples, layout=layout, dtype=library.types.UINT8)
        return eval(expression, {name: node, "fn": library.fn, "types": library.types, "np": np})

    pipe = define()
    (batch,) = pipe.run()
    return [np.array(batch.at(n)) for n in range(len(batch))], batch.layout()


def both(expression, inputs):
    (ours, our_layout), (theirs, their_layout) = run(pipeflow, expression, inputs), run(dali, expression, inputs)
    assert [(a.dtype, a.shape) for a in ours] == [(a.dtype, a.shape) for a in theirs]
    assert our_layout == their_layout
    return (np.concatenate([a.ravel() for a in samples]).astype(float) for samples in (ours, theirs))


def differences(expression, inputs):
    difference = abs(np.subtract(*both(expression, inputs)))
    print(f"max {difference.max():.3g}, mean {difference.mean():.3g}: {expression}")
    return difference


@pytest.mark.parametrize("expression", CASES)
def test_values(inputs, expression):
    difference = differences(expression, inputs)
    assert difference.max() <= CASES[expression] and difference.mean() < 0.05


def test_clahe_of_the_lightness(inputs):
    """OpenCV returns from L*a*b* in fixed point, and we in float32."""
    difference = differences("fn.clahe(images, tiles_x=5, tiles_y=8, clip_limit=2.5)", inputs)
    assert difference.max() <= 3 and difference.mean() < 0.1


def test_a_rotated_grid_differs_only_on_edges(inputs):
    difference = differences("fn.grid_mask(images, tile=37, ratio=0.6, angle=0.7, shift_x=5.5, shift_y=3.0)", inputs)
    assert (difference > 0).mean() < 2e-4


@pytest.mark.parametrize("expression", NOISES)
def test_noise_has_the_same_distribution(inputs, expression):
    clean = np.concatenate([image.ravel() for image in inputs["images"][1]])
    ours, theirs = ((noisy - clean)[::31] for noisy in both(expression, inputs))
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@pytest.mark.parametrize("label", BENCHMARKED)
def test_the_benchmark_compares_like_with_like(inputs, label):
    ours, theirs = both(BENCHMARKED[label], inputs)
    assert abs(ours.mean() - theirs.mean()) < 0.2 if "noise" in label else abs(ours - theirs).mean() < 0.3
