"""Kernel bodies against NumPy, with bounds checks on, over grids that overhang."""

import numba
import numpy as np
import pytest

from pipeflow import fn, pipeline_def, types
from pipeflow.core.dtypes import saturated
from pipeflow.cuda.kernel import gpu_kernel
from qa.support import reference
from qa.support.conformance import picture
from qa.support.emulator.runners import run_body

pytestmark = pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1, which qa/run sets")
FILTERS = {
    types.INTERP_NN: "nearest",
    types.INTERP_LINEAR: "linear",
    types.INTERP_CUBIC: "cubic",
    types.INTERP_LANCZOS3: "lanczos",
}


def on_gpu(image, operation):
    @pipeline_def(batch_size=2, num_threads=1)
    def define():
        return operation(types.Constant(image, dtype=image.dtype, layout="HWC").gpu())

    pipe = define()
    result = pipe.run()[0].as_cpu().at(1)
    pipe.close()
    return result


def test_the_bounds_checks_reach_a_kernels_body():
    @gpu_kernel(np.int32)
    def unguarded(sample, y, x, target):
        target[x] = 1

    memory = np.zeros(64, np.int32)
    with pytest.raises(IndexError):
        run_body(unguarded, unguarded.grid(1, 1, 20), unguarded.pack([memory[:20]]))


@pytest.mark.parametrize("interp_type", FILTERS)
@pytest.mark.parametrize("seed", range(12))
def test_resampling_follows_the_formula(gpu, interp_type, seed):
    rng = np.random.default_rng(seed)
    (height, width), size = rng.choice([1, 2, 3, 7, 20, 41, 90], 2), rng.choice([1, 2, 5, 13, 33, 67], 2)
    image, antialias = picture(height, width, channels=rng.choice([1, 3, 3, 3, 4, 5])), seed % 3 > 0
    options = {"size": size, "interp_type": interp_type, "antialias": antialias, "dtype": types.FLOAT}
    expected = reference.resize(image, size, FILTERS[interp_type], antialias=antialias)
    np.testing.assert_allclose(on_gpu(image, lambda images: fn.resize(images, **options)), expected, atol=0.01)


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_crop_mirror_normalize_follows_the_formula(gpu, layout, dtype):
    image, mean, std = picture(23, 45), np.array([100, 120, 140]), np.array([0.75, 3, 64])
    options = {
        "crop": (9, 35),
        "crop_pos_y": 0.5,
        "crop_pos_x": 1,
        "mirror": 1,
        "output_layout": layout,
        "dtype": dtype,
    }
    ours = on_gpu(image, lambda images: fn.crop_mirror_normalize(images, mean=mean, std=std, **options))
    expected = (image[7:16, 10:][:, ::-1] - mean) / std
    expected = expected.transpose(2, 0, 1) if layout == "CHW" else expected
    if dtype == np.int8:
        np.testing.assert_allclose(ours, expected.clip(-128, 127), atol=0.501)
    else:
        np.testing.assert_allclose(ours, saturated(np, expected, np.dtype(dtype)), rtol=np.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float64])
def test_windows_copy_values_exactly(gpu, dtype):
    image = (picture(5, 37).astype(np.int64) * 8_388_593).astype(dtype)
    padded = lambda images: fn.crop(images, crop=(9, 33), out_of_bounds_policy="pad", fill_values=7)  # noqa: E731
    expected = np.pad(image[:, 2:35], [(2, 2), (0, 0), (0, 0)], constant_values=7)[::-1, ::-1]
    np.testing.assert_array_equal(on_gpu(image, lambda images: fn.flip(padded(images), vertical=1)), expected)
